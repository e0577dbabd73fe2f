"""The M-grouped GEMM: the experts' forward and dgrad, with group offsets that only the GPU knows.

No tile spans two groups, so a first kernel builds a table with an entry for each `pid_m`. A dense
GEMM is one group, and needs no table. A is [M, K], B is [G, N, K] and `offs` is [G].
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools import ragged_tma

from ..tiling import next_power_of_2
from . import template, tma
from .template import GemmConfig, mainloop, split_n, swizzle_tile, tiles_per_cta


@triton.jit
def group_bounds(offs: tl.tensor, group: tl.tensor, G: tl.tensor, limit: tl.tensor) -> tl.tuple:
    start = tl.load(offs + group - 1, mask=(group > 0) & (group < G), other=0)
    end = tl.load(offs + group, mask=group < G, other=0)
    start = tl.minimum(tl.maximum(start, 0), limit)
    return start, tl.minimum(tl.maximum(end, start), limit)


@triton.jit(do_not_specialize=["G", "M", "capacity"])
def fp8_group_tiles(
    offs: tl.tensor,
    table: tl.tensor,
    G: tl.tensor,
    M: tl.tensor,
    capacity: tl.tensor,
    BLOCK_M: tl.constexpr,
    MAX_GROUPS: tl.constexpr,
) -> None:
    # The table holds num_pid_m, then for each pid_m its group, its first row and the group's end.
    group, all_groups = tl.program_id(0), tl.arange(0, MAX_GROUPS)
    starts, stops = group_bounds(offs, all_groups, G, M)
    counts = tl.cdiv(stops - starts, BLOCK_M)
    tl.store(table, tl.minimum(tl.sum(counts), capacity), mask=group == 0)
    first = tl.sum(tl.where(all_groups < group, counts, 0))
    start, end = group_bounds(offs, group, G, M)
    for i in range(tl.minimum(tl.cdiv(end - start, BLOCK_M), capacity - first)):
        entry = table + 1 + 3 * (first + i)
        tl.store(entry, group)
        tl.store(entry + 1, start + i * BLOCK_M)
        tl.store(entry + 2, end)


@triton.jit
def load_table_entry(table: tl.tensor, pid_m: tl.tensor) -> tl.tuple:
    entry = table + 1 + 3 * pid_m
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def _locate(args: tl.tuple, tile_id: tl.tensor) -> tl.tuple:
    a, b, table, M, num_pid_m, num_pid_n, steps = args
    pid_m, pid_n = swizzle_tile(tile_id, num_pid_m, num_pid_n)
    if table is None:
        group, row, end = 0, pid_m * a.block_shape[0], M
    else:
        group, row, end = load_table_entry(table, pid_m)
    return group, row, pid_n * b.block_shape[1], 0, end, steps


@triton.jit
def _load(args: tl.tuple, tile: tl.tuple, step: tl.tensor) -> tl.tuple:
    a, b = args[0], args[1]
    parts: tl.constexpr = b.block_shape[0]
    k = step * a.block_shape[1]
    b_tile = b.load([tile[0] * parts, tile[2], k])
    return a.load([tile[1], k]), b_tile.reshape(parts * b.block_shape[1], a.block_shape[1])


@triton.jit
def m_grouped_mainloop(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    table: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    results: tl.tuple,
    epilogue: tl.constexpr,
    promote_every: tl.constexpr,
) -> None:
    BLOCK_M: tl.constexpr = a.block_shape[0]
    BLOCK_N: tl.constexpr = b.block_shape[0] * b.block_shape[1]
    num_pid_m = tl.cdiv(M, BLOCK_M) if table is None else tl.load(table)
    num_pid_n, steps = tl.cdiv(N, b.block_shape[1]), tl.cdiv(K, a.block_shape[1])
    args, iters = (
        (a, b, table, M, num_pid_m, num_pid_n, steps),
        tiles_per_cta(num_pid_m * num_pid_n) * steps,
    )
    tile = (0, 0, 0, 0, 0, 0)
    mainloop(args, results, iters, _locate, _load, epilogue, BLOCK_M, BLOCK_N, promote_every, tile)


@triton.jit
def apply_scales(
    x: tl.tensor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
) -> tl.tensor:
    r, c = row + tl.arange(0, x.shape[0]), col + tl.arange(0, x.shape[1])
    x *= tl.load(scale_a + r, mask=r < M)[:, None]
    return x * tl.load(scale_b + c, mask=c < N)[None, :]


@triton.jit
def store_tile(
    out: tl.tensor_descriptor, part: tl.constexpr, tile: tl.tuple, col: tl.tensor, x: tl.tensor
) -> None:
    first, second, row = ragged_tma.to_ragged_indices(0, tile[4], tile[1])
    data = x.to(tl.bfloat16).reshape(1, 1, 1, x.shape[0], x.shape[1])
    out.store([first, second, part, row, col], data)


@triton.jit
def scale_and_store(results: tl.tuple, tile: tl.tuple, acc: tl.tensor) -> None:
    out, scale_a, scale_b, scale_stride, N = results
    group, row, col, _, end, _ = tile
    SUB_N: tl.constexpr = out.block_shape[4]  # half a tile, which leaves shared memory to loads
    subtiles = split_n(acc, acc.shape[1] // SUB_N)
    for i in tl.static_range(len(subtiles)):
        sub_col = col + i * SUB_N
        x = apply_scales(subtiles[i], scale_a, scale_b + group * scale_stride, row, sub_col, end, N)
        store_tile(out, 0, tile, sub_col, x)


@triton.jit
def fp8_gemm_groups_of_rows(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    table: tl.tensor,
    out: tl.tensor_descriptor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    scale_stride: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    promote_every: tl.constexpr,
) -> None:
    results = (out, scale_a, scale_b, scale_stride, N)
    m_grouped_mainloop(a, b, table, 0, N, K, results, scale_and_store, promote_every)


def tile_table(offs: Tensor, m: int, block_m: int) -> Tensor:
    (groups,) = offs.shape
    capacity, max_groups = m // block_m + groups, next_power_of_2(groups)
    table = offs.new_empty(1 + 3 * capacity, dtype=torch.int32)
    fp8_group_tiles[(groups,)](offs.contiguous(), table, groups, m, capacity, block_m, max_groups)
    return table


def ragged_descriptor(out: Tensor, parts: int, block_m: int, block_n: int) -> Any:
    """Return the TMA descriptor with which `store_tile` writes no row past its group's end."""
    m, n = out.shape
    by_part = out.as_strided((parts, m, n // parts), (n // parts, n, 1))
    return ragged_tma.create_ragged_descriptor(by_part, [1, block_m, block_n], ragged_dim=1)


def run(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Tensor, config: GemmConfig
) -> Tensor:
    """Run the GEMM. The rows after the last group are left uninitialized."""
    operands = (tma.descriptor(a, config.block_m), tma.descriptor(b, 1, config.block_n))
    return launch(fp8_gemm_groups_of_rows, operands, b, scale_a, scale_b, offs, config)


def launch(
    kernel: Any,
    operands: tuple[Any, ...],
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor,
    config: GemmConfig,
) -> Tensor:
    """Launch an M-grouped `kernel`, whose arguments before the tile table are `operands`."""
    m, (_, n, k) = len(scale_a), b.shape
    if config is template.CHUNKED and k <= config.promote_every * tma.BLOCK_K:
        config = template.FAST
    if scale_b.stride(1) != 1:
        scale_b = scale_b.contiguous()
    out = tma.empty_output(b, m, n)
    config.launch(
        kernel,
        b.device,
        *operands,
        tile_table(offs, m, config.block_m),
        ragged_descriptor(out, 1, config.block_m, config.block_n // 2),
        *(scale_a.contiguous(), scale_b, scale_b.stride(0), n, k, config.promote_every),
    )
    return tma.unpad(out, n)
