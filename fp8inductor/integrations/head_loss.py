"""Puts a head's backward pass in one graph with its loss's, where `prepare` compiles them apart.

The softmax's gradient is then computed inside its cast, and never written in high precision. The
model calls its head as ever. The loss takes the values of those logits, but differentiates through
the head a second time, and the compiler drops that second forward GEMM because nothing reads it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..compat import dynamo

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]


class _Call(NamedTuple):
    head: nn.Module
    hidden: Tensor
    logits: Tensor
    versions: tuple[int, int]


class HeadLoss:
    """Remembers a head's latest call, until the model's own call ends."""

    def __init__(self, compile: Compile) -> None:
        self._latest: _Call | None = None
        self._compiled = compile(_through_head)

    def watching(self, head: nn.Module, call: Callable[..., Any]) -> Callable[..., Any]:
        @dynamo.untraced
        def run(*args: Any, **kwargs: Any) -> Any:
            logits = call(*args, **kwargs)
            self._remember(head, args, logits)
            return logits

        return run

    @torch.compiler.disable
    def _remember(self, head: nn.Module, args: tuple[Any, ...], logits: Any) -> None:
        is_plain = type(head) is nn.Linear and not dynamo.has_hooks(head) and len(args) == 1
        if is_plain and type(logits) is Tensor and logits.requires_grad:
            self._latest = _Call(head, args[0], logits, (args[0]._version, logits._version))

    def forget(self) -> None:
        self._latest = None

    @dynamo.untraced
    def loss(self, loss: Callable[..., Any], logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        """None unless these logits are exactly what a head has just returned."""
        call = self._latest
        if call is None or call.logits is not logits:
            return None
        is_watched = logits.retains_grad or logits._backward_hooks
        if is_watched or call.versions != (call.hidden._version, logits._version):
            return None
        return self._compiled(loss, call.head, call.hidden, logits.detach(), *args, **kwargs)


class _WithValues(torch.autograd.Function):
    """The values of its second argument, whose gradient goes to its first."""

    @staticmethod
    def forward(ctx: Any, computed: Tensor, values: Tensor) -> Tensor:
        return values.clone()  # Inductor makes no copy of a value that it only reads

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _through_head(
    loss: Any, head: nn.Linear, hidden: Tensor, logits: Tensor, /, *args: Any, **kwargs: Any
) -> Tensor:
    return loss(
        _WithValues.apply(F.linear(hidden, head.weight, head.bias), logits), *args, **kwargs
    )
