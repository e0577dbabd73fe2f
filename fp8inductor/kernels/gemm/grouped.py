"""Persistent TMA GEMMs over groups whose ends only the GPU knows. `gemms` has their reference.

Blocks take a group's tiles in turn, and carry on in the next group where they left off.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..device_functions import place_tile
from . import tma
from .tma import BLOCK_K, describe


class _Tiles(NamedTuple):
    rows: int
    cols: int
    warps: int
    stages: int
    blocks_per_sm: int


_FAST = _Tiles(128, 256, warps=8, stages=3, blocks_per_sm=1)
_PROMOTED = _Tiles(128, 128, warps=4, stages=3, blocks_per_sm=2)
"""Promoting stalls a block's tensor cores, so a second block keeps them busy."""


@triton.jit
def _end_of(group: tl.tensor, ends: tl.tensor, start: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(ends + group), start), limit)


@triton.jit
def _share(turn: tl.tensor, tiles: tl.tensor) -> tl.tuple:
    # How many of a group's tiles the block takes, and its turn in the next group. A loop must not
    # start at `turn`: Triton 3.6 takes a value that is only a loop's bound for unchanging.
    blocks = tl.num_programs(0)
    return (tiles - turn + blocks - 1) // blocks, (turn + blocks - tiles % blocks) % blocks


@triton.jit
def _store(
    total: tl.tensor,
    out: tl.tensor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
) -> None:
    r, c = row + tl.arange(0, total.shape[0]), col + tl.arange(0, total.shape[1])
    total *= tl.load(scale_a + r, mask=r < height)[:, None]
    total *= tl.load(scale_b + c, mask=c < width)[None, :]
    address = out + r[:, None].to(tl.int64) * width + c[None, :]
    tl.store(address, total.to(tl.bfloat16), mask=(r < height)[:, None] & (c < width)[None, :])


@triton.jit(do_not_specialize=["groups", "height"])
def fp8_gemm_groups_of_rows(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    width: tl.constexpr,
    size_k: tl.constexpr,
    scale_stride: tl.constexpr,
    promote_every: tl.constexpr,
) -> None:
    rows: tl.constexpr = a.block_shape[0]
    cols: tl.constexpr = b.block_shape[1]
    step: tl.constexpr = a.block_shape[1]
    turn, start, across = tl.program_id(0), 0, tl.cdiv(width, cols)
    for group in range(groups):
        end = _end_of(group, ends, start, height)
        down = tl.cdiv(end - start, rows)
        count, next_turn = _share(turn, down * across)
        for taken in range(count):
            i, j = place_tile(turn + taken * tl.num_programs(0), down, across)
            row, col = start + i * rows, j * cols
            total = tl.zeros((rows, cols), tl.float32)
            for k in range(0, size_k, step):
                left, right = a.load([row, k]), b.load([group, col, k]).reshape(cols, step)
                total = tl.dot(left, right.T, total, max_num_imprecise_acc=promote_every)
            _store(total, out, scale_a, scale_b + group * scale_stride, row, col, end, width)
        turn, start = next_turn, end


# A group of the contraction starts and ends anywhere, and TMA reads whole aligned steps. So a
# group's first and last steps are read from copies, in which other groups' columns are zero. What
# the last step cannot hold goes into the unused beginning of the first.


@triton.jit
def _steps(start: tl.tensor, end: tl.tensor, step: tl.constexpr) -> tl.tuple:
    return start // step * step, tl.maximum(tl.cdiv(end - start, step), 1)


@triton.jit
def _columns(x: tl.tensor, inside: tl.tensor, c: tl.tensor, size_k: tl.tensor) -> tl.tensor:
    return tl.load(x + c, mask=inside & (c < size_k))


