"""The ``torch.compile`` backend: plan on the dynamo graph, then run Inductor with our passes."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from .cache import copies as weight_copies
from .cache import store
from .compat import hooks, inductor, monkeypatches
from .core import diagnostics, tags
from .core.options import Options, parse
from .cuda_graphs import replayer
from .cuda_graphs.pace import Pace
from .model.roles import Finding
from .passes import runner
from .passes.ir.context import Context
from .passes.lowering.cached_casts import CachingCompiler
from .planning import loss_rewrite, marks, plan, routes
from .planning.host_time import RepeatCounts
from .planning.provenance import Provenance
from .reporting import capture, messages
from .reporting.describe import describe
from .reporting.runs import Graph, Runs


class Backend:
    """The backend that is registered as "fp8"."""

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
        """Drop all process-wide state, as ``torch.compiler.reset()`` asks."""
        diagnostics.forget_warnings()
        messages.dropped_checkpoints.any_new()
        inductor.reset_cuda_graphs()
        replayer.forget()
        weight_copies.clear()


@dataclass
class Compiler:
    """The backend with its options. It compares by value, so that equal ones share their graphs."""

    __name__ = "fp8"

    options: Options
    patches: dict[str, Any]
    """Overrides of Inductor's config."""
    stamped: bool = False
    """Whether `prepare` has stamped its verdict on each module."""
    without: frozenset[str] = frozenset()
    """The passes to leave out."""
    reports: bool = True
    """False for graphs whose sites another graph has reported."""
    pace: Pace | None = field(default=None, compare=False)
    """Under `cuda_graphs`, whether the model's steps wait for the host."""

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        patches: Mapping[str, Any] | None = None,
    ) -> Any:
        compiler = replace(self, patches={**self.patches, **(patches or {})})
        hooks.guard_module_hooks()
        decisions = compiler.decide(module)
        if not self.reports:
            return runs.counted(compiler._compile_region(module, inputs, decisions), Graph())
        graph = self._describe(module, decisions) if self.stamped else Graph()
        messages.log_plan(module, decisions, self.options)
        watch = capture.record_compile(module, decisions, self.options)
        messages.warn(module, decisions, self.options, is_prepared=self.stamped)
        return runs.counted(watch(compiler._compile_region(module, inputs, decisions)), graph)

    def _describe(self, module: fx.GraphModule, decisions: Sequence[plan.Decision]) -> Graph:
        return Graph(
            describe(module, decisions, self.options),
            _findings_by_input(module, decisions),
            [x.site.recipe(self.options.recipe) if x.converted else None for x in decisions],
            module if self.options.monitor_every else None,
        )

    def _compile_region(
        self, module: fx.GraphModule, inputs: Sequence[Any], decisions: Sequence[plan.Decision]
    ) -> Any:
        gpus = replayer.gpus_of(inputs)
        may_replay = self.pace and len(gpus) == 1 and not any(x.fused_loss for x in decisions)
        collecting: Any = inductor.collecting_graphs() if may_replay else contextlib.nullcontext()
        with (
            inductor.without_donated_buffers() if self.stamped else contextlib.nullcontext(),
            monkeypatches.keep_symbols_sources(),
            collecting as graphs,
        ):
            compiled = self.compile(module, inputs, decisions)
        if self.pace and graphs:
            replayer.install(graphs, gpus.pop(), self.pace)
        return compiled

    def decide(
        self, module: fx.GraphModule, repeats: RepeatCounts | None = None
    ) -> list[plan.Decision]:
        """Plan each site. This is the first half of a compile, and all that `explain` runs."""
        setting = plan.Setting(
            cuda_graphs=inductor.setting("triton.cudagraphs", self.patches),
            is_replayed=self._is_replayed(module),
            freezing=inductor.freezes_weights(self.patches),
            stamped=self.stamped,
            repeats=repeats or {},
        )
        return plan.decide(module, self.options, setting)

    def _is_replayed(self, module: fx.GraphModule) -> bool:
        return bool(self.pace and replayer.is_likely(module))

    def compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], decisions: Sequence[plan.Decision]
    ) -> Any:
        used = {x.site.device for x in decisions if x.converted and not x.fused_loss}
        cached = _cached_inputs(module, decisions)
        plans = marks.mark(module, decisions, self.options) if used else {}
        fused = [decision for decision in decisions if decision.fused_loss]
        for decision in fused:
            loss_rewrite.rewrite(module, decision, self.options)
        if not used:
            # A fused op's backward is traced from our source, which only the passes put in a key.
            with inductor.keyed_by(runner.source_hash() if fused else ""):
                return inductor.run(module, inputs, self.patches)
        context = Context.of(self.options, used, plans, self._is_replayed(module))
        patches = runner.install(self.patches, context, self.without)
        experts = [x.site for x in decisions if x.converted and x.site.is_grouped]
        on_cpu = any(x.type == "cpu" for x in used)
        patches |= inductor.workarounds(self.patches, on_cpu, any(x.may_be_empty for x in experts))
        if experts:
            patches = inductor.unroll_sums_patch(routes.MAX_TOP_K) | patches
        with monkeypatches.keep_gemms(lambda meta: tags.get(meta, tags.MATMUL) is not None):
            if not cached:
                return inductor.run(module, inputs, patches)
            caching = CachingCompiler(lambda: bool(self.pace and self.pace.is_waiting))
            compiled = inductor.run_with_inner_compile(caching, module, inputs, patches)

        @functools.wraps(compiled)
        def run(*inputs: Any) -> Any:
            store.track([inputs[at] for at in cached])
            return compiled(*inputs)

        return run

    def reset(self) -> None:
        fp8.reset()


def _findings_by_input(
    module: fx.GraphModule, decisions: Sequence[plan.Decision]
) -> dict[int, Finding]:
    """Return the heads and routers among the parameters, by their positions."""
    sites = [(x.site, x.site.finding) for x in decisions if x.site.finding]
    if not sites:
        return {}
    provenance = Provenance(module)
    found = {weight: finding for site, finding in sites for weight in site.parameters(provenance)}
    inputs = module.graph.find_nodes(op="placeholder")
    return {at: found[x] for at, x in enumerate(inputs) if x in found}


def _cached_inputs(module: fx.GraphModule, decisions: Sequence[plan.Decision]) -> list[int]:
    """Return the positions of the parameters whose FP8 copies are kept."""
    sites = [decision.site for decision in decisions if decision.is_cached]
    if not sites:
        return []
    provenance = Provenance(module)
    cached = {parameter for site in sites for parameter in site.parameters(provenance)}
    return [at for at, x in enumerate(module.graph.find_nodes(op="placeholder")) if x in cached]


monkeypatches.trace_parameter_types()
fp8 = Backend()
runs = Runs()
