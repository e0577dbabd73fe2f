"""Reduces a graph's arguments to a key, which holds all that a replay takes for granted."""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .recording import WORD
from .safety import UnsafeError

_MAX_HOST_ELEMENTS = 1024


class Signature:
    """Each argument's type and device are fixed, by the graph's guards."""

    def __init__(self, args: Sequence[Any], device: torch.device, weights: Collection[int]) -> None:
        """`weights` are the positions of the arguments that every replay uses in place."""
        tensors = {at: x for at, x in enumerate(args) if isinstance(x, Tensor)}
        self._on_host = [at for at, x in tensors.items() if x.device != device]
        for at in self._on_host:
            if not tensors[at].is_cpu or at in weights:
                raise UnsafeError(f"it has an input on {tensors[at].device}")
        self.weights = frozenset(weights)
        self.copied = [at for at in tensors if at not in (*weights, *self._on_host)]
        self._on_device = [*weights, *self.copied]
        self._generators = [at for at, x in enumerate(args) if isinstance(x, torch.Generator)]
        self._scalars = [at for at in range(len(args)) if at not in (*tensors, *self._generators)]

    def key(self, args: Sequence[Any]) -> Hashable:
        """Return None if these arguments allow no replay."""
        tensors = [args[at] for at in self._on_device]
        addresses = [*map(Tensor.data_ptr, tensors)]
        if math.gcd(*addresses) % WORD:
            return None
        if any(args[at].numel() > _MAX_HOST_ELEMENTS for at in self._on_host):
            raise UnsafeError("it has a large input on the host")
        return (
            *addresses[: len(self.weights)],
            *map(Tensor.size, tensors),
            *map(Tensor.stride, tensors),
            *[args[at] for at in self._scalars],
            *[id(args[at]) for at in self._generators],
            *[repr(args[at].tolist()) for at in self._on_host],
        )
