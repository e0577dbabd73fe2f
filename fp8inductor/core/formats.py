"""The format of a cast: its elements, which of them share a scale, and what that scale is like."""

import functools
from dataclasses import dataclass

import torch

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
E8M0 = torch.float8_e8m0fnu

ALIGNMENT = 16
"""FP8 GEMMs need their contraction and their output's columns to be multiples of this."""

FAST_ACCUM_MAX_K = 1280
"""Fast accumulation truncates each term to the precision of the running sum. On terms of one sign,
Hopper thus loses 2% of a sum of this length, and 22% of one of 14336."""

ALL = 0
"""As the side of a block: the whole length of the matrix."""

SWIZZLE_TILE = 128
"""The e8m0 scales of a square of this side lie together in memory."""


@dataclass(frozen=True)
class Format:
    """Of a matrix whose rows run along its GEMM's contraction."""

    dtype: torch.dtype
    block: tuple[int, int]
    """The rows and the columns that share one scale."""
    power_of_two: bool = True
    """Whether a scale is rounded up to one, so that scaling by it rounds nothing."""
    transposed_scales: bool = False
    """Whether the scales of blocks are stored column by column."""
    scale_dtype: torch.dtype = torch.float32
    """e8m0 scales are stored as bytes, in the swizzled order that Blackwell's tensor cores read."""
    row_alignment: int = ALIGNMENT
    """Unless it is in blocks, what the length of a row is padded to a multiple of."""

    def __post_init__(self) -> None:
        rows, cols = self.block
        fits_a_tile = rows.bit_count() == cols.bit_count() == 1 and max(rows, ALIGNMENT) <= cols
        if not (self.per_tensor or self.per_row or fits_a_tile):
            raise ValueError(
                f"a block's sides must be powers of two, with at least {ALIGNMENT} columns and no "
                f"more rows than columns, not {self.block}"
            )
        if self.is_mx and (self.dtype, self.block, self.power_of_two) != (E4M3, (1, 32), True):
            raise ValueError("e8m0 scales are powers of two, for 1x32 blocks of e4m3")

    @property
    def per_tensor(self) -> bool:
        return self.block == (ALL, ALL)

    @property
    def per_row(self) -> bool:
        return self.block == (1, ALL)

    @property
    def in_blocks(self) -> bool:
        """A kernel then finds each amax in the tile that it casts."""
        return ALL not in self.block

    @property
    def is_mx(self) -> bool:
        return self.scale_dtype == E8M0

    @property
    def multiples(self) -> tuple[int, int]:
        """What the rows, if they are padded, and the contraction are padded to multiples of."""
        if self.is_mx:
            return SWIZZLE_TILE, SWIZZLE_TILE
        return (self.block[1],) * 2 if self.in_blocks else (ALIGNMENT, self.row_alignment)

    def pads_rows(self, asked: bool) -> bool:
        """Square blocks and swizzled scales leave no choice."""
        return asked or self.is_mx or self.block[0] > 1

    def encode(self) -> str:
        """As text, for an op's argument."""
        rounding = "pow2" if self.power_of_two else "exact"
        words = (
            self.dtype,
            "{}x{}".format(*self.block),
            rounding,
            self.scale_dtype,
            self.row_alignment,
        )
        return " ".join(map(str, words)).replace("torch.", "") + " T" * self.transposed_scales

    @staticmethod
    @functools.cache
    def decode(text: str) -> "Format":
        dtype, block, rounding, scale_dtype, alignment, *transposed = text.split()
        rows, cols = map(int, block.split("x"))
        scales = (rounding == "pow2", bool(transposed), getattr(torch, scale_dtype))
        return Format(getattr(torch, dtype), (rows, cols), *scales, int(alignment))
