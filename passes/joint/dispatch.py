"""Casts each token, or its gradient, once: before it is copied to its experts.

    quantize(x[i] * w)          ->  data[i], scale[i] * w, where data, scale = quantize(x)
    column amaxes of x[i] * w   ->  those of x times each token's largest |w|

`i` takes each token k times, and `w` and any masks have one value for each copy. So these read a
k-th of the bytes. The transposed cast stays, and gathers its rows from `x` itself.
"""

from typing import NamedTuple

import torch
from torch import fx

from ... import ops
from ..ir import graphs, routing
from ..ir.casts import recast
from ..ir.context import Context
from ..ir.graphs import Emitter, arg, aten, shape, val
from ..ir.nodes import Amax, Quantize

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class _Dispatch(NamedTuple):
    """``tokens[numbers]`` times the weights, and zero where a mask is equal to its flag."""

    tokens: fx.Node
    numbers: fx.Node
    route: routing.Route
    weights: list[fx.Node]
    masks: list[tuple[fx.Node, bool]]

    def weighted(self, emit: Emitter, x: fx.Node) -> fx.Node:
        for weight in self.weights:
            x = emit(aten.mul.Tensor, x, emit.convert(weight, torch.float32))
        return self.masked(emit, x)

    def masked(self, emit: Emitter, x: fx.Node) -> fx.Node:
        for mask, flag in self.masks:
            zero = _filled(emit, x, [], 0)
            x = emit(aten.where.self, mask, *((zero, x) if flag else (x, zero)))
        return x

    def copied(self, emit: Emitter, x: fx.Node) -> fx.Node:
        return emit(aten.index.Tensor, x, [self.numbers])


def cast_before_dispatch(graph: fx.Graph, context: Context) -> int:
    moved = 0
    for amaxes in Amax.all(graph):
        casts = [Quantize(user) for result in amaxes.node.users for user in result.users]
        if not all(Quantize.of(cast.node) and _is_for_experts(cast) for cast in casts):
            continue
        if casts and (dispatch := _dispatch_of(amaxes.x)):
            _move(amaxes, casts, dispatch)
            moved += 1
    return moved


def _is_for_experts(cast: Quantize) -> bool:
    readers = [user for result in cast.node.users for user in result.users]
    return not cast.pad_rows and all(x.target is ops.grouped_scaled_mm for x in readers)


def _is_zero(node: fx.Node) -> bool:
    position = {aten.full.default: 1, aten.scalar_tensor.default: 0}.get(node.target)  # type: ignore[arg-type]
    return position is not None and arg(node, position) == 0


def _dispatch_of(x: fx.Node) -> _Dispatch | None:
    matrix, column = shape(x), (shape(x)[0], 1)
    weights: list[fx.Node] = []
    masks: list[tuple[fx.Node, bool]] = []
    while shape(x := routing.under_copies(x)) == matrix and val(x).dtype in _FLOATS:
        if routing.is_gather(x):
            tokens, (numbers, *_) = arg(x, 0), arg(x, 1)
            route = routing.route_of(numbers, tokens)
            is_copied = route and route.copies > 1
            return (
                _Dispatch(tokens, numbers, route, weights, masks) if route and is_copied else None
            )
        narrow = [y for y in x.args if graphs.is_tensor(y) and shape(y) == column]  # type: ignore[arg-type]
        if x.target is graphs.CONVERT:
            x = arg(x, 0)
        elif x.target is aten.mul.Tensor and len(narrow) == 1 and len(x.all_input_nodes) == 2:
            weights += narrow  # type: ignore[arg-type]
            x = next(y for y in x.all_input_nodes if y not in narrow)
        elif x.target is aten.where.self and arg(x, 0) in narrow:
            flag = _is_zero(arg(x, 1))
            if not (flag or _is_zero(arg(x, 2))):
                return None
            masks.append((arg(x, 0), flag))
            x = arg(x, 2 if flag else 1)
        else:
            return None
        if not graphs.is_tensor(x):
            return None
    return None


def _move(amaxes: Amax, casts: list[Quantize], dispatch: _Dispatch) -> None:
    with graphs.emit_before(amaxes.node) as emit:
        weighted = _amaxes_of_tokens(emit, amaxes, dispatch)
        plain = emit(ops.amax, dispatch.tokens) if dispatch.weights else weighted
        of_rows, of_columns = emit.item(plain, ops.PER_ROW), emit.item(weighted, ops.PER_COLUMN)
    for cast in casts:
        if cast.transpose:
            old, cast.amax = cast.amax, of_columns
            graphs.erase_unused(old)
        else:
            _cast_once(cast, dispatch, of_rows)
    graphs.erase_unused(of_rows, of_columns)


def _amaxes_of_tokens(emit: Emitter, amaxes: Amax, dispatch: _Dispatch) -> fx.Node:
    """Of each token times its largest weight. One whose copies are all masked does not count."""
    tokens, (order, copies) = dispatch.tokens, dispatch.route
    if amaxes.counted:
        dispatch = dispatch._replace(masks=[*dispatch.masks, (amaxes.counted, False)])
    ones = _filled(emit, tokens, [emit.size(order, 0), 1], 1, torch.float32)
    weights = emit(aten.abs.default, dispatch.weighted(emit, ones))
    by_token = emit(aten.index.Tensor, weights, [routing.inverse(emit, order, amaxes.node)])
    largest = emit(
        aten.amax.default, emit.view(by_token, [emit.size(tokens, 0), copies]), [1], True
    )
    if dispatch.weights:
        tokens = emit(aten.mul.Tensor, emit.convert(tokens, torch.float32), largest)
    return emit(ops.amax, tokens, emit(aten.ne.Scalar, largest, 0))


def _cast_once(cast: Quantize, dispatch: _Dispatch, amax: fx.Node) -> None:
    with graphs.emit_before(cast.node) as emit:
        once = recast(emit, cast, dispatch.tokens, amax).node
        words = emit(aten.view.dtype, emit.item(once, 0), torch.int64)  # faster to copy than bytes
        copies = dispatch.masked(emit, dispatch.copied(emit, words))
        data = emit(aten.view.dtype, copies, cast.format.dtype)
        scale = dispatch.weighted(emit, dispatch.copied(emit, emit.item(once, 1)))
    for position, result in cast.results.items():
        graphs.replace(result, scale if position else data)


def _filled(
    emit: Emitter, like: fx.Node, sizes: list, value: int, dtype: torch.dtype | None = None
) -> fx.Node:
    kind = {"dtype": dtype or val(like).dtype, "device": val(like).device}
    return emit(aten.full.default, sizes, value, **kind)
