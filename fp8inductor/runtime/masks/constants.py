"""Spares the host its waits for what a model computes from its input's shape alone.

Without an ``attention_mask``, transformers makes position ids with ``arange``, and then waits for
the GPU to learn whether they are packed. A sliding window's mask is made from ``arange`` too. After
a wait the host has no lead, so the GPU idles until the first blocks are launched.

Each such tensor is named by the expression that made it. Equal names have equal values, so what has
been read once need not be read again.
"""

import hashlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...compat import dispatch, dynamo

_Value = TypeVar("_Value")

_METHODS = "add sub eq ne lt le gt ge __eq__ __rsub__ __and__ __or__ __invert__ __floordiv__"
_METHODS += " __getitem__ unsqueeze expand to cumsum all any new_ones new_zeros __bool__"
_PURE = {getattr(Tensor, x) for x in _METHODS.split()}
_PURE |= {torch.arange, torch.full, torch.zeros, torch.ones, torch.diff, torch.where}
_READS_NO_VALUES = {getattr(Tensor, x).__get__ for x in ("shape", "ndim", "dtype", "device")}
_READS_NO_VALUES |= {Tensor.size, Tensor.dim}
_LITERALS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device)


class Memo:
    """What has been read from the GPU, by name. It starts over when it is full."""

    def __init__(self, size: int) -> None:
        self._size, self._values = size, dict[Hashable, Any]()

    def get(self, name: Hashable, read: Callable[[], _Value]) -> _Value:
        if (value := self._values.get(name, self)) is self:
            if len(self._values) >= self._size:
                self._values.clear()
            value = self._values[name] = read()
        return value


class _Entry(NamedTuple):
    tensor: weakref.ref[Tensor]
    storage: int
    version: int
    name: Hashable


class _UnnamedError(Exception):
    pass


class Constants(TorchFunctionMode):
    """Names tensors during one call of a model, from its embedding to its first compiled module."""

    def __init__(self, truths: Memo, readings: Memo) -> None:
        super().__init__()
        self._truths, self._readings, self._entries = truths, readings, dict[int, _Entry]()
        self._contexts: Any = dynamo.open_contexts()
        self._is_on = False

    def start(self) -> None:
        """Not inside a mode that the model has entered, whose exit would remove this one."""
        is_usual = not (torch.is_inference_mode_enabled() or dispatch.has_dispatch_modes())
        if is_usual and self._contexts == dynamo.open_contexts():
            self._is_on, self._contexts = True, None
            self.__enter__()

    def stop(self) -> None:
        if self._is_on:
            dispatch.remove_function_mode(self)
        self._is_on, self._contexts = False, None

    def recall(self, key: list[Any], read: Callable[[], _Value]) -> _Value:
        """Return ``read()``, or what it returned before, if all tensors in `key` are constants."""
        return self._readings.get(name, read) if (name := self._name_of(key)) else read()

    def _name_of(self, x: Any) -> Hashable:
        """Return None if `x` holds a tensor that may depend on data."""
        try:
            return self._name(x)
        except _UnnamedError:
            return None

    def _name(self, x: Any) -> Hashable:
        if type(x) in _LITERALS:
            return repr(x)
        if type(x) in (tuple, list, torch.Size):
            return type(x), *map(self._name, x)
        if type(x) is slice:
            return slice, self._name((x.start, x.stop, x.step))
        entry = self._entries.get(id(x))
        if entry is None or entry.tensor() is not x or entry.version != dispatch.version_of(x):
            raise _UnnamedError
        return entry.name

    @dynamo.untraced
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or func in _READS_NO_VALUES:
            return func(*args, **kwargs)
        return self._run(func, args, kwargs)

    @torch.compiler.disable
    def _run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_zero = func is torch.tensor and len(args) == 1 and type(args[0]) is float and not args[0]
        if is_zero and kwargs.keys() == {"device", "dtype"}:  # its copy waits for the GPU
            func, args = torch.full, ((), *args)
        if func not in _PURE or "out" in kwargs:
            self._forget(dispatch.tensors_in([*args, *kwargs.values()]))
            return func(*args, **kwargs)
        name = self._name_of((args, *kwargs.items()))
        if name and func is Tensor.__bool__:
            return self._truths.get(name, lambda: func(*args))
        result = func(*args, **kwargs)
        if name and type(result) is Tensor and not result.is_inference():
            state = dispatch.storage_of(result), dispatch.version_of(result)
            text = repr((func, name, result.dtype, result.device))
            name = hashlib.blake2b(text.encode()).digest()  # or names could double at each op
            self._entries[id(result)] = _Entry(weakref.ref(result), *state, name)
        return result

    def _forget(self, tensors: Sequence[Tensor]) -> None:
        """Any other function may write past the version counter, or hand out the address."""
        used = set(map(dispatch.storage_of, tensors))
        self._entries = {at: x for at, x in self._entries.items() if x.storage not in used}
