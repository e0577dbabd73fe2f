"""What `bench.blocks` times: a block or a whole model, in one of its variants."""

import copy
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fp8inductor.inspection import measure

from ..common import parallel
from ..common.models import BLOCKS, EXPERTS, TINY_BLOCKS, WHOLE_MODELS
from . import contenders, te
from . import steps as block_steps

MODELS = BLOCKS | TINY_BLOCKS | WHOLE_MODELS
VARIANTS = ("ragged", "dynamic", "forward", "stacked", "graphed", "BATCHxSEQUENCE", "tpRANKS")
_SIZE, _RANKS = r"([1-9]\d*)x([1-9]\d*)", r"tp([1-9]\d*)"

_STACK = 4
_GIB = {"llama-70b": 14, "vit-l": 3, "hf-llama-8b": 25, **dict.fromkeys(EXPERTS, 10), "mixtral": 15}
_USUAL_GIB = 5


class Workload(NamedTuple):
    name: str
    """A model and any variants, as in ``llama-8b:ragged``."""
    tp: int = 1
    batch: int | None = None

    @property
    def model(self) -> str:
        return self.name.split(":")[0]

    @property
    def variants(self) -> list[str]:
        return self.name.split(":")[1:]

    def _numbers(self, pattern: str) -> list[int]:
        """Return the numbers in the variant of this form, if there is one."""
        matches = (re.fullmatch(pattern, variant) for variant in self.variants)
        return next(([*map(int, match.groups())] for match in matches if match), [])

    @property
    def ranks(self) -> int:
        return (self._numbers(_RANKS) or [self.tp])[0]

    @property
    def layers(self) -> int:
        """How many copies of the block run in a row, each compiled by itself."""
        return _STACK if "stacked" in self.variants else 1

    @property
    def shape(self) -> tuple[int, int, int]:
        batch, sequence, dim = MODELS[self.model].input_shape
        batch, sequence = self._numbers(_SIZE) or (self.batch or batch, sequence)
        sequence //= self.ranks
        if "ragged" in self.variants:
            # The count of tokens must round up to an odd multiple of 16.
            batch -= batch % 16 == 0
            sequence = next(n for n in range(sequence - 1, 0, -1) if 0 < batch * n % 32 < 16)
        return batch, sequence, dim

    @property
    def gib(self) -> float:
        """Roughly the most GPU memory that its steps take."""
        batch, sequence, _ = MODELS[self.model].input_shape
        growth = self.shape[0] * self.shape[1] / (batch * sequence)
        return _GIB.get(self.model, _USUAL_GIB) * max(growth, 1) * self.layers

    def check(self) -> None:
        if self.model not in MODELS:
            raise ValueError(f"no such block: {self.model}. Choose from {list(MODELS)}")
        known = "|".join((*VARIANTS[:-2], _SIZE, _RANKS))
        if unknown := [x for x in self.variants if not re.fullmatch(known, x)]:
            raise ValueError(f"no such variant: {', '.join(unknown)}. Choose from {VARIANTS}")
        if self.ranks > 1 and (not self.model.startswith("llama") or "ragged" in self.variants):
            raise ValueError("--tp needs Llama blocks that are not ragged")
        if self.layers > 1 and self.model in WHOLE_MODELS:
            raise ValueError("only blocks can be stacked")

    def check_contender(self, name: str) -> str:
        is_plain = self.ranks == 1 and not {"ragged", "dynamic", "graphed"} & {*self.variants}
        if name in te.RECIPES and not (self.model.startswith("llama") and is_plain):
            raise ValueError(f"{name} needs a Llama block without TP, ragged, dynamic or graphed")
        return contenders.check(name)

    def suitable(self, names: list[str]) -> list[str]:
        """Free casts are a reference for plain blocks, and torchao pads only if it is told to."""
        if self.variants or self.model in WHOLE_MODELS or self.model.startswith("dit"):
            names = [name for name in names if name != "free-casts"]
        if "ragged" in self.variants:
            names = [f"{x}+pad_inner_dim" if x.startswith("torchao-") else x for x in names]
        return names


class Contender(NamedTuple):
    step: measure.Step
    saved_bytes: Callable[[], int] = lambda: 0
    held_bytes: Callable[[], int] = lambda: 0


def build(workload: Workload) -> Callable[[str], Contender]:
    """Return a function from a contender's name. All share the data, parameters and optimiser."""
    torch.manual_seed(0)
    is_whole = workload.model in WHOLE_MODELS
    with torch.device(measure.device()):
        model = MODELS[workload.model].build()
        if is_whole:
            x = torch.randint(workload.shape[2], workload.shape[:2])
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        else:
            model = model.bfloat16()
            x, grad = (torch.randn(workload.shape, dtype=torch.bfloat16) for _ in range(2))
    layers = [model, *(copy.deepcopy(model) for _ in range(workload.layers - 1))]
    torch.cuda.empty_cache()
    mesh = parallel.fake_mesh(workload.ranks, measure.device()) if workload.ranks > 1 else None

    def contender(name: str) -> Contender:
        dynamic, graphed = (variant in workload.variants for variant in ("dynamic", "graphed"))
        parts = [contenders.compile_as(name, layer, mesh, dynamic, graphed) for layer in layers]
        compiled = nn.Sequential(*parts) if len(parts) > 1 else parts[0]
        if graphed:
            compiled = _marking_steps(compiled)
        if "forward" in workload.variants:
            return Contender(torch.no_grad()(lambda: compiled(x)))
        if is_whole:
            step = _optimizing_step(compiled, x, optimizer)
        else:
            step = block_steps.training_step(compiled, x, grad)
        return Contender(
            step,
            lambda: block_steps.saved_bytes(compiled, x),
            lambda: block_steps.held_bytes(compiled, x),
        )

    return contender


def _marking_steps(model: nn.Module) -> nn.Module:
    """Tell CUDA graphs that the results of earlier calls are no longer needed."""
    outer = nn.Sequential(model)
    outer.register_forward_pre_hook(lambda *_: torch.compiler.cudagraph_mark_step_begin())
    return outer


def _optimizing_step(
    model: nn.Module, tokens: Tensor, optimizer: torch.optim.Optimizer
) -> measure.Step:
    def step() -> None:
        model(tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
