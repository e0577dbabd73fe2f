"""Common subexpression elimination (CSE), of the nodes that a pass chooses."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import fx

from . import graphs
from .graphs import aten


def eliminate_duplicates(
    graph: fx.Graph, scope: Callable[[fx.Node], Hashable | None], transparent: Sequence[Any]
) -> list[fx.Node]:
    """Replace nodes by earlier ones of the same `scope`, op and arguments. Return those erased.

    Nodes whose scope is None stay. Arguments are equal if equal `transparent` ops make them of one
    value. Those ops stay too, because their checkpoint tags may differ.
    """
    originals: dict[fx.Node, fx.Node] = {}
    first: dict[Hashable, fx.Node] = {}
    duplicates = []
    for node in graph.nodes:
        within = scope(node)
        if within is None and node.target not in transparent:
            continue
        args: Any = fx.map_arg(node.args, lambda x: originals.get(x, x))
        while args[-1] is None:  # left to its default
            args = args[:-1]
        if node.target in graphs.RESHAPES:
            args = (args[0], graphs.shape(node))
        earlier = first.setdefault((node.target, repr(args), within), node)
        if within is None:
            originals[node] = args[0] if node.target is aten.alias.default else earlier
        elif earlier is not node:
            node.replace_all_uses_with(earlier)
            duplicates.append(node)
    inputs = {x for node in duplicates for x in node.all_input_nodes} - set(duplicates)
    for node in duplicates:
        graph.erase_node(node)
    graphs.erase_unused(*inputs)
    return duplicates
