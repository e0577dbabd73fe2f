"""How a matrix is split among CTAs. `tools/tune_tiles.py` measures the choices."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch

from ..core.devices import TARGETS
from ..core.formats import SWIZZLE_TILE
from .indexing import COL, ROW, divides, shared_columns
from .program import Program

MAX_ROW_LENGTH = 16384
"""The longest row that a CTA can hold in registers next to its column accumulators."""
MAX_BARE_ROW_LENGTH = 32768
"""The longest row that a CTA can hold without column accumulators."""

_BLOCK = 128
"""The scaling block size that the tilings are tuned for."""
_SMS = 132


class Tiling(NamedTuple):
    """Tiles of `rows` x `cols`. `row_blocks` CTAs share a column of tiles; 0 is one per tile."""

    rows: int
    cols: int
    row_blocks: int = 0
    warps: int = 4
    stages: int = 1
    vector: int = 0
    """If not 0, a thread holds this many columns of four adjacent rows, to transpose them."""
    slabs: int = 0
    """If not 0, a tile is split into this many row slabs, and again into as many column slabs."""
    column_major: bool = False
    """If set, program ids run in column-major order, so that repeated rows stay in L2."""

    def slab(self, whole_axis: int) -> "Tiling":
        if whole_axis == COL:
            return self._replace(rows=self.rows // self.slabs, vector=0, slabs=0)
        return self._replace(cols=self.cols // self.slabs, slabs=0)

    @property
    def lanes(self) -> int:
        """Return how many threads share a column, or 0 without `vector`."""
        return 32 * self.warps * self.vector // self.cols


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def _shared_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return TARGETS["h100"].shared_bytes
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin


def _choose_for_block_scales(program: Program) -> Tiling:
    if program.is_mx:  # several blocks per tile, so that a tile's row fills a cache line
        return Tiling(32, SWIZZLE_TILE, vector=8 if program.transposes else 0)
    if set((sides := dict(program.block_sides)).values()) != {_BLOCK}:
        return Tiling(sides.get(ROW, 32), sides.get(COL, 64))
    if ROW not in program.blocked:
        return Tiling(32, _BLOCK)
    if COL not in program.blocked:
        return Tiling(_BLOCK, 32 if len(program.matrix_loads) > 1 else 64, vector=8)
    if program.blocked_values > 1 and program.has_only_1d_blocks:
        return Tiling(_BLOCK, _BLOCK, warps=8, vector=4, slabs=4)
    if program.blocked_values > 1:
        return Tiling(_BLOCK, _BLOCK, warps=16)
    return Tiling(_BLOCK, _BLOCK, warps=8, vector=8 if len(program.matrix_loads) == 1 else 4)


def choose(
    program: Program, cols: int, dtypes: Sequence[torch.dtype], device: torch.device
) -> Tiling:
    """Pick tiles from the program's structure. For a symbolic width, `cols` is a hint."""
    width = next_power_of_2(max(cols, 16))
    itemsizes = [dtypes[position].itemsize for position, _ in program.matrix_loads]
    warps_per_sm, is_narrow = 32, cols < width <= 1024
    loads_block_scales = any(shared_columns(index) > 1 for _, index in program.matrix_loads)
    gathers = sum(value.op == "gather" for value in program.values)
    looks_up = 0 < gathers < len(itemsizes)  # as of each expert's bias, which stays in the cache
    if program.needs_whole_rows:
        max_warps = 16 if program.blocked else 32  # with 32 warps, a thread has too few registers
        elements = 2048
        if len(itemsizes) > 2 and not looks_up:  # occupancy is limited by registers
            elements, warps_per_sm = 1024, 16 if width <= 1024 else 8
        elif is_narrow:  # idle lanes load nothing, so it takes more rows
            elements, warps_per_sm = 4096, 16
        tile = Tiling(max(elements // width, 1), width, warps=min(max(width // 512, 4), max_warps))
    elif program.blocked:
        tile = _choose_for_block_scales(program)
    elif 1 in itemsizes and loads_block_scales:  # it dequantizes saved FP8 activations
        tile, warps_per_sm = Tiling(64, 64, vector=8) if program.transposes else Tiling(8, 256), 16
    elif program.transposes:
        tile = Tiling(64, 128, vector=8, column_major=gathers > 0)
        if len(itemsizes) > 1 and not looks_up:
            tile = (
                Tiling(32, 128, vector=8, column_major=True)
                if gathers
                else Tiling(32, 64, vector=4)
            )
        elif not gathers and divides(128, program.shape[ROW]):  # it then writes whole cache lines
            tile = Tiling(128, 64, vector=8)
    else:
        width = min(width, 1024 if program.reduces_rows and not is_narrow else 256)
        tile = Tiling(2048 // width, width)
    if not program.reduces_rows:
        return tile

    # A column reduction costs each CTA an atomic or a partial sum: amortize that over many rows.
    ctas = _SMS * max(warps_per_sm // tile.warps, 1)
    col_ctas = math.ceil(max(cols, 1) / tile.cols)
    row_blocks = max(ctas // col_ctas, 1)
    if (rows := sympy.sympify(program.shape[ROW])).is_number:
        row_blocks = min(row_blocks, max(int(rows) // 16, _SMS))
    # Prefetching two tiles helps, and one does not. Reductions need shared memory too.
    prefetch_bytes = 2 * sum(itemsizes) * tile.rows * tile.cols
    stages = 3 if prefetch_bytes <= _shared_bytes(device) * 2 // 3 and not looks_up else 1
    return tile._replace(row_blocks=row_blocks, stages=stages)
