"""A GEMM that runs a program on each tile of its result, while it is in registers.

The result's columns are cut into one or two equal parts, which are the program's first inputs. With
two, a tile holds the same columns of both, as a gated activation needs. In a grouped GEMM, the last
group takes the rows that follow it too, so that the program sees every row.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import launch, reference, writer
from ..indexing import COL, ROW
from ..program import Output, Program, Value
from ..tiling import Tiling
from . import scaled, tma

_HALF = 128
_TILES = Tiling(128, _HALF, warps=8, stages=3)
"""The GEMM's tile is two of these, side by side."""
_IMPORTS = """\
from fp8inductor.kernels.gemm.rows import multiply_rows, scaled, store
from fp8inductor.kernels.gemm.template import slices
"""


class Operands(NamedTuple):
    """``(a @ b.T) * scale_a * scale_b + bias`` in bf16, with fast accumulation. With `ends`, the
    first four are those of a grouped GEMM.
    """

    a: Tensor
    b: Tensor
    scale_a: Tensor
    scale_b: Tensor
    bias: Tensor | None
    ends: Tensor | None = None


class Form(NamedTuple):
    parts: int
    size_k: int
    per_row: bool
    has_bias: bool
    is_grouped: bool
    keeps_result: bool


class _Writer(writer.Writer):
    def __init__(self, program: Program, strides: Sequence[writer.Strides], form: Form) -> None:
        super().__init__(program, [()] * form.parts + list(strides), _TILES)
        self.form, self.loads = form, ["r = row + i"]
        self.blocks[ROW] += form.is_grouped  # even a few rows may take several tiles

    def inside(
        self, axes: frozenset[int], output: Output | None = None, row: str = "r", col: str = "c"
    ) -> list[str]:
        if not (self.form.is_grouped and ROW in axes):
            return super().inside(axes, output, row, col)
        return [f"({row} < end)", *super().inside(axes - {ROW}, output, row, col)]

    def compute(self, position: int, value: Value) -> None:
        if value.op == "load" and value.attr[0] < self.form.parts:
            self.loads.append(f"v{position} = part{value.attr[0]}.to(tl.float32)")
        else:
            super().compute(position, value)

    def name(self) -> str:
        return f"{super().name()}_gemm"

    def parameters(self) -> list[str]:
        return ["scale_a", "scale_b", "bias", "result", *super().parameters()[self.form.parts :]]

    def part(self, number: int, total: str) -> list[str]:
        width, col = self.program.shape[COL], f"col_block * {_HALF}"
        start = f"(group * {self.form.parts} + {number}) * {width}"
        value = f"{total} * tl.load(scale_a) * tl.load(scale_b)"
        if self.form.per_row:
            value = f"scaled({total}, scale_a, scale_b + {start}, row, {col}, end, {width})"
        if self.form.has_bias:
            at = f"({col} + tl.arange(0, {_HALF}))"
            value += f" + tl.load(bias + {start} + {at}, {at} < {width}).to(tl.float32)[None, :]"
        lines = [f"part{number} = ({value}).to(tl.bfloat16)"]
        if self.form.keeps_result:
            lines.append(f"store(result, {number}, place, {col}, part{number})")
        return lines

    def body(self) -> list[str]:
        steps = [*self.coordinates(), *self.loads, *self.before, *self.loop, *self.after]
        between = [*steps, "col_block += 1"] if self.form.parts == 1 else []
        return [
            f"{', '.join(self.parameters())} = results",
            "group, row, col, _, end, _ = place",
            f"row_block, col_block = row, col // {_HALF}",
            "left, right = slices(total, 2)",
            *(*self.part(0, "left"), *between, *self.part(self.form.parts - 1, "right"), *steps),
        ]

    def source(self) -> str:
        (height, width), results = self.program.shape, ", ".join(self.parameters())
        sizes = f"{height}, {width}, {self.form.size_k}"
        call = f"multiply_rows(a, b, table, {sizes}, ({results}), finish, 0)"
        return "".join(
            [
                writer.HEADER + _IMPORTS,
                writer.function("finish", ["results", "place", "total"], self.body()),
                writer.function(self.name(), ["a", "b", "table", *self.parameters()], [call]),
            ]
        )


def fits(program: Program, parts: int) -> bool:
    if program.needs_whole_rows or program.transposes or program.blocked or program.groups:
        return False
    if any(value.op == "sum" for value in program.values):
        return False
    # Next to the GEMM's stages, shared memory has room for the result and one more 16-bit tile.
    written = sum(x.dtype.itemsize for x in program.outputs if len(program.spans[x.value]) == 2)
    has_room = len(program.matrix_loads) == parts and written <= 2
    # The second half of a lone part's last tile must not lie wholly outside the matrix.
    return has_room and -(-program.shape[COL] // _HALF) * parts % 2 == 0


@functools.lru_cache(maxsize=1024)
def _generate(program: Program, strides: tuple[writer.Strides, ...], form: Form) -> writer.Kernel:
    return _Writer(program, strides, form).kernel({})


def generate(
    gemm: Operands, program: Program, inputs: Sequence[Tensor], parts: int, keeps_result: bool
) -> writer.Kernel:
    kinds = (gemm.scale_a.dim() > 0, gemm.bias is not None, gemm.ends is not None, keeps_result)
    form = Form(parts, gemm.a.shape[1], *kinds)
    return _generate(program, tuple(x.stride() for x in inputs), form)


def run(
    gemm: Operands, program: Program, inputs: Sequence[Tensor], parts: int, keeps_result: bool
) -> list[Tensor]:
    """The program's outputs, and then the GEMM's result if it is kept."""
    from . import rows, template

    a, b, scale_a, scale_b, bias, ends = gemm
    kernel = generate(gemm, program, inputs, parts, keeps_result)
    outputs = launch.allocate(kernel, a.device)
    kept = [tma.new_result(a, len(a), b.shape[-2])] if keeps_result else []
    template.FAST._replace(stages=_TILES.stages).launch(
        launch.load(kernel.name, kernel.source, _TILES.warps).fn,
        a.device,
        tma.describe(a, _TILES.rows),
        tma.describe(b.reshape(-1, b.shape[-2] // parts, b.shape[-1]), parts, 2 * _HALF // parts),
        None if ends is None else rows.list_tiles(_to_last_row(ends, a), len(a), _TILES.rows),
        *(x if x is None else x.contiguous() for x in (scale_a, scale_b, bias)),
        rows.describe_result(kept[0], parts, _TILES.rows, _HALF) if kept else None,
        *(*inputs, *outputs),
    )
    return outputs + kept


def _to_last_row(ends: Tensor, a: Tensor) -> Tensor:
    return torch.nn.functional.pad(ends[:-1], (0, 1), value=len(a))


def run_reference(
    gemm: Operands, program: Program, inputs: Sequence[Tensor], parts: int, keeps_result: bool
) -> list[Tensor]:
    a, b, scale_a, scale_b, bias, ends = gemm
    if ends is None:
        result = scaled.scaled_reference(a, b.t(), scale_a, scale_b, bias, torch.bfloat16)
    else:
        result = scaled.grouped_reference(a, b, scale_a, scale_b, _to_last_row(ends, a))
    return reference.run(program, [*result.chunk(parts, 1), *inputs]) + [result] * keeps_result
