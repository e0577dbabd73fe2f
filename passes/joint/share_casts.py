"""Casts an operand once, however many GEMMs it feeds.

    quantize(view(x), amax(view(x))), quantize(view(x), amax(view(x)))  ->  one of each

One `amax` then serves forward and backward: the forward pass reads `x` anyway and saves a vector,
which spares the backward pass a read of all of `x`.
"""

import operator
from collections.abc import Hashable

from torch import fx

from ... import ops
from ...core.options import Options
from ...core.recipes import Role
from ..ir import graphs
from ..ir.graphs import arg, aten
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
    same = graphs.SameValues(_REPEATABLE)
    first: dict[Hashable, fx.Node] = {}
    shared = 0
    for node in list(graph.nodes):
        key: Hashable
        same.learn(node)
        if node.target is ops.amax:
            key = (node.target, *map(same.first, node.all_input_nodes))
        elif node.target is ops.quantize:
            # A backward GEMM casts again: sharing with the forward would save an FP8 copy.
            # So would sharing across the edge of a checkpoint.
            forward = node.meta[ROLE] is Role.FORWARD
            region = node.meta.get("ac_graph_id") if forward else None
            key = (node.target, same.first(arg(node, 0)), *node.args[1:], forward, region)
        elif node.target is operator.getitem and arg(node, 0).target in (ops.amax, ops.quantize):
            key = (node.target, *node.args)
        else:
            continue
        if first.setdefault(key, node) is not node:
            shared += node.target is not operator.getitem
            node.replace_all_uses_with(first[key])
            graphs.erase_unused(node)
    return shared
