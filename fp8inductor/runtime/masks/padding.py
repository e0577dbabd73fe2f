"""Runs a block on the real tokens of a padded batch, as one row.

The block's caller sees padded shapes, with zeros at padding. A block that is given the last
block's result as it is takes the flat one instead, so gradients stay flat between blocks.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compat import dispatch, dynamo
from ..region import Call
from .inputs import Inputs, Recorder


def collected() -> dict[str, list[Any]]:
    """Return the lists to which transformers' hooks add outputs, such as router logits."""
    module = sys.modules.get("transformers.utils.output_capturing")
    return module._active_collector.get() or {} if module else {}


class RealTokens:
    def __init__(self, is_real: np.ndarray, batch: int, device: torch.device) -> None:
        self.is_real, self._shape = is_real, (batch, len(is_real) // batch)
        self._index = torch.from_numpy(np.flatnonzero(is_real)).to(device, non_blocking=True)
        self._known: dict[int, _Known] | None = {}
        """By the padded tensor's id, until the model's call ends."""

    def __len__(self) -> int:
        return len(self._index)

    def forget(self) -> None:
        """A checkpoint holds this object, so it must not hold the checkpoint's results."""
        self._known = None

    @contextlib.contextmanager
    def flatten(self, inputs: Inputs, attention: Any, call: Call) -> Iterator[None]:
        cache, recorder = inputs.cache, Recorder()

        def convert(x: Any) -> Any:
            if type(x) is tuple:
                return tuple(map(convert, x))
            if isinstance(x, Tensor) and (axis := inputs.token_axis(x)) is not None:
                return dynamo.with_dynamic_size(self._flat(x, axis), axis + 1)
            return recorder if x is cache and cache is not None else x

        call.args = convert(call.args)
        call.kwargs = {key: convert(x) for key, x in call.kwargs.items()}
        if self._known:
            self._known.pop(id(inputs.hidden), None)
        lists = [(x, len(x)) for x in collected().values()]
        yield
        for found, before in lists:
            found[before:] = map(self._padded, found[before:])
        if recorder.states:
            states = (self._padded(x.transpose(1, 2)).transpose(1, 2) for x in recorder.states)
            cache.update(*states, attention.layer_idx)
        flat, call.result = call.result, dispatch.tree_map_only(Tensor, self._padded, call.result)
        self._remember(*(dispatch.tensors_in(x)[0] for x in (call.result, flat)))

    def _flat(self, x: Tensor, axis: int) -> Tensor:
        known = self._known.get(id(x)) if self._known else None
        if known and known.state == _state(x):
            return known.flat
        # A selective checkpoint counts ops, and its recomputation cannot reuse this one.
        with contextlib.nullcontext() if x.requires_grad else dispatch.no_dispatch_modes():
            whole = x.expand(*x.shape[:axis], *self._shape, *x.shape[axis + 2 :])
            flat = whole.flatten(axis, axis + 1).index_select(axis, self._index).unsqueeze(axis)
        self._remember(x, flat)
        return flat

    def _remember(self, padded: Tensor, flat: Tensor) -> None:
        if self._known is not None and (state := _state(padded)):
            self._known[id(padded)] = _Known(padded, state, flat)

    def _padded(self, x: Tensor) -> Tensor:
        """Take ``[1, tokens, ...]`` or ``[tokens, ...]``."""
        is_batch = x.shape[:2] == (1, len(self))
        rows = x.squeeze(0) if is_batch else x
        padded = rows.new_zeros(len(self.is_real), *rows.shape[1:])
        padded.index_put_((self._index,), rows)
        return padded.unflatten(0, self._shape) if is_batch else padded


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
