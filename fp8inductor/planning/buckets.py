"""Splits the plan of a whole graph among DDPOptimizer's subgraphs, one per gradient bucket.

A subgraph cannot show that a weight is tied to an embedding, that an output feeds the loss, or
which sites share an input. So the whole graph is planned, and each subgraph takes its part.
"""

from dataclasses import replace

from torch import fx

from .provenance import value_of
from .sites import Site


class BucketGraph:
    def __init__(self, bucket: fx.GraphModule, whole: fx.GraphModule) -> None:
        self._whole = whole.graph
        self._bodies = {m.graph for m in bucket.modules() if isinstance(m, fx.GraphModule)}
        # A subgraph's nodes are renamed clones, which still share their example values.
        self._by_value = {id(value_of(node)): node for node in reversed(bucket.graph.nodes)}

    def find(self, site: Site) -> Site | None:
        """Map a site of the whole graph to this bucket's nodes, or to None if it is elsewhere."""
        if site.node.graph is not self._whole:  # in the body of a higher-order op
            return site if site.node.graph in self._bodies else None
        node = self._by_value.get(id(value_of(site.node)))
        if node is None or node.target != site.node.target:
            return None
        inputs = dict(zip(site.node.all_input_nodes, node.all_input_nodes, strict=True))
        x, weight = (old and inputs[old] for old in (site.input, site.opaque_weight))
        return replace(site, node=node, input=x, opaque_weight=weight)
