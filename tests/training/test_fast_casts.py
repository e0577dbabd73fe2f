"""Scales from bounds, derived layouts and GEMM epilogues."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8inductor.passes import runner
from fp8inductor.planning import cost
from tests.helpers import Lambda, assert_close, error, fp8, step

pytestmark = pytest.mark.interpreted

ACTIVATIONS = {
    "swiglu": lambda s, x: F.silu(s.gate(x)) * s.up(x),
    "gelu": lambda s, x: F.gelu(s.gate(x)),
    "chunked": lambda s, x: torch.mul(*s.both(x).chunk(2, -1)),
    "squared-relu": lambda s, x: s.gate(x).relu().square(),
    "checkpointed": lambda s, x: checkpoint(ACTIVATIONS["swiglu"], s, x, use_reentrant=False),
}


def mlp(name, device, bias=False, activation=None):
    widths = {"gelu": {"gate": 256}, "squared-relu": {"gate": 256}, "chunked": {"both": 512}}
    layers = {
        layer: nn.Linear(96, width, bias=bias)
        for layer, width in widths.get(name, {"gate": 256, "up": 256}).items()
    }
    activation = activation or ACTIVATIONS[name]
    model = Lambda(lambda s, x: s.down(activation(s, x)), down=nn.Linear(256, 64), **layers)
    return model.to(device, torch.bfloat16)


@pytest.fixture
def matches():
    """How often each pass matched."""
    counts = {}

    def count(name, found, graph):
        counts[name] = counts.get(name, 0) + (found or 0)

    with (
        runner.observing(count),
        torch._inductor.config.patch(fx_graph_cache=False),
    ):
        yield counts


@pytest.fixture
def epilogues_pay(monkeypatch):
    monkeypatch.setattr(cost, "epilogue_pays", lambda *_: True)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_bounded_activations_train(device, name, matches, epilogues_pay):
    model, x = mlp(name, device, bias=name == "gelu"), torch.randn(2, 72, 96, device=device)
    assert_close(model, x.bfloat16(), limit=0.1, fast_casts=True, target="h100")
    assert matches["bound_scales"] == 1 and matches["derive_layouts"] >= 1
    assert matches["fuse_epilogues"] == 1  # not in backward, where it would read a third matrix


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_a_bound_holds_where_it_is_tightest(device, size):
    """A token that is parallel to the longest rows of both weights attains the bound."""
    model = mlp("swiglu", device, activation=lambda s, x: s.gate(x) * s.up(x))
    direction = torch.full((96,), 1.07, device=device).bfloat16()  # which FP8 rounds up
    with torch.no_grad():
        model.gate.weight[3] = model.up.weight[3] = direction
        model.down.bias.zero_()
        x = direction * torch.linspace(1, 2, 64, device=device)[:, None].bfloat16() * size
        bounded, exact = (fp8(model, fast_casts=on)(x) for on in (True, False))
    assert error(bounded, exact) < 0.01


def test_an_activation_that_is_first_used_transposed(matches):
    def forward(s, x):
        h = F.silu(s.a(x))
        return (h.t() @ s.w).sum(1) + s.c(F.gelu(s.b(x))) + s.d(h)

    model = Lambda(
        forward, w=torch.randn(48, 64) / 8, **{x: nn.Linear(64, 64, bias=False) for x in "abcd"}
    )
    assert_close(model, torch.randn(48, 64), limit=0.1, fast_casts=True)
    assert matches["bound_scales"] == 2


def test_a_token_does_not_depend_on_the_others(device):
    compiled = fp8(mlp("swiglu", device), fast_casts=True)
    x = torch.randn(48, 96, device=device).bfloat16()
    others = torch.cat([x[:1], x[1:] * 1e6])
    others[-1] = torch.nan
    with torch.no_grad():
        result = compiled(others)
        assert torch.equal(compiled(x)[0], result[0]) and result[-1].isnan().all()


@pytest.mark.parametrize(
    "activation",
    [
        lambda s, x: s.gate(x).exp() * s.up(x),
        lambda s, x: s.gate(x) / s.up(x),
        lambda s, x: s.gate(x) * s.up(x)[:1],
        lambda s, x: s.gate(x).t() * s.up(x),
        lambda s, x: (s.gate(x) * s.up(x)).square(),
    ],
    ids=["exp", "quotient", "broadcast-token", "transposed", "too-loose"],
)
def test_what_cannot_be_bounded_keeps_its_amax(activation, matches):
    with torch.no_grad():
        fp8(mlp("swiglu", "cpu", activation=activation), fast_casts=True)(
            torch.randn(256, 96).bfloat16()
        )
    assert matches["bound_scales"] == 0


@pytest.mark.parametrize("name", ["gelu", "chunked"])
def test_an_amax_epilogue_changes_nothing(device, name, matches, monkeypatch):
    model, x = (
        mlp(name, device, bias=name == "gelu"),
        torch.randn(150, 96, device=device).bfloat16(),
    )
    found = []
    for pays in (False, True):
        torch.compiler.reset()
        monkeypatch.setattr(cost, "epilogue_pays", lambda *_, pays=pays: pays)
        torch.manual_seed(0)
        found.append(step(fp8(model, recipe="tensorwise", target="h100"), x)[0])
        assert matches["fuse_epilogues"] == pays
    assert all(error(found[1][key], value) < 0.01 for key, value in found[0].items())


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])
def test_a_chunked_projections_gradient_is_cast_in_parts(device, recipe, matches):
    x = torch.randn(3, 37, 96, device=device).bfloat16()
    assert_close(mlp("chunked", device), x, limit=0.1, recipe=recipe, dynamic=recipe == "rowwise")
    assert matches["split_gradients"] == 2
