"""Kernels that run inside a GEMM, and gradients that are cast in parts."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8inductor.backend import Compiler
from fp8inductor.core.options import parse
from fp8inductor.passes import runner
from fp8inductor.planning import cost
from tests.helpers import Lambda, assert_close, error, fp8, step

pytestmark = pytest.mark.interpreted

ACTIVATIONS = {
    "swiglu": lambda s, x: F.silu(s.gate(x)) * s.up(x),
    "gelu": lambda s, x: F.gelu(s.gate(x)),
    "chunked": lambda s, x: torch.mul(*s.both(x).chunk(2, -1)),
    "squared-relu": lambda s, x: s.gate(x).relu().square(),
    "checkpointed": lambda s, x: checkpoint(ACTIVATIONS["chunked"], s, x, use_reentrant=False),
}


def mlp(name, device, bias=False):
    one, both = {"gate": 256}, {"both": 512}
    widths = {"gelu": one, "squared-relu": one, "chunked": both, "checkpointed": both}
    layers = {
        layer: nn.Linear(96, width, bias=bias)
        for layer, width in widths.get(name, {"gate": 256, "up": 256}).items()
    }
    activation = ACTIVATIONS[name]
    model = Lambda(lambda s, x: s.down(activation(s, x)), down=nn.Linear(256, 64), **layers)
    return model.to(device, torch.bfloat16)


@pytest.fixture
def matches():
    """How often each pass matched."""
    counts = {}

    def count(name, found, graph):
        counts[name] = counts.get(name, 0) + (found or 0)

    with (
        runner.observe_passes(count),
        torch._inductor.config.patch(fx_graph_cache=False),
    ):
        yield counts


@pytest.fixture
def epilogues_pay(monkeypatch):
    monkeypatch.setattr(cost, "should_fuse_epilogue", lambda *_: True)


@pytest.mark.parametrize("name", ["squared-relu", "checkpointed"])
def test_an_activation_in_an_epilogue_trains(device, name, matches, epilogues_pay):
    model, x = mlp(name, device, bias=name == "gelu"), torch.randn(2, 72, 96, device=device)
    assert_close(model, x.bfloat16(), limit=0.12, recipe="tensorwise", target="h100")
    assert matches["fuse_epilogues"] == 1


@pytest.mark.parametrize("name", ["gelu", "chunked"])
def test_an_amax_epilogue_changes_nothing(device, name, matches, monkeypatch):
    model, x = (
        mlp(name, device, bias=name == "gelu"),
        torch.randn(150, 96, device=device).bfloat16(),
    )
    found = []
    for pays in (False, True):
        torch.compiler.reset()
        monkeypatch.setattr(cost, "should_fuse_epilogue", lambda *_, pays=pays: pays)
        torch.manual_seed(0)
        found.append(step(fp8(model, recipe="tensorwise", target="h100"), x)[0])
        assert matches["fuse_epilogues"] == pays
    assert all(error(found[1][key], value) < 0.01 for key, value in found[0].items())


def test_the_activation_of_experts_in_an_epilogue_trains(device, matches, epilogues_pay):
    def layer(s, x):
        ends = torch.tensor([0, 131, 160], device=device, dtype=torch.int32)
        gate, up = F.grouped_mm(x, s.both.mT, offs=ends).chunk(2, -1)
        return F.grouped_mm(F.silu(gate) * up, s.down.mT, offs=ends)

    model = Lambda(layer, both=torch.randn(3, 256, 96) / 10, down=torch.randn(3, 64, 128) / 10)
    x = torch.randn(160, 96, device=device).bfloat16()
    model.down.requires_grad_(False)  # an epilogue finds no amaxes for each expert's columns
    expected, grad = step(model.to(x), x)
    # Rows this narrow would be cast in one pass, which no tile of a GEMM can do.
    options = parse({"policy": "always", "target": "h100", "fast_accum": True})
    backend = Compiler(*options, without=frozenset({"cast_in_one_pass"}))
    actual, _ = step(torch.compile(model, backend=backend), x, grad)
    assert all(0.01 < error(actual[name], expected[name]) < 0.1 for name in expected)
    assert matches["fuse_epilogues"] == 1


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])
def test_a_chunked_projections_gradient_is_cast_in_parts(device, recipe, matches):
    x = torch.randn(3, 37, 96, device=device).bfloat16()
    assert_close(mlp("chunked", device), x, limit=0.1, recipe=recipe, dynamic=recipe == "rowwise")
    assert matches["split_gradients"] == 2
