"""What the grouped GEMMs share: how their tiles are found from offsets that only the GPU knows.

An M-grouped GEMM, the experts' forward or dgrad, is [M, K] x [G, N, K] with `offs` along M. A
K-grouped one, their wgrad, is [M, K] x [N, K] -> [G, M, N] with `offs` along K.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..tiling import next_power_of_2


@triton.jit
def swizzle_tile(tile_id: tl.tensor, num_pid_m: tl.tensor, num_pid_n: tl.tensor) -> tl.tuple:
    # Return (pid_m, pid_n) in grouped order, with GROUP_M near 8, so a wave shares operands in L2.
    bands = tl.maximum((num_pid_m + 4) // 8, 1)
    group_m = (num_pid_m + bands - 1) // bands
    first_m, local_id = tile_id // (group_m * num_pid_n) * group_m, tile_id % (group_m * num_pid_n)
    group_m = tl.minimum(num_pid_m - first_m, group_m)
    return first_m + local_id % group_m, local_id // group_m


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


def tile_table(offs: Tensor, m: int, block_m: int) -> Tensor:
    """Return the rows of each tile of an M-grouped GEMM. No tile spans two groups."""
    (groups,) = offs.shape
    capacity, max_groups = m // block_m + groups, next_power_of_2(groups)
    table = offs.new_empty(1 + 3 * capacity, dtype=torch.int32)
    fp8_group_tiles[(groups,)](offs.contiguous(), table, groups, m, capacity, block_m, max_groups)
    return table
