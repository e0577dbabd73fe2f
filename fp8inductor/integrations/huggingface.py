"""What a block of a transformers model needs in order to be compiled on its own."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..compat import dynamo

CHECKPOINT = "_gradient_checkpointing_func"


@dynamo.untraced
def checkpoints(block: nn.Module) -> bool:
    """Whether it needs the two contexts below."""
    is_set = block.training and CHECKPOINT in vars(block)
    return is_set and getattr(block, "gradient_checkpointing", False)


@contextlib.contextmanager
def traceable_output_hooks() -> Iterator[None]:
    """Lets dynamo trace the hooks that collect router logits and hidden states.

    They read a context variable, unless the model's own `forward` was traced too. That breaks the
    graph, and a break inside a checkpoint keeps the whole block out of it. A checkpoint around the
    block is another matter: it must run the same graph again in backward, when nothing collects.
    """
    if dynamo.has_saved_tensor_hooks():
        yield
        return
    with _collecting(traceably=True):
        yield


@contextlib.contextmanager
def compiling_inside_checkpoint(block: nn.Module, apply: Callable[..., Any]) -> Iterator[None]:
    """Keeps a checkpointed block compiled if it has a graph break.

    Dynamo cannot break a graph inside a checkpoint. It runs the checkpoint as it is, and that turns
    dynamo off. ``apply(function, *args)`` turns it on again, in forward and in the recomputation.
    """
    checkpoint = vars(block)[CHECKPOINT]
    vars(block)[CHECKPOINT] = functools.partial(_checkpoint, checkpoint, apply)
    try:
        yield
    finally:
        vars(block)[CHECKPOINT] = checkpoint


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
    """Nothing collects in the recomputation, which must run the same graphs as forward did."""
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
    collector.global_var, collector.compiling = collector.context_var.get(), traceably
    try:
        yield
    finally:
        collector.global_var, collector.compiling = before
