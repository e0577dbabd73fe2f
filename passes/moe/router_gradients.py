"""Give the gradient of the router's weights a kernel of ours.

    sum(grad[i] * outputs, dim=1)  ->  kernel(grad, i, outputs)

Inductor's reduction runs at a third of the card's bandwidth. Ours can also merge with the kernel
that gathers the same rows for their amaxes.
"""

from torch import fx

from ...kernels import indexing
from ...kernels.indexing import COL
from ...kernels.program import Builder, Output
from ..ir import graphs, producers, routing
from ..ir.context import Context
from ..ir.graphs import arg, aten, shape, val
from ..ir.kernel_nodes import emit_kernel, row_fits
from ..ir.nodes import GroupedMm


def outline_router_gradients(graph: fx.Graph, context: Context) -> int:
    sums = graphs.find(graph, aten.sum.dim_IntList) if any(GroupedMm.all(graph)) else []
    outlined = 0
    for total in filter(_sums_gathered_rows, sums):
        builder = Builder(shape(arg(total, 0)))
        matrix = indexing.matrix_index(builder.shape)
        if (per_row := indexing.reshape(matrix[:1], shape(total))) is not None:
            value = builder.add("sum", builder.load(arg(total, 0), matrix), attr=(COL,))
            emit_kernel(total, builder, [(Output(value, val(total).dtype, per_row), total)])
            outlined += 1
    return outlined


def _sums_gathered_rows(total: fx.Node) -> bool:
    product = arg(total, 0)
    if producers.reduced_dims(total) != [1] or val(product).dim() != 2:
        return False
    factors = (graphs.skip(x, (graphs.CONVERT,)) for x in product.all_input_nodes)
    is_product = product.target is aten.mul.Tensor and any(map(routing.is_gather, factors))
    return is_product and row_fits(shape(product)) and graphs.is_contiguous(total)
