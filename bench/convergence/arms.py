"""The design of `bench.convergence`: its sizes, its model, and how each arm compiles that model."""

import copy
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fp8inductor
from fp8inductor.backend import fp8
from fp8inductor.inspection import measure

from ..common.models import LlamaBlock


class Setup(NamedTuple):
    layers: int = 8
    dim: int = 1024
    hidden: int = 2816
    heads: int = 8
    vocabulary: int = 8192
    context: int = 512
    batch: int = 32
    learning_rate: float = 5e-4
    warm_up_steps: int = 80
    trunk_steps: int = 250
    branch_steps: int = 125
    held_out_batches: int = 16

    @property
    def tokens(self) -> int:
        batches = self.held_out_batches + self.trunk_steps + self.branch_steps
        return batches * self.batch * self.context + 1

    def rates(self, arm: str | None) -> list[float]:
        """Return an arm's learning rates, or the trunk's. A warm-up may reach into the branches."""
        steps = self.steps_of(arm) if arm else 0
        decay = [1.0] * self.trunk_steps + [1 - i / steps for i in range(steps)]
        ramp = (min((i + 1) / self.warm_up_steps, 1) * x for i, x in enumerate(decay))
        return [self.learning_rate * x for x in ramp][self.trunk_steps if arm else 0 :]

    def steps_of(self, arm: str) -> int:
        return self.branch_steps * 4 // 5 if arm == SHORT else self.branch_steps


TINY = Setup(2, 128, 256, 2, 384, 32, 4, 3e-3, 2, trunk_steps=4, branch_steps=5, held_out_batches=2)

BASE, SHORT, TORCHAO = "bf16", "bf16-short", "torchao"
_OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "head-backward": {"head": "backward"},
    "everything": {"head": "backward", "fp8_activations": True},
    "head-all": {"head": "all", "fp8_activations": True},
}
FP8_ARMS = (*_OPTIONS, TORCHAO)
_BLOCK_LINEARS = 7


class _Loss(nn.Module):
    def __init__(self, dim: int, vocabulary: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(dim, eps=1e-5)
        self.lm_head = nn.Linear(dim, vocabulary, bias=False)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.lm_head(self.norm(x)).flatten(0, 1).float(), labels)


class Llama(nn.Module):
    """From windows of tokens to their loss, in bf16 with fp32 parameters."""

    def __init__(self, setup: Setup, seed: int = 0) -> None:
        super().__init__()
        torch.manual_seed(seed)
        sizes = (setup.dim, setup.hidden, setup.heads, setup.heads, setup.context)
        with torch.device(measure.device()):
            self.embed = nn.Embedding(setup.vocabulary, setup.dim)
            self.layers = nn.ModuleList(LlamaBlock(*sizes) for _ in range(setup.layers))
            self.loss = _Loss(setup.dim, setup.vocabulary)

    def forward(self, windows: Tensor) -> Tensor:
        with torch.autocast(windows.device.type, torch.bfloat16):
            x = self.embed(windows[:, :-1])
            for layer in self.layers:
                x = layer(x)
            return self.loss(x, windows[:, 1:].flatten().clone())  # the copy is aligned


def random_windows(setup: Setup) -> Tensor:
    shape = (setup.batch, setup.context + 1)
    return torch.randint(setup.vocabulary, shape, device=measure.device())


def compiled(arm: str, plain: Llama, setup: Setup) -> Llama:
    """Return a compiled model with `plain`'s parameters, whose blocks share one graph."""
    model = copy.deepcopy(plain, {id(t): t for t in (*plain.parameters(), *plain.buffers())})
    converted = _convert_with_torchao(model.layers) if arm == TORCHAO else 0
    settings: dict[str, Any] = {"fullgraph": True, "dynamic": False}  # so it never runs eagerly
    if arm in _OPTIONS:
        options = {"policy": "always", "strict": True, **_OPTIONS[arm]}
        settings |= {"backend": fp8, "options": options}
    for region in (*model.layers, model.loss):
        region.compile(**settings)
    with fp8inductor.capture() as reports:
        model(random_windows(setup)).backward()
    model.zero_grad()
    converted += sum(site.converted for report in reports for site in report.sites)
    wanted = _BLOCK_LINEARS * setup.layers + ("head" in _OPTIONS.get(arm, ()))
    if converted != (wanted := wanted if arm in FP8_ARMS else 0):
        raise RuntimeError(f"{arm} has {converted} linears in FP8, and should have {wanted}")
    return model


def _convert_with_torchao(blocks: nn.Module) -> int:
    """Under its default recipe, tensorwise. Returns how many linears it converted."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.float8.float8_linear import Float8Linear

    convert_to_float8_training(blocks, config=Float8LinearConfig(emulate=measure.device() == "cpu"))
    return sum(isinstance(module, Float8Linear) for module in blocks.modules())
