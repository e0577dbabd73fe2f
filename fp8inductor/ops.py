"""The ops that the passes put into graphs.

`amax` and `quantize` stand for a cast until the graph is partitioned. They then become `kernel`
ops, which Inductor launches as Triton on a GPU and as plain torch elsewhere. `emulated_scaled_mm`
takes the place of ``aten._scaled_mm`` on a CPU.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .core.formats import Format
from .kernels import casts, launch, reference
from .kernels.gemm import accumulating, grouped, scaled
from .kernels.indexing import COL, ROW, shape_of
from .kernels.pointwise import OPS
from .kernels.program import Program, aligned, block_count

aten = torch.ops.aten

_library = torch.library.Library("fp8inductor", "DEF")


def _define(schema: str, fake: Any, *tags: torch.Tag) -> Any:
    name = _library.define(schema, tags=(torch.Tag.flexible_layout, *tags))
    torch.library.register_fake(f"fp8inductor::{name}", fake, lib=_library)
    return getattr(torch.ops.fp8inductor, name).default


def _fake_amax(x: Tensor, offs: Tensor | None = None, stack: int = 1) -> tuple[Tensor, ...]:
    groups = stack if offs is None else offs.shape[0]
    shapes: list[tuple[int, ...]] = [(x.shape[0], 1), (groups, x.shape[1]), ()]
    return tuple(x.new_empty(shape, dtype=torch.float32) for shape in shapes)


amax = _define(
    "amax(Tensor x, Tensor? offs=None, int stack=1) -> (Tensor, Tensor, Tensor)", _fake_amax
)
"""The largest magnitude of each row, of each column and of the whole matrix.

Column amaxes are per row group if `offs` is given or `x` is a `stack` of
several matrices. The rows after the last group count towards no column amax.
"""

PER_ROW, PER_COLUMN, PER_TENSOR = range(3)


def amax_for(to: Format, transpose: bool = False) -> int:
    """Return which output of `amax` a cast to this format takes."""
    return PER_TENSOR if to.per_tensor else PER_COLUMN if transpose else PER_ROW


def _fake_quantize(
    x: Tensor,
    amax: Tensor | None,
    format: str,
    transpose: bool,
    pad_rows: bool,
    group_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    to, (rows, cols) = Format.decode(format), (x.t() if transpose else x).shape
    padded_rows = aligned(rows, to.multiples[0]) if to.pads_rows(pad_rows) else rows
    scales: tuple[int, ...] = (padded_rows, 1) if to.per_row else ()
    if amax is not None and group_ids is not None:
        scales = (*amax.shape, 1)
    elif to.is_mx:
        scales = shape_of(casts.swizzled((rows, cols), ROW, COL))
    elif to.is_blockwise:
        scale_rows = block_count(rows, to.block[1]) * (to.block[1] // to.block[0])
        scales = (scale_rows if to.pads_rows(pad_rows) else rows, block_count(cols, to.block[1]))
        scales = scales[::-1] if to.transposed_scales else scales
    data = x.new_empty((padded_rows, aligned(cols, to.multiples[1])), dtype=to.dtype)
    return data, x.new_empty(scales, dtype=torch.uint8 if to.is_mx else to.scale_dtype)


quantize = _define(
    "quantize(Tensor x, Tensor? amax, str format, bool transpose, bool pad_rows,"
    " Tensor? group_ids=None) -> (Tensor, Tensor)",
    _fake_quantize,
)
"""`x`, or its transpose, as a row-major FP8 matrix with padded rows, and its scale.

