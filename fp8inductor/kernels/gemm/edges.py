"""Lets TMA, which loads whole aligned K steps, serve groups that start and end anywhere along K.

torch's own K-grouped GEMM needs sizes that are multiples of 16, and so a copy of both operands.
Here a group's first step, and its last unless that is full, are loaded from "edges": copies with
other groups' columns zeroed. Columns that overflow the last step go into the unused beginning of
the first.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..indexing import ceil_div
from .groups import group_bounds


@triton.jit
def count_steps(start: tl.tensor, end: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    return tl.maximum((end - start + BLOCK_K - 1) // BLOCK_K, 1)


@triton.jit
def _load_columns(x: tl.tensor, mask: tl.tensor, c: tl.tensor, K: tl.tensor) -> tl.tensor:
    return tl.load(x + c, mask=mask & (c < K))


@triton.jit
def fp8_group_edges(
    a: tl.tensor,
    b: tl.tensor,
    offs: tl.tensor,
    edges: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Each edge has the rows of `a`, and then those of `b`.
    group, pid, num_pid_a = tl.program_id(1), tl.program_id(0), tl.cdiv(M, BLOCK)
    x, x_rows, edge_rows = a, M, M + N
    if pid >= num_pid_a:
        x, x_rows, pid, edges = b, N, pid - num_pid_a, edges + M * BLOCK_K
    start, end = group_bounds(offs, group, tl.num_programs(1), K)
    first, steps = start // BLOCK_K * BLOCK_K, count_steps(start, end, BLOCK_K)
    r = pid * BLOCK + tl.arange(0, BLOCK)[:, None].to(tl.int64)
    offset = tl.arange(0, BLOCK_K)[None, :]
    x += r * K
    edges += (2 * group.to(tl.int64) * edge_rows + r) * BLOCK_K + offset

    head, rest = first + offset, first + steps * BLOCK_K + offset
    is_partial = first + steps * BLOCK_K > end
    values = tl.where(
        head >= start,
        _load_columns(x, r < x_rows, head, K),
        _load_columns(x, (r < x_rows) & ~is_partial, rest, K),
    )
    tl.store(edges, tl.where(tl.where(head >= start, head, rest) < end, values, 0), r < x_rows)
    if is_partial:
        last = rest - BLOCK_K
        values = tl.where(last < end, _load_columns(x, r < x_rows, last, K), 0)
        tl.store(edges + edge_rows * BLOCK_K, values, r < x_rows)


def copy(a: Tensor, b: Tensor, offs: Tensor, block_k: int) -> Tensor:
    """Return each group's two edges, one below the other."""
    block, (groups,), row_counts = 64, offs.shape, (a.shape[0], b.shape[0])
    edges = a.new_empty((2 * groups * sum(row_counts), block_k), dtype=torch.uint8)
    operands = (x.contiguous().view(torch.uint8) for x in (a, b))
    grid = (sum(ceil_div(x_rows, block) for x_rows in row_counts), groups)
    fp8_group_edges[grid](*operands, offs, edges, *row_counts, a.shape[1], block, block_k)
    return edges
