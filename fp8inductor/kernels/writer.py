"""Writes the Triton source of a program, value by value.

A block walks down a column of tiles. What does not vary along the rows is computed ahead of that
loop, and reductions over the rows are accumulated in it and written after it. A reduction that
spans several blocks ends in an atomic max or, for a sum, in one partial result per block, so the
result never depends on the order in which blocks run.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sympy
import torch

from ..core.formats import SWIZZLE_TILE
from . import indexing
from .addressing import COORDINATE, Addressing, Strides
from .indexing import AXES, COL, ROW, Index, Size, contiguous_strides
from .pointwise import OPS
from .program import GROUPS, LOADS, REDUCTIONS, Output, Program, Value
from .tiling import Tiling

HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

from fp8inductor.kernels.device_functions import exact_scale, power_of_two_scale, checked_rows
from fp8inductor.kernels.device_functions import magnitude, one_plus_erf, sigmoid, tanh, four_rows
"""
_CROWDED_WARPS = 16
"""With this many in a block, a thread has at most 128 registers."""
_SHARED_LOAD = 32
"""A value that this many adjacent columns share is loaded once for them all."""
_CAST_OPS = {
    *(*LOADS, *GROUPS, "amax", "scale", "e8m0", "mul"),
    *("invert", "invert_power_of_two", "invert_e8m0"),
}

# Triton's own cast is not safe. ptxas folds two conversions and a `mov` of their 16-bit results
# into one register, and any other use of those results then reads garbage: a value stored in both
# layouts, or a padding zero. Joining the halves with `prmt` keeps ptxas from folding them.
_TO_FP8 = (
    'tl.inline_asm_elementwise("{{ .reg .b16 a, b; .reg .b32 c, d; '
    "cvt.rn.satfinite.{1}x2.f32 a, $2, $1; cvt.rn.satfinite.{1}x2.f32 b, $4, $3; "
    'cvt.u32.u16 c, a; cvt.u32.u16 d, b; prmt.b32 $0, c, d, 0x5410; }}", '
    '"=r,r,r,r,r", {0}, tl.{2}, is_pure=True, pack={3})'
)
_FP8 = {torch.float8_e4m3fn: ("e4m3", "float8e4nv"), torch.float8_e5m2: ("e5m2", "float8e5")}


class Buffer(NamedTuple):
    """What the launcher allocates for one output."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    zeroed: bool = False
    partial: bool = False
    """The output is the sum over the first dimension of this buffer."""


class Kernel(NamedTuple):
    """Its arguments are the program's inputs, then `buffers`, then `sizes`."""

    name: str
    source: str
    tiling: Tiling
    blocks: Size
    buffers: tuple[Buffer, ...]
    sizes: tuple[sympy.Expr, ...]


def function(name: str, parameters: Sequence[str], body: Sequence[str]) -> str:
    return "\n".join(
        ["\n\n@triton.jit", f"def {name}({', '.join(parameters)}):", *indented(*body), ""]
    )


