"""How each contender of `bench.jobs` sets up a model, and the step that all of them run."""

import copy
import random
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import pgo

import fp8inductor
from fp8inductor.core import options
from fp8inductor.inspection import measure
from fp8inductor.inspection.steps import shared_parameters, unused_bytes
from fp8inductor.runtime.prepared import owners

from ..blocks import te
from ..common import parallel
from . import families
from .families import build_model
from .specs import Spec

_PAIRS = 12
FLEX = "bf16-flex"
RIVALS = ("bf16", "torchao", FLEX)
WHOLE = "whole-"
"""Ahead of bf16 or fp8, it stands for one plain `torch.compile` of the whole model."""


def check(name: str, rivals: Sequence[str] = (*RIVALS, *te.RECIPES, f"{WHOLE}bf16")) -> str:
    """Return the name, unless it is misspelt."""
    if name not in rivals:
        options.parse(options_in(name))
    return name


def check_fits(name: str, spec: Spec) -> None:
    """TransformerEngine's layer is no drop-in for any other job's."""
    if name not in te.RECIPES:
        return
    extras = spec.has_mask, spec.is_ragged, spec.checkpointed, spec.lora_rank, spec.ranks > 1
    if spec.config["model_type"] != "llama" or spec.dtype != torch.bfloat16 or any(extras):
        raise ValueError(f"{name} needs a plain bf16 Llama, as in small or long")
    te.check_installed()


def options_in(name: str) -> dict[str, Any]:
    """Return the options in a name such as ``fp8+strict+head=all``."""
    base, *switches = name.split("+")
    if base.removeprefix(WHOLE) != "fp8":
        raise ValueError(f"no such contender: {name}")
    pairs = (x.partition("=") for x in switches)
    return {key: {"": True, "false": False}.get(value, value) for key, _, value in pairs}


def _compile_each(blocks: Any) -> None:
    """Each block is compiled along with any checkpoint around it."""
    for i, block in enumerate(blocks):
        blocks[i] = torch.compile(block)


def _convert_with_torchao(blocks: nn.Module, spec: Spec) -> int:
    """Return how many linears it converted. LoRA's adapters are too skinny to gain from FP8."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.float8.float8_linear import Float8Linear

    config = Float8LinearConfig(
        pad_inner_dim=spec.is_ragged,
        enable_fsdp_float8_all_gather=spec.ranks > 1,
        emulate=measure.device() == "cpu",
    )
    convert_to_float8_training(
        blocks, config=config, module_filter_fn=lambda _, x: "lora_" not in x
    )
    return sum(isinstance(module, Float8Linear) for module in blocks.modules())


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)


class Contender:
    """Sets up `model` in place. Without an `optimizer` to share, it makes its own."""

    def __init__(
        self,
        name: str,
        spec: Spec,
        model: Any,
        batches: list[dict[str, Tensor]],
        optimizer: torch.optim.Optimizer | None,
    ) -> None:
        pgo.reset_code_state()  # or the sizes that one contender saw would be dynamic for the next
        self.name, self.spec, self._family = name, spec, families.of(spec)
        self.batches = deque(batches)
        base = model.get_base_model() if spec.lora_rank else model
        stacks = self._family.stacks(base)
        self.torchao_linears = sum(
            _convert_with_torchao(x, spec) for x in stacks if name == "torchao"
        )
        self.model = model
        if name == FLEX:
            base.set_attn_implementation("flex_attention")
        if name in RIVALS:
            for stack in stacks:
                _compile_each(stack)
            self.model = self._family.rival(base, name)
        if name in te.RECIPES:
            layers = (te.DecoderLayer(name, x, len(spec.micro_batches)) for x in base.model.layers)
            base.model.layers = nn.ModuleList(layers)
            self.model, optimizer = self._family.rival(base, name), None
        blocks = [block for stack in stacks for block in stack]
        if spec.ranks > 1:
            parallel.shard_on_fake_group([*blocks, self.model], spec.ranks, measure.device())
        if name == f"{WHOLE}bf16":
            self.model = torch.compile(model)
        elif name.startswith(WHOLE):
            self.model = torch.compile(model, backend="fp8", options=options_in(name))
        elif name not in (*RIVALS, *te.RECIPES):
            fp8inductor.prepare(self.model, options_in(name))
        self.optimizer = optimizer or _adamw(self.model)
        self._precompute_scales()

    def losses(self) -> Iterator[Tensor]:
        """Runs forward on one micro-batch at a time."""
        autocast = self.spec.dtype == torch.float32 and self.spec.ranks == 1
        count = min(len(self.spec.micro_batches), len(self.batches))
        for _ in range(count):
            self.batches.append(batch := self.batches.popleft())
            with torch.autocast(measure.device(), torch.bfloat16, enabled=autocast):
                loss = self._family.loss(self.model, batch)
            loss = loss / count
            yield loss

    def fp8_sites(self) -> int:
        """Return how many ran in FP8 in the last step, unless the model is compiled whole."""
        sites = (site for owner in owners(self.model) for site in owner.stats.sites())
        swapped = 7 * self.spec.layers if self.name in te.RECIPES else self.torchao_linears
        return swapped + sum(site.converted for site in sites)

    def step(self) -> None:
        for loss in self.losses():
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._precompute_scales()

    def _precompute_scales(self) -> None:
        """torchao's FP8 all-gather otherwise reduces each weight's amax by itself."""
        if self.name == "torchao" and self.spec.ranks > 1:
            from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

            precompute_float8_dynamic_scale_for_fsdp(self.model)


def _shapes(spec: Spec) -> list[tuple[int, int]]:
    """Under a spread, lengths change in pairs, so that all steps have equally many tokens."""
    if not spec.spread:
        return spec.micro_batches
    (size, length), generator = spec.micro_batches[0], random.Random(0)
    changes = [generator.randint(1, spec.spread) for _ in range(_PAIRS)]
    return [(size, length + sign * change) for change in changes for sign in (1, -1)]


class Shared:
    """The data, parameters and optimiser of a job. Under FSDP2, which replaces the parameters,
    contenders share only the data and the seed.
    """

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        torch.manual_seed(0)
        self.batches = [families.of(spec).batch(*shape) for shape in _shapes(spec)]
        self.model = build_model(spec) if spec.ranks == 1 else None
        self.optimizer = None if self.model is None else _adamw(self.model)

    def allocate_optimizer_state(self) -> None:
        if self.optimizer is not None:
            measure.allocate_state(self.optimizer)

    def unused_bytes(self, contender: Contender) -> int:
        """Return the size of what is shared, but which the contender has replaced."""
        if self.model is None or self.optimizer is None:
            return 0
        if contender.optimizer is self.optimizer:
            return unused_bytes(self.model, contender.model)
        replaced = set(self.model.parameters()) - set(contender.model.parameters())
        state = (x for entry in self.optimizer.state.values() for x in entry.values())
        return sum(x.nbytes for x in (*replaced, *state))

    def contender(self, name: str) -> Contender:
        if self.model is None:
            model = build_model(self.spec)
        else:
            buffers = {id(x): x for x in self.model.buffers()}
            model = copy.deepcopy(self.model, shared_parameters(self.model) | buffers)
        return Contender(name, self.spec, model, self.batches, self.optimizer)
