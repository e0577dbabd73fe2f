"""Common subexpression elimination, of the nodes that a pass chooses."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import fx

from . import graphs
from .graphs import aten


def eliminate_repeats(
    graph: fx.Graph, scope: Callable[[fx.Node], Hashable | None], copies: Sequence[Any]
) -> list[fx.Node]:
    """Replaces a node by an earlier one of the same `scope`, op and arguments. None is no scope.

    Arguments count as the same if they are equal `copies` of one value. Those stay as they are,
    because their checkpoint tags may differ. Returns the nodes that were replaced.
    """
    originals: dict[fx.Node, fx.Node] = {}
    first: dict[Hashable, fx.Node] = {}
    repeats = []
    for node in graph.nodes:
        within = scope(node)
        if within is None and node.target not in copies:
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
            repeats.append(node)
    inputs = {x for node in repeats for x in node.all_input_nodes} - set(repeats)
    for node in repeats:
        graph.erase_node(node)
    graphs.erase_unused(*inputs)
    return repeats
