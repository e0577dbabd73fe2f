"""Casts each token, or its gradient, once: before it is copied to its experts.

    quantize(x[i] * w)  ->  data[i], scale[i] * w, where data, scale = quantize(x)

`i` takes a token k times on average, and `w` and any masks have one value for each copy. So this
reads a k-th of the bytes. The transposed cast and its amaxes, which each expert has for itself,
stay and gather their rows from `x`.
"""

from typing import NamedTuple

import torch
from torch import fx

from ... import ops
from ..ir import graphs, routing
from ..ir.casts import recast
from ..ir.context import Context
from ..ir.graphs import Emitter, arg, aten, shape, val
from ..ir.nodes import Quantize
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
    for cast in Quantize.all(graph):
        if not cast.transpose and _is_for_experts(cast) and (dispatch := _dispatch_of(cast.x)):
            _cast_once(cast, dispatch)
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


def _cast_once(cast: Quantize, dispatch: _Dispatch) -> None:
    with graphs.emit_before(cast.node) as emit:
        amax = emit.item(emit(ops.amax, dispatch.tokens), ops.PER_ROW)
        once = recast(emit, cast, dispatch.tokens, amax).node
        words = emit(aten.view.dtype, emit.item(once, 0), torch.int64)  # faster to copy than bytes
        copies = routing.mask_rows(emit, dispatch.copied(emit, words), dispatch.masks)
        data = emit(aten.view.dtype, copies, cast.format.dtype)
        scale = dispatch.weighted(emit, dispatch.copied(emit, emit.item(once, 1)))
    for position, result in cast.results.items():
        graphs.replace(result, scale if position else data)
