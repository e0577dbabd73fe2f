"""What `mxfp8` adds to the cases that every recipe passes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import fp8inductor
from tests.helpers import Lambda, assert_close, error, errors, fp8, our_warnings, step
from tools.tracing import trace

pytestmark = pytest.mark.interpreted


def mxfp8(model, **options):
    return fp8(model, recipe="mxfp8", **options)


def swiglu(run=lambda function, x: function(x)):
    sizes = {"gate": (136, 200), "up": (136, 200), "down": (200, 72)}
    layers = {name: nn.Linear(*size) for name, size in sizes.items()}
    return Lambda(lambda s, x: run(lambda t: s.down(F.silu(s.gate(t)) * s.up(t)), x), **layers)


@pytest.mark.parametrize("sizes", [(512, 384), (300, 130)])
def test_27_decibels(device, sizes):
    model = nn.Linear(*sizes, bias=False).to(device).bfloat16()
    x = torch.randn(700, sizes[0], device=device).bfloat16()
    assert all(0.01 < e < 10 ** (-27 / 20) for e in errors(model, mxfp8(model), x).values())


def test_an_outlier_spoils_only_its_32_neighbours(device):
    """Their channels have no weight, so the result shows what became of the others."""
    model, x = nn.Linear(128, 64, bias=False).to(device), torch.randn(64, 128, device=device)
    model.weight.data[:, :32] = 0
    x[:, 0] = 1e7
    assert 0.01 < error(mxfp8(model)(x), model(x)) < 0.05


def test_dynamic_token_counts_cross_the_edges_of_blocks(device):
    model = swiglu().to(device)
    compiled = mxfp8(model, dynamic=True)
    counters.clear()
    for tokens in (17, 32, 33, 128, 129, 300):
        assert_close(model, torch.randn(tokens, 136, device=device), compiled=compiled, limit=0.08)
    assert counters["stats"]["unique_graphs"] <= 2


def test_a_data_dependent_token_count():
    model = Lambda(lambda s, x: s.a(x[x[:, 0] > 0]), a=nn.Linear(136, 200))
    x = torch.randn(400, 136)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = mxfp8(model)
        assert_close(model, x, compiled=compiled)
        assert not step(compiled, -x.abs())[0]["a.weight"].any()


def test_checkpointing_changes_no_number():
    plain = swiglu()
    again = swiglu(lambda function, x: checkpoint(function, x, use_reentrant=False))
    again.load_state_dict(plain.state_dict())
    x = torch.randn(150, 136)
    expected, grad = step(mxfp8(plain), x)
    actual, _ = step(mxfp8(again), x, grad)
    assert all(error(actual[name], expected[name]) < 1e-5 for name in expected)
    assert error(actual["output"], plain(x)) > 0.01


def test_joined_operands_keep_the_scales_of_their_parts(device):
    """Siblings, and the gradient of a result in chunks, are joined along both axes."""

    def forward(s, x):
        first, second = s.fused(x).chunk(2, -1)
        return torch.cat([s.a(first), s.b(first), second.sin()], -1)

    layers = {"fused": nn.Linear(200, 512), "a": nn.Linear(256, 128), "b": nn.Linear(256, 256)}
    layers["a"].weight.data *= 8
    model = Lambda(forward, **layers).to(device)
    assert_close(model, torch.randn(150, 200, device=device), limit=0.08, recipe="mxfp8")


def test_one_kernel_computes_a_producer_and_writes_both_layouts_with_their_scales():
    kernels = trace(swiglu, (150, 136), policy="always", recipe="mxfp8").kernels()
    assert all(program.is_mx for program, _ in kernels)
    assert any(
        any(value.op == "sigmoid" for value in program.values) and len(program.blocked) == 2
        for program, _ in kernels
    )


def test_a_gpu_without_the_gemm_gets_a_warning():
    model, x = nn.Linear(64, 64), torch.randn(8, 64)
    with our_warnings() as said:
        y = mxfp8(model, target="h100")(x)
    assert error(y, model(x)) < 1e-5
    (message,) = said
    assert "'mxfp8' needs a Blackwell GPU" in message


def test_export_refuses_it_by_name(tmp_path):
    with pytest.raises(ValueError, match="'mxfp8'"):
        fp8inductor.export(swiglu(), tmp_path / "out", {"recipe": "mxfp8"})
    assert not (tmp_path / "out").exists()
