"""Generates a program's Triton kernel, in the loop structure that its reductions and tiles need."""

from collections.abc import Mapping, Sequence

from . import indexing
from .indexing import COL, ROW
from .program import GROUPS, Output, Program, Value
from .tiling import Tiling, next_power_of_2
from .writer import HEADER, Buffer, Kernel, Strides, Writer, atomic_max, function, indented


def generate(
    program: Program,
    tiling: Tiling,
    input_strides: Sequence[Strides],
    output_strides: Mapping[int, Strides] | None = None,
) -> Kernel:
    """Return the program's kernel. Outputs that `output_strides` does not list are contiguous."""
    if tiling.slabs:
        return _generate_slabs(program, tiling, input_strides, output_strides or {})
    writer = _GroupedWriter if program.groups else Writer
    return writer(program, input_strides, tiling).kernel(output_strides or {})


def _generate_slabs(
    program: Program,
    tiling: Tiling,
    input_strides: Sequence[Strides],
    output_strides: Mapping[int, Strides],
) -> Kernel:
    """Generate a blockwise cast of several values, whose 128x128 tiles would not fit in registers.

    Each tile gets CTAs that scale slabs along its rows, followed by CTAs that scale slabs along its
    columns and find the tile in L2.
    """
    whole, slabs = Writer(program, input_strides, tiling), tiling.slabs
    num_pid_n = whole.size(whole.grid[COL])
    blocked_axes = [program.select([i])[0].blocked for i in range(len(program.outputs))]
    source = HEADER
    buffers: dict[int, Buffer] = {}
    body = [
        f"square, slab = tl.program_id(0) // {2 * slabs}, tl.program_id(0) % {2 * slabs}",
        f"pid_m, pid_n = square // {num_pid_n}, square % {num_pid_n}",
    ]
    for axis, test, block in (
        (COL, f"if slab < {slabs}:", f"(pid_m * {slabs} + slab) * {num_pid_n} + pid_n"),
        (ROW, "else:", f"square * {slabs} + slab - {slabs}"),
    ):
        chosen = [i for i, axes in enumerate(blocked_axes) if axes == {axis}]
        half, inputs = program.select(chosen)
        writer = Writer(half, [input_strides[i] for i in inputs], tiling.slab(axis), "block")
        writer.sizes = whole.sizes
        strides = {at: output_strides[i] for at, i in enumerate(chosen) if i in output_strides}
        buffers |= zip(chosen, writer.write(strides), strict=True)
        lines, name = writer.body(), "blocks_c" if axis == COL else "blocks_r"
        source += function(name, ["block", *writer.parameters()], lines)
        args = [*(f"in{i}" for i in inputs), *(f"out{i}" for i in chosen), *whole.sizes.values()]
        body += [test, *indented(f"{name}({block}, {', '.join(args)})")]
    source += function(whole.name(), whole.parameters(), body)
    blocks = 2 * slabs * whole.grid[ROW] * whole.grid[COL]
    in_order = tuple(buffers[i] for i in sorted(buffers))
    return Kernel(whole.name(), source, tiling, blocks, in_order, tuple(whole.sizes))


class _GroupedWriter(Writer):
    """Emits a kernel that finds column amaxes for each row group of a grouped GEMM's operand.

    A CTA takes one contiguous range of rows and splits it at group boundaries, so no tile spans two
    groups, and skewed groups still give every CTA the same work.
    """

    def __init__(self, program: Program, input_strides: Sequence[Strides], tiling: Tiling) -> None:
        super().__init__(program, input_strides, tiling)
        self.loads = [f"r = start + tile * {tiling.rows} + i"]
        self.group_start: list[str] = []
        self.group_end: list[str] = []

    def in_bounds(
        self, axes: frozenset[int], output: Output | None = None, row: str = "r", col: str = "c"
    ) -> list[str]:
        return [f"({row} < stop)"] * (ROW in axes) + super().in_bounds(axes, output, row, col)

    def compute(self, position: int, value: Value) -> None:
        name = f"v{position}"
        if value.op in GROUPS:
            self.find_group(name, value)
        elif value.is_grouped_amax:
            term = self.mask_to_zero(self.operand(value.args[0], position), frozenset({ROW}))
            term = f"magnitude(tl.broadcast_to({term}, {self.tile}))"
            self.group_start.append(f"{name} = tl.zeros({self.tile}, tl.int32)")
            self.loop.append(f"{name} = tl.maximum({name}, {term})")
        else:
            super().compute(position, value)

    def find_group(self, name: str, groups: Value) -> None:
        """Add the lines that set `group`, to which row `start` belongs, and the row `stop`."""
        if groups.op == "stack":
            height = self.size(self.program.shape[ROW] // groups.attr)
            self.group_start += [f"group = start // {height}", f"stop = (group + 1) * {height}"]
        else:
            source, _, count = groups.attr
            lanes = f"tl.arange(0, {next_power_of_2(count)})"
            address = f"in{source} + {lanes} * {self.size(self.input_strides[source][0])}"
            self.before.append(f"{name} = tl.load({address}, mask={lanes} < {count}, other=limit)")
            self.group_start += [
                f"group = tl.sum(({name} <= start).to(tl.int32))",
                f"stop = tl.min(tl.where({name} > start, {name}, limit))",
            ]
        self.group_start.append("stop = tl.minimum(stop, limit).to(tl.int32)")

    def store(self, base: str, output: Output, strides: Strides) -> Buffer:
        if not self.program.values[output.value].is_grouped_amax:
            return super().store(base, output, strides)
        row = f"{base}.to(tl.pointer_type(tl.int32)) + group * {self.size(strides[0])}"
        amaxes = f"tl.max(v{output.value}, 0, keep_dims=True)"
        inside = [f"(group < {output.shape[0]})", *self.in_bounds(frozenset({COL}))]
        self.group_end.append(atomic_max(f"{row} + c * {self.size(strides[1])}", amaxes, inside))
        return Buffer(output.shape, output.dtype, zeroed=True)

    def body(self) -> list[str]:
        rows = self.tiling.rows
        rows_per_cta = self.size(indexing.ceil_div(self.num_tiles[ROW], self.grid[ROW]) * rows)
        height = self.size(self.num_tiles[ROW] * rows)
        tiles = f"tl.range(tl.cdiv(stop - start, {rows}), num_stages={self.tiling.stages})"
        one_group = [
            *self.group_start,
            f"for tile in {tiles}:",
            *indented(*self.loads, *self.loop),
            *self.group_end,
            "start = stop",
        ]
        return [
            *self.prologue(),
            f"start = (row_block * {rows_per_cta}).to(tl.int32)",
            f"limit = tl.minimum(start + {rows_per_cta}, {height}).to(tl.int32)",
            *self.before,
            "while start < limit:",
            *indented(*one_group),
            *self.after,
        ]
