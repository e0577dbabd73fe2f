"""Copies of graph inputs, which keep the backward pass from reading the inputs themselves.

    f(x)  ->  f(clone(x)), which is never recomputed

The partitioner takes every input to be there, unchanged, for backward. Given a snapshot, it saves
the smallest of the values that are computed from it. Inductor removes the clone unless it is saved.
"""

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ...compat import schemas
from . import graphs
from .graphs import arg, aten

_SNAPSHOT = "fp8_snapshot"
_NEED_THE_INPUT_ITSELF = (
    *(aten.as_strided.default, aten.as_strided_scatter.default),
    *(aten.sym_size.int, aten.sym_stride.int, aten.sym_storage_offset.default),
)


def is_snapshot(node: fx.Node) -> bool:
    return _SNAPSHOT in node.meta


def take(x: fx.Node) -> int:
    """Give the readers of `x` a snapshot of it, and return how many snapshots that took.

    `as_strided` addresses the input's own storage, so its result is cloned instead.
    """
    taken = sum(take(user) for user in list(x.users) if user.target is aten.as_strided.default)
    readers = [
        user
        for user in sorted(x.users)
        if user.op != "output"
        and user.target not in _NEED_THE_INPUT_ITSELF
        and not (schemas.mutates(user.target) and arg(user, 0) is x)
        and not is_snapshot(user)
    ]
    if not readers:
        return taken
    with x.graph.inserting_before(readers[0]):
        copy = graphs.Emitter(x)(aten.clone.default, x)
    copy.meta |= {"recompute": CheckpointPolicy.MUST_SAVE, _SNAPSHOT: True}
    x.replace_all_uses_with(copy, readers.__contains__)
    return taken + 1