@triton.jit
def fp8_group_edges(
    x: tl.tensor,
    ends: tl.tensor,
    edges: tl.tensor,
    height: tl.constexpr,
    size_k: tl.tensor,
    rows: tl.constexpr,
    step: tl.constexpr,
) -> None:
    group = tl.program_id(1)
    start = _end_of(tl.maximum(group - 1, 0), ends, 0, size_k) * (group > 0)
    end = _end_of(group, ends, start, size_k)
    first, steps = _steps(start, end, step)
    r = tl.program_id(0) * rows + tl.arange(0, rows)[:, None].to(tl.int64)
    offset = tl.arange(0, step)[None, :]
    x += r * size_k
    edges += (2 * group * height + r) * step + offset

    head, rest = first + offset, first + steps * step + offset
    values = tl.where(
        head >= start, _columns(x, r < height, head, size_k), _columns(x, r < height, rest, size_k)
    )
    tl.store(edges, tl.where(tl.where(head >= start, head, rest) < end, values, 0), r < height)
    last = rest - step
    values = tl.where(last < end, _columns(x, r < height, last, size_k), 0)
    tl.store(edges + height * step, values, r < height)


@triton.jit(do_not_specialize=["groups", "size_k"])
def fp8_gemm_groups_of_k(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    a_edges: tl.tensor_descriptor,
    b_edges: tl.tensor_descriptor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    groups: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    size_k: tl.tensor,
) -> None:
    rows: tl.constexpr = a.block_shape[0]
    cols: tl.constexpr = b.block_shape[0]
    step: tl.constexpr = a.block_shape[1]
    turn, start = tl.program_id(0), 0
    down, across = tl.cdiv(height, rows), tl.cdiv(width, cols)
    for group in range(groups):
        end = _end_of(group, ends, start, size_k)
        first, steps = _steps(start, end, step)
        tl.assume(steps > 0)
        count, next_turn = _share(turn, down * across)
        for taken in range(count):
            i, j = place_tile(turn + taken * tl.num_programs(0), down, across)
            row, col = i * rows, j * cols
            total = tl.zeros((rows, cols), tl.float32)
            for n in range(steps):
                if (n == 0) | (n == steps - 1):
                    left, right, edge, k = a_edges, b_edges, 2 * group + tl.minimum(n, 1), 0
                else:
                    left, right, edge, k = a, b, 0, first + n * step
                x, y = left.load([edge * height + row, k]), right.load([edge * width + col, k])
                total = tl.dot(x, y.T, total, max_num_imprecise_acc=step)
            _store(total, out, scale_a, scale_b, row, col, height, width)
        turn, start = next_turn, end
        out += tl.full((), height * width, tl.int64)


def of_rows(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, ends: Tensor, fast_accum: bool
) -> Tensor:
    """The rows after the last group are not written."""
    tiles = _FAST if fast_accum else _PROMOTED
    groups, width, _ = b.shape
    if scale_b.stride(1) != 1:
        scale_b = scale_b.contiguous()
    out = a.new_empty((len(a), width), dtype=torch.bfloat16)
    fp8_gemm_groups_of_rows[(tiles.blocks_per_sm * tma.multiprocessors(a.device),)](
        describe(a, tiles.rows),
        describe(b, 1, tiles.cols),
        *(scale_a.contiguous(), scale_b, ends.contiguous(), out),
        *(groups, len(a), width, a.shape[1], scale_b.stride(0)),
        promote_every=None if fast_accum else BLOCK_K,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return out


def of_contraction(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, ends: Tensor) -> Tensor:
    tiles, ends = _PROMOTED, ends.contiguous()
    out = a.new_empty((len(ends), len(a), len(b)), dtype=torch.bfloat16)
    fp8_gemm_groups_of_k[(tiles.blocks_per_sm * tma.multiprocessors(a.device),)](
        describe(a, tiles.rows),
        describe(b, tiles.cols),
        describe(_edges(a, ends), tiles.rows),
        describe(_edges(b, ends), tiles.cols),
        *(scale_a.contiguous(), scale_b.contiguous(), ends, out),
        *(*out.shape, a.shape[1]),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return out


def _edges(x: Tensor, ends: Tensor) -> Tensor:
    rows = 64
    edges = x.new_empty((2 * len(ends) * len(x), BLOCK_K), dtype=torch.uint8)
    fp8_group_edges[triton.cdiv(len(x), rows), len(ends)](
        x.contiguous().view(torch.uint8), ends, edges, *x.shape, rows, BLOCK_K
    )
    return edges.view(x.dtype)
