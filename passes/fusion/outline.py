"""Turns each `amax` and `quantize` into a kernel of its own, without the results that go unused.

amax(x)            ->  kernel: load, amax
quantize(x, amax)  ->  kernel: load, scale, invert, mul
quantize(x, None)  ->  kernel: load, block_amax, scale, invert, mul
"""

import torch
from torch import fx

from ... import ops
from ...compat import symbolic
from ...kernels import casts
from ...kernels.program import Builder
from ..ir import graphs
from ..ir.context import Context
from ..ir.graphs import arg, val
from ..ir.kernel_nodes import emit_kernel, results_of
from ..ir.nodes import Quantize


def outline_casts(graph: fx.Graph, context: Context) -> int:
    nodes = [x for x in graph.nodes if x.target in (ops.amax, ops.quantize)]
    for node in nodes:
        x = arg(node, 0)
        if cast := Quantize.of(node):
            program = casts.quantize(graphs.shape(x), cast.format, cast.transpose, cast.pad_rows)
            inputs = [x, cast.amax]
        else:
            inputs = node.all_input_nodes
            program = ops.amax_program(graphs.shape(x), *map(val, inputs[1:]))
        # A kernel's columns run along memory.
        if _is_column_major(val(x)) and not program.needs_whole_rows:
            program = program.transposed()
        builder = Builder(program.shape)
        outputs = builder.replay(program, inputs)
        emit_kernel(node, builder, results_of(node, outputs))
    return len(nodes)


def _is_column_major(x: torch.Tensor) -> bool:
    rows, _ = map(symbolic.hint, x.shape)
    row_stride, col_stride = map(symbolic.hint, x.stride())
    return rows > 1 and 0 < row_stride < col_stride
