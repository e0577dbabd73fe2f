"""Tells the user what was planned. It runs ahead of the caches, so a cache hit reports too."""

from collections.abc import Sequence

from .diagnostics import fp8_did_not_run, log, warn_once
from .options import Options
from .planning.plan import Decision


def log_plan(decisions: Sequence[Decision], options: Options) -> None:
    for site, converted, reason, *_ in decisions:
        shape = f"{site.tokens}x{site.in_features}x{site.out_features}"
        log.info(
            "site=%s converted=%s recipe=%s shape=%s source=%s reason=%s",
            site.label,
            "yes" if converted else "no",
            options.recipe if converted else "-",
            "-" if site.weight_position is None else shape,
            site.source_line,
            reason,
        )
    if decisions:
        count = sum(decision.converted for decision in decisions)
        log.info("converted %d of %d sites in this graph", count, len(decisions))


def warn(decisions: Sequence[Decision], options: Options) -> None:
    def left_alone(cause: str) -> list[Decision]:
        return [decision for decision in decisions if decision.cause == cause]

    for decision in left_alone("device"):
        message = f"{decision.reason}: compiling with plain Inductor"
        fp8_did_not_run(message, strict=options.strict)
    for reason in dict.fromkeys(decision.reason for decision in left_alone("unsupported")):
        labels = [d.site.label for d in left_alone("unsupported") if d.reason == reason]
        others = f" and {len(labels) - 1} more" if len(labels) > 1 else ""
        message = f"{labels[0]}{others} will not run in FP8: {reason}"
        fp8_did_not_run(message, strict=options.strict)

    converted = [decision.site for decision in decisions if decision.converted]
    if left_alone("policy") and not converted:
        fp8_did_not_run(
            "policy='auto' converted nothing in a graph, because its matmuls are too small to gain "
            "from FP8. TORCH_LOGS=fp8inductor gives the reasons; policy='always' converts them",
            strict=options.strict,
        )
    if converted and options.fp8_all_gather:
        warn_once(
            "the backend does not read fp8_all_gather: weights are gathered in high precision"
        )
    if any(site.device.type == "cpu" for site in converted):
        warn_once("on a CPU, FP8 is emulated: the same numbers, without the speed")
