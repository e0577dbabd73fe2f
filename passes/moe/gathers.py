"""Gathers rows from the tokens themselves, in place of from the copies that were made of them.

    (g[:, None] * w).flatten(0, 1)[i]  ->  g[i // k] * w.flatten(0, 1)[i]
    cat(x[j], zeros)[i]                ->  where(i < len(j), x[j[i]], 0)

A gather takes its rows from memory, so the copies would have to be written. Only graphs with
converted experts are changed.
"""

import math
from collections.abc import Callable

from torch import fx

from ..ir import graphs, producers, routing
from ..ir.context import Context
from ..ir.graphs import Emitter, arg, aten, shape, val

_MAX_DEPTH = 12

_Take = Callable[[Emitter, fx.Node], fx.Node]
"""Emits the rows of some value that a vector of numbers names."""


def sink_gathers(graph: fx.Graph, context: Context) -> int:
    gathers = graphs.find(graph, aten.index.Tensor) if routing.has_experts(graph) else []
    sunk = 0
    for gather in gathers:
        if not (gather.users and routing.is_gather(gather) and val(gather).dim() == 2):
            continue
        source, (numbers, *_) = arg(gather, 0), arg(gather, 1)
        if shape(source)[1] == 1 or not (take := _from_smaller(source, source, _MAX_DEPTH)):
            continue
        with graphs.emit_before(gather) as emit:
            result = take(emit, numbers)
        if (shape(result), graphs.strides(result)) == (shape(gather), graphs.strides(gather)):
            graphs.replace(gather, result)
            sunk += 1
        else:
            graphs.erase_unused(result)
    return sunk


def _from_smaller(x: fx.Node, whole: fx.Node, depth: int) -> _Take | None:
    """For `x`, broadcast to the shape of `whole` and flattened to a matrix. None if that would read
    anything of the size of `whole`.
    """
    if not (depth and graphs.is_tensor(x)):
        return None
    if not shape(x):
        return lambda *_: x
    while (x := routing.under_copies(x)).target is aten.expand.default:
        x = arg(x, 0)
    if shape(x) != shape(whole):
        return _broadcast(x, whole)
    if x.target in graphs.RESHAPES and shape(source := arg(x, 0))[-1:] == shape(x)[-1:]:
        return _from_smaller(source, source, depth - 1)
    if routing.is_gather(x) and val(x).dim() == 2 and routing.copies_rows(x):
        return lambda emit, i: _rows(emit, arg(x, 0), _rows(emit, arg(x, 1)[0], i))
    if padded := _under_padding(x):
        inner = _from_smaller(padded, padded, depth - 1)
        return inner and (lambda emit, i: _unpadded(emit, x, padded, inner, i))
    if not (producers.is_pointwise(x) and x.all_input_nodes):
        return None
    takes = {y: _from_smaller(y, whole, depth - 1) for y in x.all_input_nodes}

    def compute(emit: Emitter, numbers: fx.Node) -> fx.Node:
        rows = {y: take(emit, numbers) for y, take in takes.items() if take}
        return emit(x.target, *fx.map_arg(x.args, rows.__getitem__), **x.kwargs)  # type: ignore[arg-type]

    return compute if all(takes.values()) else None


def _rows(emit: Emitter, x: fx.Node, numbers: fx.Node) -> fx.Node:
    return emit(aten.index.Tensor, x, [numbers])


def _broadcast(x: fx.Node, whole: fx.Node) -> _Take | None:
    if not shape(x):  # it was expanded, and so has a say in a result's dtype
        return lambda emit, _: emit.view(x, [1, 1])
    own, rows = shape(x)[:-1], shape(whole)[:-1]
    kept = max((dim + 1 for dim, size in enumerate(own) if size != 1), default=0)
    repeats = math.prod(rows[kept:])
    if len(own) != len(rows) or own[:kept] != rows[:kept] or getattr(repeats, "free_symbols", None):
        return None

    def take(emit: Emitter, numbers: fx.Node) -> fx.Node:
        if repeats != 1:
            numbers = emit(aten.div.Tensor_mode, numbers, int(repeats), rounding_mode="floor")
        dense = x if graphs.is_contiguous(x) else emit.contiguous(x)
        return _rows(emit, emit.view(dense, [-1, emit.size(x, -1)]), numbers)

    return take


def _under_padding(x: fx.Node) -> fx.Node | None:
    """The rows that the matrix begins with, if zeros follow them."""
    rows = None
    if x.target is aten.cat.default and x.args[1:] in ((), (0,)):
        rows, *zeros = arg(x, 0)
    elif (
        x.target is aten.slice_scatter.default
        and x.args[2:4] == (0, 0)
        and x.args[5:] in ((), (1,))
    ):
        rows, zeros = arg(x, 1), [arg(x, 0)]
    if rows is None or not all(map(routing.is_zeros, zeros)) or val(rows).dtype != val(x).dtype:
        return None
    return rows if val(rows).dim() == 2 and routing.has_rows(rows) else None


def _unpadded(emit: Emitter, x: fx.Node, rows: fx.Node, take: _Take, numbers: fx.Node) -> fx.Node:
    numbers = routing.from_start(emit, numbers, x)
    is_inside = emit(aten.lt.Scalar, numbers, emit.size(rows, 0))
    taken = take(emit, emit(aten.where.self, is_inside, numbers, emit.full(numbers, [], 0)))
    mask = emit(aten.unsqueeze.default, is_inside, 1)
    return emit(aten.where.self, mask, taken, emit.full(taken, [], 0))
