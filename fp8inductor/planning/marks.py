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
from .provenance import Provenance, value_of
from .saving import Saving


class SitePlan(NamedTuple):
    """What the passes may know of a converted site."""

    label: str
    recipe: Recipe
    fp8_collectives: bool
    """Whether the collectives that feed it may carry FP8. Every rank must then run the same graph,
    which no rank can know of the others: the option `fp8_all_gather` is the user's word for it."""
    saving: Saving
    batch_as_groups: bool = False


def mark(
    module: fx.GraphModule, decisions: Sequence[Decision], options: Options
) -> dict[str, SitePlan]:
    """Returns each converted site's plan, by its tag."""
    # A site that is left alone counts too: where its shard is empty, it no longer reads its input.
    weighted = [x.site for x in decisions if x.site.weight_position is not None]
    alike = options.fp8_all_gather and not any(map(shards.has_empty_shard, weighted))
    provenance = Provenance(module)
    converted = {str(number): x.site for number, x in enumerate(decisions) if x.converted}
    plans = {
        tag: SitePlan(
            site.label,
            site.recipe(options.recipe),
            fp8_collectives=alike and (shards.is_distributed(site) or site.is_dispatched),
            saving=saving.choose(decisions[int(tag)], options, provenance),
            batch_as_groups=site.batch_as_groups,
        )
        for tag, site in converted.items()
    }
    for node in dict.fromkeys(site.node for site in converted.values()):
        _refresh_views(node)
    for tag, site in converted.items():
        assert site.weight_position is not None
        alias = _alias(site.weight, site.node)
        tags.put(alias, tags.WEIGHT, tag)
        tags.put(site.node, tags.MATMUL, tag)
        probe.replace_argument(site.node, site.weight_position, alias)
        if site.is_loop:
            expert_loop.spell_out(site.node)
        elif site.function:
            linear_functions.inline(site.node, site.function)
    for graph_module in module.modules():
        if isinstance(graph_module, fx.GraphModule):
            graph_module.recompile()
    return plans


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
