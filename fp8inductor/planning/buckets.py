"""Under DDP, dynamo cuts a graph into one piece per gradient bucket and compiles each alone.

A piece cannot show that a weight is tied to an embedding, that a result feeds the loss, or which
sites share an input. So the whole graph is planned, and each piece takes its part of that plan.
"""

from dataclasses import replace

from torch import fx

from .provenance import value_of
from .sites import Site


class Piece:
    """One bucket's graph."""

    def __init__(self, piece: fx.GraphModule, whole: fx.GraphModule) -> None:
        self._whole = whole.graph
        self._bodies = {m.graph for m in piece.modules() if isinstance(m, fx.GraphModule)}
        # The nodes of a piece are renamed copies, which still share their example values.
        self._copies = {id(value_of(node)): node for node in reversed(piece.graph.nodes)}

    def find(self, site: Site) -> Site | None:
        """A site of the whole graph in this piece's nodes, or None if it is in another piece."""
        if site.node.graph is not self._whole:  # in the body of a higher-order op
            return site if site.node.graph in self._bodies else None
        node = self._copies.get(id(value_of(site.node)))
        if node is None or node.target != site.node.target:
            return None
        inputs = dict(zip(site.node.all_input_nodes, node.all_input_nodes, strict=True))
        x, hidden = (old and inputs[old] for old in (site.input, site.hidden_weight))
        return replace(site, node=node, input=x, hidden_weight=hidden)
