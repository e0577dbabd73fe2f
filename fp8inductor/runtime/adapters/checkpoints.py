"""Compiles a transformers block together with its activation checkpoint.

Some releases of transformers checkpoint a block's `__call__`. Its recomputation is then the whole
forward graph, with the last GEMM, whose result backward never reads. Later releases checkpoint
`forward`, which lets the compiler drop that GEMM. This makes the first kind work as the second.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ...compat import dynamo
from .. import compiling
from ..prepared import PreparedModel
from ..region import Call

CHECKPOINT = "_gradient_checkpointing_func"
_STATELESS_HOOKS = ("torch.distributed.", "transformers.")
"""A recomputation needs none of these packages' hooks. It may need a user's."""


def install(prepared: PreparedModel) -> None:
    blocks = [x for x in prepared.compiled if hasattr(x, "gradient_checkpointing")]
    if not blocks:
        return
    apply = compiling.compile_function(_apply, prepared.compiler, len(prepared.compiled))
    apply.hooks += prepared.recomputation_hooks
    for block in blocks:
        prepared.add_hook(block, functools.partial(_trace_checkpoint, block, apply))
    if movable := [*filter(_has_its_own_call, blocks)]:
        _move_inside(movable)
        prepared.undo.callback(_move_back, movable)
        # A trainer enables checkpointing after `prepare`, so each call looks again.
        prepared.add_hook(prepared.model, functools.partial(_look_again, movable))


@contextlib.contextmanager
def _trace_checkpoint(block: nn.Module, apply: Callable[..., Any], _: Call) -> Iterator[None]:
    """Keep a checkpointed block compiled, with transformers' output hooks or a graph break in it.

    The hooks that collect router logits and hidden states read a context variable, unless they are
    told that they are traced. A checkpoint around the block is another matter: it must run the same
    graph again in backward, when nothing collects.

    Dynamo cannot break a graph inside a checkpoint. It runs the checkpoint as it is, and that turns
    dynamo off. ``apply(function, *args)`` turns it on again, in forward and in the recomputation.
    """
    attributes = vars(block)
    if not (block.training and block.gradient_checkpointing and CHECKPOINT in attributes):
        yield
        return
    original, is_recomputed = attributes[CHECKPOINT], dynamo.has_saved_tensor_hooks()
    with contextlib.nullcontext() if is_recomputed else _collecting(traceably=True):
        try:
            attributes[CHECKPOINT] = functools.partial(_checkpoint, original, apply)
            yield
        finally:
            attributes[CHECKPOINT] = original


@dynamo.untraced
def _apply(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@dynamo.untraced
def _checkpoint(
    checkpoint: Callable[..., Any],
    apply: Callable[..., Any],
    function: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        function = functools.partial(_run_repeatably, apply, function)
    return checkpoint(function, *args, **kwargs)


@dynamo.untraced
def _run_repeatably(apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run without output capturing, so that the recomputation runs forward's graphs."""
    with _collecting(traceably=False):
        return apply(*args, **kwargs)


@contextlib.contextmanager
def _collecting(*, traceably: bool) -> Iterator[None]:
    module = sys.modules.get("transformers.utils.output_capturing")
    collector: Any = getattr(module, "_active_collector", None)
    if getattr(collector, "compiling", traceably) == traceably:
        yield
        return
    before = collector.global_var, collector.compiling
    try:
        collector.global_var, collector.compiling = collector.context_var.get(), traceably
        yield
    finally:
        collector.global_var, collector.compiling = before


def _move_inside(blocks: Sequence[nn.Module]) -> None:
    for block in blocks:
        found = vars(block).get(CHECKPOINT)
        if type(found) is functools.partial and _is_plain(found):
            vars(block)[CHECKPOINT] = _AroundForward(found, block)


@contextlib.contextmanager
def _look_again(blocks: Sequence[nn.Module], _: Call) -> Iterator[None]:
    _move_inside(blocks)
    yield


def _move_back(blocks: Sequence[nn.Module]) -> None:
    for block in blocks:
        if isinstance(found := vars(block).get(CHECKPOINT), _AroundForward):
            vars(block)[CHECKPOINT] = found.original


def _has_its_own_call(block: nn.Module) -> bool:
    return type(block).__call__ is not nn.Module.__call__


def _is_plain(found: functools.partial[Any]) -> bool:
    """Return False for settings that a compiler would ignore or refuse, such as offloading."""
    return found.func is checkpoint and found.keywords == {"use_reentrant": False}


class _AroundForward:
    """Replaces a block's checkpoint, and applies it to `forward` when given the whole call."""

    def __init__(self, original: Callable[..., Any], block: nn.Module) -> None:
        self.original, self._block = original, block
        self._forward = dynamo.in_own_frame(_checkpointed_forward, block)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.original,)  # a copy of a prepared model is a plain one

    @dynamo.untraced
    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or kwargs or not self._is_whole_call(function):
            return self.original(function, *args, **kwargs)
        attributes = vars(self._block)
        attributes["forward"], attributes[CHECKPOINT] = self._forward, self.original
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
