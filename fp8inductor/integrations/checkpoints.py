"""Moves a transformers block's checkpoint inside the call that `prepare` compiles.

Some releases of transformers checkpoint a block's `__call__`. Its recomputation is then the whole
forward graph, with the last GEMM, whose result backward never reads. Later releases checkpoint
`forward`, which lets the compiler drop that GEMM. This makes the first kind work as the second.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..compat import dynamo
from .huggingface import CHECKPOINT

_STATELESS_HOOKS = ("torch.distributed.", "transformers.")
"""A recomputation needs none of these packages' hooks. It may need a user's."""


def inside_blocks(regions: Sequence[nn.Module], call: Callable[..., Any]) -> Callable[..., Any]:
    """The model's `call`. It looks again, since a trainer enables checkpointing after `prepare`."""
    blocks = [x for x in regions if _has_its_own_call(x) and hasattr(x, "gradient_checkpointing")]

    @dynamo.untraced
    def move() -> None:
        for block in blocks:
            found = vars(block).get(CHECKPOINT)
            if type(found) is functools.partial and _is_plain(found):
                vars(block)[CHECKPOINT] = _AroundForward(found, block)

    @dynamo.untraced
    def run(*args: Any, **kwargs: Any) -> Any:
        move()
        return call(*args, **kwargs)

    move()
    return run if blocks else call


def _has_its_own_call(block: nn.Module) -> bool:
    return type(block).__call__ is not nn.Module.__call__


@dynamo.untraced
def _is_plain(found: functools.partial[Any]) -> bool:
    """A compiler would ignore or refuse other settings, such as offloading."""
    return found.func is checkpoint and found.keywords == {"use_reentrant": False}


class _AroundForward:
    """Stands in for a block's checkpoint, and applies it to `forward` when given the whole call."""

    @torch.compiler.disable
    def __init__(self, original: Callable[..., Any], block: nn.Module) -> None:
        self._original, self._block = original, block
        self._forward = dynamo.in_own_frame(_checkpointed_forward, block)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._original,)  # a copy of a prepared model is a plain one

    @dynamo.untraced
    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or kwargs or not self._is_whole_call(function):
            return self._original(function, *args, **kwargs)
        attributes = vars(self._block)
        attributes["forward"], attributes[CHECKPOINT] = self._forward, self._original
        try:
            return function(*args)
        finally:
            attributes[CHECKPOINT] = self
            del attributes["forward"]

    @dynamo.untraced
    def _is_whole_call(self, function: Any) -> bool:
        block = self._block
        return (
            getattr(function, "func", None) == nn.Module.__call__.__get__(block)
            and "forward" not in vars(block)
            and dynamo.has_only_hooks_of(block, _STATELESS_HOOKS)
        )


def _checkpointed_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    forward = functools.partial(type(self).forward, self, **kwargs)
    return self._gradient_checkpointing_func(forward, *args)
