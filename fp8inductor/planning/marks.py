"""Tags the converted sites in the dynamo graph, for the passes to find."""

from collections.abc import Sequence

import torch
from torch import fx

from .. import tags
from . import probe, shards
from .plan import Decision


def mark(module: fx.GraphModule, decisions: Sequence[Decision]) -> None:
    # A site that is left alone counts too: where its shard is empty, it no longer reads its input.
    weighted = [x.site for x in decisions if x.site.weight_position is not None]
    alike = not any(map(shards.has_empty_shard, weighted))
    for number, (site, converted, *_) in enumerate(decisions):
        if not converted:
            continue
        assert site.weight_position is not None
        node, weight = site.node, site.weight
        with node.graph.inserting_before(node):
            alias = node.graph.call_function(torch.ops.aten.alias.default, (weight,))
        alias.meta["example_value"] = weight.meta["example_value"]
        tags.put(alias, tags.WEIGHT, f"{site.label}#{number}")
        tags.put(node, tags.MATMUL, str(number))
        if alike and shards.is_distributed(site):
            tags.put(node, tags.SAME_ON_ALL_RANKS, "yes")
        probe.replace_argument(node, site.weight_position, alias)
    for graph_module in module.modules():
        if isinstance(graph_module, fx.GraphModule):
            graph_module.recompile()
