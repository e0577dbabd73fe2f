"""Choose the values that a kernel computes inline, rather than loads.

A value that only kernels need is never materialized. One that something else needs too is
recomputed only if that moves no more bytes than loading it. That also ends the walk at a residual
stream, which would otherwise be summed anew in every layer.
"""

import torch
from torch import fx

from ...compat import schemas
from . import graphs, producers, routing
from .graphs import arg, aten, numel, stored_bytes, val
from .kernel_nodes import kernel

_MAX_LOADS = 8
_MAX_DEPTH = 100
_BROADCAST_RATIO = 16
"""An input this many times smaller than the result is as good as free to read."""

# Besides pointwise ops, Inductor computes these inside their users, unless we ask for them.
_UNMATERIALIZED = {
    *(aten.cat, aten.slice_scatter, aten.select_scatter, aten.constant_pad_nd, aten.repeat),
    *(aten.index, aten._unsafe_index, aten.gather, aten.embedding, aten.flip),
    *(torch.ops.prims.iota, torch.ops.prims.rev, torch.ops.prims.inductor_random),
}
_SLICES = (aten.slice.Tensor, aten.select.int)


def is_materialized(node: fx.Node) -> bool:
    """Return whether the node would be materialized even if no kernel loaded it."""
    while node.target in _SLICES:
        node = graphs.skip(arg(node, 0), producers.VIEWS)
    return not is_fusible(node) or any(user.op == "output" for user in node.users)


def is_fusible(node: fx.Node) -> bool:
    target = node.target
    return isinstance(target, schemas.OpOverload) and (
        torch.Tag.pointwise in target.tags
        or target is graphs.CONVERT
        or target.overloadpacket in _UNMATERIALIZED
    )


def choose_inlined(graph: fx.Graph) -> set[fx.Node]:
    """Return the pointwise nodes and gathers that a kernel should compute rather than load."""
    gathers = set(filter(routing.is_gather, graph.nodes))
    gathers = {x for x in gathers if val(x).is_floating_point() and val(x).dim() > 1}
    pointwise = dict.fromkeys(x for x in graph.nodes if x in gathers or producers.is_pointwise(x))
    only_for_kernels: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if (node in pointwise or node.target in producers.VIEWS) and all(
            user.target is kernel or (user in only_for_kernels and user not in gathers)
            for user in node.users
        ):
            only_for_kernels.add(node)

    loads: dict[fx.Node, set[fx.Node]] = {}
    depth: dict[fx.Node, int] = {}
    for node in pointwise:
        size, tensors = stored_bytes(node), filter(graphs.is_tensor, node.all_input_nodes)
        sources = [graphs.skip(x, producers.VIEWS) for x in tensors]
        needed = set[fx.Node]().union(*(loads.get(x, {x}) for x in sources))
        if node in gathers:  # a gather's source must be materialized
            needed = set(sources)
        large = [x for x in needed if numel(x) * _BROADCAST_RATIO > numel(node)]
        levels = 1 + max((depth.get(x, 0) for x in sources), default=0)
        if node in only_for_kernels:
            # Storing this node once beats storing inputs that are at least as large.
            worthwhile = sum(stored_bytes(x) for x in large if not is_materialized(x)) < size
        else:
            # Loading the node costs a read, and a write as well unless it is stored anyway.
            reads = sum(map(stored_bytes, large))
            worthwhile = reads < size if is_materialized(node) else reads <= 2 * size
        if worthwhile and len(large) <= _MAX_LOADS and levels <= _MAX_DEPTH:
            loads[node], depth[node] = needed, levels
    return set(loads)
