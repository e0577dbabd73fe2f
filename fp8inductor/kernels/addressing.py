"""Writes the Triton expressions that place a tile in its matrix: sizes, masks and addresses."""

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
        self.extent = {ROW: tiling.rows, COL: tiling.cols}
        widest = [max(program.outputs, key=lambda x: x.multiples[axis]) for axis in AXES]
        self.tiles = {
            axis: indexing.ceil_div(self.bound(axis, widest[axis]), self.extent[axis])
            for axis in AXES
        }

    def size(self, size: Size) -> str:
        """A literal where the size is static, so that Triton can prove alignment."""
        size = sympy.sympify(size)
        return str(size) if size.is_number else self.sizes.setdefault(size, f"n{len(self.sizes)}")

    def bound(self, axis: int, output: Output | None) -> Size:
        size = self.program.shape[axis]
        return aligned(size, output.multiples[axis]) if output and axis in output.padded else size

    def inside(
        self, axes: frozenset[int], output: Output | None = None, row: str = "r", col: str = "c"
    ) -> list[str]:
        """The conditions for a cell to lie in the matrix, or in an output's padding."""
        conditions = []
        for axis in sorted(axes):
            bound = self.bound(axis, output)
            if bound != self.tiles[axis] * self.extent[axis]:
                conditions.append(f"({row if axis == ROW else col} < {self.size(bound)})")
        return conditions

    def zero_outside(self, name: str, axes: frozenset[int]) -> str:
        conditions = self.inside(axes)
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
            reach = sympy.sympify(sum((d.size + self.extent[axis]) * stride for d, stride in terms))
            wide = not (reach.is_number and reach <= _INT32_MAX)
            offsets = []
            for digit, stride in terms:
                text = col if axis == COL else "r"
                if digit.step != 1:
                    text = f"({text} // {self.size(digit.step)})"
                if digit != terms[-1][0] or digit.step * digit.size != self.program.shape[axis]:
                    text = f"({text} % {self.size(digit.size)})"
                if stride != 1:
                    text = f"{text}{'.to(tl.int64)' if wide else ''} * {self.size(stride)}"
                offsets.append(text)
            if offsets:
                parts.append(self.in_vectors(f"({' + '.join(offsets)})", terms, axis, col))
            elif axis in indexing.axes_of(index):  # a dimension of size 1, perhaps padded
                stride = _stride_along(axis, index, strides)
                parts.append(f"{COORDINATE[axis]} * {self.size(stride)}")
        return " + ".join(parts if len(parts) > 1 else [base, "tl.zeros([1, 1], tl.int32)"])

    def in_vectors(
        self, offset: str, terms: Sequence[tuple[indexing.Digit, Size]], axis: int, col: str
    ) -> str:
        """Say that a vector's columns are adjacent, which Triton cannot see through `//`."""
        vector = self.tiling.vector
        if not vector or (axis, col) != (COL, "c") or len(terms) < 2:
            return offset
        (lowest, step), *higher = terms
        lengths = [lowest.size, *(stride for _, stride in higher)]
        if (lowest.step, step) != (1, 1) or not all(indexing.divides(vector, x) for x in lengths):
            return offset
        return f"tl.max_contiguous(tl.multiple_of({offset}, [1, {vector}]), [1, {vector}])"

    def block_offset(self, axis: int, index: Index, strides: Strides, side: int) -> str:
        """Along an axis whose digits count blocks."""
        number = f"tl.full([1, 1], {_TILE[axis]}, tl.int64)"
        if (count := self.extent[axis] // side) > 1:
            number = f"({number} * {count} + tl.arange(0, {count})[None, :])"
        if not self.program.is_mx:
            return f"{number} * {self.size(_stride_along(axis, index, strides))}"
        return " + ".join(
            f"{number} // {digit.step} % {self.size(digit.size)} * {self.size(stride)}"
            for digit, stride in indexing.strided_digits(index, strides, axis)
        )

    def in_blocks(self, side: int) -> str:
        """The tile's shape, with its columns cut into blocks."""
        return f"[{self.tiling.rows}, {self.tiling.cols // side}, {side}]"

    def block_starts(self, side: int) -> str:
        """The first column of each block of this length in the tile."""
        cols = self.tiling.cols
        return f"(col_block * {cols} + tl.arange(0, {max(cols // side, 1)})[None, :] * {side})"

    def spread(self, name: str, side: int) -> str:
        """Makes a tile of a value that has a column for each block."""
        if side >= self.tiling.cols:
            return f"tl.broadcast_to({name}, {self.tile})"
        return f"tl.broadcast_to({name}[:, :, None], {self.in_blocks(side)}).reshape({self.tile})"


def _stride_along(axis: int, index: Index, strides: Strides) -> Size:
    return next(s for d, s in zip(index, strides, strict=True) if d and d[0].axis == axis)
