"""Tells a block's arguments apart: its hidden states, its mask, its KV cache and the rest."""

import inspect
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat import dynamo
from ...compat.dispatch import tensors_in

SCALARS = (bool, int, float, str, type(None))
NO_MASK = torch.empty(0, device="cpu")


def is_cache(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def is_plain_cache(x: Any) -> bool:
    """A `Recorder` can stand in for no other kind."""
    return x is None or type(x) is sys.modules["transformers.cache_utils"].DynamicCache


class Recorder:
    """Stands in for an empty KV cache, and keeps what the block puts into it."""

    def __init__(self) -> None:
        self.states: tuple[Tensor, ...] = ()
        self.layer_idx = -1

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if not torch.compiler.is_dynamo_compiling():  # each block would get a graph of its own
            self.layer_idx = layer_idx
        self.states = (*self.states, key_states, value_states)
        return key_states, value_states


def _hidden(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    x = args[0] if args else kwargs.get("hidden_states")
    return x if type(x) is Tensor and x.dim() == 3 and not x.is_nested else None


def _token_axis(x: Tensor, hidden: Tensor) -> int | None:
    """Return the first of a tensor's two axes of batch and length. Multimodal rotary embeddings
    have an axis ahead of those.
    """
    shapes = hidden.shape[:2], (1, hidden.shape[1])
    return next((axis for axis in (0, 1) if x.shape[axis : axis + 2] in shapes), None)


def mark_length_dynamic(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (hidden := _hidden(args, kwargs)) is not None:
        for x in tensors_in([*args, *kwargs.values()]):
            if type(x) is Tensor and (axis := _token_axis(x, hidden)) is not None:
                dynamo.with_dynamic_size(x, axis + 1)


def view_of(mask: Tensor) -> tuple[Any, ...]:
    """Return what changes if a mask is edited, or if another view of its storage is taken."""
    version = None if mask.is_inference() else mask._version
    return mask.shape, mask.stride(), mask.storage_offset(), version


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    hidden: Tensor
    """``[batch, length, width]``"""
    mask: Tensor
    """``[batch or 1, 1, length, length]``"""

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Inputs | None":
        """Return None unless the call has one dense mask over its own tokens."""
        if (hidden := _hidden(args, kwargs)) is None:
            return None
        batch, length, _ = hidden.shape
        shapes = (batch, 1, length, length), (1, 1, length, length)
        values = (*args, *kwargs.values())
        masks = [x for x in values if type(x) is Tensor and x.dim() == 4 and x.shape in shapes]
        return cls(args, kwargs, hidden, masks[0]) if len(masks) == 1 and batch * length else None

    @classmethod
    def unmasked(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Inputs | None":
        """The `mask` of the result is none of the arguments."""
        hidden = _hidden(args, kwargs)
        return None if hidden is None or not hidden.numel() else cls(args, kwargs, hidden, NO_MASK)

    @property
    def values(self) -> tuple[Any, ...]:
        return *self.args, *self.kwargs.values()

    @property
    def cache(self) -> Any:
        return next(filter(is_cache, self.values), None)

    def other_masks(self) -> list[Tensor]:
        """Return the masks of the model's other kinds of layer, such as those with a window.

        transformers keeps them all in a dict, in the `forward` that calls the blocks, and has no
        hook that shows it. A mask that is not found there only costs another wait.
        """
        frame, mask = inspect.currentframe(), self.mask
        while frame and not (
            frame.f_code.co_name == "forward" and "self" in frame.f_code.co_varnames
        ):
            frame = frame.f_back  # a reentrant checkpoint has a static `forward`
        for found in frame.f_locals.values() if frame else ():
            if type(found) is dict and any(x is mask for x in found.values()):
                others = (x for x in found.values() if type(x) is Tensor and x is not mask)
                tensors = dict.fromkeys(others)  # in order, as they are part of a key
                kind = mask.shape, mask.dtype, mask.device, False
                return [x for x in tensors if (x.shape, x.dtype, x.device, x.requires_grad) == kind]
        return []

    def token_axis(self, x: Tensor) -> int | None:
        return _token_axis(x, self.hidden)

    def structure(self, x: Any = ...) -> Any:
        """Return what a probe's result depends on."""
        if x is ...:
            return *self.kwargs, *map(self.structure, self.values)
        if isinstance(x, Tensor):
            return x.dim(), x is self.mask or self.token_axis(x)
        if type(x) is tuple:
            return tuple(map(self.structure, x))
        return x if isinstance(x, bool) else type(x)
