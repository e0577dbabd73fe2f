"""The loop of every Triton GEMM: persistent, with TMA loads, and flattened over tiles and steps, so
that a tile's first loads overlap the last tile's epilogue.

A GEMM supplies three device functions:

    locate(operands, number)      ->  a tile: (group, row, column, start, end, steps)
    fetch(operands, tile, step)   ->  the two factors of one step
    finish(results, tile, total)      the epilogue

Hopper's tensor cores add FP8 products with about 14 bits, so a long sum has to be promoted: moved
out of their accumulator from time to time.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from . import tma


class Tiles(NamedTuple):
    rows: int
    cols: int
    warps: int
    stages: int
    blocks_per_sm: int
    promote_every: int
    """In steps. 0 is never."""

    def launch(self, kernel: Any, device: torch.device, *args: Any) -> None:
        blocks = self.blocks_per_sm * tma.multiprocessors(device)
        kernel[(blocks,)](*args, num_warps=self.warps, num_stages=self.stages)


FAST = Tiles(128, 256, warps=8, stages=4, blocks_per_sm=1, promote_every=0)
CHUNKED = FAST._replace(promote_every=8)
"""On terms of one sign, chunks of 1024 lose 1.4% of the sum, and longer ones lose more."""
PROMOTED = Tiles(128, 128, warps=4, stages=3, blocks_per_sm=2, promote_every=1)
"""Promoting stalls a block's tensor cores, so a second block keeps them busy."""
TILES = {"fast": FAST, "chunked": CHUNKED, "promoted": PROMOTED}


@triton.jit
def swizzle_tile(number: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    # Tiles are numbered down bands of about 16, so that a wave shares its operands in L2.
    height = tl.cdiv(down, tl.maximum((down + 8) // 16, 1))
    top, within = number // (height * across) * height, number % (height * across)
    height = tl.minimum(down - top, height)
    return top + within % height, within // height


@triton.jit
def tiles_per_cta(tiles: tl.tensor) -> tl.tensor:
    # How many of the first `tiles` this block takes.
    return (tiles - tl.program_id(0) + tl.num_programs(0) - 1) // tl.num_programs(0)


@triton.jit
def slices(x: tl.tensor, count: tl.constexpr) -> tl.tuple:
    if count == 1:
        return (x,)
    else:  # Triton would compile what follows a return
        left, right = x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
        return slices(left, count // 2) + slices(right, count // 2)


# Beside a 128x256 accumulator, registers have room for a promoted sum only in bf16, two to a word.


@triton.jit
def _add_to_words(words: tl.tensor, x: tl.tensor) -> tl.tensor:
    even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return tl.inline_asm_elementwise(
        "{ .reg .b32 t; cvt.rn.bf16x2.f32 t, $3, $2; add.rn.bf16x2 $0, $1, t; }",
        "=r,r,r,r",
        [words, even, odd],
        tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def _unpack(words: tl.tensor) -> tl.tensor:
    pairs = tl.join(words << 16, words & -0x10000)
    return pairs.reshape(words.shape[0], 2 * words.shape[1]).to(tl.float32, bitcast=True)


@triton.jit
def multiply(
    operands: tl.tuple,
    results: tl.tuple,
    own_steps: tl.tensor,
    locate: tl.constexpr,
    fetch: tl.constexpr,
    finish: tl.constexpr,
    rows: tl.constexpr,
    cols: tl.constexpr,
    promote_every: tl.constexpr,
    tile: tl.tuple,  # any of the right types; a part that is the same in all takes no registers
) -> None:
    spare: tl.constexpr = 2  # the last chunk may have this many more steps, which saves a promotion
    uncompensated_chunks: tl.constexpr = 32
    number, step = tl.program_id(0), 0
    total, promoted = tl.zeros((rows, cols), tl.float32), tl.zeros((rows, cols // 2), tl.int32)
    for _ in range(own_steps):
        if step == 0:
            tile = locate(operands, number)
            number += tl.num_programs(0)
        a, b = fetch(operands, tile, step)
        imprecise: tl.constexpr = a.shape[1] if promote_every == 1 else None
        total = tl.dot(a, b.T, total, max_num_imprecise_acc=imprecise)
        is_last = step + 1 == tile[5]
        if promote_every > 1:
            is_due = ((step + 1) % promote_every == 0) & (step + 1 + spare < tile[5])
            if is_last | is_due:
                if is_last:
                    if tile[5] <= promote_every + spare:
                        finish(results, tile, total)
                    else:
                        finish(results, tile, total + _unpack(promoted))
                    total, promoted = tl.zeros_like(total), tl.zeros_like(promoted)
                elif step < uncompensated_chunks * promote_every:
                    total, promoted = tl.zeros_like(total), _add_to_words(promoted, total)
                else:  # what bf16 rounds off would add up, so it stays in the accumulator
                    total += _unpack(promoted)
                    promoted = _add_to_words(tl.zeros_like(promoted), total)
                    total -= _unpack(promoted)
        elif is_last:
            finish(results, tile, total)
            total = tl.zeros_like(total)
        step = tl.where(is_last, 0, step + 1)
