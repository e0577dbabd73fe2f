"""The programs behind the ops that stand for casts. All others are built out of these."""

from collections.abc import Sequence

import torch

from .indexing import AXES, COL, ROW, Digit, Size, matrix_index
from .program import BLOCK, Builder, Output, Program, block_count


def amax(shape: Sequence[Size], masked_axis: int | None = None) -> Program:
    builder = Builder(shape)
    rows, cols = matrix_index(shape)
    x = builder.load("x", (rows, cols))
    if masked_axis is not None:
        counted = builder.load("counted", (rows, ()) if masked_axis == ROW else ((), cols))
        x = builder.add("where", counted, x, builder.const(0))
    reductions = [((COL,), (rows, ())), ((ROW,), ((), cols)), (AXES, ())]
    outputs = [
        Output(builder.add("amax", x, attr=axes), torch.float32, index)
        for axes, index in reductions
    ]
    return builder.finish(outputs)[0]


def row_lengths(shape: Sequence[Size]) -> Program:
    """A row is divided by its amax first, so that its squares neither overflow nor vanish."""
    builder = Builder(shape)
    rows, cols = matrix_index(shape)
    x = builder.load("x", (rows, cols))
    tiny = builder.const(torch.finfo(torch.float32).tiny)
    largest = builder.add("maximum", builder.add("amax", x, attr=(COL,)), tiny)
    x = builder.add("mul", x, builder.add("invert", largest))
    squares = builder.add("sum", builder.add("mul", x, x), attr=(COL,))
    length = builder.add("mul", builder.add("sqrt", squares), largest)
    return builder.finish([Output(length, torch.float32, (rows, ()))])[0]


def quantize(
    shape: Sequence[Size],
    per_slice: bool,
    dtype: torch.dtype,
    power_of_two: bool,
    transpose: bool,
    pad_rows: bool,
) -> Program:
    builder = Builder(shape)
    rows, cols = matrix_index(shape)
    x = builder.load("x", (rows, cols))
    amax_index = (((), cols) if transpose else (rows, ())) if per_slice else ()
    scale = builder.add("scale", builder.load("amax", amax_index), attr=(dtype, power_of_two))
    data = builder.add("mul", x, _inverse(builder, scale, power_of_two))

    outer, inner = (cols, rows) if transpose else (rows, cols)
    padded = (outer[0].axis,) if pad_rows else ()
    outputs = [
        Output(data, dtype, (outer, inner), tuple(sorted((*padded, inner[0].axis)))),
        Output(scale, torch.float32, *(((outer, ()), padded) if per_slice else ((), ()))),
    ]
    return builder.finish(outputs)[0]


def quantize_blocks(
    shape: Sequence[Size], dtype: torch.dtype, power_of_two: bool, transpose: bool, squares: bool
) -> Program:
    """The data is padded to whole blocks. The scales are laid out as cuBLAS reads them: those of
    squares like the data, and those of strips transposed.
    """
    builder = Builder(shape)
    cells = matrix_index(shape)
    blocks = [(Digit(axis, 1, block_count(shape[axis])),) for axis in AXES]
    outer, inner = (COL, ROW) if transpose else (ROW, COL)
    blocked = AXES if squares else (inner,)
    x = builder.load("x", cells)
    amax = builder.add("block_amax", x, attr=blocked)
    scale = builder.add("scale", amax, attr=(dtype, power_of_two))
    data = builder.add("mul", x, _inverse(builder, scale, power_of_two))

    index = (blocks[outer], blocks[inner]) if squares else (blocks[inner], cells[outer])
    outputs = [
        Output(data, dtype, (cells[outer], cells[inner]), AXES, BLOCK),
        Output(scale, torch.float32, index, () if squares else (outer,), BLOCK, blocked),
    ]
    return builder.finish(outputs)[0]


def _inverse(builder: Builder, scale: int, power_of_two: bool) -> int:
    return builder.add("invert_power_of_two" if power_of_two else "invert", scale)
