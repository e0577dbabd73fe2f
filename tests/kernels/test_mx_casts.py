"""An MXFP8 cast equals torch's reference bit for bit: its values, its scales and their order."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.common_quantized import to_blocked, to_mxfp

from fp8inductor.core.recipes import RECIPES
from fp8inductor.kernels import casts
from fp8inductor.kernels.program import Builder
from tests.kernels.compare import assert_same_bits, kernel_and_reference

MX = RECIPES["mxfp8"].weight_format


def torch_cast(x):
    padded = F.pad(x.cpu(), (0, -x.shape[1] % 128, 0, -x.shape[0] % 128)).contiguous()
    scales, data = to_mxfp(padded, 32, "mxfp8")
    return data, to_blocked(scales.view(torch.uint8))


def cast(x, transposes):
    """Return (kernel, reference) pairs of data and scales for each layout, from one kernel."""
    builder = Builder(x.shape)
    programs = [casts.quantize(x.shape, MX, transpose, True) for transpose in transposes]
    outputs = [output for program in programs for output in builder.replay(program, ["x"])]
    program = builder.finish(outputs)[0]
    return kernel_and_reference(program if x.is_contiguous() else program.transposed(), [x])


def check(x, transposes=(False, True)):
    expected = [part for transpose in transposes for part in torch_cast(x.t() if transpose else x)]
    for pair, wanted in zip(cast(x, transposes), expected, strict=True):
        for actual in pair:
            assert_same_bits(actual.cpu().flatten(), wanted.flatten())


def wide_range_randn(shape, device):
    return torch.randn(shape, device=device) * 10 ** (3 * torch.randn(shape, device=device))


@pytest.mark.parametrize("shape", [(1, 1), (32, 300), (257, 32), (128, 256)])
def test_both_layouts(device, shape):
    check(wide_range_randn(shape, device).bfloat16())


@pytest.mark.parametrize("transpose", [False, True])
def test_one_layout_of_either_order_in_memory(device, transpose):
    x = wide_range_randn((130, 200), device)
    check(x, [transpose])
    check(x.t(), [transpose])


def test_every_finite_bf16_value(device):
    """Sorted, so that the scales run through their range: zeros, subnormals and ties."""
    x = torch.arange(-(2**15), 2**15, device=device).short().view(torch.bfloat16).view(256, 256)
    check(x.nan_to_num(0, 0, 0))


@pytest.mark.gpu
def test_large_matrix():
    check(wide_range_randn((1031, 4096), "cuda").bfloat16())


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_non_finite_value_makes_the_scale_of_its_block_nan(device, value):
    """torch gives an infinity the largest finite scale, which can hide an overflow."""
    x = torch.randn(4, 128, device=device)
    x[2, 70] = value
    _, scales = cast(x, [False])
    for found in scales:
        assert found.flatten().eq(255).nonzero().tolist() == [[2 * 16 + 70 // 32]]
