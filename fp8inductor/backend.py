"""The ``torch.compile`` backend: plan on the dynamo graph, then run Inductor with our passes."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from . import compat, diagnostics, report, tags
from .options import parse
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
        graphed = compat.inductor_setting("triton.cudagraphs", patches)
        decisions = plan.decide(module, settings, graphed)
        report.log_plan(decisions, settings)
        report.warn(decisions, settings)
        if not any(decision.converted for decision in decisions):
            return compat.run_inductor(module, example_inputs, patches)
        plan.mark(module, decisions)
        patches = hooks.install(patches, settings, [decision.converted for decision in decisions])
        with compat.keeping_gemms(lambda meta: tags.get(meta, tags.MATMUL) is not None):
            return compat.run_inductor(module, example_inputs, patches)

    def reset(self) -> None:
        """Called by ``torch.compiler.reset()``."""
        diagnostics.forget_warnings()
        compat.reset_cuda_graphs()


fp8 = Backend()
