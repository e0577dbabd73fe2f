"""Turn the scatters of the MoE unpermute into gathers, which fuse into their readers.

    empty[i] = x            ->  x[j], where j[i] = arange(len(i))
    zeros[order] = x        ->  x[inverse(order)]
    zeros[order // k] += x  ->  x[inverse(order)].view(-1, k, width).sum(1)
    order.argsort()         ->  inverse(order), which sorts nothing
    bmm(weights, x)         ->  (weights.mT * x).sum(1), if it only weighs a token's k results

`order` is known to be a permutation, because a sort made it. A scatter has to be materialized, and
a scatter-add takes atomics, whose order varies. Only graphs with converted experts are changed.
"""

import operator

import torch
from torch import fx

from ...planning.routes import MAX_TOP_K
from ..ir import graphs, routing
from ..ir.casts import cast_emitter
from ..ir.context import Context
from ..ir.graphs import Emitter, arg, aten, shape, val
from ..ir.nodes import Gemm
from ..ir.routing import strip_noops


def invert_scatters(graph: fx.Graph, context: Context) -> int:
    if not routing.has_experts(graph):
        return 0
    sorts = sum(map(_replace_argsort, graphs.find(graph, operator.getitem)))
    return sorts + sum(map(_invert, graphs.find(graph, aten.index_put.default)))


def _replace_argsort(argsort: fx.Node) -> bool:
    if not (order := routing.inverse_of(argsort)) or len(arg(argsort, 0).users) > 1:
        return False
    with graphs.emit_before(argsort) as emit:
        inverse = routing.invert_indices(emit, order, emit.size(order, 0))
    graphs.replace(argsort, inverse)
    return True


def _invert(scatter: fx.Node) -> bool:
    start, values, accumulate = strip_noops(arg(scatter, 0)), arg(scatter, 2), any(scatter.args[3:])
    is_empty = start.target is aten.empty.memory_format and not accumulate
    indices = routing.row_indices(scatter)
    if not (indices and (is_empty or routing.is_zeros(start)) and graphs.is_contiguous(scatter)):
        return False
    fills_rows, dtype = shape(values) == (*shape(indices), *shape(scatter)[1:]), val(values).dtype
    if not (fills_rows and dtype == val(scatter).dtype and dtype.is_floating_point):
        return False
    order, top_k = routing.match_permutation(indices, scatter) or (None, 1)
    if order is None and not (is_empty and routing.has_rows(values)):
        return False  # without any values, there would be no row to put in the unwritten ones
    if top_k > 1 and not accumulate:
        return False
    with graphs.emit_before(scatter) as emit:
        rows, *rest = emit.sizes(arg(scatter, 0))
        if order:
            sources = routing.inverse(emit, order, scatter)
        else:
            sources = routing.invert_indices(emit, indices, rows)
        result = emit(aten.index.Tensor, values, [sources])
        if not graphs.is_contiguous(result):
            result = emit.contiguous(result)
        if top_k > 1:
            result = emit(aten.sum.dim_IntList, emit.view(result, [rows, top_k, *rest]), [1])
    graphs.replace(scatter, result)
    return True


def expand_weighted_sums(graph: fx.Graph, context: Context) -> int:
    """Decompose the `bmm` that combines a token's results, and the two of its backward."""
    batches = graphs.find(graph, aten.bmm.default) if routing.has_experts(graph) else []
    skinny = [x for x in batches if not Gemm(x).role and _is_skinny(x)]
    for product in skinny:
        with graphs.emit_before(product) as emit:
            result = _expand(cast_emitter(emit), *Gemm(product).factors)
            result = emit.convert(result, val(product).dtype)
            if graphs.strides(result) != graphs.strides(product):
                result = emit.contiguous(result)
        graphs.replace(product, result)
    return len(skinny)


def _is_skinny(product: fx.Node) -> bool:
    sizes = (*shape(arg(product, 0))[1:], shape(product)[2])
    if not all(size.is_number for size in sizes):
        return False
    one, top_k, _ = sorted(sizes)
    return bool(one == 1 and top_k <= MAX_TOP_K) and val(product).dtype in routing.FLOATS


def _expand(emit: Emitter, a: fx.Node, b: fx.Node) -> fx.Node:
    a, b = (emit.convert(x, torch.float32) for x in (a, b))
    if shape(a)[2] == 1:
        return emit(aten.mul.Tensor, a, b)
    a, b = emit(aten.unsqueeze.default, a, 3), emit(aten.unsqueeze.default, b, 1)
    return emit(aten.sum.dim_IntList, emit(aten.mul.Tensor, a, b), [2])
