"""Runs the pipeline from Inductor's hooks, under a key that keeps its caches honest."""

import functools
import hashlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import fx

from .. import compat
from ..diagnostics import log
from ..options import Options
from . import pipeline
from .listing import listing


class Stage(compat.CustomGraphPass):
    """The user's own passes for one hook, then ours."""

    def __init__(self, hook: str, users: Sequence[Any], options: Options, key: str) -> None:
        self.users, self.passes, self.options, self.key = users, pipeline.STAGES[hook], options, key

    def __call__(self, graph: fx.Graph) -> None:
        for user_pass in self.users:
            user_pass(graph)
        for graph_pass in self.passes:
            matches = graph_pass(graph, self.options)
            if matches and log.isEnabledFor(logging.DEBUG):
                log.debug("%s: %d matches\n%s", graph_pass.__name__, matches, listing(graph))
        graph.lint()

    def uuid(self) -> str | None:
        """None, which turns the caches off, if a user's pass cannot be identified."""
        keys = [p.uuid() if isinstance(p, compat.CustomGraphPass) else None for p in self.users]
        ours = [graph_pass.__name__ for graph_pass in self.passes]
        return repr((self.key, ours, keys)) if all(keys) else None


def install(patches: Mapping[str, Any], options: Options, plan: Sequence[bool]) -> dict[str, Any]:
    """`patches` with the pipeline added. The caches do not see the plan's tags, so it is keyed."""
    for switch in ("use_joint_graph_passes", "use_post_grad_passes"):
        if not compat.inductor_setting(switch, patches):
            raise ValueError(
                f"fp8inductor: FP8 needs Inductor's graph passes, but {switch} is off, "
                "as it is under mode='lite'"
            )
    key = hashlib.sha256(repr((_source_hash(), options, plan)).encode()).hexdigest()
    return dict(patches) | {
        hook: Stage(hook, compat.custom_passes(hook, patches), options, key)
        for hook in pipeline.STAGES
    }


@functools.cache
def _source_hash() -> str:
    folders = (Path(compat.__file__).parent, Path(__file__).parent)
    files = {file.resolve() for folder in folders for file in folder.rglob("*.py")}
    return hashlib.sha256(b"".join(sorted(file.read_bytes() for file in files))).hexdigest()
