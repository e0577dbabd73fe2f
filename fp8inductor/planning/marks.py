"""Tags the converted sites in the dynamo graph, for the passes to find."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx

from ..core import tags
from ..core.options import Options
from ..core.recipes import Recipe
from . import expert_loop, linear_functions, probe, saving, shards
from .plan import Decision
from .provenance import Provenance, tensor_values, value_of
from .saving import Saving


class SitePlan(NamedTuple):
    """The plan of one converted site, as the passes see it."""

    label: str
    recipe: Recipe
    fp8_collectives: bool
    """True if the collectives that feed the site may carry FP8. All ranks must then run the same
    graph, which no rank can check: the user promises it by setting `fp8_all_gather`."""
    saving: Saving
    batch_as_groups: bool = False


def mark(
    module: fx.GraphModule, decisions: Sequence[Decision], options: Options
) -> dict[str, SitePlan]:
    """Tag the converted sites, and return each one's plan by its tag."""
    # Unconverted sites count too: on a rank whose shard is empty, a site does not read its input.
    weighted = [x.site for x in decisions if x.site.weight_position is not None]
    same_graph = options.fp8_all_gather and not any(map(shards.has_empty_shard, weighted))
    provenance = Provenance(module)
    converted = {
        str(index): x.site for index, x in enumerate(decisions) if x.converted and not x.fused_loss
    }
    plans = {
        tag: SitePlan(
            site.label,
            site.recipe(options.recipe),
            fp8_collectives=same_graph and (shards.is_distributed(site) or site.is_dispatched),
            saving=saving.choose(decisions[int(tag)], options, provenance),
            batch_as_groups=site.batch_as_groups,
        )
        for tag, site in converted.items()
    }
    for node in dict.fromkeys(site.node for site in converted.values()):
        _alias_operands(node)
    for tag, site in converted.items():
        assert site.weight_position is not None
        alias = _alias(site.weight, site.node)
        tags.put(alias, tags.WEIGHT, tag)
        tags.put(site.node, tags.MATMUL, tag)
        probe.replace_argument(site.node, site.weight_position, alias)
        if site.is_loop:
            expert_loop.decompose(site.node)
        elif site.function:
            linear_functions.inline(site.node, site.function)
    for graph_module in module.modules():
        if isinstance(graph_module, fx.GraphModule):
            graph_module.recompile()
    return plans


def _alias_operands(node: fx.Node) -> None:
    """Pass each operand through an alias that only this matmul and its backward read.

    A view whose base was mutated gets a new autograd node at its next use. If that use were the
    matmul, torch 2.11 and 2.13 would mix up their `seq_nr`s, by which tags reach backward GEMMs.
    """
    for x in tensor_values(node.all_input_nodes):
        node.replace_input_with(x, _alias(x, node))


def _alias(x: fx.Node, user: fx.Node) -> fx.Node:
    with user.graph.inserting_before(user):
        alias = user.graph.call_function(torch.ops.aten.alias.default, (x,))
    alias.meta["example_value"] = value_of(x)
    return alias
