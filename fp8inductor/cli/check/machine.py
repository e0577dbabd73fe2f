"""Check one device: each recipe against eager, and the speedup against the cost model's."""

import statistics
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core import devices
from ...inspection import measure
from ...inspection.explain import explain
from . import compare

_CASES = (
    (torch.bfloat16, (2, 256, 256), 1024),
    (torch.bfloat16, (3, 111, 200), 523),
    (torch.float16, (3, 111, 200), 523),
    (torch.float32, (3, 111, 200), 523),
)
"""Each case's dtype, input shape and hidden width."""
_GROUP_SIZES = [300, 0, 1, 77, 128, 0, 519]
_LARGE = (16384, 4096, 14336)  # tokens, width, hidden width


class _AllCases(nn.ModuleList):
    """Run all cases in one graph, so that Inductor compiles their kernels in parallel."""

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [model(x) for model, x in zip(self, inputs, strict=True)]


def accuracy(recipe: str, device: torch.device) -> str:
    models, inputs, grads = _AllCases(), [], []
    for dtype, shape, hidden in _CASES:
        model = nn.Sequential(nn.LayerNorm(shape[-1]), *compare.mlp(shape[-1], hidden))
        models.append(model.to(device, dtype))
        inputs.append(torch.randn(shape).to(device, dtype).requires_grad_())
        grads.append(torch.randn(shape).to(device, dtype))
    expected = list(map(compare.fp32_reference, models, inputs, grads))
    compiled = torch.compile(models, backend="fp8", fullgraph=True, options=compare.options(recipe))
    outputs = compiled(inputs)
    torch.autograd.backward(outputs, grads)
    errors = [
        compare.worst_error(compare.results(model, x, y), exact, f"{x.dtype}, {tuple(x.shape)}")
        for model, x, y, exact in zip(models, inputs, outputs, expected, strict=True)
    ]
    return f"within {max(errors):.1%} of eager, in bf16, fp16 and fp32"


class _Experts(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        count = len(_GROUP_SIZES)
        self.up = nn.Parameter(torch.randn(count, hidden, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(count, width, hidden) / hidden**0.5)
        self.register_buffer("offs", torch.tensor(_GROUP_SIZES).cumsum(0).int())

    def _linear(self, x: Tensor, weights: Tensor) -> Tensor:
        if x.dtype == torch.bfloat16:
            return F.grouped_mm(x, weights.mT, offs=self.get_buffer("offs"))
        return torch.cat(list(map(F.linear, x.split(_GROUP_SIZES), weights)))

    def forward(self, x: Tensor) -> Tensor:
        return self._linear(F.gelu(self._linear(x, self.up)), self.down)


def experts(recipe: str, device: torch.device) -> str:
    """Compare grouped GEMMs with a loop over the experts in fp32."""
    model = _Experts(width=208, hidden=336).to(device, torch.bfloat16)
    x, grad = torch.randn(2, sum(_GROUP_SIZES), 208).to(device, torch.bfloat16)
    expected = compare.fp32_reference(model, x, grad)
    compiled = torch.compile(model, backend="fp8", fullgraph=True, options=compare.options(recipe))
    error = compare.worst_error(compare.step(model, compiled, x, grad), expected, "grouped GEMMs")
    return f"within {error:.1%} of eager, with empty and uneven groups"


def speed(recipe: str, device: torch.device) -> str:
    """Time an MLP. Only wrong numerics fail: the GPU may be busy, or its rates only estimates."""
    tokens, width, hidden = _LARGE
    with device:
        model = compare.mlp(width, hidden, bias=False).bfloat16()
        x, grad = torch.randn(2, tokens, width, dtype=torch.bfloat16)
    gpu = devices.planning_target(device, None) or devices.TARGETS["h100"]
    predicted = _predict_speedup(model, x, recipe, gpu)
    runs = {
        "bf16": torch.compile(model, fullgraph=True),
        "fp8": torch.compile(model, backend="fp8", fullgraph=True, options=compare.options(recipe)),
    }

    def step(name: str) -> dict[str, Tensor]:
        model.zero_grad()
        return compare.step(model, runs[name], x, grad)

    compare.worst_error(
        step("fp8"), {k: v.float() for k, v in step("bf16").items()}, "against bf16"
    )
    ms = measure.interleaved_ms({name: partial(step, name) for name in runs}, rounds=5, repeats=5)
    return (
        f"{ms['fp8']:.1f} ms, {ms['bf16'] / ms['fp8']:.2f}x bf16's speed; "
        f"predicted {predicted:.2f}x on {gpu.name}"
    )


def _predict_speedup(model: nn.Module, x: Tensor, recipe: str, gpu: devices.Gpu) -> float:
    planning = {"policy": "auto", "include": [], "strict": False, "target": gpu.name}
    report = explain(model, x.detach().requires_grad_(), options=compare.options(recipe) | planning)
    return statistics.harmonic_mean(site.speedup or 1 for site in report.sites)  # equal FLOPs
