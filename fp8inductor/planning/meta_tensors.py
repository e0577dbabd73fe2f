"""Runs a dynamo node on meta or fake tensors, and tracks which inputs each value comes from."""

from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ..compat import symbolic
from ..compat.dispatch import TorchDispatchMode, tensors_in
from ..ops import GEMMS

_Key = TypeVar("_Key")


def meta_like(value: Any, *, fake: bool = False) -> Any:
    """Return a meta tensor or scalar like `value`, with concrete sizes that add no guards.

    All tensors but masks become fp32, because autocast does not reconcile dtypes on meta. With
    `fake`, for use under a fake mode, a tensor keeps its device and dtype instead.
    """
    if isinstance(value, Tensor):
        shape, strides = ([*map(symbolic.hint, sizes)] for sizes in (value.shape, value.stride()))
        dtype = value.dtype if fake or value.dtype == torch.bool else torch.float32
        device = value.device if fake else "meta"
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if isinstance(value, torch.SymInt):
        return symbolic.hint(value)
    return 0.5 if isinstance(value, torch.SymFloat) else value


class SourceTracker(TorchDispatchMode, Generic[_Key]):
    """Decomposes composite ops down to their GEMMs, and calls `on_op` for each op that runs."""

    def __init__(self, inputs: Iterable[tuple[_Key, Any]]) -> None:
        super().__init__()
        self._sources = {x: frozenset([key]) for key, x in inputs if isinstance(x, Tensor)}

    def on_op(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        raise NotImplementedError

    def sources(self, x: Tensor) -> frozenset[_Key]:
        """Return the keys of the inputs that `x` derives from."""
        return self._sources.get(x, frozenset())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # a query of a fake tensor, such as for its device
            return func(*args, **kwargs)
        if torch.Tag.core not in func.tags and func.overloadpacket not in GEMMS:
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        self.on_op(func, args, kwargs, result)
        sources = frozenset[_Key]().union(*map(self.sources, tensors_in((args, kwargs))))
        self._sources.update(dict.fromkeys(tensors_in(result), sources))
        return result
