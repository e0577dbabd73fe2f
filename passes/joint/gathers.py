"""Turns the moves that take tokens to their experts, and back, into gathers of small tensors.

    zeros[order] = x                   ->  x[inverse(order)]
    zeros[order // k] += x             ->  x[inverse(order)].view(-1, k, width).sum(1)
    (g[:, None] * w).flatten(0, 1)[i]  ->  g[i // k] * w.flatten(0, 1)[i]

`order` is known to be a permutation, because a sort made it. A scatter has to be written to memory,
and one that adds takes atomics. A gather is fused into whatever reads it, our casts included, and
its sum has a fixed order. Only graphs with converted experts are changed.
"""

import math

from torch import fx

from ..ir import graphs, producers, routing
from ..ir.context import Context
from ..ir.graphs import Emitter, arg, aten, shape, val
from ..ir.routing import under_copies

_MAX_DEPTH = 8


def invert_scatters(graph: fx.Graph, context: Context) -> int:
    scatters = graphs.find(graph, aten.index_put.default) if routing.has_experts(graph) else []
    return sum(map(_invert, scatters))


def _invert(scatter: fx.Node) -> bool:
    start, values, adds = under_copies(arg(scatter, 0)), arg(scatter, 2), any(scatter.args[3:])
    is_zeros = start.target is aten.full.default and arg(start, 1) == 0
    is_overwritten = start.target is aten.empty.memory_format and not adds
    if not ((is_zeros or is_overwritten) and graphs.is_contiguous(scatter)):
        return False
    numbers = routing.row_numbers(scatter)
    route = numbers and routing.route_of(numbers, scatter)
    if not route or (route.copies > 1 and not adds) or not val(scatter).is_floating_point():
        return False
    fills_rows = shape(values) == (*shape(route.order), *shape(scatter)[1:])
    if not fills_rows or val(values).dtype != val(scatter).dtype:
        return False
    with graphs.emit_before(scatter) as emit:
        result = emit(aten.index.Tensor, values, [routing.inverse(emit, route.order, scatter)])
        if not graphs.is_contiguous(result):
            result = emit.contiguous(result)
        if route.copies > 1:
            rows, *rest = arg(start, 0)
            result = emit(aten.sum.dim_IntList, emit.view(result, [rows, route.copies, *rest]), [1])
    graphs.replace(scatter, result)
    return True


def sink_gathers(graph: fx.Graph, context: Context) -> int:
    gathers = graphs.find(graph, aten.index.Tensor) if routing.has_experts(graph) else []
    return sum(_sink(gather) for gather in gathers if routing.is_gather(gather))


def _sink(gather: fx.Node) -> bool:
    matrix = under_copies(arg(gather, 0))
    if val(gather).dim() != 2 or matrix.target not in graphs.RESHAPES:
        return False
    whole = arg(matrix, 0)
    if shape(whole)[-1:] != shape(matrix)[1:] or not _is_spread(whole, whole, _MAX_DEPTH):
        return False
    with graphs.emit_before(gather) as emit:
        result = _take(emit, whole, whole, arg(gather, 1)[0])
    if shape(result) != shape(gather) or graphs.strides(result) != graphs.strides(gather):
        graphs.erase_unused(result)
        return False
    graphs.replace(gather, result)
    return True


def _under_broadcasts(x: fx.Node) -> fx.Node:
    while (x := under_copies(x)).target is aten.expand.default:
        x = arg(x, 0)
    return x


def _repeats(x: fx.Node, whole: fx.Node) -> int | None:
    """How many adjacent rows of `whole` each row of `x` is broadcast to."""
    own, rows = shape(x)[:-1], shape(whole)[:-1]
    kept = max((dim + 1 for dim, size in enumerate(own) if size != 1), default=0)
    if len(own) != len(rows) or own[:kept] != rows[:kept]:
        return None
    count = math.prod(rows[kept:])
    return int(count) if isinstance(count, int) or count.is_number else None


def _is_spread(x: fx.Node, whole: fx.Node, depth: int) -> bool:
    """Whether it is computed, element by element, from tensors that are smaller than `whole`."""
    x = _under_broadcasts(x)
    if not graphs.is_tensor(x):
        return False
    if shape(x) != shape(whole):
        return not shape(x) or _repeats(x, whole) is not None
    operands = x.all_input_nodes
    is_computed = bool(depth and operands) and producers.is_pointwise(x)
    return is_computed and all(_is_spread(operand, whole, depth - 1) for operand in operands)


def _take(emit: Emitter, x: fx.Node, whole: fx.Node, numbers: fx.Node) -> fx.Node:
    x = _under_broadcasts(x)
    if shape(x) == shape(whole):
        args = fx.map_arg(x.args, lambda operand: _take(emit, operand, whole, numbers))
        return emit(x.target, *args, **x.kwargs)  # type: ignore[arg-type]
    if not shape(x):
        return x
    if (repeats := _repeats(x, whole)) != 1:
        numbers = emit(aten.div.Tensor_mode, numbers, repeats, rounding_mode="floor")
    rows = x if graphs.is_contiguous(x) else emit.contiguous(x)
    return emit(aten.index.Tensor, emit.view(rows, [-1, emit.size(x, -1)]), [numbers])
