"""Counts the runs of the backend's graphs, and shows them to the region that is being called."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import fx

from ..core.recipes import Recipe
from ..model.roles import Finding
from .describe import PlannedSite


class Graph(NamedTuple):
    """What the runtime may know of a compiled graph."""

    sites: Sequence[PlannedSite] = ()
    findings: Mapping[int, Finding] = {}
    """The heads and routers among the parameters, by graph input index."""
    recipes: Sequence[Recipe | None] = ()
    """Each site's recipe, or None if it is not converted."""
    module: fx.GraphModule | None = None
    """Dynamo's graph, kept only under `monitor_every`."""


Observer = Callable[[Graph, Sequence[Any], Any], None]
"""Takes a graph, and the inputs and outputs of one run of it."""


class Runs:
    """Counting starts when someone needs it."""

    def __init__(self) -> None:
        self.count, self._started = 0, False
        self.graphs = 0
        """How many have been compiled."""
        self._observers: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())

    def start(self) -> None:
        self._started = True

    @contextlib.contextmanager
    def observe(self, observer: Observer) -> Iterator[None]:
        token = self._observers.set((*self._observers.get(), observer))
        try:
            yield
        finally:
            self._observers.reset(token)

    def counted(self, compiled: Callable[..., Any], graph: Graph) -> Callable[..., Any]:
        @functools.wraps(compiled)
        def run(*inputs: Any) -> Any:
            self.count += 1
            outputs = compiled(*inputs)
            for observer in self._observers.get():
                observer(graph, inputs, outputs)
            return outputs

        self.graphs += 1
        return run if self._started else compiled
