"""A recipe with another block shape is one entry of `RECIPES`, and no pass knows of it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fp8inductor.core.formats import E4M3, Format
from fp8inductor.core.recipes import RECIPES, Recipe, formats
from tests.helpers import Lambda, assert_close, error, fp8
from tests.interpreter import inductor_launches_triton

SHAPES = {"1x32": ((1, 32), (1, 32)), "1x64 and 32x64": ((1, 64), (32, 64))}


@pytest.fixture(params=SHAPES)
def length(request, monkeypatch):
    """Adds the recipe "new", and returns the length of its blocks."""
    rows, weights = (Format(E4M3, block) for block in SHAPES[request.param])
    recipe = Recipe("new", formats(rows, weights, rows), wire=RECIPES["rowwise"].wire)
    monkeypatch.setitem(RECIPES, "new", recipe)
    return rows.block[1]


@pytest.mark.interpreted
def test_it_trains_a_gated_mlp(length):
    sizes = {"gate": (72, 200), "up": (72, 200), "down": (200, 40)}
    layers = {name: nn.Linear(*size) for name, size in sizes.items()}
    model = Lambda(lambda s, x: s.down(F.silu(s.gate(x)) * s.up(x)), **layers)
    assert_close(model, torch.randn(3, 50, 72), limit=0.08, recipe="new")


def test_its_generated_kernels_confine_an_outlier_to_its_block(length):
    model, x = nn.Linear(128, 32, bias=False), torch.randn(16, 128)
    model.weight.data[:, :length] = 0
    x[:, 0] = 1e8
    with torch.no_grad(), inductor_launches_triton() as launched:
        assert 0.01 < error(fp8(model, recipe="new")(x), model(x)) < 0.05
    assert launched


def test_a_block_that_fits_no_tile_is_refused():
    with pytest.raises(ValueError, match="powers of two"):
        Format(E4M3, (1, 48))
