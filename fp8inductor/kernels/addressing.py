"""Triton expressions for a tile's sizes, masks and addresses."""

from collections.abc import Sequence

import sympy

from . import indexing
from .indexing import AXES, COL, ROW, Index, Size
from .program import Output, Program, aligned
from .tiling import Tiling

COORDINATE = {ROW: "r", COL: "c"}
_TILE = {ROW: "tile", COL: "col_block"}
_INT32_MAX = 2**31 - 1

Strides = Sequence[Size]


class Addressing:
    def __init__(self, program: Program, tiling: Tiling) -> None:
        self.program, self.tiling = program, tiling
        self.sizes: dict[sympy.Expr, str] = {}
        self.tile = f"[{tiling.rows}, {tiling.cols}]"
        self.tile_size = {ROW: tiling.rows, COL: tiling.cols}
        most_padded = [max(program.outputs, key=lambda x: x.multiples[axis]) for axis in AXES]
        self.num_tiles = {
            axis: indexing.ceil_div(self.bound(axis, most_padded[axis]), self.tile_size[axis])
            for axis in AXES
        }

    def size(self, size: Size) -> str:
        """Return a literal for a static size, so Triton can prove alignment, else an argument."""
        size = sympy.sympify(size)
        return str(size) if size.is_number else self.sizes.setdefault(size, f"n{len(self.sizes)}")

    def bound(self, axis: int, output: Output | None) -> Size:
        size = self.program.shape[axis]
        return aligned(size, output.multiples[axis]) if output and axis in output.padded else size

    def in_bounds(
        self, axes: frozenset[int], output: Output | None = None, row: str = "r", col: str = "c"
    ) -> list[str]:
        """Return the mask terms that keep an element inside the matrix, or the padded `output`."""
        conditions = []
        for axis in sorted(axes):
            bound = self.bound(axis, output)
            if bound != self.num_tiles[axis] * self.tile_size[axis]:
                conditions.append(f"({row if axis == ROW else col} < {self.size(bound)})")
        return conditions

    def mask_to_zero(self, name: str, axes: frozenset[int]) -> str:
        conditions = self.in_bounds(axes)
        return f"tl.where({' & '.join(conditions)}, {name}, 0.0)" if conditions else name

    def address(
        self,
        base: str,
        index: Index,
        strides: Strides,
        block: Sequence[int] = (1, 1),
        col: str = "c",
    ) -> str:
        parts = [base]
        for axis in AXES:
            if block[axis] > 1:
                parts.append(self.block_offset(axis, index, strides, block[axis]))
                continue
            terms = indexing.strided_digits(index, strides, axis)
            limit = sympy.sympify(sum((d.size + self.tile_size[axis]) * s for d, s in terms))
            upcast = "" if limit.is_number and limit <= _INT32_MAX else ".to(tl.int64)"
            offsets = []
            for digit, stride in terms:
                text = col if axis == COL else "r"
                if digit.step != 1:
                    text = f"({text} // {self.size(digit.step)})"
                if digit != terms[-1][0] or digit.step * digit.size != self.program.shape[axis]:
                    text = f"({text} % {self.size(digit.size)})"
                if stride != 1:
                    text = f"{text}{upcast} * {self.size(stride)}"
                offsets.append(text)
            if offsets:
                parts.append(self.hint_contiguous(f"({' + '.join(offsets)})", terms, axis, col))
            elif axis in indexing.axes_of(index):  # a dimension of size 1, perhaps padded
                stride = _stride_along(axis, index, strides)
                parts.append(f"{COORDINATE[axis]} * {self.size(stride)}")
        return " + ".join(parts if len(parts) > 1 else [base, "tl.zeros([1, 1], tl.int32)"])

    def hint_contiguous(
        self, offset: str, terms: Sequence[tuple[indexing.Digit, Size]], axis: int, col: str
    ) -> str:
        """Tell Triton that a vector's columns are contiguous, which it cannot see through `//`."""
        vector = self.tiling.vector
        if not vector or (axis, col) != (COL, "c") or len(terms) < 2:
            return offset
        (lowest, step), *higher = terms
        lengths = [lowest.size, *(stride for _, stride in higher)]
        if (lowest.step, step) != (1, 1) or not all(indexing.divides(vector, x) for x in lengths):
            return offset
        return f"tl.max_contiguous(tl.multiple_of({offset}, [1, {vector}]), [1, {vector}])"

    def block_offset(self, axis: int, index: Index, strides: Strides, side: int) -> str:
        """Return the offset along an axis whose digits count scaling blocks."""
        block_id = f"tl.full([1, 1], {_TILE[axis]}, tl.int64)"
        if (count := self.tile_size[axis] // side) > 1:
            block_id = f"({block_id} * {count} + tl.arange(0, {count})[None, :])"
        if not self.program.is_mx:
            return f"{block_id} * {self.size(_stride_along(axis, index, strides))}"
        return " + ".join(
            f"{block_id} // {digit.step} % {self.size(digit.size)} * {self.size(stride)}"
            for digit, stride in indexing.strided_digits(index, strides, axis)
        )

    def blocked_shape(self, side: int) -> str:
        """Return the tile's shape with its columns split into blocks of `side`."""
        return f"[{self.tiling.rows}, {self.tiling.cols // side}, {side}]"

    def block_starts(self, side: int) -> str:
        """Return the first column of each block of `side` columns in the tile."""
        cols = self.tiling.cols
        return f"(col_block * {cols} + tl.arange(0, {max(cols // side, 1)})[None, :] * {side})"

    def broadcast_blocks(self, name: str, side: int) -> str:
        """Broadcast a value with one column per block to the whole tile."""
        if side >= self.tiling.cols:
            return f"tl.broadcast_to({name}, {self.tile})"
        blocks = f"tl.broadcast_to({name}[:, :, None], {self.blocked_shape(side)})"
        return f"{blocks}.reshape({self.tile})"


def _stride_along(axis: int, index: Index, strides: Strides) -> Size:
    return next(s for d, s in zip(index, strides, strict=True) if d and d[0].axis == axis)
