"""The main loop of every Triton GEMM: persistent, with TMA loads, and flattened over tiles and K
steps, so that a tile's first loads overlap the previous tile's epilogue.

A GEMM supplies three device functions:

    locate(args, tile_id)         ->  a tile: (group, row, col, start, end, steps)
    load(args, tile, step)        ->  the blocks of A and B for one K step
    epilogue(results, tile, acc)

Hopper's tensor cores accumulate FP8 products with about 14 bits, so a long sum has to be promoted:
moved out of their accumulator from time to time.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from . import tma


class GemmConfig(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    ctas_per_sm: int
    promote_every: int
    """The number of K steps between promotions, or 0 for none."""

    def launch(self, kernel: Any, device: torch.device, *args: Any) -> None:
        num_ctas = self.ctas_per_sm * tma.multiprocessors(device)
        kernel[(num_ctas,)](*args, num_warps=self.num_warps, num_stages=self.num_stages)


FAST = GemmConfig(128, 256, num_warps=8, num_stages=4, ctas_per_sm=1, promote_every=0)
CHUNKED = FAST._replace(promote_every=8)
"""On terms of one sign, chunks of 1024 lose 1.4% of the sum, and longer ones lose more."""
PROMOTED = GemmConfig(128, 128, num_warps=4, num_stages=3, ctas_per_sm=2, promote_every=1)
"""Promoting stalls a CTA's tensor cores, so a second CTA per SM keeps them busy."""
CONFIGS = {"fast": FAST, "chunked": CHUNKED, "promoted": PROMOTED}


@triton.jit
def swizzle_tile(tile_id: tl.tensor, num_pid_m: tl.tensor, num_pid_n: tl.tensor) -> tl.tuple:
    # Return (pid_m, pid_n) in grouped order, with GROUP_M near 16, so a wave shares operands in L2.
    group_m = tl.cdiv(num_pid_m, tl.maximum((num_pid_m + 8) // 16, 1))
    first_m, local_id = tile_id // (group_m * num_pid_n) * group_m, tile_id % (group_m * num_pid_n)
    group_m = tl.minimum(num_pid_m - first_m, group_m)
    return first_m + local_id % group_m, local_id // group_m


@triton.jit
def tiles_per_cta(num_tiles: tl.tensor) -> tl.tensor:
    # Return how many of the first `num_tiles` tiles this CTA computes.
    return (num_tiles - tl.program_id(0) + tl.num_programs(0) - 1) // tl.num_programs(0)


@triton.jit
def split_n(x: tl.tensor, count: tl.constexpr) -> tl.tuple:
    if count == 1:
        return (x,)
    else:  # Triton would compile what follows a return
        left, right = x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
        return split_n(left, count // 2) + split_n(right, count // 2)


# Beside a 128x256 accumulator, registers have room for a promoted sum only as packed bf16x2.


@triton.jit
def _add_bf16x2(packed: tl.tensor, x: tl.tensor) -> tl.tensor:
    even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return tl.inline_asm_elementwise(
        "{ .reg .b32 t; cvt.rn.bf16x2.f32 t, $3, $2; add.rn.bf16x2 $0, $1, t; }",
        "=r,r,r,r",
        [packed, even, odd],
        tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def _unpack_bf16x2(packed: tl.tensor) -> tl.tensor:
    pairs = tl.join(packed << 16, packed & -0x10000)
    return pairs.reshape(packed.shape[0], 2 * packed.shape[1]).to(tl.float32, bitcast=True)


@triton.jit
def mainloop(
    args: tl.tuple,
    results: tl.tuple,
    iters: tl.tensor,
    locate: tl.constexpr,
    load: tl.constexpr,
    epilogue: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    promote_every: tl.constexpr,
    tile: tl.tuple,  # a dummy of the right types; a field that never changes takes no registers
) -> None:
    slack: tl.constexpr = 2  # the last chunk may have this many more steps, which saves a promotion
    uncompensated_chunks: tl.constexpr = 32
    tile_id, step = tl.program_id(0), 0
    acc, promoted = (
        tl.zeros((BLOCK_M, BLOCK_N), tl.float32),
        tl.zeros((BLOCK_M, BLOCK_N // 2), tl.int32),
    )
    for _ in range(iters):
        if step == 0:
            tile = locate(args, tile_id)
            tile_id += tl.num_programs(0)
        a, b = load(args, tile, step)
        imprecise: tl.constexpr = a.shape[1] if promote_every == 1 else None
        acc = tl.dot(a, b.T, acc, max_num_imprecise_acc=imprecise)
        is_last = step + 1 == tile[5]
        if promote_every > 1:
            is_due = ((step + 1) % promote_every == 0) & (step + 1 + slack < tile[5])
            if is_last | is_due:
                if is_last:
                    if tile[5] <= promote_every + slack:
                        epilogue(results, tile, acc)
                    else:
                        epilogue(results, tile, acc + _unpack_bf16x2(promoted))
                    acc, promoted = tl.zeros_like(acc), tl.zeros_like(promoted)
                elif step < uncompensated_chunks * promote_every:
                    acc, promoted = tl.zeros_like(acc), _add_bf16x2(promoted, acc)
                else:  # bf16's rounding error would build up, so it stays in the accumulator
                    acc += _unpack_bf16x2(promoted)
                    promoted = _add_bf16x2(tl.zeros_like(promoted), acc)
                    acc -= _unpack_bf16x2(promoted)
        elif is_last:
            epilogue(results, tile, acc)
            acc = tl.zeros_like(acc)
        step = tl.where(is_last, 0, step + 1)
