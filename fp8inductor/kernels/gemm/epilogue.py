"""A persistent TMA GEMM that runs a program on each tile of its result, while it is in registers.

The result's columns are cut into one or two equal parts, which are the program's first inputs. With
two, a tile holds the same columns of both, as a gated activation needs.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import codegen, launch, reference
from ..indexing import COL, ROW
from ..program import Program, Value
from ..tiling import Tiling
from . import scaled, tma

_HALF = 128
_TILES = Tiling(128, _HALF, warps=8, stages=3)
"""The GEMM's tile is two of these, side by side."""


class Operands(NamedTuple):
    """``(a @ b.T) * scale_a * scale_b + bias`` in bf16, with fast accumulation."""

    a: Tensor
    b: Tensor
    scale_a: Tensor
    scale_b: Tensor
    bias: Tensor | None


class Form(NamedTuple):
    parts: int
    size_k: int
    per_row: bool
    has_bias: bool
    keeps_result: bool


class _Writer(codegen.Writer):
    def __init__(self, program: Program, strides: Sequence[codegen.Strides], form: Form) -> None:
        super().__init__(program, [()] * form.parts + list(strides), _TILES)
        self.form = form

    def compute(self, position: int, value: Value) -> None:
        if value.op == "load" and value.attr[0] < self.form.parts:
            self.loads.append(f"v{position} = part{value.attr[0]}.to(tl.float32)")
        else:
            super().compute(position, value)

    def name(self) -> str:
        return f"{super().name()}_gemm"

    def parameters(self) -> list[str]:
        return [*Operands._fields, "result", *super().parameters()[self.form.parts :]]

    def part(self, number: int, total: str) -> list[str]:
        def vector(name: str, axis: int, start: int) -> str:
            tile, spread = ("tile", ":, None") if axis == ROW else ("col_block", "None, :")
            at = f"({tile} * {_HALF} + tl.arange(0, {_HALF}))"
            load = f"tl.load({name} + {start} + {at}, mask={at} < {self.program.shape[axis]})"
            return f"{load}.to(tl.float32)[{spread}]"

        start = number * self.program.shape[COL]
        value = f"{total} * tl.load(scale_a) * tl.load(scale_b)"
        if self.form.per_row:
            value = f"{total} * {vector('scale_a', ROW, 0)} * {vector('scale_b', COL, start)}"
        if self.form.has_bias:
            value += f" + {vector('bias', COL, start)}"
        lines = [f"part{number} = ({value}).to(tl.bfloat16)"]
        if self.form.keeps_result:
            at = f"[{number}, tile * {_HALF}, col_block * {_HALF}]"
            lines.append(f"result.store({at}, part{number}.reshape(1, {_HALF}, {_HALF}))")
        return lines

    def body(self) -> list[str]:
        parts, down = self.form.parts, self.tiles[ROW]
        cols = 2 * _HALF // parts
        across = -(-self.program.shape[COL] // cols)
        steps = [*self.coordinates(), *self.loads, *self.before, *self.loop, *self.after]
        if parts == 2:
            epilogue = ["col_block = j", *self.part(0, "left"), *self.part(1, "right"), *steps]
        else:
            epilogue = ["col_block = 2 * j", *self.part(0, "left"), *steps]
            epilogue += ["col_block = 2 * j + 1", *self.part(0, "right"), *steps]
        turns = f"tl.program_id(0), {down * across}, tl.num_programs(0)"
        return [
            f"for number in tl.range({turns}, flatten=True, num_stages={_TILES.stages}):",
            *codegen.indented(
                f"tile, j = place_tile(number, {down}, {across})",
                "row_block = tile",
                f"total = tl.zeros(({_HALF}, {2 * _HALF}), tl.float32)",
                f"for k in range(0, {self.form.size_k}, {tma.BLOCK_K}):",
                f"    y = b.load([0, j * {cols}, k]).reshape({2 * _HALF}, {tma.BLOCK_K})",
                f"    total = tl.dot(a.load([tile * {_HALF}, k]), y.T, total)",
                f"left, right = total.reshape({_HALF}, 2, {_HALF}).permute(0, 2, 1).split()",
                *epilogue,
            ),
        ]


def fits(program: Program, parts: int) -> bool:
    if program.needs_whole_rows or program.transposes or program.blocked:
        return False
    if any(value.op == "sum" for value in program.values):
        return False
    # Next to the GEMM's stages, shared memory has room for the result and one more 16-bit tile.
    written = sum(x.dtype.itemsize for x in program.outputs if len(program.spans[x.value]) == 2)
    has_room = len(program.matrix_loads) == parts and written <= 2
    # The second half of a lone part's last tile must not lie wholly outside the matrix.
    return has_room and -(-program.shape[COL] // _HALF) * parts % 2 == 0


@functools.lru_cache(maxsize=1024)
def _generate(program: Program, strides: tuple[codegen.Strides, ...], form: Form) -> codegen.Kernel:
    return _Writer(program, strides, form).kernel({})


def generate(
    gemm: Operands, program: Program, inputs: Sequence[Tensor], parts: int, keeps_result: bool
) -> codegen.Kernel:
    form = Form(parts, gemm.a.shape[1], gemm.scale_a.dim() > 0, gemm.bias is not None, keeps_result)
    return _generate(program, tuple(x.stride() for x in inputs), form)


def run(
    gemm: Operands, program: Program, inputs: Sequence[Tensor], parts: int, keeps_result: bool
) -> list[Tensor]:
    """The program's outputs, and then the GEMM's result if it is kept."""
    a, b, scale_a, scale_b, bias = gemm
    kernel = generate(gemm, program, inputs, parts, keeps_result)
    outputs = launch.allocate(kernel, a.device)
    kept, result = [], None
    if keeps_result:
        kept.append(a.new_empty((len(a), len(b)), dtype=torch.bfloat16))
        by_part = kept[0].view(len(a), parts, -1).transpose(0, 1)
        result = tma.describe(by_part, 1, _HALF, size_k=_HALF)
    launch.load(kernel.name, kernel.source, _TILES.warps).fn[(tma.multiprocessors(a.device),)](
        tma.describe(a, _HALF),
        tma.describe(b.unflatten(0, (parts, -1)), parts, 2 * _HALF // parts),
        *(x if x is None else x.contiguous() for x in (scale_a, scale_b, bias)),
        *(result, *inputs, *outputs),
        num_warps=_TILES.warps,
    )
    return outputs + kept


def run_reference(
    gemm: Operands, program: Program, inputs: Sequence[Tensor], parts: int, keeps_result: bool
) -> list[Tensor]:
    result = scaled.scaled_reference(gemm.a, gemm.b.t(), *gemm[2:], torch.bfloat16)
    return reference.run(program, [*result.chunk(parts, 1), *inputs]) + [result] * keeps_result
