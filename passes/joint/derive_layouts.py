"""Under `fast_casts`, makes a gradient's transposed layout from its row-major FP8 copy.

    data, scale = quantize(g, by row); quantize(g, by column)  ->  quantize(data * scale, by column)

The first cast then joins the amax kernel, and the second reads one byte for each value. Scales are
powers of two, so a value changes only if it underflowed in its row.
"""

from torch import fx

from ...core.recipes import Operand
from ..ir import graphs
from ..ir.casts import dequantize
from ..ir.context import Context
from ..ir.graphs import shape, val
from ..ir.kernel_nodes import fits_in_one_row_block
from ..ir.nodes import Amax, Quantize


def derive_layouts(graph: fx.Graph, context: Context) -> int:
    if not context.options.fast_casts:
        return 0
    pairs: dict[Amax, dict[bool, Quantize]] = {}
    for cast in Quantize.all(graph):
        is_exact = cast.format.per_row and cast.format.power_of_two
        if cast.operand is Operand.GRAD_OUTPUT and is_exact and cast.amaxes:
            pairs.setdefault(cast.amaxes, {})[cast.transpose] = cast
    derived = 0
    for by_row, by_column in ((x[False], x[True]) for x in pairs.values() if len(x) == 2):
        x, results = by_row.x, by_row.results
        is_plain = shape(results[0]) == shape(x) and graphs.strides(x)[1] == 1
        if not (is_plain and fits_in_one_row_block(shape(x))):
            continue
        if by_row.node > by_column.node:
            by_row.x = by_column.x
            graphs.move_before([by_row.amax, by_row.node, *results.values()], by_column.node)
        with graphs.emit_before(by_column.node) as emit:
            by_column.x = dequantize(emit, results[0], results[1], val(x).dtype)
        derived += 1
    return derived
