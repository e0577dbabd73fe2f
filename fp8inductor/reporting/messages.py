"""Logs the plan and warns about it. This runs ahead of the caches, so a cache hit reports too."""

import functools
import logging
import types
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import fx, nn

from ..compat import dynamo, inductor, sources
from ..core.diagnostics import converted_by_auto, fp8_did_not_run, log, should_log, warn_once
from ..core.options import Options
from ..planning import torchao_layers
from ..planning.heads import HeadSite
from ..planning.plan import GATHERED, Decision
from .describe import describe
from .graph_runs import active_calls
from .records import Report, shape_text

_CHECKPOINTS = (
    "checkpointed layers have side effects, so dynamo leaves them out and they run in high "
    "precision. Use fp8inductor.prepare(model), or set "
    "torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True"
)
_FLAT_PARAMETERS = (
    "dynamo does not compile the modules under FSDP1 with use_orig_params=False, so they run in "
    "high precision. Set use_orig_params=True"
)
_FEW_TOKENS = (
    "a batch has too few tokens to gain from FP8, so policy='auto' runs it in high precision. "
    "Larger batches still run in FP8"
)

dropped_checkpoints = dynamo.DroppedCheckpoints()


def log_plan(module: fx.GraphModule, decisions: Sequence[Decision], options: Options) -> None:
    if not decisions:
        return

    @functools.cache
    def report() -> Report:
        return Report(tuple(planned.site for planned in describe(module, decisions, options)))

    log_sites(report, "graph")
    inductor.trace_artifact("fp8inductor_sites", lambda: "\n".join(_lines(report(), "graph")))
    inductor.trace_artifact("fp8inductor_report", lambda: report().to_json(), "json")


def log_sites(report: Callable[[], Report], scope: str) -> None:
    if should_log(logging.INFO):
        for line in _lines(report(), scope):
            log.info("%s", line)


def _lines(report: Report, scope: str) -> Iterator[str]:
    """Yield the log lines. Users grep them: add a field just before `reason`, and remove none."""
    for site in report.sites:
        fields = {
            "site": site.name,
            "converted": "yes" if site.converted else "no",
            "recipe": site.recipe,
            "shape": shape_text(site.shape),
            "source": site.source,
            "placement": site.placement,
            "speedup": site.speedup and f"{site.speedup:.2f}",
            "reason": site.reason,
        }
        yield " ".join(f"{key}={value or '-'}" for key, value in fields.items())
    count = sum(site.converted for site in report.sites)
    yield (
        f"converted {count} of {len(report.sites)} sites in this {scope}, "
        f"{report.coverage:.1%} of its matmul FLOPs"
    )


def shortfalls(decisions: Sequence[Decision]) -> Iterator[str]:
    """Yield a message for each case where FP8 does not run although the user would expect it to."""
    causes = {decision.cause for decision in decisions}
    if "foreign" in causes:
        yield torchao_layers.ADVICE
    for decision in decisions:
        if decision.cause == "device":
            yield f"{decision.reason}: compiling with plain Inductor"
    unsupported = [x for x in decisions if x.cause == "unsupported"]
    for reason in dict.fromkeys(x.reason for x in unsupported):
        first, *others = dict.fromkeys(x.site.label for x in unsupported if x.reason == reason)
        labels = f"{first} and {len(others)} more" if others else first
        yield f"{labels} will not run in FP8: {reason}"
    if "policy" in causes and not any(decision.converted for decision in decisions):
        yield _nothing_converted_message(decisions)


