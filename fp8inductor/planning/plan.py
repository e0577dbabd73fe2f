"""Decides for each site whether it runs in FP8, and records why."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import fx

from ..compat import dynamo, symbolic
from ..core import devices
from ..core.diagnostics import warn_once
from ..core.formats import Format
from ..core.options import Options
from ..core.recipes import RECIPES, GemmRole
from ..distributed.gathered import GatheredWeight
from ..model import layers, roles
from ..model.layers import MIN_WEIGHT
from ..model.rules import Rule
from . import buckets, cost, fused_loss, rules, shards, sites, stored, torchao_layers
from .fused_loss import FusedLoss, NotFusableError
from .heads import BackwardOnlySite, Heads, HeadSite
from .host_time import HostTime, RepeatCounts
from .provenance import Provenance, op_name, value_of
from .sites import Site

BACKWARD_ONLY = "output head: backward only"
GATHERED = "its weight is gathered in FP8"
FUSED = "fused with its loss"
FROZEN = "its weight is stored in FP8"


class Decision(NamedTuple):
    site: Site
    converted: bool
    reason: str
    cause: str = ""
    """Set if the user may expect FP8 here and not get it: "device", "unsupported", "policy", or
    "foreign" for a model that torchao has converted."""
    speedup: float | None = None
    """The predicted speedup over bf16, if the cost model ran."""
    is_cached: bool = False
    cached_bytes: int = 0
    uncached: str = ""
    """Why `cache_weights` does not apply to the site, if that option is set."""
    fused_loss: FusedLoss | None = None
    """Set if the site is a head that runs inside its loss's op."""


class Setting(NamedTuple):
    """How the graph will be compiled and run."""

    cuda_graphs: bool
    """Whether Inductor's own are on."""
    is_replayed: bool
    """Whether the option `cuda_graphs` is likely to apply."""
    freezing: bool
    """True if Inductor folds the weights into constants, and so casts them at compile time."""
    stamped: bool
    """True if `prepare` has stored on each module the rules that its FQN matches."""
    repeats: RepeatCounts


def decide(module: fx.GraphModule, options: Options, setting: Setting) -> list[Decision]:
    guardable = fused_loss.guardable_sizes(module)
    decisions = _decide_bucket(module, options, setting)
    fused = [_with_fused_loss(module, x, options, setting, guardable) for x in decisions]
    adapters = {x.fused_loss.path.adapter for x in fused if x.fused_loss}
    nodes = {x.node for x in adapters if x}
    reason = f"an adapter of a head that is {FUSED}"
    return [Decision(x.site, False, reason) if x.site.node in nodes else x for x in fused]


def _with_fused_loss(
    module: fx.GraphModule,
    decision: Decision,
    options: Options,
    setting: Setting,
    guardable: set[Any],
) -> Decision:
    """Fuse a head that has many logits with its loss, or extend the reason by why it is not."""
    site = decision.site
    if site.skip_reason or not roles.is_head(site.finding):
        return decision
    try:
        if setting.cuda_graphs or setting.freezing:
            raise NotFusableError("CUDA graphs or freezing are on")
        if decision.converted and options.monitor_every and setting.stamped:
            raise NotFusableError("monitor_every samples its casts")
        found = fused_loss.match(site, module)
    except NotFusableError as obstacle:
        note = f"; not {FUSED}, as {obstacle}" if fused_loss.is_large(site) else ""
        return decision._replace(reason=decision.reason + note)
    if not fused_loss.is_large(site, guardable):
        return decision
    reason = f"{decision.reason}; {FUSED}" + ", so it is not cached" * decision.is_cached
    return decision._replace(reason=reason, fused_loss=found, is_cached=False, cached_bytes=0)


def _decide_bucket(module: fx.GraphModule, options: Options, setting: Setting) -> list[Decision]:
    whole = dynamo.whole_graph(module)
    if whole is None:
        return _decide(module, options, setting)
    if "fp8_plan" not in whole.meta:
        whole.meta["fp8_plan"] = _decide(whole, options, setting)
    decisions: list[Decision] = whole.meta["fp8_plan"]
    bucket, converts = buckets.BucketGraph(module, whole), any(x.converted for x in decisions)
    return [
        x._replace(site=site, cause="" if converts and x.cause == "policy" else x.cause)
        for x in decisions
        if (site := bucket.find(x.site))
    ]


