"""One CUDA graph of a compiled graph, for one set of sizes and weights.

A replay reads the weights where they are. It copies all other inputs into the pool, and its results
out into new tensors. So callers, hooks and autograd get ordinary tensors, as without it. A
recording that is fixed to the addresses of the large ones copies only the rest.
"""

import itertools
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat import autograd, cuda
from ..compat.inductor import Allocating
from .safety import UnsafeError, Watch
from .scratch import MAX_COPIES, Scratch

WORD = 16
"""Copies move so many bytes at a time, between addresses that are multiples of it."""
_SOURCE, _DESTINATION = 0, 1

_LARGE_BYTES = 1 << 20
"""torch's allocator keeps smaller blocks apart, and a loss that is logged shifts them."""

Place = tuple[int, ...]
"""The arguments of `autograd.accumulation_target`."""


def span(x: Tensor) -> int:
    """Return the bytes from a tensor's first element to the end of its last."""
    return x.itemsize * _extent(x.shape, x.stride())


def _extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    steps = zip(shape, strides, strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if all(shape) else 0


def _words(nbytes: int) -> int:
    return -(-nbytes // WORD)


def can_accumulate_into(grad: Tensor) -> bool:
    """Copying it back must not touch its neighbours, as in a bucket of DDP's."""
    return grad.is_contiguous() and not (grad.data_ptr() % WORD or grad.nbytes % WORD)


class _Alias(NamedTuple):
    value: int
    layout: tuple[torch.dtype, Sequence[int], Sequence[int], int]


class _Same(NamedTuple):
    value: int


class _Added(NamedTuple):
    """A gradient that has been added to this ``.grad``."""

    value: int


class _Repeat(NamedTuple):
    """Autograd takes a gradient over unless it is the very tensor that another weight gets."""

    output: int


class _Given:
    """An input, which the function may free for its own use."""

    def __init__(self, x: Tensor) -> None:
        self.tensor, self.storage = weakref.ref(x), weakref.ref(x.untyped_storage())
        self.address, self.span = x.data_ptr(), span(x)


class _Fixed(NamedTuple):
    values: Mapping[int, Tensor]
    made: Mapping[int, int]


class Recording:
    """A replay's values are the arguments, each place's ``.grad`` or None, and the new tensors."""

    def __init__(
        self,
        scratch: Scratch,
        function: Allocating,
        args: Sequence[Any],
        weights: Collection[int],
        fixed: _Fixed | None = None,
    ) -> None:
        """Capture, which runs nothing. `weights` are positions among the arguments."""
        self._scratch, self._num_args = scratch, len(args)
        self._function, self._weights = function, weights
        self._empty = cuda.allocator(scratch.device)
        self.places: list[Place] = []
        self.large: dict[int, int] = {}
        """The bytes of the large values that are copied, by their positions."""
        self._rows: list[list[int]] = []
        self._cells: list[int] = []
        self._positions: list[int] = []
        """The value whose address goes into each of these cells of the table."""
        self._new: list[tuple[tuple[int], tuple[int], torch.dtype]] = []
        self._made: dict[int, int] = {}
        """The value that each of the function's allocations becomes, by their order."""
        self._fixed = fixed or _Fixed({}, {})
        self._allocations: list[int] = []
        self._added: dict[int, tuple[Tensor, int]] = {}
        self._generators = [x for x in args if isinstance(x, torch.Generator)]
        in_place = {*weights, *self._fixed.values}
        with scratch.capturing(self._generators) as self._graph:
            inputs = [
                self._stand_in(x, at) if self._is_on_device(x) and at not in in_place else x
                for at, x in enumerate(args)
            ]
            scratch.copy(range(len(self._rows)))
            given = {at: _Given(x) for at, x in enumerate(inputs) if isinstance(x, Tensor)}
            with Watch(self._weight_gradient), cuda.allocating_with(self._allocate):
                outputs = function(self._allocate)(inputs)
            first, storages = len(self._rows), dict[int, int]()
            self._outputs = [self._find(outputs, at, given, storages) for at in range(len(outputs))]
            scratch.copy(range(first, len(self._rows)))
        self._table = torch.tensor(self._rows, dtype=torch.int64, device="cpu").view(-1, 3)
        self._flat_table = self._table.numpy().reshape(-1)
        self._added, self._fixed = {}, _Fixed({}, {})

    def values(self, args: Sequence[Any], grads: Sequence[Tensor | None]) -> list[Any]:
        return [*args, *grads, *itertools.starmap(self._empty, self._new)]

    def fixed_to(self, values: Sequence[Any]) -> "Recording":
        """Capture again, for these addresses of the `large` values alone."""
        fixed = _Fixed({at: values[at] for at in self.large}, self._made)
        args = values[: self._num_args]
        other = Recording(self._scratch, self._function, args, self._weights, fixed)
        if (other.places, other._new) != (self.places, self._new):
            raise UnsafeError("two captures of one call differ")
        return other

    def replay(self, values: Sequence[Any]) -> list[Any]:
        scratch = self._scratch
        with scratch.lock:
            self._flat_table[self._cells] = [values[at].data_ptr() for at in self._positions]
            scratch.upload(self._table)
            self._graph.replay()
        outputs: list[Any] = []
        for x in self._outputs:
            kind = type(x)
            if kind is _Alias:
                x = cuda.alias(values[x.value], *x.layout)
            elif kind is _Same:
                x = values[x.value]
            elif kind is _Added:
                x = autograd.Zeros(values[x.value])
            elif kind is _Repeat:
                x = outputs[x.output]
            outputs.append(x)
        return outputs

    def _allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Have the function write a fixed result where it belongs."""
        home = self._fixed.values.get(self._fixed.made.get(len(self._allocations), -1))
        if home is not None and home.dtype == dtype and _extent(shape, strides) <= home.numel():
            x = cuda.alias(home, dtype, shape, strides, 0)
        else:
            x = self._empty(shape, strides, dtype)
        self._allocations.append(x.data_ptr())
        return x

    def _is_on_device(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.device == self._scratch.device

    def _add_copy(self, value: int, role: int, in_pool: int, nbytes: int) -> range:
        if len(self._rows) == MAX_COPIES:
            raise UnsafeError(f"it has over {MAX_COPIES} inputs and results")
        self._cells.append(3 * len(self._rows) + role)
        self._positions.append(value)
        if nbytes > _LARGE_BYTES:
            self.large[value] = nbytes
        self._rows.append([in_pool, in_pool, _words(nbytes)])
        return range(len(self._rows) - 1, len(self._rows))

    def _stand_in(self, x: Tensor, value: int) -> Tensor:
        memory = self._empty((max(_words(span(x)), 1) * WORD // x.itemsize,), (1,), x.dtype)
        self._add_copy(value, _SOURCE, memory.data_ptr(), span(x))
        return cuda.alias(memory, x.dtype, x.shape, x.stride(), 0)

    def _weight_gradient(self, op: Any, place: Sequence[int], *args: Any) -> Tensor:
        """Accumulate into a copy of ``.grad``, whose address changes from step to step."""
        value, grad = self._num_args + len(self.places), autograd.accumulation_target(*place)
        self.places.append(tuple(place))
        if grad is None:
            return op(place, *args)
        if not can_accumulate_into(grad):
            raise UnsafeError("a weight's .grad is not contiguous and aligned")
        if value in self._fixed.values:
            result = op(place, *args)
        else:
            copy = self._stand_in(grad, value)
            self._scratch.copy(range(len(self._rows) - 1, len(self._rows)))
            with autograd.accumulating_into(copy):
                result = op(place, *args)
            self._scratch.copy(self._add_copy(value, _DESTINATION, copy.data_ptr(), grad.nbytes))
        self._added[id(result)] = result, value
        return result

    def _find(
        self,
        outputs: Sequence[Any],
        index: int,
        inputs: dict[int, _Given],
        storages: dict[int, int],
    ) -> Any:
        """Return how a replay makes this output. `storages` maps addresses to their new tensors."""
        x = outputs[index]
        if not isinstance(x, Tensor):
            return x
        if isinstance(x, autograd.Zeros):
            return _Added(self._added[id(x)][1])
        for at, given in inputs.items():
            if given.tensor() is x:
                return _Same(at)
        for at, earlier in enumerate(outputs[:index]):
            if earlier is x:
                return _Repeat(at)
        if not self._is_on_device(x):
            raise UnsafeError("it returns a tensor on another device")
        storage, layout = x.untyped_storage(), (x.dtype, x.shape, x.stride())
        for at, given in inputs.items():
            offset = x.data_ptr() - given.address
            if given.storage() is storage and x.numel() and 0 <= offset <= given.span - span(x):
                return _Alias(at, (*layout, offset))
        address = storage.data_ptr()
        if address not in storages or not x.numel():
            storages[address] = self._add_result(address, storage.nbytes(), x.dtype)
        return _Alias(storages[address], (*layout, int(x.storage_offset()) * x.itemsize))

    def _add_result(self, address: int, nbytes: int, dtype: torch.dtype) -> int:
        value = self._num_args + len(self.places) + len(self._new)
        self._new.append(((_words(nbytes) * WORD // dtype.itemsize,), (1,), dtype))
        homes = {x.data_ptr(): at for at, x in self._fixed.values.items() if at >= self._num_args}
        if homes.get(address, value) != value:
            raise UnsafeError("two captures of one call differ")
        if address not in homes:
            self._add_copy(value, _DESTINATION, address, nbytes)
        if makers := [at for at, x in enumerate(self._allocations) if x == address]:
            self._made[makers[-1]] = value
        return value
