"""Low-rank adapters beside converted linears."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

from fp8inductor.passes import runner
from tests.helpers import Lambda, error, fp8, step
from tools.tracing import trace


class Adapted(nn.Module):
    def __init__(self, inputs, outputs, rank):
        super().__init__()
        self.base = nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
        self.lora_a, self.lora_b = nn.Linear(inputs, rank, False), nn.Linear(rank, outputs, False)

    def forward(self, x):
        return self.base(x) + self.lora_b(self.lora_a(x)) * 1.5


def _mlp(width, hidden, rank):
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    layers = {name: Adapted(*shape, rank) for name, shape in shapes.items()}
    return Lambda(lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x)), **layers)


def test_siblings_share_their_adapters_gemms_and_the_swiglu_is_one_kernel():
    listings = trace(lambda: _mlp(4096, 14336, 16), (4096, 4096), target="h100").listings
    assert_expected_inline(
        "\n\n".join(listings["lower"]),
        """\
%0 = kernel<amax scale>(bf16[4096,4096]) -> e4m3[4096,4096] f32[4096,1]
%1 = kernel<amax*3 scale>(bf16[14336,4096]) -> f32[] f32[1,4096] e4m3[14336,4096] f32[14336,1]
%2 = kernel<amax*3 scale>(bf16[14336,4096]) -> f32[] f32[1,4096] e4m3[14336,4096] f32[14336,1]
%3 = concat(%1.2, %2.2) -> e4m3[28672,4096]
%4 = concat(%1.3, %2.3) -> f32[28672,1]
%5 = mm(bf16[4096,4096], bf16[4096,32]) -> bf16[4096,32]
%6 = mm(%5, bf16[32,28672]) -> bf16[4096,28672]
%7 = scaled_addmm(%6, %0.0, %3, %0.1, %4) -> bf16[4096,28672]
%8 = kernel<amax scale>(bf16[4096,14336], bf16[4096,14336]) -> bf16[4096,14336] e4m3[4096,14336] f32[4096,1]
%9 = kernel<amax*2 scale>(bf16[4096,14336]) -> f32[1,14336] e4m3[4096,14336] f32[4096,1]
%10 = mm(%8.0, bf16[14336,16]) -> bf16[4096,16]
%11 = mm(%10, bf16[16,4096]) -> bf16[4096,4096]
%12 = scaled_addmm(%11, %8.1, %9.1, %8.2, %9.2) -> bf16[4096,4096]

%0 = mm(bf16[4096,4096], bf16[4096,16]) -> bf16[4096,16]
%1 = mm(bf16[4096,4096], bf16[4096,16]) -> bf16[4096,16]
%2 = mm(bf16[16,4096], bf16[4096,14336]) -> bf16[16,14336]
%3 = kernel<amax scale>(bf16[4096,4096]) -> e4m3[4096,4096] f32[4096,1]
%4 = kernel<scale>(bf16[4096,14336], f32[1,14336]) -> e4m3[14336,4096] f32[14336,1]  # MUST_RECOMPUTE
%5 = mm(bf16[4096,16], bf16[16,14336]) -> bf16[4096,14336]
%6 = scaled_addmm(%5, %3.0, %4.0, %3.1, %4.1) -> bf16[4096,14336]
%7 = kernel<amax*2 scale*2>(%6, bf16[4096,14336], bf16[4096,14336], f32[], f32[]) -> bf16[4096,14336] bf16[4096,14336] e4m3[4096,14336] f32[4096,1] e4m3[4096,14336]
%8 = mm(%7.0, bf16[4096,16]) -> bf16[14336,16]
%9 = mm(%7.0, bf16[14336,16]) -> bf16[4096,16]
%10 = mm(%7.1, bf16[4096,16]) -> bf16[14336,16]
%11 = mm(%7.1, bf16[14336,16]) -> bf16[4096,16]
%12 = mm(bf16[32,4096], bf16[4096,4096]) -> bf16[32,4096]
%13 = concat(%7.2, %7.4) -> e4m3[4096,28672]
%14 = kernel<scale>(bf16[14336,4096], f32[1,4096], f32[], f32[], f32[1,4096]) -> e4m3[4096,14336] f32[4096,1]  # MUST_RECOMPUTE
%15 = kernel<scale>(bf16[14336,4096], f32[1,4096], f32[], f32[], f32[1,4096]) -> e4m3[4096,14336]  # MUST_RECOMPUTE
%16 = concat(%14.0, %15.0) -> e4m3[4096,28672]
%17 = emulated_scaled_mm(%13, %16, f32[]) -> bf16[4096,4096]
%18 = addmm(bf16[4096,4096], bf16[4096,32], bf16[32,4096]) -> bf16[4096,4096]""",
    )


@pytest.mark.interpreted(but="cpu-96")
@pytest.mark.parametrize("tokens", [96, 67])
@pytest.mark.usefixtures("uncached")
def test_fused_adapters_give_the_same_numbers(device, tokens):
    model = _mlp(128, 256, 8).to(device, torch.bfloat16)
    x = torch.randn(2, tokens, 128, device=device, dtype=torch.bfloat16)
    exact, grad = step(model, x)
    matches = {}
    with runner.observe_passes(lambda name, n, _: matches.update({name: matches.get(name) or n})):
        actual, _ = step(fp8(model, dynamic=tokens == 67, exclude=["*lora_*"]), x, grad)
    assert all(matches[x] for x in ("merge_adapters", "add_adapters", "write_producers"))
    errors = {name: error(actual[name], exact[name]) for name in exact}
    assert errors["output"] > 0.01 and max(errors.values()) < 0.07, errors


@pytest.mark.interpreted
@pytest.mark.usefixtures("uncached")
def test_an_adapter_is_not_added_before_the_models_own_rounding():
    def rounded(m, x):
        return m.base(x).to(torch.int8).to(x.dtype) + m.lora_b(m.lora_a(x))

    model = Lambda(rounded, **dict(Adapted(64, 64, 4).named_children()))
    x = torch.randn(48, 64) / 10  # the base layer's result is truncated to zero
    with torch.no_grad():
        assert error(fp8(model, exclude=["*lora_*"])(x), model(x)) < 1e-5
