"""Mask the rows of an expert's result, or of its gradient, part by part.

    split(where(mask, 0, gate_up))       ->  where(mask, 0, gate), where(mask, 0, up)
    where(mask, 0, cat(d_gate, d_up))    ->  cat(where(mask, 0, d_gate), where(mask, 0, d_up))

Casts then fuse the masks, and no masked copy of the whole is materialized, for them or for
backward: the result itself is saved, and masked again.
"""

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ..ir import graphs, producers, routing
from ..ir.context import Context
from ..ir.graphs import Emitter, arg, aten, shape, val
from ..ir.nodes import Gemm

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


def split_row_masks(graph: fx.Graph, context: Context) -> int:
    masks = graphs.find(graph, aten.where.self) if routing.has_experts(graph) else []
    split = 0
    for mask in masks:
        wide = [x for x in mask.all_input_nodes if shape(x)[-1:] not in ((), (1,))]
        if len(wide) == 1 and val(mask).dim() == 2 and graphs.same_shape_and_dtype(wide[0], mask):
            split += _mask_results(mask, wide[0]) or _mask_gradients(mask, wide[0])
    return split


def _is_expert(node: fx.Node) -> bool:
    return Gemm(node).is_grouped and bool(Gemm(node).role)


def _mask_part(emit: Emitter, mask: fx.Node, whole: fx.Node, part: fx.Node) -> fx.Node:
    return emit(aten.where.self, *(part if x is whole else x for x in mask.args))


def _mask_results(mask: fx.Node, whole: fx.Node) -> bool:
    if not (result := routing.match_expert(whole)):
        return False
    for node in (mask, whole, result.bias) if result.bias else (mask,):
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
    split, *others = mask.users or [mask]
    if others or split.target not in _SPLITS or split.args[2:] not in ((1,), (-1,)):
        return False
    if not all(producers.is_pointwise(reader) for part in split.users for reader in part.users):
        return False
    with graphs.emit_before(split) as emit:
        parts = emit(split.target, whole, *split.args[1:])  # type: ignore[arg-type]
        masked = {
            old: _mask_part(Emitter(mask), mask, whole, emit.item(parts, arg(old, 1)))
            for old in split.users
        }
    for old, new in masked.items():
        graphs.replace(old, new)
    return True


def _mask_gradients(mask: fx.Node, whole: fx.Node) -> bool:
    if whole.target is not aten.cat.default or whole.args[1:] not in ((1,), (-1,)):
        return False
    readers = graphs.downstream(mask, graphs.is_view)[1]
    is_even = all(val(x).dtype == val(whole).dtype and val(x).dim() == 2 for x in arg(whole, 0))
    if len(whole.users) > 1 or not is_even or not any(map(_is_expert, readers)):
        return False
    with graphs.emit_before(mask) as emit:
        parts = [_mask_part(emit, mask, whole, x) for x in arg(whole, 0)]
        joined = emit(aten.cat.default, parts, 1)
    graphs.replace(mask, joined)
    return True
