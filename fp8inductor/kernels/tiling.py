"""How a matrix is split among thread blocks. `tools/tune_tiles.py` measures the choices."""

from collections.abc import Sequence
from typing import NamedTuple

from .indexing import AXES
from .program import REDUCTIONS, Program

MAX_ROW_LENGTH = 16384
"""The longest row that a block can hold in registers next to its column accumulators."""

_BLOCKS_TO_FILL_GPU = 4 * 132


class Tiling(NamedTuple):
    """A block handles `steps` tiles of `rows` x `cols`, one below the other."""

    rows: int
    cols: int
    steps: int = 1
    warps: int = 4
    stages: int = 1


def _power_of_two_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def choose(program: Program, shape_hint: Sequence[int]) -> Tiling:
    """Pick tiles from the program's structure. Any tiling is right for any size."""
    rows, cols = shape_hint
    width = _power_of_two_above(max(cols, 16))
    matrices = sum(
        value.op == "load" and len(span) == len(AXES)
        for value, span in zip(program.values, program.spans, strict=True)
    )
    if program.needs_whole_rows:
        tile = Tiling(max(4096 // width, 1), width, warps=16 if width > 8192 else 8)
    elif program.transposes:
        tile = Tiling(64, 64 if matrices > 1 else 128)
    else:
        tile = Tiling(4096 // min(width, 256), min(width, 256))
    if any(value.op in REDUCTIONS and 0 in value.attr for value in program.values):
        # A column's result costs a block an atomic or a partial sum: spread that over many rows.
        tiles = -(-rows // tile.rows) * -(-cols // tile.cols)
        steps = _power_of_two_above(tiles // _BLOCKS_TO_FILL_GPU + 1) // 2
        tile = tile._replace(steps=max(1, min(steps, 128 // tile.rows)))
    return tile
