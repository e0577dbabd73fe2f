"""The ``torch.compile`` backend: plan on the dynamo graph, then run Inductor with our passes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from .compat import inductor, monkeypatches
from .core import diagnostics, tags
from .core.options import Options, parse
from .passes import runner
from .passes.ir.context import Context
from .planning import marks, plan
from .planning.host_time import Copies
from .reporting import capture, messages


class Backend:
    """What the name "fp8" stands for."""

    __name__ = "fp8"

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> Any:
        return Compiler(*parse({"mode": mode} if mode else options))(module, inputs)

    def reset(self) -> None:
        """Called by ``torch.compiler.reset()``."""
        diagnostics.forget_warnings()
        messages.dropped_checkpoints.any_new()
        inductor.reset_cuda_graphs()


class _Runs:
    """How many of the backend's graphs have run. Counting starts when someone needs it."""

    count, _started = 0, False

    def start(self) -> None:
        self._started = True

    def counted(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compiled)
        def run(*inputs: Any) -> Any:
            self.count += 1
            return compiled(*inputs)

        return run if self._started else compiled


@dataclass
class Compiler:
    """The backend with its options. It compares by value, so that equal ones share their graphs."""

    __name__ = "fp8"

    options: Options
    patches: dict[str, Any]
    """Of Inductor's config."""
    stamped: bool = False
    """Whether `prepare` has stamped its verdict on each module."""
    without: frozenset[str] = frozenset()
    """The passes to leave out."""
    reports: bool = True
    """False for graphs whose sites another graph has reported."""

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        patches: Mapping[str, Any] | None = None,
    ) -> Any:
        compiler = replace(self, patches={**self.patches, **(patches or {})})
        decisions = compiler.decide(module)
        if not self.reports:
            return runs.counted(compiler.compile(module, inputs, decisions))
        messages.log_plan(module, decisions, self.options)
        watch = capture.compiling(module, decisions, self.options)
        messages.warn(module, decisions, self.options)
        return runs.counted(watch(compiler.compile(module, inputs, decisions)))

    def decide(self, module: fx.GraphModule, copies: Copies | None = None) -> list[plan.Decision]:
        """The first half of a compile, and all that `explain` runs of it."""
        graphed = inductor.setting("triton.cudagraphs", self.patches)
        return plan.decide(module, self.options, graphed, self.stamped, copies or {})

    def compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], decisions: Sequence[plan.Decision]
    ) -> Any:
        used = {decision.site.device for decision in decisions if decision.converted}
        if not used:
            return inductor.run(module, inputs, self.patches)
        context = Context.of(self.options, used, marks.mark(module, decisions, self.options.recipe))
        patches = runner.install(self.patches, context, self.without)
        patches |= inductor.workarounds(self.patches, any(x.type == "cpu" for x in used))
        with monkeypatches.keeping_gemms(lambda meta: tags.get(meta, tags.MATMUL) is not None):
            return inductor.run(module, inputs, patches)

    def reset(self) -> None:
        fp8.reset()


monkeypatches.trace_parameter_types()
fp8 = Backend()
runs = _Runs()
