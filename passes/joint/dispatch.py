"""Casts each token, or its gradient, once: before it is copied to its experts.

    quantize(x[i] * w)          ->  data[i], scale[i] * w, where data, scale = quantize(x)
    column amaxes of x[i] * w   ->  those of x times each token's largest |w|

`i` takes a token k times on average, and `w` and any masks have one value for each copy. So these
read a k-th of the bytes. The transposed cast stays, and gathers its rows from `x` itself.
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
from ..ir.routing import RowMask


class _Dispatch(NamedTuple):
    """``tokens[numbers]`` times the weights, under the masks."""

    tokens: fx.Node
    numbers: fx.Node
    weights: list[fx.Node]
    masks: list[RowMask]

    def weighted(self, emit: Emitter, x: fx.Node) -> fx.Node:
        for weight in self.weights:
            x = emit(aten.mul.Tensor, x, emit.convert(weight, torch.float32))
        return routing.mask_rows(emit, x, self.masks)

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


def _dispatch_of(x: fx.Node) -> _Dispatch | None:
    matrix, column = shape(x), (shape(x)[0], 1)
    weights: list[fx.Node] = []
    masks: list[RowMask] = []
    while shape(x := routing.under_copies(x)) == matrix and val(x).dtype in routing.FLOATS:
        if routing.is_gather(x) and routing.copies_rows(x):
            return _Dispatch(arg(x, 0), arg(x, 1)[0], weights, masks)
        operands = list(filter(graphs.is_tensor, x.all_input_nodes))
        narrow = [y for y in operands if shape(y) == column]
        if x.target is graphs.CONVERT:
            x = operands[0]
        elif x.target is aten.mul.Tensor and (len(narrow), len(operands)) == (1, 2):
            weights += narrow
            (x,) = set(operands) - set(narrow)
        elif masking := routing.masked_rows(x):
            x, mask = masking
            masks.append(mask)
        else:
            break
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
    tokens, numbers = dispatch.tokens, dispatch.numbers
    if amaxes.counted:
        dispatch = dispatch._replace(masks=[*dispatch.masks, RowMask(amaxes.counted, False)])
    ones = emit.full(tokens, [emit.size(numbers, 0), 1], 1, torch.float32)
    weights = emit(aten.abs.default, dispatch.weighted(emit, ones))
    owners = emit.convert(routing.from_start(emit, numbers, tokens), torch.int64)
    zeros = emit.full(ones, [emit.size(tokens, 0), 1], 0)
    owners = emit(aten.unsqueeze.default, owners, 1)
    largest = emit(aten.scatter_reduce.two, zeros, 0, owners, weights, "amax")
    if dispatch.weights:
        tokens = emit(aten.mul.Tensor, emit.convert(tokens, torch.float32), largest)
    return emit(ops.amax, tokens, emit(aten.ne.Scalar, largest, 0))


def _cast_once(cast: Quantize, dispatch: _Dispatch, amax: fx.Node) -> None:
    with graphs.emit_before(cast.node) as emit:
        once = recast(emit, cast, dispatch.tokens, amax).node
        words = emit(aten.view.dtype, emit.item(once, 0), torch.int64)  # faster to copy than bytes
        copies = routing.mask_rows(emit, dispatch.copied(emit, words), dispatch.masks)
        data = emit(aten.view.dtype, copies, cast.format.dtype)
        scale = dispatch.weighted(emit, dispatch.copied(emit, emit.item(once, 1)))
    for position, result in cast.results.items():
        graphs.replace(result, scale if position else data)
