"""Emits the Triton source of a program, value by value.

A CTA loops over a column of tiles. What does not vary along the rows is hoisted out of that loop,
and reductions over the rows are accumulated in it and stored after it. A reduction across CTAs ends
in an atomic max or, for a sum, in one partial result per CTA, so results are deterministic.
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
from .program import GROUPS, LOADS, REDUCTIONS, Output, Program, Value, with_ancestors
from .tiling import Tiling

HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

from fp8inductor.kernels.device_functions import exact_scale, power_of_two_scale, load_indices
from fp8inductor.kernels.device_functions import magnitude, one_plus_erf, sigmoid, tanh, four_rows
"""
_MANY_WARPS = 16
"""With this many warps in a CTA, a thread has at most 128 registers."""
_SHARED_LOAD = 32
"""A value that this many adjacent columns share is loaded once for them all."""
_CAST_OPS = {
    *(*LOADS, *GROUPS, "amax", "scale", "e8m0", "mul"),
    *("invert", "invert_power_of_two", "invert_e8m0"),
}

# Inline PTX, because ptxas 12.8 miscompiles Triton's own FP8 cast (triton#11111 reports 12.9 too).
# It folds two conversions and a `mov` of their 16-bit results into one register, and any other use
# of those results reads garbage: a value stored in both layouts, or a padding zero. Joining the
# halves with `prmt` keeps ptxas from folding them.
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
    """A generated kernel, whose arguments are the program's inputs, `buffers` and `sizes`."""

    name: str
    source: str
    tiling: Tiling
    blocks: Size
    buffers: tuple[Buffer, ...]
    sizes: tuple[sympy.Expr, ...]


def function(name: str, parameters: Sequence[str], body: Sequence[str]) -> str:
    signature = f"def {name}({', '.join(parameters)}):"
    return "\n".join(["\n\n@triton.jit", signature, *indented(*body), ""])