`format` is an encoded `Format`. One that is in blocks takes no `amax`. A transposing cast may take
the group of each row of `x`, and then has an amax and a scale for each group and column.
"""


def _fake_kernel(program: str, inputs: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    outputs = Program.decode(program, sizes).outputs
    return [inputs[0].new_empty(output.shape, dtype=output.dtype) for output in outputs]


kernel = _define("kernel(str program, Tensor[] inputs, SymInt[] sizes) -> Tensor[]", _fake_kernel)
"""Run an encoded `Program`."""

_decode = functools.lru_cache(maxsize=4096)(Program.decode)


def run(program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    if not inputs[0].is_cuda:
        return reference.run(program, inputs)
    with torch.cuda.device(inputs[0].device):  # Triton launches on the current one
        return launch.run(program, inputs)


def _run_amax(x: Tensor, offs: Tensor | None = None, stack: int = 1) -> list[Tensor]:
    if offs is None:
        return run(casts.amax(x.shape, stack=stack), [x])
    return run(casts.amax(x.shape, len(offs)), [x, offs])


def _run_quantize(
    x: Tensor,
    amax: Tensor | None,
    format: str,
    transpose: bool,
    pad_rows: bool,
    group_ids: Tensor | None = None,
) -> list[Tensor]:
    to = Format.decode(format)
    if amax is None or group_ids is None:
        program = casts.quantize(x.shape, to, transpose, pad_rows)
        return run(program, [x] if amax is None else [x, amax])
    inverse, scale = run(casts.group_scales(amax.shape, to), [amax])
    return [*run(casts.quantize_groups(x.shape, to, len(amax)), [x, group_ids, inverse]), scale]


# Besides kernels on a CPU, freezing and compiled autograd run these ops without lowering them.
_ANY_DEVICE = "CompositeExplicitAutograd"
_library.impl("amax", _run_amax, _ANY_DEVICE)
_library.impl("quantize", _run_quantize, _ANY_DEVICE)
_library.impl("kernel", lambda text, xs, sizes: run(_decode(text, tuple(sizes)), xs), _ANY_DEVICE)

concat = _define("concat(Tensor[] parts, int dim) -> Tensor", lambda xs, dim: torch.cat(xs, dim))
"""``torch.cat`` of kernel outputs, which on a GPU are written side by side to begin with."""
_library.impl("concat", torch.cat, _ANY_DEVICE)


def _define_half(name: str) -> Any:
    op = _define(
        f"{name}(Tensor words) -> Tensor", lambda x: x.to(torch.bfloat16), torch.Tag.pointwise
    )
    _library.impl(name, lambda x: OPS[name].torch(x).bfloat16(), _ANY_DEVICE)
    return op


low_half, high_half = map(_define_half, ("low_half", "high_half"))
"""The even or the odd columns of a bf16 matrix that is viewed as fp32."""

emulated_scaled_mm = _define(
    "emulated_scaled_mm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias,"
    " ScalarType out_dtype) -> Tensor",
    lambda a, b, *rest: a.new_empty((a.shape[0], b.shape[1]), dtype=rest[-1]),
)
_library.impl("emulated_scaled_mm", scaled.scaled_reference, _ANY_DEVICE)

block_scaled_mm = _define(
    "block_scaled_mm(Tensor self, Tensor mat2, Tensor scale_a, Tensor scale_b, str format_a,"
    " str format_b, ScalarType out_dtype) -> Tensor",
    lambda a, b, *rest: a.new_empty((a.shape[0], b.shape[0]), dtype=rest[-1]),
)
"""``self @ mat2.T`` with a scale for each block. It is an op of its own, because Inductor's
templates and async TP would take such a ``_scaled_mm`` for one with a scale for each row.
"""
_library.impl("block_scaled_mm", scaled.block_scaled, _ANY_DEVICE)


def _fake_grouped(a: Tensor, b: Tensor, scale_a: Tensor, *rest: Any) -> Tensor:
    groups = rest[1].shape if b.dim() == 2 else ()
    return a.new_empty((*groups, scale_a.shape[-2], b.shape[-2]), dtype=torch.bfloat16)


grouped_scaled_mm = _define(
    "grouped_scaled_mm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor offs,"
    " str accumulation, Tensor? sources=None) -> Tensor",
    _fake_grouped,
)
"""``_grouped_mm(a, b.mT, offs)`` with a scale for each row of `a` and of `b`.

It is M-grouped if `b` is 3D, and otherwise K-grouped, with separate scales for each group.
An M-grouped one may take int32 row indices, and then multiplies ``gather_rows(a, sources)``.
"""
_library.impl("grouped_scaled_mm", grouped.run, _ANY_DEVICE)


scaled_addmm = _define(
    "scaled_addmm(Tensor c, Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, bool fast_accum)"
    " -> Tensor",
    lambda c, *_: c.new_empty(c.shape),
)
"""``c + _scaled_mm(a, b.T, scale_a, scale_b)``, in one GEMM."""
_library.impl("scaled_addmm", accumulating.addmm, _ANY_DEVICE)

scaled_addmm_ = _define(
    "scaled_addmm_(Tensor(a!) c, Tensor a, Tensor b, Tensor scale_a, Tensor scale_b,"
    " bool fast_accum) -> ()",
    lambda *_: None,
)
_library.impl("scaled_addmm_", accumulating.addmm_, _ANY_DEVICE)

weight_gradient = _define(
    "weight_gradient(int[] place, ScalarType dtype, Tensor a, Tensor b, Tensor scale_a,"
    " Tensor scale_b) -> Tensor",
    lambda _, dtype, a, b, *scales: a.new_empty((a.shape[0], b.shape[0]), dtype=dtype),
)
"""``_scaled_mm(a, b.T, scale_a, scale_b)``, a wgrad that may be accumulated into ``.grad`` instead.

Its result may then have no storage, so a backward graph can only return it. `place` is its position
among that graph's outputs, and their number.
"""
_library.impl("weight_gradient", accumulating.weight_gradient, _ANY_DEVICE)

grouped_weight_gradient = _define(
    "grouped_weight_gradient(int[] place, ScalarType dtype, Tensor a, Tensor b, Tensor scale_a,"
    " Tensor scale_b, Tensor offs, str accumulation) -> Tensor",
    lambda _, dtype, *gemm: _fake_grouped(*gemm).to(dtype),
)
"""`weight_gradient` for a K-grouped `grouped_scaled_mm`."""
_library.impl("grouped_weight_gradient", accumulating.grouped_weight_gradient, _ANY_DEVICE)

GEMMS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
FP8_GEMMS = (
    aten._scaled_mm.default,
    block_scaled_mm,
    grouped_scaled_mm,
    scaled_addmm,
    weight_gradient,
    grouped_weight_gradient,
)
