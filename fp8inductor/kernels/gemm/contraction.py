"""The GEMM whose groups are ranges of the contraction, as in the experts' grad-weight.

A group starts and ends anywhere, and TMA reads whole aligned steps. So a group's first step, and
its last unless that is full, are read from copies, in which other groups' columns are zero. What
the last step cannot hold goes into the unused beginning of the first.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..indexing import ceil_div
from ..tiling import power_of_two_above
from . import tma
from .rows import bounds, scaled
from .template import Tiles, multiply, slices, swizzle_tile, tiles_per_cta
from .tma import BLOCK_K, describe


@triton.jit
def _count_steps(start: tl.tensor, end: tl.tensor, step: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.cdiv(end - start, step), 1)


@triton.jit
def _columns(x: tl.tensor, inside: tl.tensor, c: tl.tensor, size_k: tl.tensor) -> tl.tensor:
    return tl.load(x + c, mask=inside & (c < size_k))


@triton.jit
def fp8_group_edges(
    a: tl.tensor,
    b: tl.tensor,
    ends: tl.tensor,
    edges: tl.tensor,
    height_a: tl.constexpr,
    height_b: tl.constexpr,
    size_k: tl.tensor,
    rows: tl.constexpr,
    step: tl.constexpr,
) -> None:
    # Each edge has the rows of `a`, and then those of `b`.
    group, block, blocks_of_a = tl.program_id(1), tl.program_id(0), tl.cdiv(height_a, rows)
    x, height, both = a, height_a, height_a + height_b
    if block >= blocks_of_a:
        x, height, block, edges = b, height_b, block - blocks_of_a, edges + height_a * step
    start, end = bounds(ends, group, tl.num_programs(1), size_k)
    first, steps = start // step * step, _count_steps(start, end, step)
    r = block * rows + tl.arange(0, rows)[:, None].to(tl.int64)
    offset = tl.arange(0, step)[None, :]
    x += r * size_k
    edges += (2 * group.to(tl.int64) * both + r) * step + offset

    head, rest = first + offset, first + steps * step + offset
    is_open = first + steps * step > end
    values = tl.where(
        head >= start,
        _columns(x, r < height, head, size_k),
        _columns(x, (r < height) & ~is_open, rest, size_k),
    )
    tl.store(edges, tl.where(tl.where(head >= start, head, rest) < end, values, 0), r < height)
    if is_open:
        last = rest - step
        values = tl.where(last < end, _columns(x, r < height, last, size_k), 0)
        tl.store(edges + both * step, values, r < height)


@triton.jit
def _locate(operands: tl.tuple, number: tl.tensor) -> tl.tuple:
    a, b, _, _, ends, groups, height, width, size_k = operands
    down, across = tl.cdiv(height, a.block_shape[0]), tl.cdiv(width, b.block_shape[0])
    group = number // (down * across)
    i, j = swizzle_tile(number % (down * across), down, across)
    start, end = bounds(ends, group, groups, size_k)
    steps = _count_steps(start, end, a.block_shape[1])
    return group, i * a.block_shape[0], j * b.block_shape[0], start, end, steps


@triton.jit
def _fetch(operands: tl.tuple, tile: tl.tuple, step: tl.tensor) -> tl.tuple:
    a, b, a_edges, b_edges, _, _, height, width, _ = operands
    group, row, col, start, end, _ = tile
    length: tl.constexpr = a.block_shape[1]
    k = (start // length + step) * length
    if (step == 0) | (k + length > end):
        edge = (2 * group + tl.minimum(step, 1)) * (height + width)
        a, b, row, col, k = a_edges, b_edges, edge + row, edge + height + col, 0
    return a.load([row, k]), b.load([col, k])


@triton.jit
def _finish(results: tl.tuple, tile: tl.tuple, total: tl.tensor) -> None:
    out, scale_a, scale_b, height, width, adds = results
    group, row, col, _, _, _ = tile
    scale_a, scale_b = scale_a + group * height, scale_b + group * width
    length: tl.constexpr = out.block_shape[2]
    parts = slices(total, total.shape[1] // length)
    for n in tl.static_range(len(parts)):
        at = col + n * length
        x = scaled(parts[n], scale_a, scale_b, row, at, height, width)
        x = x.to(out.dtype).reshape(1, x.shape[0], length)
        if adds:  # each element gets one term, so no order can matter
            out.atomic_add([group, row, at], x)
        else:
            out.store([group, row, at], x)


@triton.jit(do_not_specialize=["groups", "size_k"])
def fp8_gemm_groups_of_k(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    a_edges: tl.tensor_descriptor,
    b_edges: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    ends: tl.tensor,
    groups: tl.tensor,
    size_k: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    most_groups: tl.constexpr,
    adds: tl.constexpr,
    promote_every: tl.constexpr,
) -> None:
    rows: tl.constexpr = a.block_shape[0]
    cols: tl.constexpr = b.block_shape[0]
    each, group = tl.cdiv(height, rows) * tl.cdiv(width, cols), tl.arange(0, most_groups)
    start, end = bounds(ends, group, groups, size_k)
    turns = tiles_per_cta((group + 1) * each) - tiles_per_cta(group * each)
    own = tl.sum(tl.where(group < groups, turns * _count_steps(start, end, a.block_shape[1]), 0))
    operands = (a, b, a_edges, b_edges, ends, groups, height, width, size_k)
    results = (out, scale_a, scale_b, height, width, adds)
    tile = (0, 0, 0, 0, 0, 0)
    multiply(operands, results, own, _locate, _fetch, _finish, rows, cols, promote_every, tile)


def run(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    ends: Tensor,
    tiles: Tiles,
    dtype: torch.dtype = torch.bfloat16,
    add_to: Tensor | None = None,
) -> Tensor:
    """`add_to` must be a tensor that TMA can write."""
    (groups,), (height, size_k), (width, _) = ends.shape, a.shape, b.shape
    out = tma.new_result(a, groups, height, width, dtype=dtype) if add_to is None else add_to
    edges = _copy_edges(a, b, ends := ends.contiguous())
    tiles.launch(
        fp8_gemm_groups_of_k,
        a.device,
        *(describe(a, tiles.rows), describe(b, tiles.cols)),
        *(describe(edges.view(a.dtype), tiles.rows), describe(edges.view(b.dtype), tiles.cols)),
        describe(out, 1, tiles.rows, size_k=tiles.cols // out.itemsize),
        *(scale_a.contiguous(), scale_b.contiguous(), ends, groups, size_k, height, width),
        *(power_of_two_above(groups), add_to is not None, tiles.promote_every),
    )
    return tma.without_padding(out, width)


def _copy_edges(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    rows, (groups,), heights = 64, ends.shape, (a.shape[0], b.shape[0])
    edges = a.new_empty((2 * groups * sum(heights), BLOCK_K), dtype=torch.uint8)
    operands = (x.contiguous().view(torch.uint8) for x in (a, b))
    grid = (sum(ceil_div(height, rows) for height in heights), groups)
    fp8_group_edges[grid](*operands, ends, edges, *heights, a.shape[1], rows, BLOCK_K)
    return edges
