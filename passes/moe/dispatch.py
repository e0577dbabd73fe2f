"""Cast each token, or its gradient, once: before the MoE permute duplicates it for its experts.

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
from ..ir.graphs import arg, aten, shape, val
from ..ir.nodes import Quantize
from ..ir.routing import RowMask


class _Dispatch(NamedTuple):
    """``tokens[indices]``, times the router's weights, under the masks."""

    tokens: fx.Node
    indices: fx.Node
    weights: list[fx.Node]
    masks: list[RowMask]


def cast_before_dispatch(graph: fx.Graph, context: Context) -> int:
    moved = 0
    for cast in Quantize.all(graph):
        if not cast.transpose and _is_for_experts(cast) and (dispatch := _match_dispatch(cast.x)):
            _cast_once(cast, dispatch)
            moved += 1
    return moved


def _is_for_experts(cast: Quantize) -> bool:
    readers = [user for result in cast.node.users for user in result.users]
    return not cast.pad_rows and all(x.target is ops.grouped_scaled_mm for x in readers)


def _match_dispatch(x: fx.Node) -> _Dispatch | None:
    """Match `x` as a gather that duplicates tokens, then any per-row weights and masks."""
    matrix, column = shape(x), (shape(x)[0], 1)
    weights: list[fx.Node] = []
    masks: list[RowMask] = []
    while shape(x := routing.strip_noops(x)) == matrix and val(x).dtype in routing.FLOATS:
        if routing.is_gather(x) and routing.duplicates_rows(x):
            return _Dispatch(arg(x, 0), arg(x, 1)[0], weights, masks)
        operands = list(filter(graphs.is_tensor, x.all_input_nodes))
        narrow = [y for y in operands if shape(y) == column]
        if x.target is graphs.CONVERT:
            x = operands[0]
        elif x.target is aten.mul.Tensor and (len(narrow), len(operands)) == (1, 2):
            weights += narrow
            (x,) = set(operands) - set(narrow)
        elif masking := routing.match_row_mask(x):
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
        words = emit(aten.index.Tensor, words, [dispatch.indices])
        words = routing.mask_rows(emit, words, dispatch.masks)
        data = emit(aten.view.dtype, words, cast.format.dtype)
        scale = emit(aten.index.Tensor, emit.item(once, 1), [dispatch.indices])
        for weight in dispatch.weights:
            scale = emit(aten.mul.Tensor, scale, emit.convert(weight, torch.float32))
        scale = routing.mask_rows(emit, scale, dispatch.masks)
    for position, result in cast.results.items():
        graphs.replace(result, scale if position else data)