def _nothing_converted_message(decisions: Sequence[Decision]) -> str:
    """Return a warning that names no site, so that all graphs of a model share it."""
    weighted = [x for x in decisions if x.site.weight_position is not None or x.site.unsupported]
    others = sorted({x.reason for x in weighted if x.cause != "policy"})
    rest = f", apart from those left for other reasons ({'; '.join(others)})" if others else ""
    message = (
        "policy='auto' converted nothing in a graph, because the matmuls in that graph are too "
        f"small to gain from FP8{rest}. TORCH_LOGS=fp8inductor gives the reasons; policy='always' "
        "converts the small ones"
    )
    if all(x.speedup is None for x in weighted if x.cause == "policy"):  # as with LoRA adapters
        message += (
            ". If the model has larger linears that are in no graph, dynamo did not compile them: "
            "fp8inductor.explain lists those"
        )
    return message


def _converted_before(
    module: fx.GraphModule, decisions: Sequence[Decision], callers: Sequence[object]
) -> bool:
    """Return whether "auto" converted one of these sites in this model, at another token count.

    Blocks share graphs, so a site is identified by its source line and sizes. A model is identified
    by the modules that are being called and those whose weights the graph takes.
    """

    def key(decision: Decision) -> Hashable:
        site = decision.site
        return (site.source_line, site.in_features, site.out_features, site.stack)

    priced = [decision for decision in decisions if decision.speedup is not None]
    if not priced:
        return False
    owners = filter(None, map(sources.owner_of, module.graph.find_nodes(op="placeholder")))
    modules = {owner.module for owner in owners} | {x for x in callers if isinstance(x, nn.Module)}
    functions = {x for x in callers if isinstance(x, types.FunctionType)}
    converted, before = {key(x) for x in priced if x.converted}, set[Hashable]()
    for holder in modules or functions:
        before |= converted_by_auto.get(holder, set())
        converted_by_auto.setdefault(holder, set()).update(converted)
    return not before.isdisjoint(map(key, priced))


def warn(
    module: fx.GraphModule, decisions: Sequence[Decision], options: Options, *, is_prepared: bool
) -> None:
    callers = [called for _, called in active_calls()]
    # Under `strict`, a short last batch must not abort a run that is otherwise in FP8.
    if _converted_before(module, decisions, callers) and not any(x.converted for x in decisions):
        if any(decision.cause == "policy" for decision in decisions):
            warn_once(_FEW_TOKENS)
        decisions = [decision for decision in decisions if decision.cause != "policy"]
    if is_prepared and not torch.is_grad_enabled():  # a model that trains in FP8 also generates
        for message in shortfalls([x for x in decisions if x.cause in ("", "policy")]):
            warn_once(message)
        decisions = [decision for decision in decisions if decision.cause != "policy"]
    for message in shortfalls(decisions):
        fp8_did_not_run(message, strict=options.strict)
    if any(isinstance(x, nn.Module) and sources.is_untraceable_fsdp(x) for x in callers):
        fp8_did_not_run(_FLAT_PARAMETERS, strict=options.strict)
    if dropped_checkpoints.any_new():
        fp8_did_not_run(_CHECKPOINTS, strict=options.strict)
    converted = [decision.site for decision in decisions if decision.converted]
    gathered = any(decision.reason.startswith(GATHERED) for decision in decisions)
    only_heads = all(isinstance(site, HeadSite) for site in converted)  # never gathered in FP8
    if options.fp8_all_gather and not (only_heads or gathered) and sources.has_fsdp_weights(module):
        warn_once(
            "fp8_all_gather is set, but a graph's weights are gathered in high precision. Call "
            "fp8inductor.prepare or fp8inductor.enable_fp8_all_gather after FSDP2's fully_shard"
        )
    for case in dict.fromkeys(decision.uncached for decision in decisions if decision.uncached):
        warn_once(f"cache_weights does not apply to {case}")
    for option in () if is_prepared else ("monitor_every", "fp8_frozen_weights", "cuda_graphs"):
        if getattr(options, option) != getattr(Options(), option):
            warn_once(f"{option} does not apply to the backend alone. Use fp8inductor.prepare")
    if any(site.device.type == "cpu" for site in converted):
        warn_once("on a CPU, FP8 is emulated: the same numbers, without the speed")
