"""Copies memory between addresses that it reads from a table, so a CUDA graph need not know them.

Each row of the table is a source, a destination and a number of 16-byte words.
"""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _BLOCKS_PER_ROW = 4096, 264


@triton.jit(do_not_specialize=["first"])
def copy_by_table(table, first, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row = table + 3 * (first + tl.program_id(1))
    source = tl.multiple_of(tl.load(row).to(tl.pointer_type(tl.int32)), 16)
    destination = tl.multiple_of(tl.load(row + 1).to(tl.pointer_type(tl.int32)), 16)
    end = 4 * tl.load(row + 2)
    for start in range(tl.program_id(0) * BLOCK, end, tl.num_programs(0) * BLOCK):
        at = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        tl.store(destination + at, tl.load(source + at, at < end), at < end)


def run(table: Tensor, rows: range) -> None:
    if rows:
        copy_by_table[(_BLOCKS_PER_ROW, len(rows))](table, rows.start, _BLOCK, num_warps=8)
