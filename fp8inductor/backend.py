"""The ``torch.compile`` backend: plan on the dynamo graph, then run Inductor with our passes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from .compat import inductor, monkeypatches
from .core import diagnostics, tags
from .core.options import Options, parse
from .passes import runner
from .planning import marks, plan
from .planning.host_time import Copies
from .reporting import capture, messages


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
        return compile_graph(module, example_inputs, *parse({"mode": mode} if mode else options))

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


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    patches: dict[str, Any],
    stamped: bool = False,
) -> Any:
    decisions = decide(module, options, patches, stamped)
    messages.log_plan(module, decisions, options)
    watch = capture.compiling(module, decisions, options)
    messages.warn(module, decisions, options)
    return runs.counted(watch(carry_out(module, example_inputs, decisions, options, patches)))


def decide(
    module: fx.GraphModule,
    options: Options,
    patches: Mapping[str, Any],
    stamped: bool = False,
    copies: Copies | None = None,
) -> list[plan.Decision]:
    """The first half of a compile, and all that `explain` runs of it."""
    graphed = inductor.setting("triton.cudagraphs", patches)
    return plan.decide(module, options, graphed, stamped, copies or {})


def carry_out(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    decisions: Sequence[plan.Decision],
    options: Options,
    patches: dict[str, Any],
) -> Any:
    if not any(decision.converted for decision in decisions):
        return inductor.run(module, example_inputs, patches)
    patches = runner.install(patches, options, marks.mark(module, decisions))
    with monkeypatches.keeping_gemms(lambda meta: tags.get(meta, tags.MATMUL) is not None):
        return inductor.run(module, example_inputs, patches)


monkeypatches.trace_parameter_types()
fp8 = Backend()
runs = _Runs()
