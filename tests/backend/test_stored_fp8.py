"""Weights that are stored in e4m3, and widened in `forward`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fp8inductor.core.formats import E4M3
from fp8inductor.passes import runner
from fp8inductor.passes.ir.nodes import Quantize
from tests.helpers import Lambda, error, fp8, logged_sites, step


def _by_autocast(self, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return F.linear(x, self.w)


FORMS = {
    "to": lambda s, x: F.linear(x, s.w.to(x.dtype)),
    "autocast": _by_autocast,
    "one scale": lambda s, x: F.linear(x, s.one.to(x.dtype) * s.w.to(x.dtype)),
    "by row": lambda s, x: F.linear(x, (s.w.float() * s.rows).to(x.dtype)),
}


def stored(form, size=(96, 64), device="cpu"):
    model = Lambda(FORMS[form])
    model.w = nn.Parameter(torch.randn(size, device=device).to(E4M3), requires_grad=False)
    model.register_buffer("one", torch.full((1,), 0.3, device=device))
    model.register_buffer("rows", torch.rand(size[0], 1, device=device) + 0.1)
    return model


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("form", "recipe"),
    [*((form, "rowwise") for form in FORMS), ("to", "tensorwise"), ("one scale", "tensorwise")],
)
def test_the_forward_gemm_takes_it_as_it_is(device, form, recipe):
    model, casts = stored(form, device=device), []

    def observe(name, matches, graph):
        if name == "reuse_fp8":
            casts.extend((x.role.value, x.operand.value) for x in Quantize.all(graph))

    x = torch.randint(-2, 3, (32, 64), device=device).bfloat16()  # exact in FP8
    with runner.observe_passes(observe), torch._inductor.config.patch(force_disable_caches=True):
        actual, grad = step(fp8(model, recipe=recipe), x)
    expected, _ = step(model, x, grad)
    assert ("forward", "input") in casts and ("forward", "weight") not in casts
    assert error(actual["output"], expected["output"]) < 0.005
    assert error(actual["input"], expected["input"]) < 0.07


@pytest.mark.interpreted
def test_a_weight_that_must_be_padded_is_not_rounded_again(device):
    model = stored("to", (96, 72), device)
    x = torch.randint(-2, 3, (32, 72), device=device).bfloat16()  # exact in FP8
    with torch.no_grad():
        assert error(fp8(model, strict=True)(x), model(x)) < 0.005


def test_auto_converts_it_for_a_few_tokens(no_inductor):
    with logged_sites() as sites:
        compiled = fp8(
            stored("to", (4096, 4096)), policy="auto", target="h100", mode="reduce-overhead"
        )
        compiled(torch.randn(16, 4096).bfloat16())
    assert sites["w"][0], sites
