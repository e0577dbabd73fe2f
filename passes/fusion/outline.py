"""Turns each `amax` and `quantize` into a kernel of its own, without the results that go unused.

amax(x)            ->  kernel: load, amax
quantize(x, amax)  ->  kernel: load, scale, invert, mul
quantize(x, None)  ->  kernel: load, block_amax, scale, invert, mul
"""

from typing import Any

import torch
from torch import fx

from ... import ops
from ...compat import symbolic
from ...core.options import Options
from ...kernels import casts
from ...kernels.program import Builder
from ..ir import graphs
from ..ir.graphs import arg, val
from ..ir.kernel_nodes import emit_kernel, results_of


def outline_casts(graph: fx.Graph, options: Options) -> int:
    for node in graphs.find(graph, ops.amax):
        _bypass_bound(node)
    nodes = [x for x in graph.nodes if x.target in (ops.amax, ops.row_lengths, ops.quantize)]
    for node in nodes:
        x = arg(node, 0)
        if node.target is ops.amax:
            inputs = node.all_input_nodes
            program = ops.amax_program(graphs.shape(x), *map(val, inputs[1:]))
        elif node.target is ops.row_lengths:
            program, inputs = casts.row_lengths(graphs.shape(x)), [x]
        else:
            settings: Any = fx.map_arg(node.args[1:], val)
            program, inputs = ops.cast_program(graphs.shape(x), *settings), [x, arg(node, 1)]
        # A kernel's columns run along memory.
        if _is_column_major(val(x)) and not program.needs_whole_rows:
            program = program.transposed()
        builder = Builder(program.shape)
        outputs = builder.replay(program, inputs)
        emit_kernel(node, builder, results_of(node, outputs))
    return len(nodes)


def _bypass_bound(amax: fx.Node) -> None:
    if len(amax.args) > 2:
        bound, amax.args = arg(amax, 2), amax.args[:2]
        for position, result in graphs.results(amax):
            if position == ops.PER_ROW:
                graphs.replace(result, bound)
        graphs.erase_unused(bound)


def _is_column_major(x: torch.Tensor) -> bool:
    rows, _ = map(symbolic.hint, x.shape)
    row_stride, col_stride = map(symbolic.hint, x.stride())
    return rows > 1 and 0 < row_stride < col_stride
