"""Compiles the loss of a transformers model, which `prepare` would otherwise leave to eager.

Eager writes the logits again in fp32, then their log-softmax, and the gradients of both. Compiled,
the loss reads the logits as the head wrote them. The model still returns those.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..compat import dynamo, inductor

_OVERRIDE = "_loss_function"
"""Where a model looks for its loss first."""
_TOKEN_LOSSES = ("ForCausalLMLoss", "ForMaskedLMLoss")
_ARGUMENTS = {
    "logits",
    "labels",
    "vocab_size",
    "num_items_in_batch",
    "ignore_index",
    "shift_labels",
}
"""A model hands on all its keyword arguments. These losses ignore the rest; dynamo would not."""


def with_compiled_losses(model: nn.Module, call: Callable[..., Any]) -> Callable[..., Any]:
    """`call`, during which the stock losses within `model` are compiled. A user's own is not."""
    owners = [x for x in model.modules() if hasattr(type(x), "loss_function")]
    owners = [x for x in owners if getattr(x, "loss_type", None)]

    @dynamo.untraced
    def run(*args: Any, **kwargs: Any) -> Any:
        stock = [x for x in owners if _OVERRIDE not in vars(x) and _is_stock(x.loss_function)]
        for owner in stock:
            vars(owner)[_OVERRIDE] = _compiled(owner.loss_function)
        try:
            return call(*args, **kwargs)
        finally:
            for owner in stock:
                vars(owner).pop(_OVERRIDE, None)

    return run if owners else call


def _is_stock(loss: Any) -> bool:
    module = sys.modules.get("transformers.loss.loss_utils")
    return any(loss is getattr(module, name, None) for name in _TOKEN_LOSSES)


@functools.cache
def _compiled(loss: Any) -> Callable[..., Any]:
    compiled = torch.compile(loss, backend=_plain_inductor)

    @dynamo.untraced
    def run(*args: Any, **kwargs: Any) -> Any:
        logits = args[0] if args else kwargs.get("logits")
        if type(logits) is not Tensor:  # such as the DTensor of ``loss_parallel``
            return loss(*args, **kwargs)
        return compiled(*args, **{key: kwargs[key] for key in kwargs if key in _ARGUMENTS})

    return run


def _plain_inductor(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """Without the user's options: CUDA graphs would copy the logits into a buffer of their own."""
    return inductor.run(module, inputs, {})
