"""Warns of an included linear that a training step never calls.

A linear outside the blocks is compiled where it is called. A fused or chunked loss never calls the
head: it reads the weight and multiplies by it, in code that `prepare` has not compiled.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import backend
from ..compat import dynamo
from ..compat.dispatch import tensors_in
from ..core.diagnostics import fp8_did_not_run

_UNCALLED = (
    "{name} is included or is a head that `head` asks for, but the step never called it, so a "
    "loss that reads its weight runs in high precision. "
    "Compile that loss with backend='fp8', or name {name} in `exclude`"
)


@dataclasses.dataclass
class UncalledLinears:
    """A linear is watched until it first runs in training, so later steps pay nothing."""

    names: dict[nn.Module, str]
    only_head: nn.Module | None
    """The model's head, if it has just one. Every loss needs it, whereas other linears may idle."""
    strict: bool
    _runs: int = 0
    _head_has_run: bool = False

    def watching_region(self, region: nn.Module, call: Callable[..., Any]) -> Callable[..., Any]:
        @dynamo.untraced
        def run(*args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            if self.names:
                self._after_region(region, result)
            return result

        return run if self.names else call

    def watching_model(self, call: Callable[..., Any]) -> Callable[..., Any]:
        @dynamo.untraced
        def run(*args: Any, **kwargs: Any) -> Any:
            self._head_has_run = False
            result = call(*args, **kwargs)
            if self.only_head in self.names and not self._head_has_run:
                self._after_model(result)
            return result

        return run if self.names else call

    @torch.compiler.disable
    def _after_region(self, region: nn.Module, result: Any) -> None:
        self._runs = backend.runs.count
        self._head_has_run |= region is self.only_head
        if torch.is_grad_enabled():
            self.names.pop(region, None)
        for x in tensors_in(result) if self.names else ():
            if x.grad_fn is not None:  # the loss has been computed by the time that this runs
                x.register_hook(lambda _: self._check())

    @torch.compiler.disable
    def _after_model(self, result: Any) -> None:
        """If the model returns hidden states, its caller may yet pass them to the head."""
        width, tensors = getattr(self.only_head, "in_features", None), tensors_in(result)
        has_loss = any(x.dim() == 0 and x.is_floating_point() for x in tensors)
        if has_loss and not any(x.shape[-1:] == (width,) for x in tensors):
            self._check()

    def _check(self) -> None:
        if backend.runs.count != self._runs:  # the caller has compiled the loss with this backend
            self.names.clear()
        for linear, name in self.names.items():
            if linear is self.only_head or any(p.grad is not None for p in linear.parameters()):
                fp8_did_not_run(_UNCALLED.format(name=name), strict=self.strict)
