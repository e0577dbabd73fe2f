"""Turn each `amax` and `quantize` into a kernel of its own, without the results that go unused.

amax(x)            ->  kernel: load, amax
quantize(x, amax)  ->  kernel: load, scale, invert, mul
quantize(x, None)  ->  kernel: load, block_amax, scale, invert, mul
"""

import torch
from torch import fx

from ... import ops
from ...compat import symbolic
from ...kernels import casts
from ...kernels.program import Builder, Program
from ..ir import graphs
from ..ir.context import Context
from ..ir.graphs import arg, val
from ..ir.kernel_nodes import emit_kernel, results_of
from ..ir.nodes import Amax, Quantize


def outline_casts(graph: fx.Graph, context: Context) -> int:
    nodes = [x for x in graph.nodes if x.target in (ops.amax, ops.quantize)]
    for node in nodes:
        x = arg(node, 0)
        if amaxes := Amax.of(node):
            groups = int(graphs.shape(amaxes.offs)[0]) if amaxes.offs else 0
            _outline(node, casts.amax(graphs.shape(x), groups, amaxes.stack), [x, amaxes.offs])
        elif (cast := Quantize(node)).group_ids:
            _outline_groups(cast)
        else:
            program = casts.quantize(graphs.shape(x), cast.format, cast.transpose, cast.pad_rows)
            _outline(node, program, [x, cast.amax])
    return len(nodes)


def _outline(node: fx.Node, program: Program, inputs: list[fx.Node]) -> None:
    # Kernels read row-major.
    if _is_column_major(val(inputs[0])) and not (program.needs_whole_rows or program.groups):
        program = program.transposed()
    builder = Builder(program.shape)
    emit_kernel(node, builder, results_of(node, builder.replay(program, inputs)))


def _outline_groups(cast: Quantize) -> None:
    """Split the cast in two kernels, so that the large one computes no scale for each element."""
    table, (data, scale) = graphs.shape(cast.amax), (cast.results[0], cast.results.get(1))
    builder = Builder(table)
    outputs = builder.replay(casts.group_scales(table, cast.format), [cast.amax])
    with graphs.emit_before(cast.node) as emit:
        inverse = emit(graphs.CONVERT, cast.amax, outputs[0].dtype)  # the kernel takes its place
        whole = Builder(graphs.shape(cast.x))
        program = casts.quantize_groups(whole.shape, cast.format, int(table[0]))
        (output,) = whole.replay(program, [cast.x, cast.group_ids, inverse])
    emit_kernel(cast.node, whole, [(output, data)])
    results = [(outputs[0], inverse)] + ([(outputs[1], scale)] if scale else [])
    emit_kernel(inverse, builder, results)


def _is_column_major(x: torch.Tensor) -> bool:
    rows, _ = map(symbolic.hint, x.shape)
    row_stride, col_stride = map(symbolic.hint, x.stride())
    return rows > 1 and 0 < row_stride < col_stride
