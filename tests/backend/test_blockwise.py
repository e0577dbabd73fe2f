"""What `blockwise` adds to the cases that every recipe passes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

from bench.blocks.steps import saved_bytes
from bench.common.models import LlamaBlock
from fp8inductor.backend import Compiler
from fp8inductor.core.options import parse
from tests.helpers import Lambda, assert_close, error, errors, fp8, our_warnings, step

pytestmark = pytest.mark.interpreted


def blockwise(model, **options):
    return fp8(model, recipe="blockwise", **options)


@pytest.mark.parametrize("sizes", [(512, 384), (300, 130)])
def test_28_decibels(device, sizes):
    model = nn.Linear(*sizes, bias=False).to(device).bfloat16()
    x = torch.randn(700, sizes[0], device=device).bfloat16()
    assert all(0.01 < e < 10 ** (-28 / 20) for e in errors(model, blockwise(model), x).values())


def test_an_outlier_spoils_only_its_block(device):
    """Its channel has no weight, so the result shows what became of the others."""
    model = nn.Linear(1024, 64, bias=False).to(device)
    model.weight.data[:, :128] = 0
    x = torch.randn(64, 1024, device=device)
    x[:, 0] = 1e7
    assert error(blockwise(model)(x), model(x)) < 0.05
    assert error(fp8(model, recipe="rowwise")(x), model(x)) > 0.5


def test_dynamic_token_counts_cross_the_edges_of_blocks(device):
    model = nn.Linear(200, 136).to(device)
    compiled = blockwise(model, dynamic=True)
    counters.clear()
    for tokens in (17, 127, 128, 129, 256, 300):
        assert_close(model, torch.randn(tokens, 200, device=device), compiled=compiled)
    assert counters["stats"]["unique_graphs"] <= 2


@pytest.mark.parametrize(
    "form",
    [lambda s, x: s.w @ x.mT, lambda s, x: torch.einsum("btk,nk->btn", x, s.w)],
    ids=["weight-first", "einsum"],
)
def test_other_forms(device, form):
    model = Lambda(form, w=torch.randn(200, 512)).to(device)
    assert_close(model, torch.randn(3, 50, 512, device=device), recipe="blockwise")


def test_a_data_dependent_token_count(device):
    model = Lambda(lambda s, x: s.a(x[x[:, 0] > 0]), a=nn.Linear(136, 200)).to(device)
    x = torch.randn(400, 136, device=device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = blockwise(model)
        assert_close(model, x, compiled=compiled)
        assert not step(compiled, -x.abs())[0]["a.weight"].any()


def test_merged_siblings_keep_their_own_scales(device):
    sizes = {"a": 200, "b": 384, "c": 72}
    layers = {name: nn.Linear(512, size) for name, size in sizes.items()}
    for factor, layer in zip((1e-6, 1, 1e6), layers.values(), strict=True):
        layer.weight.data *= factor
    model = Lambda(lambda s, x: torch.cat([s.a(x), s.b(x), s.c(x)], -1), **layers).to(device)
    x = torch.randn(150, 512, device=device)

    def run(grad=None, without=()):
        torch.compiler.reset()
        compiler = Compiler(
            *parse({"recipe": "blockwise", "policy": "always"}), without=frozenset(without)
        )
        compiled = torch.compile(model, backend=compiler)
        results, grad = step(compiled, x, grad)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            step(compiled, x, grad)
        return (
            results,
            grad,
            [e.name for e in profile.events()].count("fp8inductor::block_scaled_mm"),
        )

    merged, grad, few = run()
    merges = [f"merge_{role}_gemms" for role in ("forward", "grad_input", "grad_weight")]
    apart, _, many = run(grad, without=merges)
    assert few < many == 9
    for name in merged:
        parts = (
            x[name].split([*sizes.values()], -1) if name == "output" else [x[name]]
            for x in (merged, apart)
        )
        assert all(error(a, b) < 2e-3 for a, b in zip(*parts, strict=True)), name


def test_it_saves_no_more_than_rowwise(device):
    block, x = LlamaBlock(128, 256, 4, 2, 64).to(device), torch.randn(4, 64, 128, device=device)
    ours, theirs = (
        saved_bytes(fp8(block, recipe=recipe), x.requires_grad_())
        for recipe in ("blockwise", "rowwise")
    )
    assert ours <= 1.05 * theirs


def test_a_gpu_without_the_gemm_gets_a_warning():
    model, x = nn.Linear(64, 64), torch.randn(8, 64)
    with our_warnings() as said:
        y = fp8(model, recipe="blockwise", target="b200", policy="always")(x)
    assert error(y, F.linear(x, model.weight, model.bias)) < 1e-5
    (message,) = said
    assert "CUDA 12.9" in message
