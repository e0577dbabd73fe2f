"""Keeps the backward pass from reading an input that the forward pass overwrites.

    f(buffer); buffer.copy_(...)  ->  f(clone(buffer)), which is never recomputed; buffer.copy_(...)

The partitioner takes every input to be there for backward, and would recompute a cast's operand
from a buffer's new value. Inductor removes the clone unless it is saved. `as_strided` addresses
the input's own storage, so its result is cloned instead.
"""

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ...compat import inductor, schemas
from ..ir import graphs
from ..ir.context import Context
from ..ir.graphs import arg, aten

_NEED_THE_INPUT_ITSELF = (
    *(aten.as_strided.default, aten.as_strided_scatter.default),
    *(aten.sym_size.int, aten.sym_stride.int, aten.sym_storage_offset.default),
)


def save_mutated_inputs(graph: fx.Graph, context: Context) -> int:
    saved, pending = 0, inductor.mutated_inputs(graph)
    while pending:
        x = pending.pop()
        pending += [user for user in x.users if user.target is aten.as_strided.default]
        readers = [
            user
            for user in sorted(x.users)
            if user.op != "output"
            and user.target not in _NEED_THE_INPUT_ITSELF
            and not (schemas.mutates(user.target) and arg(user, 0) is x)
        ]
        if readers:
            with graph.inserting_before(readers[0]):
                copy = graphs.Emitter(x)(aten.clone.default, x)
            copy.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            x.replace_all_uses_with(copy, readers.__contains__)
            saved += 1
    return saved
