"""Gives every site a decision and a reason."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import fx

from ..compat import dynamo
from ..core import devices
from ..core.diagnostics import warn_once
from ..core.options import Options
from ..core.recipes import RECIPES
from ..fsdp.gathered import GatheredWeight
from . import buckets, cost, rules, shards, sites, torchao_layers
from .heads import BackwardOnlySite, Heads, HeadSite
from .host_time import Copies, HostTime
from .provenance import Provenance, op_name
from .sites import Site

MIN_WEIGHT = 32
BACKWARD_ONLY = "output head: backward only"
GATHERED = "its weight is gathered in FP8"


class Decision(NamedTuple):
    site: Site
    converted: bool
    reason: str
    cause: str = ""
    """Set if the user may expect FP8 here and not get it: "device", "unsupported", "policy", or
    "foreign" for a model that torchao has converted."""
    speedup: float | None = None
    """Over bf16, if the cost model was asked."""


def decide(
    module: fx.GraphModule, options: Options, cuda_graphs: bool, stamped: bool, copies: Copies
) -> list[Decision]:
    """`stamped` says that `prepare` has stored on each module the rules that its name matches."""
    whole = dynamo.whole_graph(module)
    if whole is None:
        return _decide(module, options, cuda_graphs, stamped, copies)
    if "fp8_plan" not in whole.meta:
        whole.meta["fp8_plan"] = _decide(whole, options, cuda_graphs, stamped, copies)
    decisions: list[Decision] = whole.meta["fp8_plan"]
    piece, converts = buckets.Piece(module, whole), any(x.converted for x in decisions)
    return [
        x._replace(site=site, cause="" if converts and x.cause == "policy" else x.cause)
        for x in decisions
        if (site := piece.find(x.site))
    ]


def _decide(
    module: fx.GraphModule, options: Options, cuda_graphs: bool, stamped: bool, copies: Copies
) -> list[Decision]:
    provenance = Provenance(module)
    found = list(sites.find(provenance))
    if any(site.obstacle == torchao_layers.REASON for site in found):
        return [Decision(site, False, torchao_layers.REASON, "foreign") for site in found]
    heads = Heads(provenance, found)
    ruled = []
    for at, site in enumerate(found):
        rule = _rule_for(site, heads, provenance, options, stamped)
        if rule.is_wanted_head(options):
            found[at], rule = _under_head_option(site, rule, options)
        ruled.append(_by_rule(found[at], rule, provenance, options))
    siblings: dict[Hashable, list[Site]] = defaultdict(list)
    for site, decision in zip(found, ruled, strict=True):
        if decision is None:
            siblings[_sibling_key(site)].append(site)
    host_time = HostTime(found, provenance, copies)
    return [
        _with_recipe_note(
            decision
            or _by_size(site, siblings[_sibling_key(site)], host_time, options, cuda_graphs),
            options,
        )
        for site, decision in zip(found, ruled, strict=True)
    ]


def _with_recipe_note(decision: Decision, options: Options) -> Decision:
    """Adds to the reason where a site departs from the user's recipe."""
    if not decision.converted:
        return decision
    if isinstance(decision.site, BackwardOnlySite):
        decision = decision._replace(reason=f"{decision.reason}; {BACKWARD_ONLY}")
    recipe = decision.site.recipe(options.recipe)
    if recipe.name != options.recipe:
        return decision._replace(reason=f"{decision.reason}; grouped GEMMs are {recipe.name}")
    if recipe.weight_format.in_blocks and shards.cuts_blocks(decision.site, recipe.weight_format):
        return decision._replace(reason=f"{decision.reason}; blocks start anew at each shard")
    return decision


def _sibling_key(site: Site) -> Hashable:
    """Equal for siblings: sites that share an input, and so can run as one GEMM."""
    if site.is_grouped or site.input is None:  # their GEMMs are never merged
        return (site.node, site.weight_position)
    # Under a TP plan, each of q, k and v may wrap the one input in a DTensor of its own.
    is_wrapped = op_name(site.input) in ("from_local", "prim from_local")  # the latter in 2.11
    shared = site.input.args[0] if is_wrapped else site.input
    return (shared, site.tokens, site.in_features, site.stack, type(site))


