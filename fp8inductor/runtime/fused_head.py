"""Fuses a transformers model's head with its loss, although the model calls them one by one.

In a training call with labels, the head returns `LazyLogits`. The loss then compiles head and loss
as one graph, which the backend turns into its fused op. If the logits are read before the backward
pass, the loss's gradient goes through them as in eager, and later calls compute them at once.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..compat import dispatch, distributed, dynamo, sources
from ..core.formats import HIGH_PRECISION
from ..planning import fused_loss
from ..planning.plan import FUSED
from ..reporting.notes import Notes
from . import compiling
from .labels import CheckingLabels
from .lazy_logits import (
    Deferred,
    Expression,
    LazyLogits,
    autocast_state,
    compute,
    evaluate,
    is_unread,
)
from .prepared import PreparedModel
from .region import Call

_PLAIN = (Tensor, nn.Parameter)
_VARIANTS = 4
"""A policy and its reference share a loss's code, and run it with and without gradients."""

Linears = Sequence[tuple[nn.Linear, Tensor]]
"""A head and any adapter of it, each with its input."""


def why_never_fused(prepared: PreparedModel, head: nn.Module) -> str | None:
    is_sampled = prepared.options.monitor_every and head in prepared.compiled
    return "monitor_every samples its casts" if is_sampled else None


def logits_of(expression: Expression, linears: Linears) -> Tensor:
    """Compute logits from the modules' own parameters, by which the planner knows a head."""

    def linear(at: int) -> Tensor:
        module, x = linears[at]
        return F.linear(x, module.weight, module.bias)

    return evaluate(expression, linear)


def compile_for(
    prepared: PreparedModel, head: nn.Module, method: Callable[..., Any]
) -> Callable[..., Any]:
    """Compile a function as a method of the head, so that reports and `stats` count it there."""
    bound = dynamo.in_own_frame(method, head)
    region = compiling.compile_function(bound, CheckingLabels(prepared.compiler), _VARIANTS)
    region.hooks.append(functools.partial(prepared.stats.in_compiled, prepared.names[head]))
    return region


def _head_and_loss(
    self: nn.Linear,
    x: Tensor,
    adapters: Linears,
    expression: Expression,
    loss: Callable[..., Tensor],
    arguments: tuple[Any, Any],
) -> Tensor:
    args, kwargs = arguments
    return loss(logits_of(expression, [(self, x), *adapters]), *args, **kwargs)


class _ModelCall(threading.local):
    """The state of one call of the model."""

    is_open = has_labels = is_captured = False
    deferred: Deferred | None = None
    linears: Linears = ()
    weights: Sequence[Tensor] = ()


