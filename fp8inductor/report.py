"""Tells the user what was planned. It runs ahead of the caches, so a cache hit reports too."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence

from torch import fx

from . import compat, dynamo, foreign
from .diagnostics import fp8_did_not_run, log, logs, warn_once
from .inspection.describe import describe
from .inspection.records import Report
from .options import Options
from .planning.plan import GATHERED, Decision

_CHECKPOINTS = (
    "checkpointed layers have side effects, so dynamo leaves them out and they run in high "
    "precision. Use fp8inductor.prepare(model), or set "
    "torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True"
)

dropped_checkpoints = dynamo.DroppedCheckpoints()


def log_plan(module: fx.GraphModule, decisions: Sequence[Decision], options: Options) -> None:
    if not decisions:
        return

    @functools.cache
    def report() -> Report:
        return Report(tuple(planned.site for planned in describe(module, decisions, options)))

    log_sites(report, "graph")
    compat.trace_artifact("fp8inductor_sites", lambda: "\n".join(_lines(report(), "graph")))
    compat.trace_artifact("fp8inductor_report", lambda: report().to_json(), "json")


def log_sites(report: Callable[[], Report], scope: str) -> None:
    if logs(logging.INFO):
        for line in _lines(report(), scope):
            log.info("%s", line)


def _lines(report: Report, scope: str) -> Iterator[str]:
    """People grep these: a new field goes just ahead of `reason`, and none is ever removed."""
    for site in report.sites:
        fields = {
            "site": site.name,
            "converted": "yes" if site.converted else "no",
            "recipe": site.recipe,
            "shape": site.shape and "x".join(map(str, site.shape)),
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
    """Where FP8 does not run although the user would expect it to."""

    def left_alone(cause: str) -> list[Decision]:
        return [decision for decision in decisions if decision.cause == cause]

    if left_alone("foreign"):
        yield foreign.ADVICE
    for decision in left_alone("device"):
        yield f"{decision.reason}: compiling with plain Inductor"
    for reason in dict.fromkeys(decision.reason for decision in left_alone("unsupported")):
        labels = [d.site.label for d in left_alone("unsupported") if d.reason == reason]
        others = f" and {len(labels) - 1} more" if len(labels) > 1 else ""
        yield f"{labels[0]}{others} will not run in FP8: {reason}"
    if left_alone("policy") and not any(decision.converted for decision in decisions):
        yield (
            "policy='auto' converted nothing in a graph, because its matmuls are too small to gain "
            "from FP8. TORCH_LOGS=fp8inductor gives the reasons; policy='always' converts them"
        )


def warn(module: fx.GraphModule, decisions: Sequence[Decision], options: Options) -> None:
    for message in shortfalls(decisions):
        fp8_did_not_run(message, strict=options.strict)
    if dropped_checkpoints.any_new():
        fp8_did_not_run(_CHECKPOINTS, strict=options.strict)
    converted = [decision.site for decision in decisions if decision.converted]
    gathered = any(decision.reason.startswith(GATHERED) for decision in decisions)
    if options.fp8_all_gather and converted and not gathered and dynamo.has_fsdp_weights(module):
        warn_once(
            "fp8_all_gather is set, but a graph's weights are gathered in high precision. Call "
            "fp8inductor.prepare or fp8inductor.enable_fp8_all_gather after FSDP2's fully_shard"
        )
    if any(site.device.type == "cpu" for site in converted):
        warn_once("on a CPU, FP8 is emulated: the same numbers, without the speed")
