"""Tags the converted sites in the dynamo graph, for the passes to find."""

from collections.abc import Sequence

import torch
from torch import fx

from ..core import tags
from . import probe, shards
from .plan import Decision
from .provenance import Provenance, value_of


def mark(module: fx.GraphModule, decisions: Sequence[Decision]) -> list[tuple[object, ...]]:
    """Returns what the tags say of each site, for the key of the caches, which do not see them."""
    # A site that is left alone counts too: where its shard is empty, it no longer reads its input.
    weighted = [x.site for x in decisions if x.site.weight_position is not None]
    alike = not any(map(shards.has_empty_shard, weighted))
    provenance = Provenance(module)
    converted = {number: x.site for number, x in enumerate(decisions) if x.converted}
    said: list[tuple[object, ...]] = []
    for number, site in converted.items():
        flags = {
            tags.SAME_ON_ALL_RANKS: alike and shards.is_distributed(site),
            tags.NO_PARAMETER: not provenance.parameters(site.weight),
        }
        for key in filter(flags.get, flags):
            tags.put(site.node, key, "yes")
        said.append((number, *flags.values()))
    for node in dict.fromkeys(site.node for site in converted.values()):
        _refresh_views(node)
    for number, site in converted.items():
        assert site.weight_position is not None
        alias = _alias(site.weight, site.node)
        tags.put(alias, tags.WEIGHT, f"{site.label}#{number}")
        tags.put(site.node, tags.MATMUL, str(number))
        probe.replace_argument(site.node, site.weight_position, alias)
    for graph_module in module.modules():
        if isinstance(graph_module, fx.GraphModule):
            graph_module.recompile()
    return said


def _refresh_views(node: fx.Node) -> None:
    """Passes each operand through an alias, which only this matmul and its backward then read.

    A view whose base was edited gets a new autograd node when it is next used. If that use were the
    matmul, the two would mix up their sequence numbers, by which tags reach the backward GEMMs.
    """
    for x in node.all_input_nodes:
        if isinstance(value_of(x), torch.Tensor):
            node.replace_input_with(x, _alias(x, node))


def _alias(x: fx.Node, user: fx.Node) -> fx.Node:
    with user.graph.inserting_before(user):
        alias = user.graph.call_function(torch.ops.aten.alias.default, (x,))
    alias.meta["example_value"] = value_of(x)
    return alias