class Writer(Addressing):
    def __init__(
        self,
        program: Program,
        input_strides: Sequence[Strides],
        tiling: Tiling,
        pid: str = "tl.program_id(0)",
    ) -> None:
        super().__init__(program, tiling)
        self.pid = pid
        self.input_strides = input_strides
        self.column_indices: list[str] = []
        self.before: list[str] = []
        self.loads = [f"r = tile * {tiling.rows} + i"]
        self.loop: list[str] = []
        self.after: list[str] = []
        self.accumulators: dict[str, str] = {}
        for axis, side in program.block_sides:
            size = self.tile_size[axis]
            assert size == side or (axis == COL and size % side == 0)
        self.per_block: dict[int, int] = {}
        """The block size of each value that has one column per scaling block of the tile."""
        self.grid = dict(self.num_tiles)
        few_tiles = sympy.sympify(self.num_tiles[ROW] <= tiling.row_blocks) is sympy.true
        if tiling.row_blocks and not (few_tiles and self.num_tiles[ROW] != 0):
            self.grid[ROW] = tiling.row_blocks

    def kernel(self, output_strides: Mapping[int, Strides]) -> Kernel:
        buffers, source = self.write(output_strides), self.source()
        blocks = self.grid[ROW] * self.grid[COL]
        return Kernel(self.name(), source, self.tiling, blocks, buffers, tuple(self.sizes))

    def source(self) -> str:
        body = self.body()  # first, because it may add size arguments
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
        """Schedule the values. Under register pressure column sums go first, so that their
        operands are not live while a row is reduced.
        """
        values, first = self.program.values, set[int]()
        if self.tiling.warps >= _MANY_WARPS and self.program.needs_whole_rows:
            sums = (i for i, x in enumerate(values) if x.op == "sum" and x.reduces_rows)
            first = with_ancestors(values, sums)
        if first:
            first |= {i for i, x in enumerate(values) if x.op in LOADS}
        return sorted(range(len(values)), key=lambda position: position not in first)

    def name(self) -> str:
        """Return a name that tells kernels apart in a profile."""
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
        """Return the lines that define the columns `c`, and the rows `i` within a tile."""
        rows, cols = self.tiling[:2]
        lines = [
            f"c = col_block * {cols} + tl.arange(0, {cols})[None, :]",
            f"i = tl.arange(0, {rows})[:, None]",
        ]
        if lanes := self.tiling.lanes:
            # Triton assigns rows to `lanes` threads round-robin. Give each four adjacent rows.
            lines.append(f"c = tl.max_contiguous(c, [1, {self.tiling.vector}])")
            lines.append(f"i = i // {4 * lanes} * {4 * lanes} + i % {lanes} * 4 + i // {lanes} % 4")
        return lines + self.column_indices

    def prologue(self) -> list[str]:
        """Return the lines that map the program id to a position in the matrix."""
        if self.tiling.column_major:
            num_pid_m = self.size(self.grid[ROW])
            row, col = f"{self.pid} % {num_pid_m}", f"{self.pid} // {num_pid_m}"
        else:
            num_pid_n = self.size(self.grid[COL])
            row, col = f"{self.pid} // {num_pid_n}", f"{self.pid} % {num_pid_n}"
        return [f"row_block = {row}", f"col_block = {col}", *self.coordinates()]

    def body(self) -> list[str]:
        start = self.prologue()
        if self.grid[ROW] == self.num_tiles[ROW]:
            # Loads go first: none is hoisted past a barrier, and broadcasting a vector takes one.
            return [*start, "tile = row_block", *self.loads, *self.before, *self.loop, *self.after]
        bounds = f"row_block, {self.size(self.num_tiles[ROW])}, {self.grid[ROW]}"
        header = f"for tile in tl.range({bounds}, num_stages={self.tiling.stages}):"
        return [*start, *self.before, header, *indented(*self.loads, *self.loop), *self.after]

    def load(self, source: int, index: Index, span: frozenset[int]) -> str:
        """Return a load. A value that a block shares, such as its scale, is loaded only once."""
        side = indexing.shared_columns(index) if len(span) == len(AXES) else 1
        col = self.block_starts(side) if side >= _SHARED_LOAD else "c"
        address = self.address(f"in{source}", index, self.input_strides[source], col=col)
        text = f"tl.load({address}{_mask(self.in_bounds(span, col=col))}).to(tl.float32)"
        return text if col == "c" else self.broadcast_blocks(text, side)

    def load_indices(self, source: int, index: Index, count: Size) -> str:
        address = self.address(f"in{source}", index, self.input_strides[source])
        mask = _mask(self.in_bounds(indexing.axes_of(index)))
        return f"load_indices({address}, {self.size(count)}{mask})"

    def gather(self, source: int, index: Index, rows: str) -> str:
        first, *strides = self.input_strides[source]
        address = self.address(f"in{source} + {rows} * {self.size(first)}", index[1:], strides)
        return f"tl.load({address}{_mask(self.in_bounds(indexing.axes_of(index)))}).to(tl.float32)"

    def operand(self, position: int, user: int) -> str:
        if position in self.per_block and user not in self.per_block:
            return self.broadcast_blocks(f"v{position}", self.per_block[position])
        spans = self.program.spans
        if spans[position] != {COL} or ROW not in spans[user]:
            return f"v{position}"
        # With no matrix to take a layout from, Triton would give every thread the whole vector.
        if user in self.program.matrix_independent or self.program.values[user].op in REDUCTIONS:
            return f"v{position}"
        # Reshape through 1D, or Triton gives the tile the layout in which it loaded the vector.
        flat = f"v{position}.reshape({self.tiling.cols})"
        if self.tiling.lanes and _triton_sees_through_reshapes():
            flat = f"tl.gather({flat}, tl.arange(0, {self.tiling.cols}), 0)"  # changes no value
        return f"{flat}[None, :]"

    def compute(self, position: int, value: Value) -> None:
        op, attr = value.op, value.attr
        if value.args and all(arg in self.per_block for arg in value.args):
            self.per_block[position] = self.per_block[value.args[0]]
        name, args = f"v{position}", [self.operand(arg, position) for arg in value.args]
        if op in REDUCTIONS:
            self.reduce(name, op, args[0], attr)
            return
        if op == "load":
            text = self.load(attr[0], attr[1], self.program.spans[position])
        elif op == "index":
            text = self.load_indices(*attr)
        elif op in ("gather", "lookup"):
            text = self.gather(attr[0], attr[1], f"v{value.args[0]}")
        elif op == "const":
            number = attr if math.isfinite(float(attr)) else f'float("{attr}")'
            text = f"tl.full([1, 1], {number}, tl.float32)"
        elif op == "block_amax":
            length = self.program.shape[COL]
            is_whole = attr[COL] > 1 and indexing.divides(max(attr[COL], SWIZZLE_TILE), length)
            inside = self.mask_to_zero(args[0], frozenset({ROW} if is_whole else AXES))
            text = f"magnitude(tl.broadcast_to({inside}, {self.tile}))"
            for axis in (axis for axis in reversed(AXES) if attr[axis] > 1):
                if attr[axis] == self.tile_size[axis]:
                    text = f"tl.max({text}, {axis}, keep_dims=True)"
                else:
                    text = f"tl.max({text}.reshape({self.blocked_shape(attr[axis])}), 2)"
                    self.per_block[position] = attr[axis]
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
        term = f"tl.broadcast_to({self.mask_to_zero(operand, frozenset(axes))}, {self.tile})"
        if op == "amax":
            term, dtype, combine, fold = f"magnitude({term})", "int32", "tl.maximum({}, {})", "max"
        else:
            dtype, combine, fold = "float32", "{} + {}", "sum"
        lines = self.loop
        if ROW in axes:
            if term not in self.accumulators:  # column and tensor amaxes share an accumulator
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
        broadcast = "".join(f" + 0 * {COORDINATE[axis]}" for axis in sorted(implicit))
        padded = frozenset(x for x in AXES if self.bound(x, output) != self.program.shape[x])
        name = self.mask_to_zero(f"v{output.value}", padded)
        conditions = self.in_bounds(axes - set(output.blocked), output)
        side = output.block[COL]
        if 1 < side < self.tile_size[COL] and not self.program.is_mx:  # MX pads to whole tiles
            conditions += self.in_bounds(frozenset({COL}), col=self.block_starts(side))
        lines = self.after if ROW in reduced else self.loop if ROW in axes else self.before
        # Every CTA along a broadcast axis holds the same value, so only the first stores it.
        for axis, block in ((ROW, "row_block"), (COL, "col_block")):
            if axis not in axes and axis not in reduced and self.grid[axis] != 1:
                conditions.append(f"({block} == 0)")

        split = any(self.grid[axis] != 1 for axis in reduced)
        if split and op == "amax":
            address = self.address(f"{base}.to(tl.pointer_type(tl.int32))", output.indices, strides)
            bits = f"{name}.to(tl.int32, bitcast=True)"
            lines.append(atomic_max(address + broadcast, bits, conditions))
            return Buffer(output.shape, output.dtype, zeroed=True)
        buffer = Buffer(output.shape, output.dtype)
        if split:
            buffer = Buffer((self.grid[ROW], *output.shape), torch.float32, partial=True)
            base = f"{base} + row_block.to(tl.int64) * {self.size(math.prod(output.shape))}"
        if output.dtype in _FP8 and self.tiling.lanes and output.is_transposed:
            self.store_transposed(base, name, output, strides)
            return buffer
        if output.dtype in _FP8:
            name = _TO_FP8.format(f"[{name}]", *_FP8[output.dtype], 4)
        address = self.address(base, output.indices, strides, output.block)
        lines.append(f"tl.store({address}{broadcast}, {name}{_mask(conditions)})")
        return buffer

    def store_transposed(self, base: str, name: str, output: Output, strides: Strides) -> None:
        """Store FP8 transposed, with each thread's four adjacent rows packed into one int32."""
        rows, lanes = self.tiling.rows, self.tiling.lanes
        quarters = f"four_rows(tl.broadcast_to({name}, {self.tile}), {lanes})"
        words = _TO_FP8.format(quarters, _FP8[output.dtype][0], "int32", 1)
        word = f"(tile * {rows // 4} + tl.arange(0, {rows // 4})[:, None])"
        inside = self.in_bounds(frozenset(AXES), output, row=f"4 * {word}")
        column = self.address(base, output.indices[:1], strides[:1])
        address = f"({column}).to(tl.pointer_type(tl.int32)) + {word}"
        self.loop.append(f"tl.store({address}, {words}{_mask(inside)})")


def _triton_sees_through_reshapes() -> bool:
    """Return whether this is Triton 3.7+, which computes a tile in several layouts and spills."""
    import triton

    return tuple(map(int, triton.__version__.split(".")[:2])) > (3, 6)


def atomic_max(address: str, bits: str, conditions: Sequence[str]) -> str:
    # Told that nothing is contiguous, Triton gives adjacent elements to adjacent threads, whose
    # atomics then coalesce.
    address = f"tl.max_contiguous({address}, [1, 1])"
    return f'tl.atomic_max({address}, {bits}{_mask(conditions)}, sem="relaxed")'


def _mask(conditions: Sequence[str]) -> str:
    return f", mask={' & '.join(conditions)}" if conditions else ""


def indented(*lines: str) -> list[str]:
    return [f"    {line}" for line in lines]
