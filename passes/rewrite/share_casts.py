"""CSE amaxes and casts, so that an operand is cast once, however many GEMMs it feeds.

    quantize(view(x), amax(view(x))), quantize(view(x), amax(view(x)))  ->  one of each

One `amax` then serves forward and backward: the forward pass reads `x` anyway and saves a vector,
which spares the backward pass a read of all of `x`. That holds inside a checkpoint too.
"""

import operator
from collections.abc import Hashable

from torch import fx

from ... import ops
from ...core.recipes import GemmRole
from ..ir import graphs, producers
from ..ir.context import Context
from ..ir.cse import eliminate_duplicates
from ..ir.graphs import arg, aten
from ..ir.nodes import Quantize

_TRANSPARENT = (*producers.VIEWS, graphs.CONVERT, aten.select.int)


def share_casts(graph: fx.Graph, context: Context) -> int:
    duplicates = eliminate_duplicates(graph, _scope, _TRANSPARENT)
    for amaxes in graphs.find(graph, ops.amax):
        for node in (amaxes, *amaxes.users):
            node.meta.pop("ac_graph_id", None)
            node.meta.pop("recompute", None)
    return sum(node.target is not operator.getitem for node in duplicates)


def _scope(node: fx.Node) -> Hashable | None:
    if cast := Quantize.of(node):
        # To share a forward cast with the backward pass, or across the edge of a checkpoint, would
        # save an FP8 copy.
        is_forward = cast.role is GemmRole.FORWARD
        return ("forward", node.meta.get("ac_graph_id")) if is_forward else "backward"
    source = arg(node, 0) if node.target is operator.getitem else node
    return "anywhere" if source.target in (ops.amax, ops.quantize) else None
