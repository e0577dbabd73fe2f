"""Runs the pipeline from Inductor's hooks, under a key that keeps its caches honest."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import fx

from ..compat import inductor
from ..core.diagnostics import log, logs
from ..core.options import Options
from . import pipeline
from .ir.listing import full_listing

Observer = Callable[[str, int | None, fx.Graph], None]
"""Given a hook's name and None ahead of its first pass, then each pass's name and matches."""

_observers: list[Observer] = []


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def _show(name: str, matches: int | None, graph: fx.Graph) -> None:
    for observer in _observers:
        observer(name, matches, graph)

    @functools.cache
    def text() -> str:
        heading = f"{name}: input graph" if matches is None else f"{name}: {matches} matches"
        return heading if matches == 0 else f"{heading}\n{full_listing(graph)}"

    if logs(logging.DEBUG):
        log.debug("%s", text())
    inductor.trace_artifact(f"fp8inductor_{name}", text)


class Stage(inductor.InferenceAwarePass):
    """The user's own passes for one hook, then ours."""

    def __init__(self, hook: str, users: Sequence[Any], options: Options, key: str) -> None:
        self.users, self.passes, self.options, self.key = users, pipeline.STAGES[hook], options, key
        self.hook = hook

    def __call__(self, graph: fx.Graph, **told: bool) -> None:
        for user_pass in self.users:
            user_pass(graph, **told if isinstance(user_pass, inductor.InferenceAwarePass) else {})
        inductor.sort_nodes(graph)  # Inductor's patterns, such as attention's, leave that for later
        _show(self.hook, None, graph)
        for graph_pass in self.passes:
            _show(graph_pass.__name__, graph_pass(graph, self.options), graph)
        graph.lint()

    def uuid(self) -> str | None:
        """None turns the caches off: if a user's pass has no key, or the passes are logged."""
        if logs(logging.DEBUG):
            return None
        keys = [p.uuid() if isinstance(p, inductor.CustomGraphPass) else None for p in self.users]
        ours = [graph_pass.__name__ for graph_pass in self.passes]
        return repr((self.key, ours, keys)) if all(keys) else None


def check(patches: Mapping[str, Any]) -> None:
    for switch in ("use_joint_graph_passes", "use_post_grad_passes"):
        if not inductor.setting(switch, patches):
            raise ValueError(
                f"fp8inductor: FP8 needs Inductor's graph passes, but {switch} is off, "
                "as it is under mode='lite'"
            )


def install(patches: Mapping[str, Any], options: Options, plan: object) -> dict[str, Any]:
    """`patches` with the pipeline added. The caches do not see the plan's tags, so it is keyed."""
    check(patches)
    key = hashlib.sha256(repr((_source_hash(), options, plan)).encode()).hexdigest()
    return dict(patches) | {
        hook: Stage(hook, inductor.custom_passes(hook, patches), options, key)
        for hook in pipeline.STAGES
    }


@functools.cache
def _source_hash() -> str:
    folders = (Path(inductor.__file__).parent, Path(__file__).parent)
    files = {file.resolve() for folder in folders for file in folder.rglob("*.py")}
    return hashlib.sha256(b"".join(sorted(file.read_bytes() for file in files))).hexdigest()
