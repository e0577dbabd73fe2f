"""The GEMM of `rows.py`, with a left factor whose rows are read by their numbers.

Hopper's TMA cannot gather, so the threads load that factor themselves.
"""

import triton
import triton.language as tl
from torch import Tensor

from . import rows, tma
from .rows import finish_rows, listed_tile
from .template import Tiles, multiply, swizzle_tile, tiles_per_cta


@triton.jit
def _locate(operands: tl.tuple, number: tl.tensor) -> tl.tuple:
    _, b, table, sources, lanes, down, across, steps, _ = operands
    i, j = swizzle_tile(number, down, across)
    group, row, end = listed_tile(table, i)
    taken = tl.load(sources + row + lanes, mask=row + lanes < end, other=-1)
    return group, row, j * b.block_shape[1], taken, end, steps


@triton.jit
def _fetch(operands: tl.tuple, tile: tl.tuple, step: tl.tensor) -> tl.tuple:
    a, b, size_k = operands[0], operands[1], operands[8]
    length: tl.constexpr = b.block_shape[2]
    right = b.load([tile[0], tile[2], step * length]).reshape(b.block_shape[1], length)
    taken, k = tile[3][:, None], step * length + tl.arange(0, length)[None, :]
    inside = (taken >= 0) & (k < size_k)
    return tl.load(a + taken.to(tl.int64) * size_k + k, mask=inside, other=0.0), right


@triton.jit
def fp8_gemm_gathered_rows(
    a: tl.tensor,
    b: tl.tensor_descriptor,
    sources: tl.tensor,
    table: tl.tensor,
    out: tl.tensor_descriptor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    scale_stride: tl.constexpr,
    width: tl.constexpr,
    size_k: tl.constexpr,
    promote_every: tl.constexpr,
) -> None:
    height: tl.constexpr = out.block_shape[3]
    cols: tl.constexpr = b.block_shape[1]
    down, across, steps = tl.load(table), tl.cdiv(width, cols), tl.cdiv(size_k, b.block_shape[2])
    lanes, own = tl.arange(0, height), tiles_per_cta(down * across) * steps
    operands = (a, b, table, sources, lanes, down, across, steps, size_k)
    results = (out, scale_a, scale_b, scale_stride, width)
    tile = (0, 0, 0, lanes, 0, steps)
    multiply(
        operands, results, own, _locate, _fetch, finish_rows, height, cols, promote_every, tile
    )


def run(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    ends: Tensor,
    tiles: Tiles,
    sources: Tensor,
) -> Tensor:
    """`sources` is int32, and negative for a row of zeros. `scale_a` has a row for each of them."""
    factors = (a.contiguous(), tma.describe(b, 1, tiles.cols), sources.contiguous())
    return rows.launch(fp8_gemm_gathered_rows, factors, b, scale_a, scale_b, ends, tiles)