class FusedHead:
    def __init__(self, prepared: PreparedModel, unfused_loss: Callable[..., Tensor]) -> None:
        """``unfused_loss(loss, logits, ...)`` computes a loss from materialized logits."""
        self._prepared, self._unfused_loss, self._now = prepared, unfused_loss, _ModelCall()
        self._compiled: dict[nn.Module, Callable[..., Any]] = {}
        self._notes = _Notes()

    @contextlib.contextmanager
    def in_model(self, call: Call) -> Iterator[None]:
        now = self._now
        if now.is_open:  # the model calls itself
            yield
            return
        try:
            now.is_open, now.has_labels = True, call.kwargs.get("labels") is not None
            yield
            if now.deferred and not (
                now.deferred.progress.has_loss or now.deferred.progress.is_read
            ):
                now.deferred.materialize("the caller")
            elif now.deferred:  # only now, when the loss's chunks have been freed
                now.deferred.copy_operands()
        finally:
            vars(now).clear()

    @contextlib.contextmanager
    def in_head(self, head: nn.Module, call: Call) -> Iterator[None]:
        """Replace `forward`, and not the whole call, so that FSDP2's hooks gather the weight."""
        if not self._should_defer(head, call):
            yield
            return
        call.function = dynamo.plain_call(head)
        try:
            vars(head)["forward"] = functools.partial(self._defer, head)
            yield
        finally:
            vars(head).pop("forward", None)

    def _should_defer(self, head: nn.Module, call: Call) -> bool:
        now, x = self._now, call.args[0] if len(call.args) == 1 else None
        if not (now.has_labels and torch.is_grad_enabled() and isinstance(head, nn.Linear)):
            return False
        if type(x) is not Tensor or x.is_nested or x.dim() < 2 or not (x.is_cuda or x.is_cpu):
            return False
        if now.deferred:  # only the head's adapter may join it
            first, progress = now.linears[0][0], now.deferred.progress
            is_adapter = head.out_features == first.out_features
            is_adapter &= head.in_features < first.in_features
            if not is_adapter or progress.is_read or progress.has_loss:
                return False
        elif math.prod(x.shape[:-1]) < fused_loss.min_tokens(head.in_features, head.out_features):
            return False
        if reason := self._why_not(head):
            self._notes.add(self._prepared.names[head], reason)
        return not (reason or dynamo.is_forced_eager())

    def _why_not(self, head: nn.Linear) -> str | None:
        if type(head).forward is not nn.Linear.forward or dynamo.has_hooks_besides_fsdps(head):
            return "it has a hook, or a forward of its own"
        is_shard = dynamo.has_hooks(head) and type(distributed.local_tensor(head.weight)) in _PLAIN
        if type(head.weight) is not nn.Parameter and not is_shard:
            return "its weight is not a plain parameter"
        if dispatch.current_sequence_nr() is not None or dynamo.is_in_checkpoint():
            return "it is inside a checkpoint"
        if head.weight.is_cuda and torch.cuda.is_current_stream_capturing():
            self._now.is_captured = bool(self._compiled)
            return "a CUDA graph would not compute the logits again"
        return self._notes.obstacle or why_never_fused(self._prepared, head)

    @torch.compiler.disable
    def _defer(self, head: nn.Linear, x: Tensor) -> Tensor:
        now, name = self._now, self._prepared.names[head]
        weights = [y for y in (head.weight, head.bias) if y is not None]
        dtypes = {y.dtype for y in (x, *weights)}
        if not (
            all(type(y) is nn.Parameter and y.device == x.device for y in weights)
            and (len(dtypes) == 1 or torch.is_autocast_enabled(x.device.type))
            and (dtypes <= set(HIGH_PRECISION) and x.size(-1) == head.weight.size(-1))
        ):
            self._notes.give_up(name, "its operands are not plain tensors of one usual dtype")
            return nn.Linear.forward(head, x)
        if now.deferred is None:
            now.deferred = Deferred(x.device, functools.partial(self._notes.on_read, name))
        now.linears, now.weights = [*now.linears, (head, x)], [*now.weights, head.weight]
        logits = now.deferred.linear(x, head.weight, head.bias)
        if sources.is_fsdp_managed(head):
            now.deferred.copy_operands()
        return logits

    @dynamo.untraced
    def loss(self, loss: Callable[..., Any], logits: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Return ``loss(logits, ...)``, fused with the head if the logits are still lazy."""
        if self._is_captured():
            return loss(logits, *args, **kwargs)
        if not self._can_fuse(logits):
            return self._unfused_loss(loss, logits, *args, **kwargs)
        return self._fused_loss(loss, logits, args, kwargs)

    @torch.compiler.disable
    def _is_captured(self) -> bool:
        """The warm-up has compiled only the fused loss, and a capture cannot compile."""
        return self._now.is_captured

    @torch.compiler.disable
    def _can_fuse(self, logits: Any) -> bool:
        """Return True, or leave the logits materialized."""
        if not is_unread(logits):
            return False
        now, deferred = self._now, logits.deferred
        weights = zip(now.linears, now.weights, strict=True)
        if (
            deferred is now.deferred
            and all(head.weight is weight for (head, _), weight in weights)
            and (torch.is_grad_enabled() and deferred.is_unchanged())
            and deferred.autocast == autocast_state(logits.device)
        ):
            return True
        deferred.materialize("a loss that runs without the head's weight or autocast")
        return False

    @torch.compiler.disable
    def _fused_loss(self, loss: Any, logits: LazyLogits, args: Any, kwargs: Any) -> Tensor:
        (head, x), *adapters = self._now.linears
        if head not in self._compiled:
            self._compiled[head] = compile_for(self._prepared, head, _head_and_loss)
        result = self._compiled[head](x, adapters, logits.expression, loss, (args, kwargs))
        logits.deferred.progress.has_loss = True
        unfused = functools.partial(self._unfused_loss, loss)
        return _Route.apply(result, logits, unfused, (args, kwargs))


class _Notes:
    """Says why a head with many logits is not fused. It holds no module."""

    def __init__(self) -> None:
        self.obstacle: str | None = None
        """What an earlier call has run into. Later calls would too, so they do not defer."""
        self._said = Notes()

    def on_read(self, name: str, reader: str) -> None:
        self.give_up(name, f"its logits are read before the backward pass, by {reader}")

    def give_up(self, name: str, reason: str) -> None:
        self.obstacle = reason
        self.add(name, reason)

    def add(self, name: str, reason: str) -> None:
        text = f"{name} is not {FUSED}, as {reason}"
        self._said.add(text, kind=text)


class _Route(torch.autograd.Function):
    """Returns a fused loss. Its gradient goes through the logits instead, if those were read."""

    @staticmethod
    def forward(
        ctx: Any, result: Tensor, logits: LazyLogits, unfused: Any, arguments: tuple[Any, Any]
    ) -> Tensor:
        leaves, ctx.structure = dispatch.tree_flatten(arguments)
        ctx.leaves = [None if isinstance(x, Tensor) else x for x in leaves]
        ctx.expression, ctx.progress = logits.expression, logits.deferred.progress
        ctx.unfused = unfused
        # The labels may be overwritten before the backward pass.
        tensors = [x.clone() if isinstance(x, Tensor) else None for x in leaves]
        ctx.save_for_backward(*tensors, *logits.deferred.operands)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        progress, saved = ctx.progress, ctx.progress.saved_by(ctx)
        progress.has_backward = True
        if not progress.is_read:
            return gradient, None, None, None
        leaves = [y if x is None else x for x, y in zip(saved, ctx.leaves, strict=False)]
        args, kwargs = dispatch.tree_unflatten(leaves, ctx.structure)
        logits = compute(ctx.expression, saved[len(leaves) :], progress.autocast).requires_grad_()
        with torch.enable_grad():
            result = ctx.unfused(logits, *args, **kwargs)
        return None, *torch.autograd.grad(result, logits, gradient), None, None