def _rule_for(
    site: Site, heads: Heads, provenance: Provenance, options: Options, stamped: bool
) -> rules.Rule:
    rule = rules.stamped(site, provenance) if stamped else None
    rule = rule or rules.unstamped(site, provenance, options)
    if not rule.head and (not site.obstacle or site.unsupported):
        return rule._replace(head=heads.reason(site))
    return rule


def _under_head_option(site: Site, rule: rules.Rule, options: Options) -> tuple[Site, rules.Rule]:
    """The head becomes a site like any other, unless none of its GEMMs is one that is asked for."""
    site = (BackwardOnlySite if options.head == "backward" else HeadSite)(**vars(site))
    if options.head == "backward":
        wanted = set(site.recipe(options.recipe).roles)
        if not site.requires_grad or not (site.obstacle or wanted & set(site.roles)):
            return site, rule
    return site, rule._replace(head=None)


def _by_rule(
    site: Site, rule: rules.Rule, provenance: Provenance, options: Options
) -> Decision | None:
    """None if no rule applies, so that the site's size decides."""
    excluded, included, head = rule
    if not site.obstacle and (weight := shards.gathered_in_fp8(site, provenance)) is not None:
        objection = f"excluded by {excluded!r}" if excluded else not included and head
        _warn_of_mismatch(site, weight, objection or None, options)
        return Decision(site, True, GATHERED)
    if excluded:
        return Decision(site, False, f"excluded by {excluded!r}")
    if site.unsupported and head and not included:  # it would stay in high precision anyway
        return Decision(site, False, head)
    if site.obstacle:
        return Decision(site, False, site.obstacle, "unsupported" if site.unsupported else "")
    recipe = site.recipe(options.recipe)
    if problem := devices.why_not(site.device, options.target, recipe, site.is_grouped):
        only_grouped_fails = site.is_grouped and not devices.why_no_fp8(site.device)
        return Decision(site, False, problem, "unsupported" if only_grouped_fails else "device")
    if included:
        return Decision(site, True, f"included by {included!r}")
    if head:
        return Decision(site, False, head)
    if options.policy == "always":
        return Decision(site, True, "policy is 'always'")
    return None


def _warn_of_mismatch(
    site: Site, weight: GatheredWeight, objection: str | None, options: Options
) -> None:
    if objection:
        warn_once(
            f"{site.label} should stay in high precision ({objection}), but its weight is gathered "
            "in FP8. Add it to the `exclude` option of enable_fp8_all_gather"
        )
    if weight.per_row != RECIPES[options.recipe].wire.per_row:
        warn_once(
            f"weights are gathered under another recipe than {options.recipe!r}, and so are cast "
            "twice. Give enable_fp8_all_gather the same options as torch.compile"
        )


def _by_size(
    site: Site, siblings: Sequence[Site], host_time: HostTime, options: Options, cuda_graphs: bool
) -> Decision:
    # A thin sibling, such as a LoRA adapter, gains nothing, even if its siblings run in FP8.
    large = min(site.in_features, site.out_features) >= MIN_WEIGHT
    if large and (gpu := devices.planning_target(site.device, options.target)):
        devices.warn_if_unlisted(site.device, options.target)
        share = host_time.share_of(siblings)
        siblings = [shards.largest_shard(x) for x in siblings if x.out_features >= MIN_WEIGHT]
        speedup = cost.predict(siblings, share, site.recipe(options.recipe), gpu, cuda_graphs)
        reason = f"predicted {speedup:.2f}x on {gpu.name}"
        worthwhile = speedup >= cost.MIN_SPEEDUP
        return Decision(site, worthwhile, reason, "" if worthwhile else "policy", speedup)
    comparison = "at least" if large else "smaller than"
    reason = f"the weight is {comparison} {MIN_WEIGHT} by {MIN_WEIGHT}"
    return Decision(site, large, reason, "" if large else "policy")
