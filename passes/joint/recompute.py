"""Keeps FP8 copies out of what is saved for backward: the backward pass casts again.

    quantize(x)  ->  quantize(clone(x)), both marked for recomputation

The partitioner assumes that an op it does not know needs its input in memory, and would save a
SwiGLU's output next to its inputs. Our kernels fuse their producers, and the clone, which it does
know to be fusible, tells it so. Inductor removes the clone after partitioning.

All that lies between a weight and its cast is recomputed too. A saved copy of a whole weight would
undo FSDP's resharding. A weight that comes from no parameter, such as a memory bank, is saved as
Inductor would save it: its buffer may change before the backward pass.

A very wide activation's column amaxes are left to the backward pass, because without their
accumulators the forward pass can cast it in one read. The backward pass makes up that read, unless
it reads the same matrices anyway, as behind a SwiGLU or GELU.
"""

import operator

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ... import ops
from ...core import tags
from ...core.options import Options
from ...core.recipes import Role
from ...kernels import tiling
from ..ir import graphs
from ..ir.graphs import arg, aten
from .rewrite import OPERAND, ROLE

_COPIES = (graphs.CONVERT, aten.clone.default, aten.permute.default, *graphs.RESHAPES)


def recompute_casts(graph: fx.Graph, options: Options) -> int:
    casts = [
        node
        for node in graphs.find(graph, ops.quantize)
        if node.meta[ROLE] is not Role.FORWARD and node.meta[OPERAND] != "grad_output"
    ]
    for cast in casts:
        source = arg(cast, 0)
        is_weight, again = cast.meta[OPERAND] == "weight", [cast, *cast.users]
        if is_weight and tags.get(cast.meta, tags.NO_PARAMETER):
            is_weight = False
        else:
            with graphs.emit_before(cast) as emit:
                cast.update_arg(0, emit(aten.clone.default, source))
            again.append(arg(cast, 0))
        if _has_crowding_amax(cast):
            again += _find_amax_again(cast)
        while is_weight and source.target in _COPIES:
            again.append(source)
            source = arg(source, 0)
        for node in again:
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    return len(casts)


def _has_crowding_amax(cast: fx.Node) -> bool:
    amax = arg(cast, 1)
    if cast.meta[OPERAND] != "input" or amax is None or amax.target is not operator.getitem:
        return False
    source = arg(amax, 0)
    if source.target is not ops.amax or len(source.args) > 1 or arg(amax, 1) != ops.PER_COLUMN:
        return False
    length, step = graphs.shape(arg(cast, 0))[1], graphs.strides(arg(source, 0))[1]
    is_wide = length.is_number and tiling.MAX_ROW_LENGTH < length <= tiling.MAX_BARE_ROW_LENGTH
    return bool(is_wide and step == 1)


def _find_amax_again(cast: fx.Node) -> list[fx.Node]:
    """Returns the new nodes."""
    shared = arg(cast, 1)
    with graphs.emit_before(cast) as emit:
        amaxes = emit(ops.amax, arg(cast, 0))
        cast.update_arg(1, emit.item(amaxes, ops.PER_COLUMN))
    graphs.erase_unused(shared)
    return [amaxes, arg(cast, 1)]
