"""A Triton GEMM with a program fused in as its epilogue.

The result's columns are split into one or two equal parts, which are the program's first inputs.
With two, a tile holds the same columns of both, as a gated activation needs. In an M-grouped GEMM,
the last group also takes the rows after it, so that the program sees every row.

An epilogue is slower than a separate kernel for:
- Backward: with promoted accumulation, Triton is 20% behind cuBLAS.
- Experts, which are `rowwise`: on 128 experts of 2048 x 768, GEMM and SwiGLU take 0.90 ms with a
  one-pass cast, and 1.07 with an epilogue.
- 1x128 scales, though local to a tile: on Llama 8B's gate and up, cuBLAS and a cast take 1.59 ms
  under `rowwise` and such an epilogue 1.67 to 1.79. Under `blockwise` it is 1.88 against 2.66.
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
from fp8inductor.kernels.gemm.m_grouped import apply_scales, m_grouped_mainloop, store_tile
from fp8inductor.kernels.gemm.template import split_n
"""


class Operands(NamedTuple):
    """``(a @ b.T) * scale_a * scale_b + bias`` in bf16, with fast_accum. M-grouped by `offs`."""

    a: Tensor
    b: Tensor
    scale_a: Tensor
    scale_b: Tensor
    bias: Tensor | None
    offs: Tensor | None = None


class _Spec(NamedTuple):
    parts: int
    k: int
    per_row: bool
    has_bias: bool
    is_grouped: bool
    keeps_result: bool


class _Writer(writer.Writer):
    def __init__(self, program: Program, strides: Sequence[writer.Strides], spec: _Spec) -> None:
        super().__init__(program, [()] * spec.parts + list(strides), _TILES)
        self.spec, self.loads = spec, ["r = row + i"]
        self.grid[ROW] += spec.is_grouped  # even a few rows may take several tiles

    def in_bounds(
        self, axes: frozenset[int], output: Output | None = None, row: str = "r", col: str = "c"
    ) -> list[str]:
        if not (self.spec.is_grouped and ROW in axes):
            return super().in_bounds(axes, output, row, col)
        return [f"({row} < end)", *super().in_bounds(axes - {ROW}, output, row, col)]

    def compute(self, position: int, value: Value) -> None:
        if value.op == "load" and value.attr[0] < self.spec.parts:
            self.loads.append(f"v{position} = part{value.attr[0]}.to(tl.float32)")
        else:
            super().compute(position, value)

    def name(self) -> str:
        return f"{super().name()}_gemm"

    def parameters(self) -> list[str]:
        return ["scale_a", "scale_b", "bias", "result", *super().parameters()[self.spec.parts :]]

    def part(self, i: int, acc: str) -> list[str]:
        width, col = self.program.shape[COL], f"col_block * {_HALF}"
        start = f"(group * {self.spec.parts} + {i}) * {width}"
        value = f"{acc} * tl.load(scale_a) * tl.load(scale_b)"
        if self.spec.per_row:
            value = f"apply_scales({acc}, scale_a, scale_b + {start}, row, {col}, end, {width})"
        if self.spec.has_bias:
            at = f"({col} + tl.arange(0, {_HALF}))"
            value += f" + tl.load(bias + {start} + {at}, {at} < {width}).to(tl.float32)[None, :]"
        lines = [f"part{i} = ({value}).to(tl.bfloat16)"]
        if self.spec.keeps_result:
            lines.append(f"store_tile(result, {i}, tile_info, {col}, part{i})")
        return lines

    def body(self) -> list[str]:
        steps = [*self.coordinates(), *self.loads, *self.before, *self.loop, *self.after]
        between = [*steps, "col_block += 1"] if self.spec.parts == 1 else []
        return [
            f"{', '.join(self.parameters())} = results",
            "group, row, col, _, end, _ = tile_info",
            f"row_block, col_block = row, col // {_HALF}",
            "left, right = split_n(acc, 2)",
            *(*self.part(0, "left"), *between, *self.part(self.spec.parts - 1, "right"), *steps),
        ]

    def source(self) -> str:
        (m, n), results = self.program.shape, ", ".join(self.parameters())
        call = f"m_grouped_mainloop(a, b, table, {m}, {n}, {self.spec.k}, ({results}), epilogue, 0)"
        epilogue = writer.function("epilogue", ["results", "tile_info", "acc"], self.body())
        kernel = writer.function(self.name(), ["a", "b", "table", *self.parameters()], [call])
        return writer.HEADER + _IMPORTS + epilogue + kernel


