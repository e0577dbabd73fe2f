"""Recompute FP8 casts in the backward pass, rather than saving their results.

    quantize(x)  ->  quantize(clone(x)), both marked for recomputation

The partitioner assumes that an op it does not know materializes its input, and would save a
SwiGLU's output next to its inputs. Our kernels fuse their producers, and the clone, which it does
know to be fusible, tells it so. Inductor removes the clone after partitioning.

Every op between a weight and its cast is recomputed too. A saved copy of a whole weight would
undo FSDP's resharding. A weight that comes from no parameter, such as a memory bank, is saved as
Inductor would save it: its buffer may change before the backward pass. Where eager saves a copy of
a weight, as it does under autocast, an FP8 one is saved in its place.

A very wide activation's column amaxes are left to the backward pass, because without their
accumulators the forward pass can cast it in one read. The backward pass makes up that read, unless
it reads the same matrices anyway, as behind a SwiGLU or GELU.

Not even a cached weight's amax is saved, so that backward too casts from the parameter alone.
"""

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ... import ops
from ...compat import inductor
from ...core.recipes import GemmRole, Operand
from ...kernels import tiling
from ..ir import graphs, snapshots, weight_casts
from ..ir.context import Context
from ..ir.graphs import arg, aten
from ..ir.inlining import is_fusible
from ..ir.nodes import Quantize

_VALUE_PRESERVING = (graphs.CONVERT, aten.clone.default, *graphs.LAYOUT_OPS)


def recompute_casts(graph: fx.Graph, context: Context) -> int:
    casts = [
        cast
        for cast in Quantize.all(graph)
        if cast.role is not GemmRole.FORWARD and cast.operand is not Operand.GRAD_OUTPUT
    ]
    forward = inductor.forward_nodes(graph)
    for cast in casts:
        source, is_weight = cast.x, cast.operand is Operand.WEIGHT
        if is_weight and _reads_a_snapshot(cast):
            # Siblings' shared scales are marked for recomputation, which would save 16 bits.
            for node in weight_casts.ancestors([cast.node], lambda node: node not in forward):
                node.meta.pop("recompute", None)
            continue
        recomputed = [cast.node, *cast.node.users]
        if not (is_weight and context.site(cast.node).saving.computed_weight):
            with graphs.emit_before(cast.node) as emit:
                cast.x = emit(aten.clone.default, source)
                recomputed.append(cast.x)
                if _should_defer_column_amax(cast):
                    shared, amaxes = cast.amax, emit(ops.amax, cast.x)
                    cast.amax = emit.item(amaxes, ops.PER_COLUMN)
                    recomputed += [amaxes, cast.amax]
                    graphs.erase_unused(shared)
            while is_weight and source.target in _VALUE_PRESERVING:
                recomputed.append(source)
                source = arg(source, 0)
        for node in recomputed:
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    weight_casts.mark_inputs(graph, context)
    for node in weight_casts.ancestors(weight_casts.find(graph)):
        if node.op != "placeholder":
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            node.meta.pop("ac_graph_id", None)  # at a checkpoint's edge it would be saved
    return len(casts)


def _reads_a_snapshot(cast: Quantize) -> bool:
    steps = weight_casts.ancestors([cast.x], lambda x: graphs.is_view(x) or is_fusible(x))
    return any(map(snapshots.is_snapshot, steps))


def _should_defer_column_amax(cast: Quantize) -> bool:
    """Return whether its column amaxes would keep the forward from casting a row in one read."""
    amaxes = cast.amaxes
    if cast.operand is not Operand.INPUT or not amaxes or amaxes.is_grouped:
        return False
    length, step = graphs.shape(cast.x)[1], graphs.strides(amaxes.x)[1]
    is_wide = length.is_number and tiling.MAX_ROW_LENGTH < length <= tiling.MAX_BARE_ROW_LENGTH
    return bool(is_wide and step == 1 and cast.format.per_row and cast.transpose)
