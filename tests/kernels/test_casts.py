"""A plain amax or cast equals its reference bit for bit, which does what the recipes say."""

import itertools
import random

import pytest
import torch

from fp8inductor.core.formats import ALL, E4M3, E5M2, Format
from fp8inductor.kernels import casts, reference
from fp8inductor.kernels.tiling import Tiling
from tests.backend.test_cases import LAYOUTS
from tests.kernels.compare import assert_same_bits, kernel_and_reference

FORMATS = {
    "rowwise": Format(E4M3, (1, ALL)),
    "rowwise-padded": Format(E4M3, (1, ALL), row_alignment=128),
    "rowwise-forward": Format(E4M3, (1, ALL), power_of_two=False),
    "tensorwise": Format(E4M3, (ALL, ALL), power_of_two=False),
    "tensorwise-gradient": Format(E5M2, (ALL, ALL), power_of_two=False),
}
BLOCKS = [Format(E4M3, (1, 128), transposed_scales=True), Format(E4M3, (128, 128))]


def _check(x, format_name, tiles=None):
    amaxes = []
    for actual, expected in kernel_and_reference(casts.amax(x.shape), [x], tiles):
        assert_same_bits(actual, expected)
        amaxes.append(expected)
    to = FORMATS[format_name]
    for transpose in (False, True):
        program = casts.quantize(x.shape, to, transpose, pad_rows=transpose)
        amax = amaxes[transpose if to.per_row else 2]
        for actual, expected in kernel_and_reference(program, [x, amax], tiles):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (13, 72), (257, 1), (256, 512), (197, 523)])
def test_ragged_edges(device, shape, format_name):
    _check(torch.randn(shape, device=device).bfloat16(), format_name)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_strides_dtypes_magnitudes_and_tilings(device, seed):
    pick = random.Random(seed)
    dtype = pick.choice([torch.bfloat16, torch.float16, torch.float32])
    shape = (pick.randint(2, 200), pick.randint(2, 200))
    x = pick.choice(list(LAYOUTS.values()))(*shape, device=device, dtype=dtype)
    decades = 4 if dtype == torch.float16 else 36
    stored = x[:1] if x.stride(0) == 0 else x
    stored *= 10 ** (decades * (2 * torch.rand(len(stored), 1, device=device) - 1))
    tiles = Tiling(pick.choice([8, 32]), pick.choice([16, 64, 256]), pick.choice([0, 1, 3]))
    _check(x, pick.choice(list(FORMATS)), tiles)


@pytest.mark.parametrize("tiles", [None, Tiling(8, 64, 3)], ids=["chosen", "few-blocks"])
@pytest.mark.parametrize("sizes", [[0, 5, 44, 15], [130, 0, 1, 64, 9], [0, 0], [7]], ids=str)
def test_each_row_group_has_its_own_column_scales(device, sizes, tiles):
    offs, rows = torch.tensor(sizes, device=device).cumsum(0).int(), sum(sizes) + 3
    ids = torch.bucketize(torch.arange(rows).to(offs), offs, right=True).clamp_max(len(offs) - 1)
    x = (torch.randn(rows, 200, device=device) * 1e-6 ** ids[:, None]).bfloat16()
    x[sum(sizes) :] = torch.nan
    by_row, by_group, _ = kernel_and_reference(casts.amax(x.shape, len(offs)), [x, offs], tiles)
    assert_same_bits(*by_row)
    assert_same_bits(*by_group)
    for amax, part in zip(by_group[0], x[:-3].split(sizes), strict=True):
        assert torch.equal(amax, torch.nn.functional.pad(part.float().abs(), (0, 0, 0, 1)).amax(0))
    to = FORMATS["rowwise"]
    inverse, scale = kernel_and_reference(casts.group_scales(by_group[0].shape, to), by_group[:1])
    assert_same_bits(*scale)
    assert torch.equal(*inverse) and (inverse[0] * scale[0][..., 0] == 1).all()
    cast = casts.quantize_groups(x.shape, to, len(offs))
    assert_same_bits(*next(kernel_and_reference(cast, [x, ids.int(), inverse[0]])))


