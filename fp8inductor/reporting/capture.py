"""Collects the reports of real compiles."""

import contextlib
import functools
import math
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from torch import fx, nn

from ..core.options import Options
from ..model import layers, names
from ..planning.plan import Decision
from .breaks import BreakLog
from .describe import PlannedSite, describe
from .graph_runs import GraphRuns, active_calls, memory_notes
from .records import GraphBreak, Report, Unreached

Listener = Callable[[fx.GraphModule, Sequence[Decision]], Callable[[Sequence[Any]], None]]
"""Takes each graph's plan, and returns a callback for the inputs of each run of that graph."""

_collectors: list["_Collector"] = []
_listeners: list[Listener] = []


@contextlib.contextmanager
def capture() -> Iterator[list[Report]]:
    """Yield a list that gains a report for each call of a model during which the backend compiles.

    A hit in Inductor's or AOTAutograd's cache counts as a compile.
    """
    collector = _Collector()
    _collectors.append(collector)
    try:
        yield collector.reports
    finally:
        _collectors.remove(collector)
        collector.close()


@contextlib.contextmanager
def add_listener(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def wants_notes() -> bool:
    return bool(_collectors)


def add_note(text: str) -> None:
    """Add a note to the report of the running call, if anything is compiled during it."""
    for collector in _collectors:
        collector.on_note(text)


def record_compile(
    module: fx.GraphModule, decisions: Sequence[Decision], options: Options
) -> Callable[[Any], Any]:
    """Return a decorator that records a compiled graph's runs, or a no-op if nothing listens."""
    if not (_collectors or _listeners):
        return lambda compiled: compiled
    graph = describe(module, decisions, options)
    for collector in _collectors:
        collector.on_compile()
    callbacks = [listener(module, decisions) for listener in _listeners]

    def watch(compiled: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compiled)
        def run(*inputs: Any) -> Any:
            for collector in _collectors:
                collector.on_run(graph, inputs)
            for callback in callbacks:
                callback(inputs)
            return compiled(*inputs)

        return run

    return watch


class _Call:
    """One call of the outermost module or compiled function, identified by its frame."""

    def __init__(self, frame: FrameType | None, model: nn.Module | None) -> None:
        self.frame, self.graph_runs = frame, GraphRuns(model)
        self.published: Report | None = None
        """The call's latest report. None until something has been compiled."""
        self.breaks: list[GraphBreak] = []
        self.notes: dict[str, None] = {}
        self.weight_sizes = {
            name: math.prod(shape)
            for module, name in self.graph_runs.module_names.items()
            if (shape := layers.weight_shape(module))
        }

    def report(self) -> Report:
        entries = self.graph_runs.entries
        reached = {name for entry in entries for name in (entry.site.name, *entry.weights)}
        sites = tuple(entry.site for entry in entries)
        # Eager linears are not observed, so assume that they get as many tokens as the median site.
        rates = [s.flops / (s.shape[1] * s.shape[2]) for s in sites if s.shape and all(s.shape)]
        per_element = statistics.median(rates) if rates else 0
        unreached = tuple(
            Unreached(name, round(size * per_element))
            for name, size in self.weight_sizes.items()
            if not {name, names.join(name, "weight")} & reached
        )
        return Report(sites, tuple(self.breaks), unreached, (*memory_notes(entries), *self.notes))


class _Collector:
    def __init__(self) -> None:
        self.reports: list[Report] = []
        self._calls: dict[int, _Call] = {}  # by thread
        self._breaks = BreakLog()

    def on_compile(self) -> None:
        call = self._current_call()
        if call.published is None:
            call.published = call.report()
            self.reports.append(call.published)

    def on_run(self, graph: Sequence[PlannedSite], inputs: Sequence[Any]) -> None:
        call = self._current_call()
        call.graph_runs.record_run(graph, inputs)
        self._publish(call)

    def on_note(self, text: str) -> None:
        if active_calls():
            call = self._current_call()
            call.notes[text] = None
            self._publish(call)

    def close(self) -> None:
        for call in self._calls.values():
            self._publish(call)
        self._calls.clear()

    def _current_call(self) -> _Call:
        calls = active_calls()
        frame, outermost = calls[-1] if calls else (None, None)
        call = self._calls.get(threading.get_ident())
        if call is None or call.frame is not frame:
            # A compiled function may call several models, so its sites keep the backend's names.
            model = outermost if isinstance(outermost, nn.Module) else None
            call = self._calls[threading.get_ident()] = _Call(frame, model)
        return call

    def _publish(self, call: _Call) -> None:
        if call.published is None:
            return
        found, self._breaks = self._breaks.read(), BreakLog()
        call.breaks = list(dict.fromkeys(call.breaks + found))
        old, call.published = call.published, call.report()
        self.reports[:] = [call.published if report is old else report for report in self.reports]