def _decide(module: fx.GraphModule, options: Options, setting: Setting) -> list[Decision]:
    provenance = Provenance(module)
    found = shards.flag_dispatched(list(sites.find(provenance)), provenance)
    if any(site.skip_reason == torchao_layers.REASON for site in found):
        return [Decision(site, False, torchao_layers.REASON, "foreign") for site in found]
    heads, fqn_rules = Heads(provenance, found), rules.FqnRules(provenance, options)
    by_rule = []
    siblings: dict[Hashable, list[Site]] = defaultdict(list)
    for at, site in enumerate(found):
        if not site.name:
            site = replace(site, prefix=fqn_rules.prefix(site))
        rule = rules.from_stamps(site, provenance) if setting.stamped else None
        rule = rule or rules.from_names(site, provenance, options, fqn_rules)
        if not rule.finding and (not site.skip_reason or site.unsupported):
            rule = rule._replace(finding=heads.finding(site))
        if rule.finding:
            site = replace(site, finding=rule.finding)
        elif _can_group_batch(site, options):
            site = replace(site, batch_as_groups=True)
        if held := stored.frozen_format(site, provenance):
            site = replace(site, stored_recipe=stored.recipe_for(site, held, options))
        if rule.is_wanted_head(options):
            site, rule = _apply_head_option(site, rule, options)
        found[at] = site
        by_rule.append(_decide_by_rule(site, rule, provenance, options))
        if by_rule[-1] is None:
            siblings[_sibling_key(site)].append(site)
    host_time = HostTime(found, provenance, setting.repeats)
    # Asked ahead, because one site's guard narrows the range as a user's `mark_dynamic` does.
    guardable = [symbolic.can_guard(site.symbolic_tokens) for site in found]
    decisions = []
    for site, decision, may_guard in zip(found, by_rule, guardable, strict=True):
        if decision is None:
            group = siblings[_sibling_key(site)]
            work = _work(group, provenance, options, setting)
            is_graphed = setting.cuda_graphs or setting.is_replayed
            decision = _decide_by_size(site, group, work, host_time, options, is_graphed, may_guard)
        held = stored.frozen_format(site, provenance)
        if decision.converted and options.cache_weights and not (setting.freezing or held):
            decision = _with_cache(decision, provenance, options, setting)
        decisions.append(_with_storage_note(_with_recipe_note(decision, options), held, options))
    return decisions


def _can_group_batch(site: Site, options: Options) -> bool:
    """Return whether a `bmm` can run as a grouped GEMM, which only some recipes have."""
    if site.stack == 1 or site.skip_reason or site.is_grouped or devices.why_no_fp8(site.device):
        return False
    recipe = RECIPES[options.recipe]
    is_static = all(symbolic.expression(size).is_number for size in value_of(site.weight).shape)
    return is_static and recipe.for_groups is recipe


def _work(
    siblings: Sequence[Site], provenance: Provenance, options: Options, setting: Setting
) -> cost.Work:
    """Return the work to price, as if the sites were being trained.

    The forward's precision is then the same in a frozen model, under ``no_grad`` and in training.
    """
    if setting.freezing:
        return cost.Work(roles=[GemmRole.FORWARD], precast=[GemmRole.FORWARD])
    first, recipe = siblings[0], siblings[0].recipe(options.recipe)
    roles = list(GemmRole) if GemmRole.FORWARD in recipe.roles else first.roles
    large = [site for site in siblings if site.out_features >= MIN_WEIGHT]
    in_fp8 = all(stored.is_in_fp8(site, provenance, recipe) for site in large)
    if in_fp8:  # such a weight cannot be trained
        roles = [GemmRole.FORWARD, GemmRole.GRAD_INPUT]
    reasons = (stored.why_not_cached(site, provenance, setting.stamped) for site in large)
    is_cached = options.cache_weights and not any(reasons)
    precast = list(GemmRole) if is_cached else [GemmRole.FORWARD] * in_fp8
    return cost.Work(roles, precast, needs_upcast=in_fp8)


def _with_cache(
    decision: Decision, provenance: Provenance, options: Options, setting: Setting
) -> Decision:
    site, recipe = decision.site, decision.site.recipe(options.recipe)
    size = stored.cached_bytes(site, recipe, stored.is_in_fp8(site, provenance, recipe))
    if case := stored.why_not_cached(site, provenance, setting.stamped):
        return decision._replace(uncached=case if size else "")
    return decision._replace(is_cached=True, cached_bytes=size)


def _with_recipe_note(decision: Decision, options: Options) -> Decision:
    """Extend the reason if the site departs from the user's recipe."""
    if not decision.converted:
        return decision
    if isinstance(decision.site, BackwardOnlySite):
        decision = decision._replace(reason=f"{decision.reason}; {BACKWARD_ONLY}")
    recipe = decision.site.recipe(options.recipe)
    if recipe.name != options.recipe:
        whose = "grouped GEMMs" if decision.site.is_grouped else "the stored scales"
        return decision._replace(reason=f"{decision.reason}; {whose} are {recipe.name}")
    if recipe.weight_format.is_blockwise and shards.cuts_blocks(
        decision.site, recipe.weight_format
    ):
        return decision._replace(reason=f"{decision.reason}; blocks start anew at each shard")
    return decision


