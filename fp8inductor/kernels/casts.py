"""The programs for `ops.amax` and `ops.quantize`. Fusion builds all others out of these."""

from collections.abc import Sequence

import torch

from ..core.formats import SWIZZLE_TILE, Format
from .indexing import AXES, COL, ROW, Digit, Index, Size, matrix_index
from .program import Builder, Output, Program, block_count


def amax(shape: Sequence[Size], num_offs: int = 0, stack: int = 1) -> Program:
    """Return the program that finds a matrix's row, column and tensor amaxes.

    Column amaxes are per row group if it loads `num_offs` offsets, or the matrix is a `stack`.
    """
    builder = Builder(shape)
    rows, cols = matrix_index(shape)
    x, groups = builder.load("x", (rows, cols)), []
    if num_offs:
        groups.append(builder.add("ends", attr=("ends", (), num_offs)))
    elif stack > 1:
        groups.append(builder.add("stack", attr=stack))
    by_group = (Digit(ROW, 1, num_offs or stack),) if groups else ()
    outputs = [
        Output(builder.add("amax", x, attr=(COL,)), torch.float32, (rows, ())),
        Output(builder.add("amax", x, *groups, attr=(ROW,)), torch.float32, (by_group, cols)),
        Output(builder.add("amax", x, attr=AXES), torch.float32, ()),
    ]
    return builder.finish(outputs)[0]


def quantize(shape: Sequence[Size], to: Format, transpose: bool, pad_rows: bool) -> Program:
    """Return the cast, which loads the matrix and, unless the format is in blocks, its amaxes."""
    if to.is_blockwise:
        return _quantize_blocks(shape, to, transpose, pad_rows)
    builder = Builder(shape)
    rows, cols = matrix_index(shape)
    x = builder.load("x", (rows, cols))
    amax_index = (((), cols) if transpose else (rows, ())) if to.per_row else ()
    inverse, scale = _inverse_and_scale(builder, builder.load("amax", amax_index), to)
    data = builder.add("mul", x, inverse)

    outer, inner = (cols, rows) if transpose else (rows, cols)
    pad_m, pad_n = to.multiples[0] if pad_rows else 1, to.multiples[1]
    outputs = [
        Output(data, to.dtype, (outer, inner), _by_axis(pad_m, pad_n, transpose)),
        Output(scale, to.scale_dtype, (outer, ()), _by_axis(pad_m, 1, transpose))
        if to.per_row
        else Output(scale, to.scale_dtype, ()),
    ]
    return builder.finish(outputs)[0]


def group_scales(shape: Sequence[Size], to: Format) -> Program:
    """Return the program that turns each group's column amaxes into inverse scales and scales."""
    builder, matrix = Builder(shape), matrix_index(shape)
    inverse, scale = _inverse_and_scale(builder, builder.load("amax", matrix), to)
    outputs = [
        Output(inverse, torch.bfloat16 if to.power_of_two else torch.float32, matrix),
        Output(scale, to.scale_dtype, (*matrix, ())),
    ]
    return builder.finish(outputs)[0]


def quantize_groups(shape: Sequence[Size], to: Format, groups: int) -> Program:
    """Return the transposing cast that loads a matrix, each row's group and the inverse scales."""
    builder, (rows, cols) = Builder(shape), matrix_index(shape)
    x = builder.load("x", (rows, cols))
    inverse = builder.gather("inverse", groups, "group", (rows, cols), op="lookup")
    data = Output(builder.add("mul", x, inverse), to.dtype, (cols, rows), (to.multiples[1], 1))
    return builder.finish([data])[0]


def _quantize_blocks(shape: Sequence[Size], to: Format, transpose: bool, pad_rows: bool) -> Program:
    """Return a one-pass cast: a block's scale is local to a tile, so no amax kernel is needed."""
    builder, matrix = Builder(shape), matrix_index(shape)
    outer, inner = (COL, ROW) if transpose else (ROW, COL)
    block, length = _by_axis(*to.block, transpose), to.multiples[1]
    x = builder.load("x", matrix)
    inverse, scale = _inverse_and_scale(builder, builder.add("block_amax", x, attr=block), to)
    data = builder.add("mul", x, inverse)

    blocks = [
        (Digit(axis, 1, block_count(shape[axis], length) * (length // block[axis])),)
        if block[axis] > 1
        else matrix[axis]
        for axis in AXES
    ]
    index: Index = (
        (blocks[inner], blocks[outer]) if to.transposed_scales else (blocks[outer], blocks[inner])
    )
    scale_dtype = to.scale_dtype
    if to.is_mx:  # Triton has no e8m0
        index, scale_dtype = swizzled(shape, outer, inner), torch.uint8
    pad_m = to.multiples[0] if to.pads_rows(pad_rows) else 1
    padding = _by_axis(1 if to.block[0] > 1 else pad_m, 1, transpose)
    outputs = [
        Output(data, to.dtype, (matrix[outer], matrix[inner]), _by_axis(pad_m, length, transpose)),
        Output(scale, scale_dtype, index, padding, block),
    ]
    return builder.finish(outputs)[0]


def swizzled(shape: Sequence[Size], outer: int, inner: int) -> Index:
    """Return the index of 1x32 block scales along `inner` in cuBLAS's swizzled layout.

    Its digits count blocks. Each 128x128 tile has 512 bytes: 32 lines, each with the four scales of
    four rows that are 32 apart. The tensor has a row per row of tiles, so it concatenates as its
    matrix does.
    """
    tiles_m, tiles_n = (block_count(shape[axis], SWIZZLE_TILE) for axis in (outer, inner))
    in_tile = (Digit(outer, 1, 32), Digit(outer, 32, 4), Digit(inner, 1, 4))
    return (Digit(outer, SWIZZLE_TILE, tiles_m),), (Digit(inner, 4, tiles_n), *in_tile)


def _by_axis(rows: int, cols: int, transpose: bool) -> tuple[int, int]:
    """Reorder a pair from the result's axes to the input's."""
    return (cols, rows) if transpose else (rows, cols)


def _inverse_and_scale(builder: Builder, amax: int, to: Format) -> tuple[int, int]:
    scale = builder.add("scale", amax, attr=(to.dtype, to.power_of_two))
    if to.is_mx:
        exponent = builder.add("e8m0", scale, amax)
        return builder.add("invert_e8m0", exponent), exponent
    return builder.add("invert_power_of_two" if to.power_of_two else "invert", scale), scale
