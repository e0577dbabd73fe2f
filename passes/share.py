"""Casts an operand once, however many GEMMs it feeds.

    quantize(view(x), amax(view(x))), quantize(view(x), amax(view(x)))  ->  one of each

One `amax` then serves forward and backward: the forward pass reads `x` anyway and saves a vector,
which spares the backward pass a read of all of `x`.
"""

import operator
from collections.abc import Hashable

from torch import fx

from .. import ops
from ..options import Options
from ..recipes import Role
from . import graphs
from .graphs import arg, aten
from .rewrite import ROLE

_REPEATABLE = (
    *graphs.RESHAPES,
    graphs.CONVERT,
    aten.permute.default,
    aten.expand.default,
    aten.select.int,
    aten.clone.default,
)


def share_casts(graph: fx.Graph, options: Options) -> int:
    identities: dict[fx.Node, Hashable] = {}

    def identity(node: fx.Node) -> Hashable:
        """Equal for nodes that hold the same values."""
        if node not in identities:
            if node.target is aten.alias.default:
                identities[node] = identity(arg(node, 0))
            elif node.target in _REPEATABLE:
                details = [repr(x) for x in node.args[1:] if node.target not in graphs.RESHAPES]
                source = identity(arg(node, 0))
                identities[node] = (node.target, source, graphs.shape(node), *details)
            else:
                identities[node] = node
        return identities[node]

    first: dict[Hashable, fx.Node] = {}
    shared = 0
    for node in list(graph.nodes):
        key: Hashable
        if node.target is ops.amax:
            key = (node.target, *map(identity, node.all_input_nodes))
        elif node.target is ops.quantize:
            # A backward GEMM casts again: sharing with the forward would save an FP8 copy.
            forward = node.meta[ROLE] is Role.FORWARD
            key = (node.target, identity(arg(node, 0)), *node.args[1:], forward)
        elif node.target is operator.getitem and arg(node, 0).target in (ops.amax, ops.quantize):
            key = (node.target, *node.args)
        else:
            continue
        if first.setdefault(key, node) is not node:
            shared += node.target is not operator.getitem
            node.replace_all_uses_with(first[key])
            graphs.erase_unused(node)
    return shared
