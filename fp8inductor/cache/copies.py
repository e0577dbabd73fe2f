"""Caches the FP8 copies of weights until one of them changes, as far as memory allows.

A copy is keyed by the cast and by its weights' addresses, so forward, recomputation, evaluation and
the graphs of other batch sizes all share it.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.diagnostics import warn_once
from . import memory, store

_FIRST_CALL_SHARE = 1 / 32
"""The share of the limit during a weight's first call, when the job's peak is still unknown."""

_NO_ROOM = (
    "cache_weights has no memory for every FP8 copy. It keeps those that fit, and casts the other "
    "weights on each call"
)
_CAPTURED = (
    "a CUDA graph that you capture reads the FP8 copies of cache_weights, and its replay cannot "
    "see a weight change. After one, call the model once outside the graph"
)


@dataclass(eq=False)
class Cast:
    """One use of FP8 copies, in one compiled graph."""

    key: str
    """Equal for casts that compute the same."""
    compute: Callable[[list[Tensor]], Sequence[Tensor]]
    nbytes: int
    in_cuda_graph: Callable[[], bool]
    is_inference: bool
    _scratch: Sequence[Tensor] = ()

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        key = (self.key, *[x.data_ptr() for x in inputs])
        owner, device = store.by_address.get(inputs[0].data_ptr()), inputs[0].device
        copies = owner.store.copies if owner else {}
        copy = copies.get(key)
        if memory.is_capturing(device):
            if not (self.is_inference and copy and copy.is_current):
                return self.compute(inputs)  # so that the replay casts too
            warn_once(_CAPTURED)
            copy.is_fixed = copy.is_pinned = True
            return copy.tensors
        if copy is None or not copy.is_current:
            with _lock:
                copy = copies.get(key) or self._admit(key, inputs)
                if copy is None:
                    return self._uncached(inputs)
                copy.tensors = _copy_into(copy.tensors, self.compute(inputs))
                copy.is_current = True
                for weight in copy.sources:
                    weight.mark_used()
        copy.is_fixed |= self.in_cuda_graph()
        return copy.tensors

    def _admit(self, key: Hashable, inputs: list[Tensor]) -> "_Copy | None":
        sources = [store.by_address.get(x.data_ptr()) for x in inputs]
        known = [weight for weight in sources if weight]
        if len(known) < len(sources):  # offloading, for one, hands backward another tensor
            return None
        budget = memory.of(inputs[0].device)
        is_first = any(weight.calls < 2 for weight in known)
        if budget.held + self.nbytes > budget.limit() * (_FIRST_CALL_SHARE if is_first else 1):
            if budget.is_settled and not is_first:
                warn_once(_NO_ROOM)
            return None
        return _Copy(key, known, budget, self.nbytes)

    def _uncached(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Under CUDA graphs all blocks share one buffer, or each call would record a new graph."""
        if not self.in_cuda_graph():
            return self.compute(inputs)
        self._scratch = _copy_into(self._scratch, self.compute(inputs))
        return self._scratch


def _copy_into(old: Sequence[Tensor], new: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the values of `new`, at the addresses of `old` if there is one."""
    with torch.inference_mode():  # which `old` may be from
        for target, source in zip(old, new, strict=False):
            target.copy_(source)
    return old or new


class _Copy:
    def __init__(
        self, key: Hashable, sources: list[store.Weight], budget: memory.Budget, nbytes: int
    ) -> None:
        self.key, self.sources, self.budget, self.nbytes = key, sources, budget, nbytes
        self.tensors: Sequence[Tensor] = ()
        self.is_current = False
        self.is_fixed = False
        """A CUDA graph has its addresses, so it is written again where it is."""
        self.is_pinned = False
        """That graph is the user's, which would not notice if the addresses were freed."""
        self._copies = sources[0].store.copies
        self._copies[key] = self
        budget.held += nbytes
        for weight in sources:
            weight.listeners.add(self.invalidate)

    def invalidate(self, release: bool) -> None:
        self.is_current = False
        if (release or not self.is_fixed) and self._copies.get(self.key) is self:
            del self._copies[self.key]
            self.budget.held -= self.nbytes
            for weight in self.sources:
                weight.listeners.discard(self.invalidate)


_lock = threading.RLock()


def _all_copies() -> list[_Copy]:
    return [copy for owner in list(store.stores) for copy in list(owner.copies.values())]


def addresses() -> set[int]:
    return {x.untyped_storage().data_ptr() for copy in _all_copies() for x in copy.tensors}


def make_room(device: torch.device) -> None:
    """Evict copies if the job has grown. A store's latest go first: those of backward."""
    budget = memory.of(device)
    if not budget.held or memory.is_capturing(device) or budget.held <= budget.limit():
        return
    with _lock:
        for copy in reversed(_all_copies()):
            if copy.budget is budget and not copy.is_pinned and budget.held > budget.limit():
                copy.invalidate(release=True)


def clear() -> None:
    for copy in _all_copies():
        if not copy.is_pinned:
            copy.invalidate(release=True)
    store.reset_measurements()
