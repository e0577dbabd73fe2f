"""The programs behind `ops.amax` and `ops.quantize`. All others are built out of these two."""

from collections.abc import Sequence

import torch

from .indexing import AXES, COL, ROW, Size, matrix_index
from .program import Builder, Output, Program


def amax(shape: Sequence[Size]) -> Program:
    builder = Builder(shape)
    rows, cols = matrix_index(shape)
    x = builder.load("x", (rows, cols))
    reductions = [((COL,), (rows, ())), ((ROW,), ((), cols)), (AXES, ())]
    outputs = [
        Output(builder.add("amax", x, attr=axes), torch.float32, index)
        for axes, index in reductions
    ]
    return builder.finish(outputs)[0]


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
    inverse = builder.add("invert_power_of_two" if power_of_two else "invert", scale)
    data = builder.add("mul", x, inverse)

    outer, inner = (cols, rows) if transpose else (rows, cols)
    padded = (outer[0].axis,) if pad_rows else ()
    outputs = [
        Output(data, dtype, (outer, inner), tuple(sorted((*padded, inner[0].axis)))),
        Output(scale, torch.float32, *(((outer, ()), padded) if per_slice else ((), ()))),
    ]
    return builder.finish(outputs)[0]
