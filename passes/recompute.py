"""Keeps FP8 copies out of what is saved for backward: the backward pass casts again.

    quantize(x)  ->  quantize(clone(x)), both marked for recomputation

The partitioner assumes that an op it does not know needs its input in memory, and would save a
SwiGLU's output next to its inputs. Our kernels fuse their producers, and the clone, which it does
know to be fusible, tells it so. Inductor removes the clone after partitioning.

All that lies between a weight and its cast is recomputed too. A saved copy of a whole weight would
undo FSDP's resharding.
"""

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from .. import ops
from ..options import Options
from ..recipes import Role
from . import graphs
from .graphs import arg, aten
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
        with graphs.emit_before(cast) as emit:
            cast.update_arg(0, emit(aten.clone.default, source))
        again = [arg(cast, 0), cast, *cast.users]
        while cast.meta[OPERAND] == "weight" and source.target in _COPIES:
            again.append(source)
            source = arg(source, 0)
        for node in again:
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    return len(casts)
