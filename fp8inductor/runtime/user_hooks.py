"""Takes the user's forward hooks out of the blocks' graphs, once they cause a compile at each step.

Dynamo guards on what a traced hook reads, such as the length of a list that it appends to. At its
recompile limit it would leave the blocks in high precision.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .. import backend
from ..compat import dynamo
from ..compat.dispatch import tensors_in
from ..core.diagnostics import warn_once
from .prepared import PreparedModel
from .region import Call

_MAX_REPEATS = 2
"""How often a block may compile again for the same kind of call. Adding a hook does that once."""
_LIBRARIES = ("torch.distributed.", "torch.nn.", "transformers.", "accelerate.", "peft.")
_UNTRACED = (
    "the blocks compile again at every step, as they do if a hook reads what it has collected so "
    "far. Your forward hooks now run outside the graphs, which keeps FP8 and costs some speed"
)


def install(prepared: PreparedModel) -> None:
    state = _Recompiles(prepared.compiled)
    prepared.add_hook(prepared.model, state.in_model)
    for block in prepared.compiled:
        prepared.add_hook(block, functools.partial(state.in_block, block))
    prepared.undo.callback(state.restore)


class _Untraced:
    def __init__(self, hook: Any) -> None:
        self.hook = hook

    @torch.compiler.disable
    def __call__(self, *args: Any) -> Any:
        return self.hook(*args)


class _Recompiles:
    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self._blocks, self._is_due = blocks, False
        self._counts: dict[Any, int] = {}

    def in_model(self, _: Call) -> contextlib.AbstractContextManager[None]:
        """Switch only between steps: a checkpoint must recompute with forward's graphs."""
        for hooks, key in _traced_hooks(self._blocks) if self._is_due else ():
            hooks[key] = _Untraced(hooks[key])
            warn_once(_UNTRACED)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def in_block(self, block: nn.Module, call: Call) -> Iterator[None]:
        before = backend.runs.graphs
        yield
        if backend.runs.graphs != before and _traced_hooks([block]):
            shapes = (x.shape for x in tensors_in([*call.args, *call.kwargs.values()]))
            kind = block, block.training, torch.is_grad_enabled(), *shapes
            self._counts[kind] = self._counts.get(kind, -1) + 1
            self._is_due |= self._counts[kind] >= _MAX_REPEATS

    def restore(self) -> None:
        for hooks, key in _hooks(self._blocks):
            if isinstance(hooks[key], _Untraced):
                hooks[key] = hooks[key].hook


def _hooks(blocks: Sequence[nn.Module]) -> list[tuple[dict[int, Any], int]]:
    dicts = (x for block in blocks for y in block.modules() for x in dynamo.forward_hook_dicts(y))
    return [(hooks, key) for hooks in dicts for key in hooks]


def _traced_hooks(blocks: Sequence[nn.Module]) -> list[tuple[dict[int, Any], int]]:
    """Return those of the user's own."""
    return [
        (hooks, key)
        for hooks, key in _hooks(blocks)
        if not dynamo.is_defined_in(hooks[key], (*_LIBRARIES, __name__))
    ]
