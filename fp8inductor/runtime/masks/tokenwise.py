"""Watches a block run on meta tensors, for any op that lets one token affect another.

The number of tokens is a large prime, so a tensor's sizes show which axis holds them. An op that is
not known to keep tokens apart counts as mixing them.
"""

import gc
import weakref
from typing import Any

import torch
from torch import Tensor

from ...compat import schemas
from ...compat.dispatch import TorchDispatchMode, tensors_in

PRIMES = (1009, 1013)

_FILLS = {"empty", "zeros", "ones", "full", "rand", "randn", "expand"}
_FILLS |= {"new_empty", "new_zeros", "new_ones", "new_full"}
_ROW_BY_ROW = {
    *("view", "_unsafe_view", "t", "transpose", "permute", "unsqueeze", "squeeze", "alias"),
    *("detach", "_to_copy", "copy", "repeat", "stack", "view_as_complex", "view_as_real"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    *("fill", "zero", "masked_fill", "bernoulli", "uniform", "native_dropout", "polar"),
    *("mm", "addmm", "bmm", "baddbmm", "native_layer_norm", "_fused_rms_norm"),
}
"""Each is harmless as long as its results have one axis of tokens."""
_LOOKUPS = {"embedding", "index", "index_select"}


class Tokenwise(TorchDispatchMode):
    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens = tokens
        self.mixing = ""
        """The first op that may mix tokens, or take their positions from a shape."""
        self.scalars: list[Any] = []
        """The constants of pointwise ops, which must not depend on the number of tokens."""
        self._results: list[weakref.ref[Tensor]] = []

    def has_survivors(self) -> bool:
        """Return whether anything still holds a result by token."""
        if any(x() is not None for x in self._results):
            gc.collect()
        return any(x() is not None for x in self._results)

    def axes(self, x: Tensor) -> list[int]:
        return [axis for axis, size in enumerate(x.shape) if size and size % self._tokens == 0]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._results += [weakref.ref(x) for x in tensors_in(result) if self.axes(x)]
        name = func.overloadpacket.__name__.removesuffix("_")
        if not self.mixing and not self._is_harmless(func, name, args, kwargs or {}, result):
            self.mixing = name
        if _is_pointwise(func, name):
            self.scalars += [x for x in args if isinstance(x, int | float)]
        return result

    def _is_harmless(self, func: Any, name: str, args: Any, kwargs: Any, result: Any) -> bool:
        inputs = tensors_in([*args, *kwargs.values()])
        counts = {len(self.axes(x)) for x in tensors_in(result)}
        if name in _FILLS:
            return counts <= {0, 1}
        if not any(map(self.axes, inputs)):
            return counts <= {0}
        if counts != {1}:
            return False
        if name in _ROW_BY_ROW or _is_pointwise(func, name):
            return True
        if name in _LOOKUPS and not self.axes(inputs[0]):
            return True
        if name == "slice" and result.shape == inputs[0].shape:
            return True
        defaults = schemas.parameters(func)
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        dims = given.get("dim", given.get("dims"))
        dims = [dims] if isinstance(dims, int) else dims
        return bool(dims) and not any(
            dim % x.dim() in self.axes(x) for x in inputs if x.dim() for dim in dims
        )


def _is_pointwise(func: Any, name: str) -> bool:
    """Some in-place ops lack the tag that their out-of-place form has."""
    packet = getattr(torch.ops.aten, name, func.overloadpacket)
    return any(torch.Tag.pointwise in getattr(packet, x).tags for x in packet.overloads())
