"""Gives every site a decision and a reason, and marks the converted ones in the graph."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import fx

from .. import devices, tags
from ..options import Options
from ..recipes import RECIPES
from . import cost, probe, sites
from .heads import Heads
from .provenance import Provenance
from .sites import Site

_MIN_WEIGHT = 32


class Decision(NamedTuple):
    site: Site
    converted: bool
    reason: str
    cause: str = ""
    """For a site left alone against the user's wish: "device", "unsupported" or "policy"."""
    speedup: float | None = None
    """Over bf16, if the cost model was asked."""


def decide(module: fx.GraphModule, options: Options, graphed: bool) -> list[Decision]:
    provenance = Provenance(module)
    heads = Heads(provenance)
    found = list(sites.find(provenance))
    ruled = [_by_rule(site, heads, options) for site in found]
    siblings: dict[Hashable, list[Site]] = defaultdict(list)
    for site, decision in zip(found, ruled, strict=True):
        if decision is None:
            siblings[_family(site)].append(site)
    return [
        decision or _by_size(site, siblings[_family(site)], options, graphed)
        for site, decision in zip(found, ruled, strict=True)
    ]


def _family(site: Site) -> Hashable:
    return (site.input or site.weight, site.tokens, site.in_features, site.stack)


def _by_rule(site: Site, heads: Heads, options: Options) -> Decision | None:
    if pattern := _match(site, options.exclude):
        return Decision(site, False, f"excluded by {pattern!r}")
    if site.obstacle:
        return Decision(site, False, site.obstacle, "unsupported" if site.unsupported else "")
    if problem := devices.why_no_fp8(site.device):
        return Decision(site, False, problem, "device")
    if pattern := _match(site, options.include):
        return Decision(site, True, f"included by {pattern!r}")
    if reason := heads.reason(site):
        return Decision(site, False, reason)
    if options.policy == "always":
        return Decision(site, True, "policy is 'always'")
    return None


def _by_size(site: Site, siblings: Sequence[Site], options: Options, graphed: bool) -> Decision:
    # A thin sibling, such as a LoRA adapter, would gain nothing from riding along.
    large = min(site.in_features, site.out_features) >= _MIN_WEIGHT
    if large and (gpu := devices.planning_target(site.device, options.target)):
        siblings = [other for other in siblings if other.out_features >= _MIN_WEIGHT]
        prediction = cost.predict(siblings, RECIPES[options.recipe], gpu, graphed)
        reason = f"predicted {prediction.speedup:.2f}x on {gpu.name}"
        cause = "" if prediction.worthwhile else "policy"
        return Decision(site, prediction.worthwhile, reason, cause, prediction.speedup)
    comparison = "at least" if large else "smaller than"
    reason = f"the weight is {comparison} {_MIN_WEIGHT} by {_MIN_WEIGHT}"
    return Decision(site, large, reason, "" if large else "policy")


def _match(site: Site, patterns: Sequence[str]) -> str | None:
    """The leading dot lets ``*.k_proj`` match when the attention module alone was compiled."""
    names = [site.name or site.weight_name, f".{site.name or site.weight_name}"]
    return next((p for p in patterns if any(fnmatchcase(name, p) for name in names)), None)


def mark(module: fx.GraphModule, decisions: Sequence[Decision]) -> None:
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
        probe.replace_argument(node, site.weight_position, alias)
    for graph_module in module.modules():
        if isinstance(graph_module, fx.GraphModule):
            graph_module.recompile()
