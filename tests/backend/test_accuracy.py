"""Errors against fp32, next to torchao's under the same recipe."""

import copy
import dataclasses
import random

import pytest
import torch
from torch import nn

from bench.common.models import LlamaBlock, VitBlock
from tests.backend.test_cases import LAYOUTS
from tests.helpers import RECIPE_NAMES, assert_close, error, fp8, step


def _with_torchao(model, recipe, device):
    float8 = pytest.importorskip("torchao.float8")
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    config = dataclasses.replace(config, emulate=device == "cpu")
    return float8.convert_to_float8_training(copy.deepcopy(model), config=config)


def _assert_as_accurate_as_torchao(model, x, grad, recipe):
    exact, _ = step(copy.deepcopy(model).float(), x.float(), grad)
    theirs, _ = step(_with_torchao(model, recipe, x.device.type), x, grad)
    ours, _ = step(fp8(model, recipe=recipe), x, grad)
    assert error(ours["output"], exact["output"]) > 0.25 * error(theirs["output"], exact["output"])
    # Softmax ignores a bias on the keys, so that gradient is nothing but rounding.
    for name in exact.keys() - {"k_proj.bias"}:
        ratio = error(ours[name], exact[name]) / error(theirs[name], exact[name])
        assert ratio <= 1.1, (name, ratio)


def _data(shape, device, outliers):
    x = torch.randn(shape, device=device)
    if outliers:
        x[..., ::37] *= 50
        x[..., ::29, :] *= 30
    return x.bfloat16()


@pytest.mark.parametrize("outliers", [False, True])
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "rowwise_with_gw_hp"])
@pytest.mark.interpreted
def test_linear(device, recipe, outliers):
    model = nn.Sequential(nn.Linear(512, 384, bias=False)).to(device).bfloat16()
    x, grad = (_data((1024, width), device, outliers) for width in (512, 384))
    _assert_as_accurate_as_torchao(model, x, grad, recipe)


@pytest.mark.parametrize("outliers", [False, True])
@pytest.mark.parametrize(
    "build",
    [lambda: LlamaBlock(512, 1024, 8, 2, 256), lambda: VitBlock(512, 1024, 8)],
    ids=["llama", "vit"],
)
@pytest.mark.interpreted
def test_block(device, build, outliers):
    x, grad = (_data((4, 256, 512), device, outliers) for _ in range(2))
    _assert_as_accurate_as_torchao(build().to(x), x, grad, "rowwise")


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.interpreted
def test_random_shapes_strides_dtypes_and_magnitudes(device, seed):
    pick = random.Random(seed)
    tokens, k, n = (pick.randint(24, 300) for _ in range(3))
    dtype = pick.choice([torch.bfloat16, torch.float16, torch.float32])
    decades = 1.5 if dtype == torch.float16 else 9

    def tensor(rows, cols):
        layout = LAYOUTS[pick.choice(["transposed", "sliced", "offset"])]
        x = layout(rows, cols, device=device, dtype=dtype)
        return x.mul_(10 ** pick.uniform(-decades, decades))

    model = nn.Linear(k, n, bias=False)
    model.weight = nn.Parameter(tensor(n, k))
    assert_close(model, tensor(tokens, k), tensor(tokens, n), recipe=pick.choice(RECIPE_NAMES))


@pytest.mark.parametrize("recipe", ["rowwise", "rowwise_with_gw_hp"])
@pytest.mark.interpreted
def test_the_forward_gemm_keeps_the_value_that_dominates_a_row(device, recipe):
    """Under powers of two, either operand alone would put the output some 2.5% off."""
    model, x = nn.Linear(64, 128, bias=False).to(device), torch.randn(96, 64, device=device)
    for operand in (model.weight.data, x):
        operand[:, 0] = 100 * (1 + torch.rand(len(operand), device=device))
    assert error(fp8(model, recipe=recipe, strict=True)(x), model(x)) < 0.005


def test_quiet_channels_keep_their_weight_gradient(device):
    """Adam rescales each element, so these rows matter however small they are."""
    model = nn.Linear(64, 128, bias=False).to(device)
    x, grad = torch.randn(96, 64, device=device), torch.randn(96, 128, device=device)
    grad[:, ::2] *= 1e-6
    weight_grad = step(fp8(model), x, grad)[0]["weight"]
    assert error(weight_grad[::2], grad[:, ::2].t() @ x) < 0.05
