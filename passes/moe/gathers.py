"""Sink a row gather through broadcasts, padding and other gathers, down to the tokens themselves.

    (g[:, None] * w).flatten(0, 1)[i]  ->  g[i // k] * w.flatten(0, 1)[i]
    cat(x[j], zeros)[i]                ->  where(i < len(j), x[j[i]], 0)

A gather loads from memory, so its source, k times the tokens' size, would have to be materialized.
Only graphs with converted experts are changed.
"""

import math
from collections.abc import Callable

from torch import fx

from ..ir import graphs, producers, routing
from ..ir.context import Context
from ..ir.graphs import Emitter, arg, aten, shape, val

_MAX_DEPTH = 12

_Take = Callable[[Emitter, fx.Node], fx.Node]
"""Emits the rows of some value at a vector of indices."""


def sink_gathers(graph: fx.Graph, context: Context) -> int:
    gathers = graphs.find(graph, aten.index.Tensor) if routing.has_experts(graph) else []
    sunk = 0
    for gather in gathers:
        if not (gather.users and routing.is_gather(gather) and val(gather).dim() == 2):
            continue
        source, (indices, *_) = arg(gather, 0), arg(gather, 1)
        if shape(source)[1] == 1 or not (take := _sink(source, source, _MAX_DEPTH)):
            continue
        with graphs.emit_before(gather) as emit:
            result = take(emit, indices)
        if (shape(result), graphs.strides(result)) == (shape(gather), graphs.strides(gather)):
            graphs.replace(gather, result)
            sunk += 1
        else:
            graphs.erase_unused(result)
    return sunk


def _sink(x: fx.Node, whole: fx.Node, depth: int) -> _Take | None:
    """Return a gather of `x`, broadcast like `whole`, that reads nothing that large, or None."""
    if not (depth and graphs.is_tensor(x)):
        return None
    if not shape(x):
        return lambda *_: x
    while (x := routing.strip_noops(x)).target is aten.expand.default:
        x = arg(x, 0)
    if shape(x) != shape(whole):
        return _gather_expand(x, whole)
    if x.target in graphs.RESHAPES and shape(source := arg(x, 0))[-1:] == shape(x)[-1:]:
        return _sink(source, source, depth - 1)
    if routing.is_gather(x) and val(x).dim() == 2 and routing.duplicates_rows(x):
        return lambda emit, i: _gather_rows(emit, arg(x, 0), _gather_rows(emit, arg(x, 1)[0], i))
    if padded := _strip_padding(x):
        inner = _sink(padded, padded, depth - 1)
        return inner and (lambda emit, i: _gather_pad(emit, x, padded, inner, i))
    if not (producers.is_pointwise(x) and x.all_input_nodes):
        return None
    takes = {y: _sink(y, whole, depth - 1) for y in x.all_input_nodes}

    def compute(emit: Emitter, indices: fx.Node) -> fx.Node:
        rows = {y: take(emit, indices) for y, take in takes.items() if take}
        return emit(x.target, *fx.map_arg(x.args, rows.__getitem__), **x.kwargs)  # type: ignore[arg-type]

    return compute if all(takes.values()) else None


def _gather_rows(emit: Emitter, x: fx.Node, indices: fx.Node) -> fx.Node:
    return emit(aten.index.Tensor, x, [indices])


def _gather_expand(x: fx.Node, whole: fx.Node) -> _Take | None:
    if not shape(x):  # it was expanded, and so takes part in type promotion
        return lambda emit, _: emit.view(x, [1, 1])
    own, rows = shape(x)[:-1], shape(whole)[:-1]
    kept = max((dim + 1 for dim, size in enumerate(own) if size != 1), default=0)
    repeats = math.prod(rows[kept:])
    if len(own) != len(rows) or own[:kept] != rows[:kept] or getattr(repeats, "free_symbols", None):
        return None

    def take(emit: Emitter, indices: fx.Node) -> fx.Node:
        if repeats != 1:
            indices = emit(aten.div.Tensor_mode, indices, int(repeats), rounding_mode="floor")
        dense = x if graphs.is_contiguous(x) else emit.contiguous(x)
        return _gather_rows(emit, emit.view(dense, [-1, emit.size(x, -1)]), indices)

    return take


def _strip_padding(x: fx.Node) -> fx.Node | None:
    """Return the unpadded rows, if `x` is a matrix padded with rows of zeros."""
    rows, is_prefix = None, x.args[2:4] == (0, 0) and x.args[5:] in ((), (1,))
    if x.target is aten.cat.default and x.args[1:] in ((), (0,)):
        rows, *zeros = arg(x, 0)
    elif x.target is aten.slice_scatter.default and is_prefix:
        rows, zeros = arg(x, 1), [arg(x, 0)]
    if rows is None or not all(map(routing.is_zeros, zeros)) or val(rows).dtype != val(x).dtype:
        return None
    return rows if val(rows).dim() == 2 and routing.has_rows(rows) else None


def _gather_pad(emit: Emitter, x: fx.Node, rows: fx.Node, take: _Take, indices: fx.Node) -> fx.Node:
    indices = routing.wrap_negative(emit, indices, x)
    is_inside = emit(aten.lt.Scalar, indices, emit.size(rows, 0))
    taken = take(emit, emit(aten.where.self, is_inside, indices, emit.full(indices, [], 0)))
    mask = emit(aten.unsqueeze.default, is_inside, 1)
    return emit(aten.where.self, mask, taken, emit.full(taken, [], 0))
