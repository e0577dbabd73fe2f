"""Run the pipeline from Inductor's hooks, and time, log and verify each pass."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import fx

from .. import ops
from ..compat import inductor
from ..core.diagnostics import log, should_log
from . import pipeline
from .comms import async_tp
from .ir.context import Context
from .ir.listing import full_listing
from .ir.verify import verify
from .lowering import inductor_lowerings

Observer = Callable[[str, int | None, fx.Graph], None]
"""Called with a hook's name and None before its first pass, then each pass's name and matches."""

_observers: list[Observer] = []

always_verify = False
"""Verify the graph after every pass. Tests set this."""


@contextlib.contextmanager
def observe_passes(observer: Observer) -> Iterator[None]:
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

    if should_log(logging.DEBUG):
        log.debug("%s", text())
    inductor.trace_artifact(f"fp8inductor_{name}", text)


class Stage(inductor.InferenceAwarePass):
    """An Inductor custom pass that runs the user's own passes for one hook, then ours."""

    def __init__(
        self, hook: str, user_passes: Sequence[Any], context: Context, without: Collection[str]
    ) -> None:
        self.hook, self.user_passes, self.context = hook, user_passes, context
        self.passes = [x for x in pipeline.STAGES[hook] if x.name not in without]
        # Every stage's key has all skipped passes, because its graph depends on them.
        self.key = repr((source_hash(), context, sorted(without)))

    def __call__(self, graph: fx.Graph, **kwargs: bool) -> None:
        for user_pass in self.user_passes:
            user_pass(graph, **kwargs if isinstance(user_pass, inductor.InferenceAwarePass) else {})
        inductor.sort_nodes(graph)  # Inductor's patterns, such as attention's, leave that for later
        _show(self.hook, None, graph)
        for graph_pass in self.passes:
            with inductor.timed(f"fp8inductor.{graph_pass.name}"):
                matches = graph_pass.run(graph, self.context)
            _show(graph_pass.name, matches, graph)
            if always_verify or log.isEnabledFor(logging.DEBUG):
                done = pipeline.PASSES[: pipeline.PASSES.index(graph_pass) + 1]
                verify(graph, [x.name for x in done])
        graph.lint()

    def uuid(self) -> str | None:
        """Return the cache key, or None (no caching) if a user's pass has none or we log passes."""
        keys = [
            p.uuid() if isinstance(p, inductor.CustomGraphPass) else None for p in self.user_passes
        ]
        if should_log(logging.DEBUG) or not all(keys):
            return None
        return hashlib.sha256(repr((self.key, keys)).encode()).hexdigest()


def check(patches: Mapping[str, Any]) -> None:
    for switch in ("use_joint_graph_passes", "use_post_grad_passes"):
        if not inductor.setting(switch, patches):
            raise ValueError(
                f"fp8inductor: FP8 needs Inductor's graph passes, but {switch} is off, "
                "as it is under mode='lite'"
            )


def check_skipped(without: Collection[str]) -> None:
    if unknown := set(without) - {x.name for x in pipeline.PASSES}:
        raise ValueError(f"no such pass: {', '.join(sorted(unknown))}")
    for graph_pass in pipeline.PASSES:
        if graph_pass.name not in without and (needed := set(graph_pass.needs) & set(without)):
            raise ValueError(f"{min(needed)} cannot be left out: {graph_pass.name} needs it")


def install(
    patches: Mapping[str, Any], context: Context, without: Collection[str] = ()
) -> dict[str, Any]:
    """Return `patches` with the pipeline added, except for the passes in `without`."""
    check(patches)
    check_skipped(without)
    async_tp.warn_of_missing_steps(patches, context)
    inductor_lowerings.register()
    return dict(patches) | {
        hook: Stage(hook, inductor.custom_passes(hook, patches), context, without)
        for hook in pipeline.STAGES
    }


@functools.cache
def source_hash() -> str:
    folders = (Path(ops.__file__).parent, Path(__file__).parent)
    files = {file.resolve() for folder in folders for file in folder.rglob("*.py")}
    return hashlib.sha256(b"".join(sorted(file.read_bytes() for file in files))).hexdigest()
