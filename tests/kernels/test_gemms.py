"""The Triton GEMMs against their references."""

import contextlib
import re

import pytest
import torch

from fp8inductor.core.formats import ALL, E4M3, Format
from fp8inductor.kernels import casts
from fp8inductor.kernels.gemm import epilogue, k_grouped, m_grouped, m_grouped_gather, scaled
from fp8inductor.kernels.gemm.template import CONFIGS
from fp8inductor.kernels.indexing import matrix_index
from fp8inductor.kernels.program import Builder, Output, aligned
from tests import interpreter
from tests.helpers import error
from tests.kernels.compare import assert_within_one_step

GROUPS = {
    "skewed": [0, 5, 44, 15],
    "around-steps": [120, 20, 128, 0, 116, 300, 1, 129],
    "empty": [0, 0],
    "long": [1290, 3, 1280],
}


def _launching(device):
    return interpreter.launching() if device == "cpu" else contextlib.nullcontext()


def _operand(*shape, device):
    """Return small integers and scales. The products sum exactly in fast_accum and bf16."""
    largest = 2 if shape[-1] < 1024 else 1
    data = torch.randint(-largest, largest + 1, shape, device=device).to(E4M3)
    return data, 2.0 ** torch.randint(-6, -2, (*shape[:-1], 1), device=device)


def _offs(sizes, device):
    return torch.tensor(sizes, device=device).cumsum(0).int()


@pytest.mark.parametrize(
    ("accumulation", "k", "width"),
    [("fast", 144, 264), ("chunked", 1424, 37), ("promoted", 144, 264)],
)
@pytest.mark.parametrize("sizes", GROUPS.values(), ids=GROUPS)
def test_m_grouped_gemm(device, sizes, accumulation, k, width):
    a, scale_a = _operand(sum(sizes) + 9, k, device=device)
    b, scale_b = _operand(len(sizes), width, k, device=device)
    if accumulation != "fast":  # any strides
        b, scale_b = b.transpose(0, 1).contiguous().transpose(0, 1), scale_b[0].expand_as(scale_b)
    args = (a, b, scale_a, scale_b, _offs(sizes, device))
    with _launching(device):
        actual = m_grouped.run(*args, CONFIGS[accumulation])
    assert torch.equal(actual[: sum(sizes)], scaled.grouped_reference(*args)[: sum(sizes)])


@pytest.mark.parametrize(
    ("accumulation", "k", "width"),
    [("fast", 144, 264), ("chunked", 1424, 37), ("promoted", 256, 136)],
)
@pytest.mark.parametrize("sizes", GROUPS.values(), ids=GROUPS)
def test_m_grouped_gemm_with_a_fused_gather(device, sizes, accumulation, k, width):
    a, _ = _operand(41, k, device=device)
    b, scale_b = _operand(len(sizes), width, k, device=device)
    a.view(torch.uint8)[::2] = 0x7F  # NaN, around each row that is taken
    indices = 2 * torch.randint(-2, 20, (sum(sizes) + 9,), device=device, dtype=torch.int32) + 1
    args = (b, _operand(len(indices), 1, device=device)[1], scale_b, _offs(sizes, device))
    with _launching(device):
        actual = m_grouped_gather.run(a, *args, CONFIGS[accumulation], indices)
    expected = scaled.grouped_reference(scaled.gather_rows(a, indices), *args)
    assert torch.equal(actual[: sum(sizes)], expected[: sum(sizes)])


@pytest.mark.gpu
def test_rows_are_gathered_from_beyond_two_gigabytes():
    (row, one), (b, scale_b) = (_operand(*x, 512, device="cuda") for x in [(1,), (1, 64)])
    a = torch.zeros(2**22 + 1, 512, device="cuda", dtype=torch.uint8).view(E4M3)
    a[-1:] = row
    args, last = (b, one, scale_b, _offs([1], "cuda")), _offs([2**22], "cuda")
    actual = m_grouped_gather.run(a, *args, CONFIGS["fast"], last)
    assert torch.equal(actual, scaled.grouped_reference(row, *args))


@pytest.mark.parametrize(
    ("accumulation", "dtype", "accumulate"),
    [
        ("chunked", torch.bfloat16, False),
        ("chunked", torch.bfloat16, True),
        ("chunked", torch.float32, True),
        ("promoted", torch.float32, False),
    ],
)
@pytest.mark.parametrize("sizes", GROUPS.values(), ids=GROUPS)
def test_k_grouped_gemm_ignores_trailing_columns(device, sizes, accumulation, dtype, accumulate):
    heights = (136, 40 - 3 * (not accumulate))
    a, b = (_operand(height, aligned(sum(sizes) + 1), device=device)[0] for height in heights)
    scale_a, scale_b = (_operand(len(sizes), height, 1, device=device)[1] for height in heights)
    for x in (a, b):
        x.view(torch.uint8)[:, sum(sizes) :] = 0x7F  # NaN
    args = (a, b, scale_a, scale_b, _offs(sizes, device))
    expected = scaled.grouped_reference(*args, dtype)
    total = torch.randn_like(expected) if accumulate else None
    expected = expected + total if accumulate else expected
    with _launching(device):
        actual = k_grouped.run(*args, CONFIGS[accumulation], dtype, total)
    assert torch.equal(total if accumulate else actual, expected)


