"""Compiles the loss that a model computes from its head's logits, where `fused_head.py` does not.

Under the option `head`, the head's backward pass joins that graph. The softmax's gradient is then
computed inside its cast, and never written in high precision. The model calls its head as ever. The
loss takes the values of those logits, but differentiates through the head a second time, and the
compiler drops that second forward GEMM because nothing reads it.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..compat import dynamo, saved_tensors
from ..core.diagnostics import warn_once
from . import audit, compiling
from .adapters import losses
from .fused_head import FusedHead
from .labels import CheckingLabels
from .logits import Bypassed, LogitsTracer, Step, replay
from .prepared import PreparedModel
from .region import Call

_BYPASSED = (
    "a hook or retain_grad on the logits has missed the loss's gradient, which under the option "
    "`head` goes straight to the head. From the next step on, it passes through the logits"
)


class _HeadCall:
    def __init__(self, head: nn.Module, hidden: Tensor, logits: Tensor) -> None:
        self.head, self.hidden, self.logits = head, hidden, logits
        self._state = self._current_state()

    def _current_state(self) -> tuple[Any, ...]:
        device = self.hidden.device.type
        return (
            self.hidden._version,
            torch.is_autocast_enabled(device),
            torch.get_autocast_dtype(device),
        )

    def is_repeatable(self) -> bool:
        return self._current_state() == self._state


class _ModelCall(threading.local):
    """The state of one call of the model."""

    contexts: Any = None
    tracer: LogitsTracer | None = None
    head_call: _HeadCall | None = None


def install(prepared: PreparedModel) -> None:
    if prepared.model in prepared.compiled:  # its loss is in its graph
        return
    through_head = compiling.compile_function(
        _through_head, CheckingLabels(dataclasses.replace(prepared.compiler, reports=False))
    )
    message = audit.SKIPPED.format(name="the backward pass of the output head")
    strict = prepared.options.strict
    through_head.hooks.append(functools.partial(audit.expect_graphs, message, strict))

    models = losses.owners(prepared.model)
    state = HeadLoss(through_head, takes_cross_entropy=not models)
    prepared.add_hook(prepared.model, state.in_model)
    if models:
        fused = FusedHead(prepared, state.loss)
        prepared.add_hook(prepared.model, fused.in_model)
        prepared.add_hook(prepared.model, functools.partial(losses.override, models, fused.loss))
    else:  # what is taken for a plain model's head may be a projection of its input
        for block in prepared.blocks:
            prepared.add_hook(block, state.in_block)

    known = [x for x in prepared.outer_linears if prepared.rule_of(x).is_head]
    for head in known or prepared.outer_linears[-1:]:
        fuses = prepared.is_wanted_head(head)
        if fuses or not models:
            prepared.add_hook(head, functools.partial(state.in_head, head, fuses))
    for head in known if models else ():
        prepared.add_hook(head, functools.partial(fused.in_head, head))


class HeadLoss:
    def __init__(self, through_head: Callable[..., Any], *, takes_cross_entropy: bool) -> None:
        self._through_head, self._now = through_head, _ModelCall()
        self._takes_cross_entropy = takes_cross_entropy
        self._may_bypass_logits = True

    @contextlib.contextmanager
    def in_model(self, _: Call) -> Iterator[None]:
        if self._now.contexts is not None:  # the model calls itself
            yield
            return
        try:
            self._now.contexts = dynamo.open_contexts()
            yield
        finally:
            self._leave()
            self._now.contexts = self._now.head_call = None

    @contextlib.contextmanager
    def in_head(self, head: nn.Module, fuses: bool, call: Call) -> Iterator[None]:
        self._leave_if_innermost()
        yield
        self._after_head(head, call.args, call.result, fuses)

    def in_block(self, _: Call) -> contextlib.AbstractContextManager[None]:
        """Stop tracing: dynamo guards on the mode, which a recomputation would not have."""
        self._leave_if_innermost()
        return contextlib.nullcontext()

    def _after_head(self, head: nn.Module, args: tuple[Any, ...], logits: Any, fuses: bool) -> None:
        """Start tracing the logits, unless in a mode or a checkpoint that ends before the loss."""
        now = self._now
        if type(logits) is not Tensor or not logits.requires_grad or now.tracer:
            return
        if now.contexts != dynamo.open_contexts():
            return
        fuses &= self._may_bypass_logits
        fuses &= type(head) is nn.Linear and not dynamo.has_hooks(head) and len(args) == 1
        now.head_call = _HeadCall(head, args[0], logits) if fuses else None
        if fuses or self._takes_cross_entropy:
            now.tracer = LogitsTracer(self._cross_entropy if self._takes_cross_entropy else None)
            now.tracer.trace(logits, from_head=fuses)
            now.tracer.__enter__()

    @dynamo.untraced
    def _leave(self) -> None:
        tracer, self._now.tracer = self._now.tracer, None
        if tracer:
            tracer.__exit__(None, None, None)
            tracer.forget()

    @dynamo.untraced
    def _leave_if_innermost(self) -> None:
        if self._now.tracer and dynamo.innermost_function_mode() is self._now.tracer:
            self._leave()

    @dynamo.untraced
    def loss(self, loss: Callable[..., Any], logits: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Return ``loss(logits, ...)``, compiled from as early in the logits' path as is safe."""
        call, start, steps, bypassed = self._start_of(logits)
        self._leave_if_innermost()

        @dynamo.untraced
        def run(start: Tensor) -> Tensor:
            if call:
                head, hidden = call.head, call.hidden
                return self._through_head(head, hidden, loss, start, steps, *args, **kwargs)
            if steps:
                return _compiled(_through_logits)(logits, loss, start, steps, *args, **kwargs)
            return _compiled(_apply)(loss, start, *args, **kwargs)

        # Eager saves the log-softmax, so a program may edit its logits before the backward pass.
        result = saved_tensors.call_with_snapshot(run, start)
        if bypassed and result.grad_fn:
            result.grad_fn.register_prehook(functools.partial(self._notice_hooks, bypassed))
        return result

    @torch.compiler.disable
    def _notice_hooks(self, bypassed: Bypassed, _: Any) -> None:
        if bypassed.are_watched():
            self._may_bypass_logits = False
            warn_once(_BYPASSED)

    @dynamo.untraced
    def _cross_entropy(self, *args: Any, **kwargs: Any) -> Any:
        """Compile the loss, unless a checkpoint would recompute it without the tracer."""
        if self._now.contexts != dynamo.open_contexts() or not torch.is_grad_enabled():
            return F.cross_entropy(*args, **kwargs)
        return self.loss(F.cross_entropy, *args, **kwargs)

    @torch.compiler.disable
    def _start_of(
        self, logits: Tensor
    ) -> tuple[_HeadCall | None, Tensor, tuple[Step, ...], Bypassed | None]:
        tracer, call = self._now.tracer, self._now.head_call
        path = tracer.path_to(logits) if tracer else None
        if tracer is None or path is None:
            return None, logits, (), None
        if call and call.logits is path.start and call.is_repeatable():
            return call, path.values, path.steps, tracer.bypassed()
        return None, path.values if path.steps else logits, path.steps, None


class _WithValues(torch.autograd.Function):
    """Returns the values of its second argument, and passes their gradient to its first."""

    @staticmethod
    def forward(ctx: Any, computed: Tensor, values: Tensor) -> Tensor:
        return values.clone()  # Inductor makes no copy of a value that it only reads

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _through_head(
    head: nn.Linear,
    hidden: Tensor,
    loss: Any,
    start: Tensor,
    steps: tuple[Step, ...],
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    logits = _WithValues.apply(F.linear(hidden, head.weight, head.bias), start)
    return loss(replay(logits, steps), *args, **kwargs)


def _through_logits(
    logits: Tensor, loss: Any, start: Tensor, steps: tuple[Step, ...], /, *args: Any, **kwargs: Any
) -> Tensor:
    """Compute the loss so that backward saves `start`, and not the upcast logits."""
    return loss(_WithValues.apply(logits, replay(start, steps)), *args, **kwargs)


def _apply(loss: Any, logits: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    return loss(logits, *args, **kwargs)


@functools.cache
@dynamo.untraced
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, backend=CheckingLabels(compiling.plain_inductor))
