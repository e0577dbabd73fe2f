"""The ``torch.compile`` backend: plan on the dynamo graph, then run Inductor with our passes."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from . import compat, diagnostics, report, tags
from .inspection import capture
from .options import Options, parse
from .passes import hooks
from .planning import plan


class Backend:
    __name__ = "fp8"

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> Any:
        settings, patches = parse({"mode": mode} if mode else options)
        decisions = decide(module, settings, patches)
        report.log_plan(module, decisions, settings)
        watch = capture.compiling(module, decisions, settings)
        report.warn(decisions, settings)
        return watch(carry_out(module, example_inputs, decisions, settings, patches))

    def reset(self) -> None:
        """Called by ``torch.compiler.reset()``."""
        diagnostics.forget_warnings()
        compat.reset_cuda_graphs()


def decide(
    module: fx.GraphModule, options: Options, patches: Mapping[str, Any]
) -> list[plan.Decision]:
    """The first half of a compile, and all that `explain` runs of it."""
    return plan.decide(module, options, compat.inductor_setting("triton.cudagraphs", patches))


def carry_out(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    decisions: Sequence[plan.Decision],
    options: Options,
    patches: dict[str, Any],
) -> Any:
    if not any(decision.converted for decision in decisions):
        return compat.run_inductor(module, example_inputs, patches)
    plan.mark(module, decisions)
    patches = hooks.install(patches, options, [decision.converted for decision in decisions])
    with compat.keeping_gemms(lambda meta: tags.get(meta, tags.MATMUL) is not None):
        return compat.run_inductor(module, example_inputs, patches)


fp8 = Backend()