class Writer(Addressing):
    def __init__(
        self,
        program: Program,
        input_strides: Sequence[Strides],
        tiling: Tiling,
        block: str = "tl.program_id(0)",
    ) -> None:
        super().__init__(program, tiling)
        self.block = block
        self.input_strides = input_strides
        self.column_indices: list[str] = []
        self.before: list[str] = []
        self.loads = [f"r = tile * {tiling.rows} + i"]
        self.loop: list[str] = []
        self.after: list[str] = []
        self.accumulators: dict[str, str] = {}
        for axis, side in program.block_sides:
            assert self.extent[axis] == side or (axis == COL and self.extent[axis] % side == 0)
        self.narrow: dict[int, int] = {}
        """The values with a column for each of several blocks, and the length of those blocks."""
        self.blocks = dict(self.tiles)
        few_tiles = sympy.sympify(self.tiles[ROW] <= tiling.row_blocks) is sympy.true
        if tiling.row_blocks and not (few_tiles and self.tiles[ROW] != 0):
            self.blocks[ROW] = tiling.row_blocks

    def kernel(self, output_strides: Mapping[int, Strides]) -> Kernel:
        buffers, source = self.write(output_strides), self.source()
        blocks = self.blocks[ROW] * self.blocks[COL]
        return Kernel(self.name(), source, self.tiling, blocks, buffers, tuple(self.sizes))

    def source(self) -> str:
        body = self.body()  # it may name more sizes
        return HEADER + function(self.name(), self.parameters(), body)

    def write(self, output_strides: Mapping[int, Strides]) -> tuple[Buffer, ...]:
        buffers = {}
        for position in self.order():
            self.compute(position, self.program.values[position])
            # Storing a value at once frees its registers.
            for i, output in enumerate(self.program.outputs):
                if output.value == position:
                    strides = output_strides.get(i, contiguous_strides(output.shape))
                    buffers[i] = self.store(f"out{i}", output, strides)
        return tuple(buffers[i] for i in sorted(buffers))

    def order(self) -> list[int]:
        """Where registers are few, column sums go first: their operands then need not be held
        while a row is reduced.
        """
        values = self.program.values
        first = set()
        if self.tiling.warps >= _CROWDED_WARPS and self.program.needs_whole_rows:
            first = {i for i, x in enumerate(values) if x.op == "sum" and x.reduces_rows}
        for position in reversed(range(len(values))):
            if position in first:
                first.update(values[position].args)
        if first:
            first |= {i for i, x in enumerate(values) if x.op in LOADS}
        return sorted(range(len(values)), key=lambda position: position not in first)

    def name(self) -> str:
        """A name that tells kernels apart in a profile."""
        ops = {value.op.removeprefix("block_") for value in self.program.values}
        parts = {
            "gather": "gather" in ops,
            "fused": bool(ops - _CAST_OPS),
            "sum": "sum" in ops,
            "amax": "amax" in ops,
            "cast": self.program.is_cast,
            "transpose": self.program.transposes,
        }
        return "_".join(["fp8", *(part for part, present in parts.items() if present)])

    def parameters(self) -> list[str]:
        inputs = [f"in{i}" for i in range(len(self.input_strides))]
        outputs = [f"out{i}" for i in range(len(self.program.outputs))]
        return [*inputs, *outputs, *self.sizes.values()]

    def coordinates(self) -> list[str]:
        """The columns, and the rows within a tile."""
        rows, cols = self.tiling[:2]
        lines = [
            f"c = col_block * {cols} + tl.arange(0, {cols})[None, :]",
            f"i = tl.arange(0, {rows})[:, None]",
        ]
        if lanes := self.tiling.lanes:
            # Triton deals rows out to `lanes` threads in turn. This gives each four adjacent ones.
            lines.append(f"c = tl.max_contiguous(c, [1, {self.tiling.vector}])")
            lines.append(f"i = i // {4 * lanes} * {4 * lanes} + i % {lanes} * 4 + i // {lanes} % 4")
        return lines + self.column_indices

    def prologue(self) -> list[str]:
        """Return the lines that find the block's place in the matrix."""
        across, down = self.blocks[COL], self.blocks[ROW]
        if self.tiling.down_first:
            row, col = f"% {self.size(down)}", f"// {self.size(down)}"
        else:
            row, col = f"// {self.size(across)}", f"% {self.size(across)}"
        place = [f"row_block = {self.block} {row}", f"col_block = {self.block} {col}"]
        return [*place, *self.coordinates()]

    def body(self) -> list[str]:
        start = self.prologue()
        if self.blocks[ROW] == self.tiles[ROW]:
            # No load is moved past a barrier, and spreading a vector over the tile takes one.
            return [*start, "tile = row_block", *self.loads, *self.before, *self.loop, *self.after]
        turns = f"row_block, {self.size(self.tiles[ROW])}, {self.blocks[ROW]}"
        header = f"for tile in tl.range({turns}, num_stages={self.tiling.stages}):"
        return [*start, *self.before, header, *indented(*self.loads, *self.loop), *self.after]

    def load(self, source: int, index: Index, span: frozenset[int]) -> str:
        """Triton would load a value that a block shares, such as its scale, for each element."""
        side = indexing.shared_columns(index) if len(span) == len(AXES) else 1
        col = self.block_starts(side) if side >= _SHARED_LOAD else "c"
        address = self.address(f"in{source}", index, self.input_strides[source], col=col)
        text = f"tl.load({address}{_mask(self.inside(span, col=col))}).to(tl.float32)"
        return text if col == "c" else self.spread(text, side)

    def row_numbers(self, source: int, index: Index, count: Size) -> str:
        address = self.address(f"in{source}", index, self.input_strides[source])
        mask = _mask(self.inside(indexing.axes_of(index)))
        return f"checked_rows({address}, {self.size(count)}{mask})"

    def gather(self, source: int, index: Index, numbers: str) -> str:
        first, *strides = self.input_strides[source]
        address = self.address(f"in{source} + {numbers} * {self.size(first)}", index[1:], strides)
        return f"tl.load({address}{_mask(self.inside(indexing.axes_of(index)))}).to(tl.float32)"

    def operand(self, position: int, user: int) -> str:
        if position in self.narrow and user not in self.narrow:
            return self.spread(f"v{position}", self.narrow[position])
        spans = self.program.spans
        if spans[position] != {COL} or ROW not in spans[user]:
            return f"v{position}"
        # With no matrix to take a layout from, Triton would give every thread the whole vector.
        if user in self.program.without_matrix or self.program.values[user].op in REDUCTIONS:
            return f"v{position}"
        # Through one dimension, or Triton gives the tile the layout in which it loaded the vector.
        flat = f"v{position}.reshape({self.tiling.cols})"
        if self.tiling.lanes and _triton_sees_through_reshapes():
            flat = f"tl.gather({flat}, tl.arange(0, {self.tiling.cols}), 0)"  # changes no value
        return f"{flat}[None, :]"

    def compute(self, position: int, value: Value) -> None:
        op, attr = value.op, value.attr
        if value.args and all(arg in self.narrow for arg in value.args):
            self.narrow[position] = self.narrow[value.args[0]]
        name, args = f"v{position}", [self.operand(arg, position) for arg in value.args]
        if op in REDUCTIONS:
            self.reduce(name, op, args[0], attr)
            return
        if op == "load":
            text = self.load(attr[0], attr[1], self.program.spans[position])
        elif op == "index":
            text = self.row_numbers(*attr)
        elif op in ("gather", "lookup"):
            text = self.gather(attr[0], attr[1], f"v{value.args[0]}")
        elif op == "const":
            number = attr if math.isfinite(float(attr)) else f'float("{attr}")'
            text = f"tl.full([1, 1], {number}, tl.float32)"
        elif op == "block_amax":
            length = self.program.shape[COL]
            is_whole = attr[COL] > 1 and indexing.divides(max(attr[COL], SWIZZLE_TILE), length)
            inside = self.zero_outside(args[0], frozenset({ROW} if is_whole else AXES))
            text = f"magnitude(tl.broadcast_to({inside}, {self.tile}))"
            for axis in (axis for axis in reversed(AXES) if attr[axis] > 1):
                if attr[axis] == self.extent[axis]:
                    text = f"tl.max({text}, {axis}, keep_dims=True)"
                else:
                    text = f"tl.max({text}.reshape({self.in_blocks(attr[axis])}), 2)"
                    self.narrow[position] = attr[axis]
            text += ".to(tl.float32, bitcast=True)"
        elif op == "scale":
            limit = torch.finfo(attr[0]).max
            if attr[1]:
                text = f"power_of_two_scale({args[0]}, {int(math.log2(limit))})"
            else:
                text = f"exact_scale({args[0]}, {1 / limit!r})"
        else:
            text = OPS[op].triton.format(*args)
        per_tile = self.loads if op in LOADS else self.loop
        once = self.column_indices if op == "index" else self.before
        (per_tile if ROW in self.program.spans[position] else once).append(f"{name} = {text}")

    def reduce(self, name: str, op: str, operand: str, axes: tuple[int, ...]) -> None:
        term = f"tl.broadcast_to({self.zero_outside(operand, frozenset(axes))}, {self.tile})"
        if op == "amax":
            term, dtype, combine, fold = f"magnitude({term})", "int32", "tl.maximum({}, {})", "max"
        else:
            dtype, combine, fold = "float32", "{} + {}", "sum"
        lines = self.loop
        if ROW in axes:
            if term not in self.accumulators:  # the columns' amaxes and the whole's share one
                total = self.accumulators[term] = f"{name}_all"
                self.before.append(f"{total} = tl.zeros({self.tile}, tl.{dtype})")
                self.loop.append(f"{total} = {combine.format(total, term)}")
            term, lines = self.accumulators[term], self.after
        for axis in reversed(axes):
            term = f"tl.{fold}({term}, {axis}, keep_dims=True)"
        lines.append(f"{name} = {term}{'.to(tl.float32, bitcast=True)' if op == 'amax' else ''}")

    def store(self, base: str, output: Output, strides: Strides) -> Buffer:
        op, _, attr = self.program.values[output.value]
        reduced = attr if op in REDUCTIONS else ()
        # An axis of size 1 may be missing from the index, though the value has it as a tile does.
        implicit = self.program.spans[output.value] - indexing.axes_of(output.indices)
        axes = indexing.axes_of(output.indices) | implicit
        spread = "".join(f" + 0 * {COORDINATE[axis]}" for axis in sorted(implicit))
        padded = frozenset(x for x in AXES if self.bound(x, output) != self.program.shape[x])
        name = self.zero_outside(f"v{output.value}", padded)
        conditions = self.inside(axes - set(output.blocked), output)
        if (
            1 < output.block[COL] < self.extent[COL] and not self.program.is_mx
        ):  # MX fills its tiles
            conditions += self.inside(frozenset({COL}), col=self.block_starts(output.block[COL]))
        lines = self.after if ROW in reduced else self.loop if ROW in axes else self.before
        # Every block along a broadcast axis holds the same value, so the first one writes it.
        for axis, block in ((ROW, "row_block"), (COL, "col_block")):
            if axis not in axes and axis not in reduced and self.blocks[axis] != 1:
                conditions.append(f"({block} == 0)")
        mask = _mask(conditions)

        split = any(self.blocks[axis] != 1 for axis in reduced)
        if split and op == "amax":
            address = self.address(f"{base}.to(tl.pointer_type(tl.int32))", output.indices, strides)
            bits = f"{name}.to(tl.int32, bitcast=True)"
            lines.append(atomic_max(address + spread, bits, conditions))
            return Buffer(output.shape, output.dtype, zeroed=True)
        buffer = Buffer(output.shape, output.dtype)
        if split:
            buffer = Buffer((self.blocks[ROW], *output.shape), torch.float32, partial=True)
            base = f"{base} + row_block.to(tl.int64) * {self.size(math.prod(output.shape))}"
        if output.dtype in _FP8 and self.tiling.lanes and output.is_transposed:
            self.store_words(base, name, output, strides)
            return buffer
        if output.dtype in _FP8:
            name = _TO_FP8.format(f"[{name}]", *_FP8[output.dtype], 4)
        address = self.address(base, output.indices, strides, output.block)
        lines.append(f"tl.store({address}{spread}, {name}{mask})")
        return buffer

    def store_words(self, base: str, name: str, output: Output, strides: Strides) -> None:
        """Transposes four rows at a time, which a thread first packs into one word."""
        rows, lanes = self.tiling.rows, self.tiling.lanes
        quarters = f"four_rows(tl.broadcast_to({name}, {self.tile}), {lanes})"
        words = _TO_FP8.format(quarters, _FP8[output.dtype][0], "int32", 1)
        word = f"(tile * {rows // 4} + tl.arange(0, {rows // 4})[:, None])"
        inside = self.inside(frozenset(AXES), output, row=f"4 * {word}")
        column = self.address(base, output.indices[:1], strides[:1])
        address = f"({column}).to(tl.pointer_type(tl.int32)) + {word}"
        self.loop.append(f"tl.store({address}, {words}{_mask(inside)})")


def _triton_sees_through_reshapes() -> bool:
    """It then computes a tile in several layouts at once, and runs out of registers."""
    import triton

    return tuple(map(int, triton.__version__.split(".")[:2])) > (3, 6)


def atomic_max(address: str, bits: str, conditions: Sequence[str]) -> str:
    # Told that nothing is contiguous, Triton gives neighbouring cells to neighbouring threads,
    # whose atomics then share a memory transaction.
    address = f"tl.max_contiguous({address}, [1, 1])"
    return f'tl.atomic_max({address}, {bits}{_mask(conditions)}, sem="relaxed")'


def _mask(conditions: Sequence[str]) -> str:
    return f", mask={' & '.join(conditions)}" if conditions else ""


def indented(*lines: str) -> list[str]:
    return [f"    {line}" for line in lines]
