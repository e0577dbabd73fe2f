"""Turns each `amax` and `quantize` into a kernel of its own, without the results that go unused.

amax(x)            ->  kernel: load, amax
quantize(x, amax)  ->  kernel: load, scale, invert, mul
quantize(x, None)  ->  kernel: load, block_amax, scale, invert, mul
"""

from typing import Any

import torch
from torch import fx

from .. import compat, ops
from ..kernels import casts
from ..kernels.program import Builder
from ..options import Options
from . import graphs
from .graphs import arg, val
from .kernel_nodes import emit_kernel, results_of


def outline_casts(graph: fx.Graph, options: Options) -> int:
    nodes = [node for node in graph.nodes if node.target in (ops.amax, ops.quantize)]
    for node in nodes:
        x = arg(node, 0)
        if node.target is ops.amax:
            program, inputs = casts.amax(graphs.shape(x)), [x]
        else:
            settings: Any = fx.map_arg(node.args[1:], val)
            program, inputs = ops.cast_program(graphs.shape(x), *settings), [x, arg(node, 1)]
        if _is_column_major(val(x)):  # a kernel's columns run along memory
            program = program.transposed()
        builder = Builder(program.shape)
        outputs = builder.replay(program, inputs)
        emit_kernel(node, builder, results_of(node, outputs))
    return len(nodes)


def _is_column_major(x: torch.Tensor) -> bool:
    rows, _ = map(compat.hint, x.shape)
    row_stride, col_stride = map(compat.hint, x.stride())
    return rows > 1 and 0 < row_stride < col_stride
