"""Runs a block on other rows than its caller's: without padding, or a few more than it is given.

Sizes are rounded up with copies of real tokens, so that they repeat, as CUDA graphs and cuDNN's
plans need. The caller sees its own shapes, with zeros at padding. A block that is given the last
block's result as it is takes that block's rows instead, and so do its gradients.
"""

import abc
import contextlib
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compat import dispatch, dynamo
from ..region import Call
from .inputs import Inputs, Recorder

_TILE = 128
"""The rows of a GEMM's tile. Rounding up to it costs the GEMMs next to nothing."""


def collected() -> dict[str, list[Any]]:
    """Return the lists to which transformers' hooks add outputs, such as router logits."""
    module = sys.modules.get("transformers.utils.output_capturing")
    return module._active_collector.get() or {} if module else {}


class Rows(abc.ABC):
    _has_own_graph = True
    """If not, marking a size as dynamic would compile the callers' graph again."""

    def __init__(self) -> None:
        self._known: dict[int, _Known] | None = {}
        """By the id of the caller's tensor, until the model's call ends."""

    @abc.abstractmethod
    def _gather(self, x: Tensor, axis: int) -> Tensor:
        """`axis` is that of the batch, and the next one that of the length."""

    @abc.abstractmethod
    def _restore(self, x: Tensor) -> Tensor:
        """Take ``[batch, length, ...]``, or ``[tokens, ...]``."""

    def forget(self) -> None:
        """A checkpoint holds this object, so it must not hold the checkpoint's results."""
        self._known = None

    @contextlib.contextmanager
    def rearranged(self, inputs: Inputs, attention: Any, call: Call) -> Iterator[None]:
        cache, recorder = inputs.cache, Recorder()

        def convert(x: Any) -> Any:
            if type(x) is tuple:
                return tuple(map(convert, x))
            if isinstance(x, Tensor) and (axis := inputs.token_axis(x)) is not None:
                flat = self._flat(x, axis)
                return dynamo.with_dynamic_size(flat, axis + 1) if self._has_own_graph else flat
            return recorder if x is cache and cache is not None else x

        call.args = convert(call.args)
        call.kwargs = {key: convert(x) for key, x in call.kwargs.items()}
        if self._known:
            self._known.pop(id(inputs.hidden), None)
        lists = [(x, len(x)) for x in collected().values()]
        yield
        for found, before in lists:
            found[before:] = map(self._restore, found[before:])
        if recorder.states:
            states = (self._restore(x.transpose(1, 2)).transpose(1, 2) for x in recorder.states)
            cache.update(*states, attention.layer_idx)
        flat, call.result = call.result, dispatch.tree_map_only(Tensor, self._restore, call.result)
        self._remember(*(dispatch.tensors_in(x)[0] for x in (call.result, flat)))

    def _flat(self, x: Tensor, axis: int) -> Tensor:
        known = self._known.get(id(x)) if self._known else None
        if known and known.state == _state(x):
            return known.flat
        # A selective checkpoint counts ops, and its recomputation cannot reuse this one.
        with contextlib.nullcontext() if x.requires_grad else dispatch.no_dispatch_modes():
            flat = self._gather(x, axis)
        self._remember(x, flat)
        return flat

    def _remember(self, padded: Tensor, flat: Tensor) -> None:
        if self._known is not None and (state := _state(padded)):
            self._known[id(padded)] = _Known(padded, state, flat)


class RealTokens(Rows):
    """One row of the real tokens, and then the first of them again. Under a causal mask those keep
    their originals' values in every layer, and so change no amax.
    """

    def __init__(self, is_real: np.ndarray, batch: int, device: torch.device) -> None:
        super().__init__()
        real, self._shape = np.flatnonzero(is_real), (batch, len(is_real) // batch)
        self.count = len(real)
        self.copies = -self.count % min(_TILE, 1 << self.count.bit_length() >> 1 or 1)
        index = torch.from_numpy(np.append(real, real[: self.copies]))
        self._index = index.to(device, non_blocking=True)

    def _gather(self, x: Tensor, axis: int) -> Tensor:
        whole = x.expand(*x.shape[:axis], *self._shape, *x.shape[axis + 2 :])
        return whole.flatten(axis, axis + 1).index_select(axis, self._index).unsqueeze(axis)

    def _restore(self, x: Tensor) -> Tensor:
        is_batch = x.shape[:2] == (1, len(self._index))
        rows = x[0, : self.count] if is_batch else x[: self.count]
        padded = rows.new_zeros(math.prod(self._shape), *rows.shape[1:])
        padded.index_put_((self._index[: self.count],), rows)
        return padded.unflatten(0, self._shape) if is_batch else padded


class Lengthened(Rows):
    """Each sequence with its last token repeated, which causal attention hides from the others."""

    _has_own_graph = False

    def __init__(self, batch: int, length: int, device: torch.device) -> None:
        super().__init__()
        self._length, self.shape = length, (batch, rounded_length(batch, length))
        self._index = torch.arange(self.shape[1], device=device).clamp_(max=length - 1)

    def _gather(self, x: Tensor, axis: int) -> Tensor:
        if x.dim() == 2 and len(x) == 1:  # the graph guards on position ids being such a view
            return x[0].index_select(0, self._index)[None]
        return x.index_select(axis + 1, self._index)

    def _restore(self, x: Tensor) -> Tensor:
        if x.shape[:2] == self.shape:
            return x[:, : self._length].contiguous()
        return x.unflatten(0, self.shape)[:, : self._length].flatten(0, 1)


def rounded_length(batch: int, length: int) -> int:
    return length + -length % max(_TILE >> (batch - 1).bit_length(), 16)


class _Known(NamedTuple):
    padded: Tensor
    state: tuple[Any, ...] | None
    flat: Tensor


def _state(x: Tensor) -> tuple[Any, ...] | None:
    """Return what must stay the same for the flat form to stand in for `x`, or None if it cannot.

    A checkpoint around a block recomputes from the padded tensor, so forward must start there too.
    """
    if x.is_inference() or (x.requires_grad and dynamo.has_saved_tensor_hooks()):
        return None
    is_watched = x.retains_grad or bool(x._backward_hooks)
    return x._version, x.grad_fn, x.requires_grad, is_watched, torch.is_grad_enabled()
