"""The K-grouped GEMM: the experts' wgrad, [M, K] x [N, K] -> [G, M, N], with `offs` along K.

torch's own needs group sizes that are multiples of 16, which costs a copy of both operands. Here a
group starts and ends anywhere, while TMA loads whole aligned K steps. So a group's first step, and
its last unless that is full, are loaded from "edges": copies with other groups' columns zeroed.
Columns that overflow the last step go into the unused beginning of the first.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..indexing import ceil_div
from ..tiling import next_power_of_2
from . import tma
from .m_grouped import apply_scales, group_bounds
from .template import GemmConfig, mainloop, split_n, swizzle_tile, tiles_per_cta
from .tma import descriptor


@triton.jit
def _count_steps(start: tl.tensor, end: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.cdiv(end - start, BLOCK_K), 1)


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
    first, steps = start // BLOCK_K * BLOCK_K, _count_steps(start, end, BLOCK_K)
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


@triton.jit
def _locate(args: tl.tuple, tile_id: tl.tensor) -> tl.tuple:
    a, b, _, _, offs, G, M, N, K = args
    num_pid_m, num_pid_n = tl.cdiv(M, a.block_shape[0]), tl.cdiv(N, b.block_shape[0])
    group = tile_id // (num_pid_m * num_pid_n)
    pid_m, pid_n = swizzle_tile(tile_id % (num_pid_m * num_pid_n), num_pid_m, num_pid_n)
    start, end = group_bounds(offs, group, G, K)
    steps = _count_steps(start, end, a.block_shape[1])
    return group, pid_m * a.block_shape[0], pid_n * b.block_shape[0], start, end, steps


@triton.jit
def _load(args: tl.tuple, tile: tl.tuple, step: tl.tensor) -> tl.tuple:
    a, b, a_edges, b_edges, _, _, M, N, _ = args
    group, row, col, start, end, _ = tile
    BLOCK_K: tl.constexpr = a.block_shape[1]
    k = (start // BLOCK_K + step) * BLOCK_K
    if (step == 0) | (k + BLOCK_K > end):
        edge = (2 * group + tl.minimum(step, 1)) * (M + N)
        a, b, row, col, k = a_edges, b_edges, edge + row, edge + M + col, 0
    return a.load([row, k]), b.load([col, k])


@triton.jit
def _epilogue(results: tl.tuple, tile: tl.tuple, acc: tl.tensor) -> None:
    out, scale_a, scale_b, M, N, accumulate = results
    group, row, col, _, _, _ = tile
    scale_a, scale_b = scale_a + group * M, scale_b + group * N
    SUB_N: tl.constexpr = out.block_shape[2]
    subtiles = split_n(acc, acc.shape[1] // SUB_N)
    for i in tl.static_range(len(subtiles)):
        sub_col = col + i * SUB_N
        x = apply_scales(subtiles[i], scale_a, scale_b, row, sub_col, M, N)
        x = x.to(out.dtype).reshape(1, x.shape[0], SUB_N)
        if accumulate:  # deterministic, because each element gets only one term
            out.atomic_add([group, row, sub_col], x)
        else:
            out.store([group, row, sub_col], x)


@triton.jit(do_not_specialize=["G", "K"])
def fp8_gemm_groups_of_k(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    a_edges: tl.tensor_descriptor,
    b_edges: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    offs: tl.tensor,
    G: tl.tensor,
    K: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    MAX_GROUPS: tl.constexpr,
    accumulate: tl.constexpr,
    promote_every: tl.constexpr,
) -> None:
    BLOCK_M: tl.constexpr = a.block_shape[0]
    BLOCK_N: tl.constexpr = b.block_shape[0]
    per_group, group = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N), tl.arange(0, MAX_GROUPS)
    start, end = group_bounds(offs, group, G, K)
    tiles = tiles_per_cta((group + 1) * per_group) - tiles_per_cta(group * per_group)
    iters = tl.sum(tl.where(group < G, tiles * _count_steps(start, end, a.block_shape[1]), 0))
    args = (a, b, a_edges, b_edges, offs, G, M, N, K)
    results = (out, scale_a, scale_b, M, N, accumulate)
    tile = (0, 0, 0, 0, 0, 0)
    mainloop(args, results, iters, _locate, _load, _epilogue, BLOCK_M, BLOCK_N, promote_every, tile)


def run(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor,
    cfg: GemmConfig,
    dtype: torch.dtype = torch.bfloat16,
    add_to: Tensor | None = None,
) -> Tensor:
    """Run the GEMM, accumulating into `add_to` if given, which must be `tma.is_aligned`."""
    (groups,), (m, k), (n, _) = offs.shape, a.shape, b.shape
    out = tma.empty_output(a, groups, m, n, dtype=dtype) if add_to is None else add_to
    edges = _copy_edges(a, b, offs := offs.contiguous())
    cfg.launch(
        fp8_gemm_groups_of_k,
        a.device,
        *(descriptor(a, cfg.block_m), descriptor(b, cfg.block_n)),
        *(
            descriptor(edges.view(a.dtype), cfg.block_m),
            descriptor(edges.view(b.dtype), cfg.block_n),
        ),
        descriptor(out, 1, cfg.block_m, inner=cfg.block_n // out.itemsize),
        *(scale_a.contiguous(), scale_b.contiguous(), offs, groups, k, m, n),
        *(next_power_of_2(groups), add_to is not None, cfg.promote_every),
    )
    return tma.unpad(out, n)


def _copy_edges(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    block, (groups,), row_counts = 64, offs.shape, (a.shape[0], b.shape[0])
    edges = a.new_empty((2 * groups * sum(row_counts), tma.BLOCK_K), dtype=torch.uint8)
    operands = (x.contiguous().view(torch.uint8) for x in (a, b))
    grid = (sum(ceil_div(x_rows, block) for x_rows in row_counts), groups)
    fp8_group_edges[grid](*operands, offs, edges, *row_counts, a.shape[1], block, tma.BLOCK_K)
    return edges
