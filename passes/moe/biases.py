"""Sum the gradient of the experts' biases in a GEMM, and not with an atomic add for each element.

    zeros[ids] += rows  ->  one_hot(ids).T @ rows

That also adds in fp32, and in a fixed order. A NaN in one expert's rows reaches the others' sums,
so this applies only to a gradient that the graph returns, with one row for each expert.
"""

import torch
from torch import fx

from ...compat import inductor
from ..ir import graphs, routing
from ..ir.context import Context
from ..ir.graphs import arg, aten, shape, val
from ..ir.nodes import Gemm

_MAX_EXPERTS = 512


def sum_bias_gradients(graph: fx.Graph, context: Context) -> int:
    experts = {shape(arg(x.node, 2))[0] for x in Gemm.all(graph) if x.is_grouped}
    scatters = graphs.find(graph, aten.index_put.default) if experts else []
    sums = [x for x in scatters if _is_bias_gradient(x) and shape(x)[0] in experts]
    for scatter in sums:
        zeros, (ids, *_), rows = arg(scatter, 0), arg(scatter, 1), arg(scatter, 2)
        with graphs.emit_before(scatter) as emit:
            numbers = emit.view(routing.arange_like(emit, zeros, val(ids).dtype), [-1, 1])
            is_own = emit(aten.eq.Tensor, numbers, routing.wrap_negative(emit, ids, zeros))
            total = emit(aten.mm.default, emit.convert(is_own, val(rows).dtype), rows)
        graphs.replace(scatter, total)
    return len(sums)


def _is_bias_gradient(scatter: fx.Node) -> bool:
    ids, rows = routing.row_indices(scatter), arg(scatter, 2)
    if not (ids and any(scatter.args[3:]) and routing.is_zeros(arg(scatter, 0))):
        return False
    if val(scatter).dim() != 2 or shape(rows) != (*shape(ids), shape(scatter)[1]):
        return False
    is_small = shape(scatter)[0].is_number and shape(scatter)[0] <= _MAX_EXPERTS
    is_bf16 = val(rows).dtype == val(scatter).dtype == torch.bfloat16
    is_returned = all(x.op == "output" for x in scatter.users)
    is_gradient = is_returned and scatter not in inductor.forward_nodes(scatter.graph)
    return bool(is_small and is_bf16 and is_gradient and graphs.is_contiguous(scatter))
