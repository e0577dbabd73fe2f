"""Compiles the loss of a transformers model, which `prepare` would otherwise leave to eager.

Eager writes the logits again in fp32, then their log-softmax, and the gradients of both. Compiled,
the loss reads the logits as the head wrote them. The model still returns those.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from ...compat import dynamo
from ..lazy_logits import LazyLogits
from ..region import Call

_OVERRIDE = "_loss_function"
"""Where a model looks for its loss first."""
_TOKEN_LOSSES = ("ForCausalLMLoss", "ForMaskedLMLoss")
_ARGUMENTS = {"labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels"}
"""A model hands on all its keyword arguments. These losses ignore the rest; dynamo would not."""


def owners(model: nn.Module) -> list[nn.Module]:
    """Return the transformers models within `model` that compute a loss."""
    found = [x for x in model.modules() if hasattr(type(x), "loss_function")]
    return [x for x in found if getattr(x, "loss_type", None)]


@contextlib.contextmanager
def override(models: list[nn.Module], compiled: Callable[..., Any], _: Call) -> Iterator[None]:
    """Send their stock losses through ``compiled(loss, logits, ...)``. A user's own is left."""
    stock = [x for x in models if _OVERRIDE not in vars(x) and _is_stock(x.loss_function)]
    try:
        for model in stock:
            vars(model)[_OVERRIDE] = functools.partial(_run, model.loss_function, compiled)
        yield
    finally:
        for model in stock:
            vars(model).pop(_OVERRIDE, None)


def _is_stock(loss: Any) -> bool:
    module = sys.modules.get("transformers.loss.loss_utils")
    return any(loss is getattr(module, name, None) for name in _TOKEN_LOSSES)


@dynamo.untraced
def _run(loss: Any, compiled: Callable[..., Any], /, logits: Any, *args: Any, **kwargs: Any) -> Any:
    if type(logits) not in (Tensor, LazyLogits):  # such as the DTensor of ``loss_parallel``
        return loss(logits, *args, **kwargs)
    kwargs = {key: kwargs[key] for key in kwargs if key in _ARGUMENTS}
    return compiled(loss, logits, *args, **kwargs)