@pytest.mark.parametrize("shape", [(5, 43, 72), (2, 256, 300), (9, 1, 16)], ids=str)
def test_each_matrix_of_a_stack_has_its_own_column_amaxes(device, shape):
    stack = torch.randn(shape, device=device).bfloat16()
    x = stack.flatten(0, 1)
    pairs = list(kernel_and_reference(casts.amax(x.shape, stack=len(stack)), [x]))
    for pair in pairs:
        assert_same_bits(*pair)
    assert torch.equal(pairs[1][0], stack.float().abs().amax(1))


@pytest.mark.parametrize("format_name", FORMATS)
def test_every_bf16_value(device, format_name):
    """Sorted, so that each row has a scale of its own: subnormals, ties, infinities and NaNs."""
    x = torch.arange(-(2**15), 2**15, device=device).short().view(torch.bfloat16).view(-1, 64)
    _check(x, format_name)
    _check(x.nan_to_num(0, 0, 0).clamp(-448, 448), format_name)


@pytest.mark.gpu
@pytest.mark.parametrize("format_name", FORMATS)
def test_large_matrix(format_name):
    _check(torch.randn(4099, 14336, device="cuda").bfloat16(), format_name)


@pytest.mark.parametrize("shape", [(1, 1), (13, 300), (257, 72), (128, 256)])
def test_blocks(device, shape):
    x = torch.randn(shape, device=device) * torch.logspace(-9, 9, shape[1], device=device)
    x[0, -1] = torch.nan if shape[0] == 13 else 0
    others = [Format(E4M3, (1, 32)), Format(E5M2, (16, 64), False, True)] * (shape[0] == 257)
    for transpose, to in itertools.product((False, True), BLOCKS + others):
        program = casts.quantize(shape, to, transpose, True)
        for layout in (program, program.transposed()):
            for actual, expected in kernel_and_reference(layout, [x.bfloat16()]):
                assert_same_bits(actual, expected)


@pytest.mark.parametrize("squares", [False, True])
def test_each_block_of_the_reference_has_a_scale_of_its_own(squares):
    x = torch.randn(200, 300) * torch.logspace(-20, 20, 300)
    data, scales = reference.run(casts.quantize(x.shape, BLOCKS[squares], False, True), [x])
    assert data.shape == (256, 384)
    assert not data.float()[200:].any() and not data.float()[:, 300:].any()
    height = 128 if squares else 1
    for row, column in itertools.product(range(0, 200, height), range(0, 300, 128)):
        block = (slice(row, min(row + height, 200)), slice(column, min(column + 128, 300)))
        scale = scales[row // 128, column // 128] if squares else scales[column // 128, row]
        assert scale == reference.scale(x[block].abs().max(), E4M3, True)
        assert_same_bits(data[block], (x[block] / scale).to(E4M3))


def test_power_of_two_scales_use_the_top_binade_and_never_overflow():
    amax = torch.cat([torch.logspace(-35, 38, 5000), torch.tensor([448.0, 448.0001, 224.0])])
    scale = reference.scale(amax, E4M3, power_of_two=True)
    assert torch.frexp(scale).mantissa.eq(0.5).all()
    assert ((amax / scale > 224) & (amax / scale <= 448)).all()


@pytest.mark.parametrize("power_of_two", [False, True])
def test_scales_of_zero_and_non_finite_amaxes(power_of_two):
    amaxes = torch.tensor([0, torch.inf, torch.nan])
    zero, infinite, nan = reference.scale(amaxes, E4M3, power_of_two)
    assert zero.reciprocal().isfinite()
    assert infinite.isnan()
    assert nan.isnan()


def test_the_reference_pads_with_zeros_and_round_trips():
    x = torch.randn(13, 72)
    _, per_column, _ = reference.run(casts.amax(x.shape), [x])
    cast = casts.quantize(x.shape, FORMATS["rowwise"], True, True)
    data, scale = reference.run(cast, [x, per_column])
    restored = data.float() * scale
    assert restored.shape == (80, 16)
    torch.testing.assert_close(restored[:72, :13], x.t(), rtol=2**-4, atol=1e-4)
    assert not restored[72:].any()
    assert not restored[:, 13:].any()
