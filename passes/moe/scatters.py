"""Turns the moves that bring the experts' results back into gathers, which fuse into their readers.

    empty[i] = x            ->  x[j], where j[i] = arange(len(i))
    zeros[order] = x        ->  x[inverse(order)]
    zeros[order // k] += x  ->  x[inverse(order)].view(-1, k, width).sum(1)
    order.argsort()         ->  inverse(order), which sorts nothing
    bmm(weights, x)         ->  (weights.mT * x).sum(1), if it only weighs a token's k results

`order` is known to be a permutation, because a sort made it. A scatter has to be written to memory,
and one that adds takes atomics, whose order varies. Only graphs with converted experts are changed.
"""

import operator

import torch
from torch import fx

from ...planning.routes import MAX_COPIES
from ..ir import graphs, routing
from ..ir.casts import cast_emitter
from ..ir.context import Context
from ..ir.graphs import Emitter, arg, aten, shape, val
from ..ir.nodes import Gemm
from ..ir.routing import under_copies


def invert_scatters(graph: fx.Graph, context: Context) -> int:
    if not routing.has_experts(graph):
        return 0
    sorts = sum(map(_spare_sort, graphs.find(graph, operator.getitem)))
    return sorts + sum(map(_invert, graphs.find(graph, aten.index_put.default)))


def _spare_sort(places: fx.Node) -> bool:
    if not (order := routing.inverted(places)) or len(arg(places, 0).users) > 1:
        return False
    with graphs.emit_before(places) as emit:
        inverse = routing.sources(emit, order, emit.size(order, 0))
    graphs.replace(places, inverse)
    return True


def _invert(scatter: fx.Node) -> bool:
    start, values, adds = under_copies(arg(scatter, 0)), arg(scatter, 2), any(scatter.args[3:])
    is_empty = start.target is aten.empty.memory_format and not adds
    numbers = routing.row_numbers(scatter)
    if not (numbers and (is_empty or routing.is_zeros(start)) and graphs.is_contiguous(scatter)):
        return False
    fills_rows, dtype = shape(values) == (*shape(numbers), *shape(scatter)[1:]), val(values).dtype
    if not (fills_rows and dtype == val(scatter).dtype and dtype.is_floating_point):
        return False
    order, copies = routing.route_of(numbers, scatter) or (None, 1)
    if order is None and not (is_empty and routing.has_rows(values)):
        return False  # without any values, there would be no row to put in the unwritten ones
    if copies > 1 and not adds:
        return False
    with graphs.emit_before(scatter) as emit:
        rows, *rest = (emit.size(arg(scatter, 0), dim) for dim in range(val(scatter).dim()))
        sources = (
            routing.inverse(emit, order, scatter) if order else routing.sources(emit, numbers, rows)
        )
        result = emit(aten.index.Tensor, values, [sources])
        if not graphs.is_contiguous(result):
            result = emit.contiguous(result)
        if copies > 1:
            result = emit(aten.sum.dim_IntList, emit.view(result, [rows, copies, *rest]), [1])
    graphs.replace(scatter, result)
    return True


def expand_weighted_sums(graph: fx.Graph, context: Context) -> int:
    """With the two products of their backward pass."""
    batches = graphs.find(graph, aten.bmm.default) if routing.has_experts(graph) else []
    thin = [x for x in batches if not Gemm(x).role and _is_thin(x)]
    for product in thin:
        with graphs.emit_before(product) as emit:
            result = _expand(cast_emitter(emit), *Gemm(product).factors)
            result = emit.convert(result, val(product).dtype)
            if graphs.strides(result) != graphs.strides(product):
                result = emit.contiguous(result)
        graphs.replace(product, result)
    return len(thin)


def _is_thin(product: fx.Node) -> bool:
    sizes = (*shape(arg(product, 0))[1:], shape(product)[2])
    if not all(size.is_number for size in sizes):
        return False
    one, copies, _ = sorted(sizes)
    return bool(one == 1 and copies <= MAX_COPIES) and val(product).dtype in routing.FLOATS


def _expand(emit: Emitter, a: fx.Node, b: fx.Node) -> fx.Node:
    a, b = (emit.convert(x, torch.float32) for x in (a, b))
    if shape(a)[2] == 1:
        return emit(aten.mul.Tensor, a, b)
    a, b = emit(aten.unsqueeze.default, a, 3), emit(aten.unsqueeze.default, b, 1)
    return emit(aten.sum.dim_IntList, emit(aten.mul.Tensor, a, b), [2])
