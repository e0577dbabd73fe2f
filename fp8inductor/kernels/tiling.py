"""How a matrix is split among thread blocks. `tools/tune_tiles.py` measures the choices."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .indexing import ROW
from .program import REDUCTIONS, Program

MAX_ROW_LENGTH = 16384
"""The longest row that a block can hold in registers next to its column accumulators."""

_SMS = 132
_PREFETCH_BYTES = 96 * 1024
"""Shared memory for loads in flight. Every GPU with FP8 units has a little more than this."""


class Tiling(NamedTuple):
    """Tiles of `rows` x `cols`. `row_blocks` blocks take turns down a column of tiles; with 0, each
    tile has a block of its own.
    """

    rows: int
    cols: int
    row_blocks: int = 0
    warps: int = 4
    stages: int = 1


def _power_of_two_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def choose(program: Program, cols: int, dtypes: Sequence[torch.dtype]) -> Tiling:
    """Pick tiles from the program's structure. For a symbolic width, `cols` is a hint."""
    width = _power_of_two_above(max(cols, 16))
    loaded = [dtypes[position].itemsize for position, _ in program.matrix_loads]
    reduces_rows = any(value.op in REDUCTIONS and ROW in value.attr for value in program.values)
    if program.needs_whole_rows:
        tile = Tiling(max(2048 // width, 1), width, warps=min(max(width // 512, 4), 32))
    elif program.transposes:
        tile = Tiling(64, 64 if len(loaded) > 1 else 128)
    else:
        width = min(width, 128 if reduces_rows else 256)
        tile = Tiling(2048 // width, width)
    if not reduces_rows:
        return tile
    # A column's result costs a block an atomic or a partial sum: spread that over many rows.
    blocks = _SMS * max(16 // tile.warps, 1) if program.needs_whole_rows else 8 * _SMS
    row_blocks = max(blocks // math.ceil(max(cols, 1) / tile.cols), 1)
    # Loading one tile ahead gains nothing; two do.
    prefetch = 2 * sum(loaded) * tile.rows * tile.cols <= _PREFETCH_BYTES
    return tile._replace(row_blocks=row_blocks, stages=3 if prefetch else 1)
