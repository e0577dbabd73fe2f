"""Plans a model on fake tensors, without compiling it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from .. import backend
from ..compat import dispatch, dynamo
from ..core.diagnostics import fp8_did_not_run
from ..core.options import parse
from ..planning.host_time import Copies
from ..planning.plan import Decision
from ..reporting import messages
from ..reporting.breaks import BreakLog
from ..reporting.describe import describe
from ..reporting.graph_runs import Entry, GraphRuns
from ..reporting.records import GraphBreak, Report
from . import folding
from .eager_trace import EagerTrace
from .fakes import FakeMode, fake_copy

_GUESSED = (
    "the model reads tensors' values, which fake tensors lack, so they were taken to be ones. "
    "A real run may take other branches: check it with fp8inductor.capture()"
)


def explain(model: nn.Module, *inputs: Any, options: Mapping[str, Any] | None = None) -> Report:
    """What ``torch.compile(model, backend="fp8", options=options)(*inputs)`` would convert.

    It works on a copy made of fake tensors, so the model may be on the meta device. Like
    ``torch._dynamo.explain``, it calls ``torch.compiler.reset()``.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fp8inductor: explain takes an nn.Module, not {type(model).__name__}")
    with dispatch.without_meta_default():
        return FakeRun(Example(model, inputs, {}), options).explain().report


class Example(NamedTuple):
    model: nn.Module
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Explanation(NamedTuple):
    report: Report
    entries: list[Entry]


class FakeRun:
    """A fake copy of a model that has run once eagerly, and is ready to be traced."""

    def __init__(self, example: Example, options: Mapping[str, Any] | None) -> None:
        self.compiler = backend.Compiler(*parse(options))
        self.options = self.compiler.options
        self._mode = FakeMode()
        model = dynamo.original_module(example.model)
        self._model, (self._args, self._kwargs) = fake_copy(model, example[1:], self._mode)
        self._eager = EagerTrace(self._model)
        with self._mode, torch.compiler.set_stance("force_eager"), self._eager.watching():
            self._model(*self._args, **self._kwargs)
        self._copies: Copies = {}
        self.foldable = True

    def repeats(self, keep_ends: bool) -> list[folding.Repeat]:
        blocks = self._eager.blocks if self.foldable else []
        return folding.find_repeats(blocks, self.options, keep_ends)

    def trace(
        self, compiler: Callable[..., Any], repeats: Sequence[folding.Repeat]
    ) -> tuple[GraphBreak, ...]:
        """Compiles the model without its repeated blocks. Dynamo is reset before and after."""
        self._copies = folding.copies(self._model, repeats)
        torch.compiler.reset()
        try:
            log = BreakLog()
            with self._mode, folding.skipping(repeats):
                torch.compile(self._model, backend=compiler)(*self._args, **self._kwargs)
            return tuple(log.read())
        finally:
            torch.compiler.reset()

    def decide(self, module: fx.GraphModule) -> list[Decision]:
        """For a graph of the running `trace`, as if it held the skipped blocks too."""
        return self.compiler.decide(module, self._copies)

    def explain(self) -> Explanation:
        repeats = self.repeats(keep_ends=True)
        graph_runs = GraphRuns(self._model)
        shortfalls: list[str] = []

        def plan_only(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
            decisions = self.decide(module)
            shortfalls.extend(messages.shortfalls(decisions))
            return functools.partial(run, module, describe(module, decisions, self.options))

        def run(module: fx.GraphModule, graph: Any, *inputs: Any) -> Any:
            graph_runs.ran(graph, inputs)
            return module(*inputs)

        try:
            breaks = self.trace(plan_only, repeats)
            is_faithful = folding.is_faithful(graph_runs, repeats)
        except Exception:
            if not repeats:
                raise
            # The model ran with all its blocks, so it may need a side effect of a skipped one.
            is_faithful = False
        if not is_faithful:
            self.foldable = False
            return self.explain()
        if shortfalls and self.options.strict:
            fp8_did_not_run(shortfalls[0], strict=True)
        entries = folding.unfold(graph_runs.entries, repeats)
        sites = tuple(entry.site for entry in entries)
        notes = (_GUESSED,) if self._mode.guesses else ()
        result = Report(sites, breaks, self._eager.unreached(entries), notes)
        messages.log_sites(lambda: result, "model")
        return Explanation(result, entries)