def test_a_very_long_sum_compensates_for_bf16_rounding(device):
    """One chunk takes the sum past 2**18, where each of the others adds half of bf16's step."""
    a, one = torch.ones(16, 44 * 1024, device=device), torch.ones(16, 1, device=device)
    a[:, 2**15 : 2**15 + 1024] = 16
    operands = (a.to(E4M3), a.to(E4M3), one[None], one[None], _offs([44 * 1024], device))
    with _launching(device):
        total = k_grouped.run(*operands, CONFIGS["chunked"])
    assert error(total[0], a @ a.t()) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize(("accumulation", "limit"), [("promoted", 0.004), ("chunked", 0.015)])
@pytest.mark.parametrize("length", [8192, 2**18])
def test_sums_of_one_sign_are_kept(accumulation, limit, length):
    a, b = (torch.rand(128, length, device="cuda").add(1).to(E4M3) for _ in range(2))
    one, offs = torch.ones(128, 1, device="cuda"), _offs([length], "cuda")
    config, exact = CONFIGS[accumulation], a.double() @ b.double().t()
    assert error(k_grouped.run(a, b, one[None], one[None], offs, config)[0], exact) < limit
    assert error(m_grouped.run(a, b[None], one, one[None], offs, config), exact) < limit


@pytest.mark.parametrize("accumulation", CONFIGS)
def test_the_gemms_compile_for_sm90(accumulation):
    (a, scale), offs = _operand(256, 2048, device="cpu"), _offs([100, 156], "cpu")
    stack, scales, config = a.repeat(2, 1, 1), scale.repeat(2, 1, 1), CONFIGS[accumulation]
    with interpreter.compiling() as kernels:
        m_grouped.run(a, stack, scale, scales, offs, config)
        m_grouped_gather.run(a, stack, scale, scales, offs, config, torch.arange(256).int())
        if accumulation == "fast":
            gemm = epilogue.Operands(a, stack, scale, scales, None, offs)
            epilogue.run(gemm, _epilogue((256, 128), 2, True, "amax"), [], 2, True)
        else:
            k_grouped.run(a, a, scales, scales, offs, config, add_to=torch.empty(2, 256, 256))
    gemms = [kernel for kernel in kernels if "gemm" in kernel.name]
    assert len(gemms) == 3
    assert re.search(r"cp\.async\.cg.*0x10", gemms[1].asm["ptx"])  # 16 bytes at a time
    for kernel in gemms:
        assert "wgmma" in kernel.asm["ptx"]
        assert (kernel.metadata.shared + 1024) * config.ctas_per_sm <= 228 * 1024


def _epilogue(shape, parts, per_row, emits):
    builder, index = Builder(shape), matrix_index(shape)
    gate, *up = (builder.load(part, index) for part in range(parts))
    value = builder.add("mul", builder.add("sigmoid", gate), *(up or [gate]))

    def load(name, at):
        return value if name == "x" else builder.load(name, at)

    if emits == "amax":
        outputs = builder.replay(casts.amax(shape), ["x"], load)
        outputs.append(Output(value, torch.bfloat16, index))
    else:
        cast = casts.quantize(shape, Format(E4M3, (1 if per_row else ALL, ALL)), False, False)
        outputs = builder.replay(cast, ["x", "amax"], load)
    return builder.finish(outputs)[0]


def _check_epilogue(device, *args):
    with _launching(device):
        actual = epilogue.run(*args)
    for pair in zip(actual, epilogue.run_reference(*args), strict=True):
        assert_within_one_step(*pair)


@pytest.mark.parametrize(
    ("parts", "width", "per_row", "emits"),
    [
        (1, 400, True, "amax"),
        (2, 144, False, "amax"),
        (1, 256, False, "fp8"),
        (2, 384, True, "fp8"),
    ],
)
def test_epilogues(device, parts, width, per_row, emits):
    (a, scale_a), (b, scale_b) = (_operand(n, 272, device=device) for n in (200, parts * width))
    bias = torch.randn(len(b), device=device).bfloat16() if parts == 1 else None
    scales = (scale_a, scale_b.t()) if per_row else (scale_a[0, 0], scale_b[0, 0])
    inputs = [torch.full_like(scales[0], 8)] * (emits == "fp8")
    program = _epilogue((200, width), parts, per_row, emits)
    assert epilogue.fits(program, parts)
    gemm = epilogue.Operands(a, b, *scales, bias)
    _check_epilogue(device, gemm, program, inputs, parts, per_row)


@pytest.mark.parametrize(("parts", "emits"), [(2, "amax"), (2, "fp8"), (1, "routed")])
@pytest.mark.parametrize("sizes", GROUPS.values(), ids=GROUPS)
def test_m_grouped_epilogues(device, sizes, parts, emits):
    height, width = sum(sizes) + 9, 256
    a, scale_a = _operand(height, 144, device=device)
    b, scale_b = _operand(len(sizes), parts * width, 144, device=device)
    if emits == "routed":
        builder, index = Builder((height, width)), matrix_index((height, width))
        value = builder.add("mul", builder.load(0, index), builder.load("w", (index[0], ())))
        program = builder.finish([Output(value, torch.bfloat16, index)])[0]
    else:
        program = _epilogue((height, width), parts, True, emits)
    inputs = [torch.rand_like(scale_a) + 8] * (emits != "amax")
    gemm = epilogue.Operands(a, b, scale_a, scale_b, None, _offs(sizes, device))
    _check_epilogue(device, gemm, program, inputs, parts, True)
