"""Under `fast_casts`, makes a gradient's transposed layout from its row-major FP8 copy.

    data, scale = quantize(g, by row); quantize(g, by column)  ->  quantize(data * scale, by column)

The first cast then joins the amax kernel, and the second reads one byte for each value. Scales are
powers of two, so a value changes only if it underflowed in its row.
"""

import operator

import torch
from torch import fx

from ... import ops
from ...core.options import Options
from ...core.recipes import RECIPES
from ..ir import graphs
from ..ir.graphs import arg, aten, shape, val
from ..ir.kernel_nodes import fits_in_one_row_block
from .rewrite import OPERAND


def derive_layouts(graph: fx.Graph, options: Options) -> int:
    if not (options.fast_casts and RECIPES[options.recipe].power_of_two):
        return 0
    pairs: dict[fx.Node, dict[int, fx.Node]] = {}
    for cast in graphs.find(graph, ops.quantize):
        amax = arg(cast, 1)
        if cast.meta[OPERAND] == "grad_output" and amax and amax.target is operator.getitem:
            pairs.setdefault(arg(amax, 0), {})[arg(amax, 1)] = cast
    derived = 0
    for casts in pairs.values():
        by_row, by_column = casts.get(ops.PER_ROW), casts.get(ops.PER_COLUMN)
        if by_row is None or by_column is None:
            continue
        x, results = arg(by_row, 0), dict(graphs.results(by_row))
        is_plain = shape(results[0]) == shape(x) and graphs.strides(x)[1] == 1
        if not (is_plain and fits_in_one_row_block(shape(x))):
            continue
        if by_row > by_column:
            by_row.update_arg(0, arg(by_column, 0))
            graphs.move_before([arg(by_row, 1), by_row, *results.values()], by_column)
        with graphs.emit_before(by_column) as emit:
            values = emit(aten.mul.Tensor, emit.convert(results[0], torch.float32), results[1])
            by_column.update_arg(0, emit.convert(values, val(x).dtype))
        derived += 1
    return derived
