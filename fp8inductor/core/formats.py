"""The format of an FP8 cast: its dtype, its scaling granularity, and the type of its scales."""

import functools
from dataclasses import dataclass

import torch

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
E8M0 = torch.float8_e8m0fnu
HIGH_PRECISION = (torch.float32, torch.bfloat16, torch.float16)

ALIGNMENT = 16
"""FP8 GEMMs need K and N to be multiples of this."""

FAST_ACCUM_MAX_K = 1280
"""Fast accumulation truncates each term to the precision of the running sum. On terms of one sign,
Hopper thus loses 2% of a sum of this length, and 22% of one of 14336."""

ALL = 0
"""As a block dimension: the matrix's whole extent."""

SWIZZLE_TILE = 128
"""The e8m0 scales of a square tile of this size are contiguous in memory."""


@dataclass(frozen=True)
class Format:
    """The format of a GEMM operand, seen as a matrix whose last dimension is K."""

    dtype: torch.dtype
    block: tuple[int, int]
    """The rows and the columns that share one scale."""
    power_of_two: bool = True
    """True if scales are rounded up to powers of two, so that scaling is exact."""
    transposed_scales: bool = False
    """True if block scales are stored column-major."""
    scale_dtype: torch.dtype = torch.float32
    """e8m0 scales are stored as bytes, in the swizzled order that Blackwell's tensor cores read."""
    row_alignment: int = ALIGNMENT
    """The multiple that K is padded to, unless the format is blockwise."""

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
    def is_blockwise(self) -> bool:
        """True for block scaling, where a kernel finds each amax in the tile that it casts."""
        return ALL not in self.block

    @property
    def is_mx(self) -> bool:
        return self.scale_dtype == E8M0

    @property
    def multiples(self) -> tuple[int, int]:
        """The multiples that the rows, if they are padded, and K are padded to."""
        if self.is_mx:
            return SWIZZLE_TILE, SWIZZLE_TILE
        return (self.block[1],) * 2 if self.is_blockwise else (ALIGNMENT, self.row_alignment)

    def pads_rows(self, asked: bool) -> bool:
        """Return whether rows are padded. Square blocks and swizzled scales always need it."""
        return asked or self.is_mx or self.block[0] > 1

    def encode(self) -> str:
        """Serialize the format as a string, for an op's argument."""
        rounding = "pow2" if self.power_of_two else "exact"
        block = "{}x{}".format(*self.block)
        words = (self.dtype, block, rounding, self.scale_dtype, self.row_alignment)
        return " ".join(map(str, words)).replace("torch.", "") + " T" * self.transposed_scales

    @staticmethod
    @functools.cache
    def decode(text: str) -> "Format":
        dtype, block, rounding, scale_dtype, alignment, *transposed = text.split()
        rows, cols = map(int, block.split("x"))
        scales = (rounding == "pow2", bool(transposed), getattr(torch, scale_dtype))
        return Format(getattr(torch, dtype), (rows, cols), *scales, int(alignment))
