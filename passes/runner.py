"""Runs the pipeline from Inductor's hooks: it times, logs and verifies each pass."""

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
from ..core.diagnostics import log, logs
from . import pipeline
from .comms import async_tp
from .ir.context import Context
from .ir.listing import full_listing
from .ir.verify import verify
from .lowering import inductor_lowerings

Observer = Callable[[str, int | None, fx.Graph], None]
"""Given a hook's name and None ahead of its first pass, then each pass's name and matches."""

_observers: list[Observer] = []

always_verify = False
"""Tests switch it on."""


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

    def __init__(
        self, hook: str, users: Sequence[Any], context: Context, without: Collection[str]
    ) -> None:
        self.hook, self.users, self.context = hook, users, context
        self.passes = [x for x in pipeline.STAGES[hook] if x.name not in without]
        # Every stage's key holds all that is left out, because each one's graph depends on it.
        self.key = repr((_source_hash(), context, sorted(without)))

    def __call__(self, graph: fx.Graph, **told: bool) -> None:
        for user_pass in self.users:
            user_pass(graph, **told if isinstance(user_pass, inductor.InferenceAwarePass) else {})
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
        """None turns the caches off: if a user's pass has no key, or the passes are logged."""
        keys = [p.uuid() if isinstance(p, inductor.CustomGraphPass) else None for p in self.users]
        if logs(logging.DEBUG) or not all(keys):
            return None
        return hashlib.sha256(repr((self.key, keys)).encode()).hexdigest()


def check(patches: Mapping[str, Any]) -> None:
    for switch in ("use_joint_graph_passes", "use_post_grad_passes"):
        if not inductor.setting(switch, patches):
            raise ValueError(
                f"fp8inductor: FP8 needs Inductor's graph passes, but {switch} is off, "
                "as it is under mode='lite'"
            )


def check_left_out(without: Collection[str]) -> None:
    if unknown := set(without) - {x.name for x in pipeline.PASSES}:
        raise ValueError(f"no such pass: {', '.join(sorted(unknown))}")
    for graph_pass in pipeline.PASSES:
        if graph_pass.name not in without and (needed := set(graph_pass.needs) & set(without)):
            raise ValueError(f"{min(needed)} cannot be left out: {graph_pass.name} needs it")


def install(
    patches: Mapping[str, Any], context: Context, without: Collection[str] = ()
) -> dict[str, Any]:
    """`patches` with the pipeline added, apart from the passes in `without`."""
    check(patches)
    check_left_out(without)
    async_tp.warn_of_missing_steps(patches, context)
    inductor_lowerings.register()
    return dict(patches) | {
        hook: Stage(hook, inductor.custom_passes(hook, patches), context, without)
        for hook in pipeline.STAGES
    }


@functools.cache
def _source_hash() -> str:
    folders = (Path(ops.__file__).parent, Path(__file__).parent)
    files = {file.resolve() for folder in folders for file in folder.rglob("*.py")}
    return hashlib.sha256(b"".join(sorted(file.read_bytes() for file in files))).hexdigest()