def fits(program: Program, parts: int) -> bool:
    if program.needs_whole_rows or program.transposes or program.blocked or program.groups:
        return False
    if any(value.op == "sum" for value in program.values):
        return False
    # Next to the GEMM's stages, shared memory has room for the result and one more 16-bit tile.
    written = sum(x.dtype.itemsize for x in program.outputs if len(program.spans[x.value]) == 2)
    has_room = len(program.matrix_loads) == parts and written <= 2
    # With one part, the second half of the last tile must not be wholly out of bounds.
    return has_room and -(-program.shape[COL] // _HALF) * parts % 2 == 0


@functools.lru_cache(maxsize=1024)
def _generate(program: Program, strides: tuple[writer.Strides, ...], spec: _Spec) -> writer.Kernel:
    return _Writer(program, strides, spec).kernel({})


def generate(
    gemm: Operands, program: Program, inputs: Sequence[Tensor], parts: int, keeps_result: bool
) -> writer.Kernel:
    flags = (gemm.scale_a.dim() > 0, gemm.bias is not None, gemm.offs is not None, keeps_result)
    spec = _Spec(parts, gemm.a.shape[1], *flags)
    return _generate(program, tuple(x.stride() for x in inputs), spec)


def run(
    gemm: Operands, program: Program, inputs: Sequence[Tensor], parts: int, keeps_result: bool
) -> list[Tensor]:
    """Return the program's outputs, followed by the GEMM's result if `keeps_result`."""
    from . import template
    from .m_grouped import ragged_descriptor, tile_table

    a, b, scale_a, scale_b, bias, offs = gemm
    kernel = generate(gemm, program, inputs, parts, keeps_result)
    outputs = launch.allocate(kernel, a.device)
    kept = [tma.empty_output(a, len(a), b.shape[-2])] if keeps_result else []
    template.FAST._replace(num_stages=_TILES.stages).launch(
        launch.load(kernel.name, kernel.source, _TILES.warps).fn,
        a.device,
        tma.descriptor(a, _TILES.rows),
        tma.descriptor(b.reshape(-1, b.shape[-2] // parts, b.shape[-1]), parts, 2 * _HALF // parts),
        None if offs is None else tile_table(_cover_all_rows(offs, a), len(a), _TILES.rows),
        *(x if x is None else x.contiguous() for x in (scale_a, scale_b, bias)),
        ragged_descriptor(kept[0], parts, _TILES.rows, _HALF) if kept else None,
        *(*inputs, *outputs),
    )
    return outputs + kept


def _cover_all_rows(offs: Tensor, a: Tensor) -> Tensor:
    return torch.nn.functional.pad(offs[:-1], (0, 1), value=len(a))


def run_reference(
    gemm: Operands, program: Program, inputs: Sequence[Tensor], parts: int, keeps_result: bool
) -> list[Tensor]:
    a, b, scale_a, scale_b, bias, offs = gemm
    if offs is None:
        result = scaled.scaled_reference(a, b.t(), scale_a, scale_b, bias, torch.bfloat16)
    else:
        result = scaled.grouped_reference(a, b, scale_a, scale_b, _cover_all_rows(offs, a))
    return reference.run(program, [*result.chunk(parts, 1), *inputs]) + [result] * keeps_result