def _with_storage_note(decision: Decision, held: Format | None, options: Options) -> Decision:
    """Extend the reason if a weight is stored in FP8, and its GEMM cannot take it as it is."""
    if held and not decision.converted:
        return decision._replace(reason=f"{decision.reason}; {FROZEN}")
    if held and not stored.takes(decision.site.recipe(options.recipe).weight_format, held):
        return decision._replace(reason=f"{decision.reason}; it is cast again for each GEMM")
    return decision


def _sibling_key(site: Site) -> Hashable:
    """Return a key that is equal for siblings, which share an input and can run as one GEMM."""
    if site.is_grouped or site.input is None:  # their GEMMs are never merged
        return (site.node, site.weight_position)
    # Under a TP plan, each of q, k and v may wrap the one input in a DTensor of its own.
    is_wrapped = op_name(site.input) in ("from_local", "prim from_local")  # prim: torch 2.11
    shared = site.input.args[0] if is_wrapped else site.input
    return (shared, site.tokens, site.in_features, site.stack, type(site), bool(site.finding))


def _apply_head_option(site: Site, rule: Rule, options: Options) -> tuple[Site, Rule]:
    """Make an LM head eligible for FP8, unless it runs none of the GEMMs that `head` asks for."""
    site = (BackwardOnlySite if options.head == "backward" else HeadSite)(**vars(site))
    if options.head == "backward":
        wanted = set(site.recipe(options.recipe).roles)
        if not site.requires_grad or not (site.skip_reason or wanted & set(site.roles)):
            return site, rule
    return site, rule._replace(finding=None)


def _decide_by_rule(
    site: Site, rule: Rule, provenance: Provenance, options: Options
) -> Decision | None:
    """Decide a site by its rule and by what is supported. Return None to leave it to its size."""
    excluded, included, head = rule.excluded, rule.included, rule.finding and rule.finding.reason
    if not site.skip_reason and (weight := shards.gathered_in_fp8(site, provenance)) is not None:
        objection = f"excluded by {excluded!r}" if excluded else not included and head
        _warn_of_mismatch(site, weight, objection or None, options)
        return Decision(site, True, GATHERED)
    if excluded:
        return Decision(site, False, f"excluded by {excluded!r}")
    if site.unsupported and head and not included:  # it would stay in high precision anyway
        return Decision(site, False, head)
    if site.skip_reason:
        return Decision(site, False, site.skip_reason, "unsupported" if site.unsupported else "")
    recipe = site.recipe(options.recipe)
    if problem := devices.why_not(site.device, options.target, recipe, site.is_grouped):
        return Decision(site, False, problem, "device")
    if included:
        return Decision(site, True, f"included by {included!r}")
    if head:
        return Decision(site, False, head)
    if stored.frozen_format(site, provenance):  # a 16-bit GEMM would have to dequantize it first
        return Decision(site, True, FROZEN)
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


def _break_even_note(site: Site, tokens: int | None) -> str:
    if tokens is None or tokens <= site.tokens:
        return ""
    factor = math.ceil(10 * tokens / site.tokens) / 10
    return f"; it gains from {factor} times this batch, or {tokens} tokens for each expert"


def _decide_by_size(
    site: Site,
    siblings: Sequence[Site],
    work: cost.Work,
    host_time: HostTime,
    options: Options,
    cuda_graphs: bool,
    may_guard: bool,
) -> Decision:
    # A skinny sibling, such as a LoRA adapter, gains nothing, even if its siblings run in FP8.
    large = layers.is_large((site.in_features, site.out_features))
    if large and (gpu := devices.planning_target(site.device, options.target)):
        devices.warn_if_unlisted(site.device, options.target)
        share = cost.HostShare(0, 0) if site.is_dispatched else host_time.share_of(siblings)
        siblings = [shards.largest_shard(x) for x in siblings if x.out_features >= MIN_WEIGHT]
        setting = (siblings, share, site.recipe(options.recipe), gpu, cuda_graphs)
        gain = speedup = cost.predict(*setting, work, may_guard)
        reason = f"predicted {speedup:.2f}x on {gpu.name}"
        if site.is_loop:
            itemsize = value_of(site.weight).itemsize
            gain = cost.predict(*setting, work._replace(loop_itemsize=itemsize), may_guard)
            reason += f", and {gain:.2f}x over the loop that it replaces"
        worthwhile = gain >= cost.MIN_SPEEDUP
        if site.is_grouped and site.tokens and not (worthwhile or site.is_loop):
            reason += _break_even_note(site, cost.break_even(*setting, work))
        return Decision(site, worthwhile, reason, "" if worthwhile else "policy", speedup)
    comparison = "at least" if large else "smaller than"
    reason = f"the weight is {comparison} {MIN_WEIGHT} by {MIN_WEIGHT}"
    return Decision(site, large, reason, "" if large else "policy")
