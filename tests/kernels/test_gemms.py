"""The Triton GEMMs against their references."""

import contextlib

import pytest
import torch

from fp8inductor.core.formats import ALL, E4M3, Format
from fp8inductor.kernels import casts
from fp8inductor.kernels.gemm import epilogue, grouped, scaled
from fp8inductor.kernels.indexing import matrix_index
from fp8inductor.kernels.program import Builder, Output, aligned
from tests import interpreter
from tests.helpers import error
from tests.kernels.compare import assert_within_one_step

GROUPS = {
    "skewed": [0, 5, 44, 15],
    "around-steps": [120, 20, 128, 0, 116, 300, 1, 129],
    "empty": [0, 0],
}


def _launching(device):
    return interpreter.launching() if device == "cpu" else contextlib.nullcontext()


def _operand(*shape, device):
    """Small integers, whose products add up exactly even under fast accumulation."""
    data = torch.randint(-2, 3, shape, device=device).to(E4M3)
    return data, 2.0 ** torch.randint(-6, -2, (*shape[:-1], 1), device=device)


def _ends(sizes, device):
    return torch.tensor(sizes, device=device).cumsum(0).int()


@pytest.mark.parametrize("fast_accum", [True, False])
@pytest.mark.parametrize("sizes", GROUPS.values(), ids=GROUPS)
def test_groups_of_rows(device, sizes, fast_accum):
    a, scale_a = _operand(sum(sizes) + 9, 144, device=device)
    b, scale_b = _operand(len(sizes), 264, 144, device=device)
    if not fast_accum:  # as the transposed cast of a stack lies
        b, scale_b = b.transpose(0, 1).contiguous().transpose(0, 1), scale_b[0].expand_as(scale_b)
    args = (a, b, scale_a, scale_b, _ends(sizes, device))
    with _launching(device):
        actual = grouped.of_rows(*args, fast_accum)
    assert torch.equal(actual[: sum(sizes)], scaled.grouped_reference(*args)[: sum(sizes)])


@pytest.mark.parametrize("sizes", GROUPS.values(), ids=GROUPS)
def test_groups_of_the_contraction_ignore_what_follows_them(device, sizes):
    (a, scale_a), (b, scale_b) = (
        _operand(rows, aligned(sum(sizes) + 1), device=device) for rows in (136, 40)
    )
    for x in (a, b):
        x.view(torch.uint8)[:, sum(sizes) :] = 0x7F  # NaN
    args = (a, b, scale_a, scale_b, _ends(sizes, device))
    with _launching(device):
        actual = grouped.of_contraction(*args)
    assert torch.equal(actual, scaled.grouped_reference(*args))


@pytest.mark.gpu
def test_promoted_accumulation_keeps_sums_of_one_sign():
    a, b = (torch.rand(128, 8192, device="cuda").add(1).to(E4M3) for _ in range(2))
    one, ends = torch.ones(128, 1, device="cuda"), _ends([8192], "cuda")
    exact = a.float() @ b.float().t()
    assert error(grouped.of_contraction(a, b, one, one, ends)[0], exact) < 0.004
    assert error(grouped.of_rows(a, b[None], one, one[None], ends, False), exact) < 0.004


def test_the_gemms_compile_for_sm90():
    (a, scale), ends = _operand(256, 256, device="cpu"), _ends([100, 156], "cpu")
    program = _epilogue((256, 128), 2, True, "amax")
    with interpreter.compiling() as kernels:
        for fast_accum in (True, False):
            grouped.of_rows(
                a, a.expand(2, -1, -1), scale, scale.expand(2, -1, -1), ends, fast_accum
            )
        grouped.of_contraction(a, a, scale, scale, ends)
        epilogue.run(epilogue.Operands(a, a, scale, scale.t(), None), program, [], 2, True)
    products = [kernel for kernel in kernels if "gemm" in kernel.name]
    assert len(products) == 4
    for kernel in products:
        assert "wgmma" in kernel.asm["ptx"] and kernel.metadata.shared <= 227 * 1024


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
    args = (epilogue.Operands(a, b, *scales, bias), program, inputs, parts, per_row)
    with _launching(device):
        actual = epilogue.run(*args)
    for pair in zip(actual, epilogue.run_reference(*args), strict=True):
        assert_within_one_step(*pair)
