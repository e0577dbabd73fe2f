"""The GEMM of rows against a stack of matrices, in groups whose ends only the GPU knows.

No tile spans two groups, so a first kernel lists where each row of tiles lies. A dense GEMM is one
group, and needs no such table.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools import ragged_tma

from ..tiling import power_of_two_above
from . import template, tma
from .template import Tiles, multiply, slices, swizzle_tile, tiles_per_cta


@triton.jit
def bounds(ends: tl.tensor, group: tl.tensor, groups: tl.tensor, limit: tl.tensor) -> tl.tuple:
    start = tl.load(ends + group - 1, mask=(group > 0) & (group < groups), other=0)
    end = tl.load(ends + group, mask=group < groups, other=0)
    start = tl.minimum(tl.maximum(start, 0), limit)
    return start, tl.minimum(tl.maximum(end, start), limit)


@triton.jit(do_not_specialize=["groups", "height", "room"])
def fp8_group_tiles(
    ends: tl.tensor,
    table: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    room: tl.tensor,
    rows: tl.constexpr,
    most_groups: tl.constexpr,
) -> None:
    # The table has the count of rows of tiles, and then each one's group, first row and end.
    group, everyone = tl.program_id(0), tl.arange(0, most_groups)
    starts, stops = bounds(ends, everyone, groups, height)
    counts = tl.cdiv(stops - starts, rows)
    tl.store(table, tl.minimum(tl.sum(counts), room), mask=group == 0)
    first = tl.sum(tl.where(everyone < group, counts, 0))
    start, end = bounds(ends, group, groups, height)
    for taken in range(tl.minimum(tl.cdiv(end - start, rows), room - first)):
        entry = table + 1 + 3 * (first + taken)
        tl.store(entry, group)
        tl.store(entry + 1, start + taken * rows)
        tl.store(entry + 2, end)


@triton.jit
def listed_tile(table: tl.tensor, number: tl.tensor) -> tl.tuple:
    entry = table + 1 + 3 * number
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def _locate(operands: tl.tuple, number: tl.tensor) -> tl.tuple:
    a, b, table, height, down, across, steps = operands
    i, j = swizzle_tile(number, down, across)
    if table is None:
        group, row, end = 0, i * a.block_shape[0], height
    else:
        group, row, end = listed_tile(table, i)
    return group, row, j * b.block_shape[1], 0, end, steps


@triton.jit
def _fetch(operands: tl.tuple, tile: tl.tuple, step: tl.tensor) -> tl.tuple:
    a, b = operands[0], operands[1]
    parts: tl.constexpr = b.block_shape[0]
    k = step * a.block_shape[1]
    right = b.load([tile[0] * parts, tile[2], k])
    return a.load([tile[1], k]), right.reshape(parts * b.block_shape[1], a.block_shape[1])


@triton.jit
def multiply_rows(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    table: tl.tensor,
    height: tl.tensor,
    width: tl.constexpr,
    size_k: tl.constexpr,
    results: tl.tuple,
    finish: tl.constexpr,
    promote_every: tl.constexpr,
) -> None:
    rows: tl.constexpr = a.block_shape[0]
    cols: tl.constexpr = b.block_shape[0] * b.block_shape[1]
    down = tl.cdiv(height, rows) if table is None else tl.load(table)
    across, steps = tl.cdiv(width, b.block_shape[1]), tl.cdiv(size_k, a.block_shape[1])
    operands, own = (a, b, table, height, down, across, steps), tiles_per_cta(down * across) * steps
    tile = (0, 0, 0, 0, 0, 0)
    multiply(operands, results, own, _locate, _fetch, finish, rows, cols, promote_every, tile)


@triton.jit
def scaled(
    x: tl.tensor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    r, c = row + tl.arange(0, x.shape[0]), col + tl.arange(0, x.shape[1])
    x *= tl.load(scale_a + r, mask=r < height)[:, None]
    return x * tl.load(scale_b + c, mask=c < width)[None, :]


@triton.jit
def store(
    out: tl.tensor_descriptor, part: tl.constexpr, tile: tl.tuple, col: tl.tensor, x: tl.tensor
) -> None:
    first, second, row = ragged_tma.to_ragged_indices(0, tile[4], tile[1])
    data = x.to(tl.bfloat16).reshape(1, 1, 1, x.shape[0], x.shape[1])
    out.store([first, second, part, row, col], data)


@triton.jit
def finish_rows(results: tl.tuple, tile: tl.tuple, total: tl.tensor) -> None:
    out, scale_a, scale_b, scale_stride, width = results
    group, row, col, _, end, _ = tile
    length: tl.constexpr = out.block_shape[4]  # half a tile, which leaves shared memory to loads
    parts = slices(total, total.shape[1] // length)
    for n in tl.static_range(len(parts)):
        at = col + n * length
        x = scaled(parts[n], scale_a, scale_b + group * scale_stride, row, at, end, width)
        store(out, 0, tile, at, x)


@triton.jit
def fp8_gemm_groups_of_rows(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    table: tl.tensor,
    out: tl.tensor_descriptor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    scale_stride: tl.constexpr,
    width: tl.constexpr,
    size_k: tl.constexpr,
    promote_every: tl.constexpr,
) -> None:
    results = (out, scale_a, scale_b, scale_stride, width)
    multiply_rows(a, b, table, 0, width, size_k, results, finish_rows, promote_every)


def list_tiles(ends: Tensor, height: int, rows: int) -> Tensor:
    (groups,) = ends.shape
    room, most = height // rows + groups, power_of_two_above(groups)
    table = ends.new_empty(1 + 3 * room, dtype=torch.int32)
    fp8_group_tiles[(groups,)](ends.contiguous(), table, groups, height, room, rows, most)
    return table


def describe_result(out: Tensor, parts: int, rows: int, cols: int) -> Any:
    """For `store`, which then writes no row past its group's end."""
    height, width = out.shape
    by_part = out.as_strided((parts, height, width // parts), (width // parts, width, 1))
    return ragged_tma.create_ragged_descriptor(by_part, [1, rows, cols], ragged_dim=1)


def run(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, ends: Tensor, tiles: Tiles
) -> Tensor:
    """The rows after the last group are not written."""
    factors = (tma.describe(a, tiles.rows), tma.describe(b, 1, tiles.cols))
    return launch(fp8_gemm_groups_of_rows, factors, b, scale_a, scale_b, ends, tiles)


def launch(
    kernel: Any,
    factors: tuple[Any, ...],
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    ends: Tensor,
    tiles: Tiles,
) -> Tensor:
    """`factors` are the kernel's arguments ahead of the table of tiles."""
    height, (_, width, size_k) = len(scale_a), b.shape
    if tiles is template.CHUNKED and size_k <= tiles.promote_every * tma.BLOCK_K:
        tiles = template.FAST
    if scale_b.stride(1) != 1:
        scale_b = scale_b.contiguous()
    out = tma.new_result(b, height, width)
    tiles.launch(
        kernel,
        b.device,
        *factors,
        list_tiles(ends, height, tiles.rows),
        describe_result(out, 1, tiles.rows, tiles.cols // 2),
        *(scale_a.contiguous(), scale_b, scale_b.stride(0), width, size_k, tiles.promote_every),
    )
    return tma.without_padding(out, width)
