"""The weight store of one prepared model: its FP8 copies, and the parameters that they came from.

A version counter shows most edits. It misses fused optimisers and writes through ``.data``, so
every optimiser step, every use of ``.data`` and every ``state_dict`` counts as a change too.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..compat import dispatch, distributed, monkeypatches
from ..core.diagnostics import warn_once
from . import memory

_NO_VERSION = (
    "cache_weights does not apply to parameters that were made under inference_mode, because "
    "their changes cannot be seen. Load the model under no_grad"
)


class WeightStore:
    """Owns each parameter that a graph first takes while this store is active."""

    def __init__(self, model: nn.Module) -> None:
        self.weights: set[Weight] = set()
        self.copies: dict[Hashable, Any] = {}
        """The entries of `copies.py`, oldest first."""
        self.trained: set[Weight] = set()
        """The trainable weights that were used since the last optimiser step."""
        # Checkpoint loaders write to the tensors of a state_dict, often past the version counter.
        owners = [x for x in model.modules() if list(x.parameters(recurse=False))]
        self._handles = [x.register_state_dict_pre_hook(_on_state_dict) for x in owners]
        stores.add(self)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def close(self) -> None:
        """Free the FP8 copies. The last store to close also removes the process-wide observers."""
        for handle in self._handles:
            handle.remove()
        for weight in list(self.weights):
            weight.forget()
        stores.discard(self)
        while _observers and not stores:
            _observers.popitem()[1].close()


@dataclass(eq=False)
class Weight:
    """A tracked parameter. A reference to it would stop ``Module.to`` from swapping it."""

    store: WeightStore
    parameter_id: int
    version: int = 0
    calls: int = 0
    """How many graphs took it since it was first used with gradients enabled."""
    seen_with_grad: bool = False
    requires_grad: bool = False
    is_trained: bool = False
    listeners: set[Callable[[bool], None]] = field(default_factory=set)
    """Called on each change, with whether the parameter's storage is gone."""
    forget: Callable[[], None] = field(init=False)
    """Runs once: when the storage is freed, or when the parameter has moved to another."""

    def invalidate(self, is_gone: bool = False) -> None:
        for listener in list(self.listeners):
            listener(is_gone)

    def mark_used(self) -> None:
        """Record a use by a forward graph, or by a cast in backward after another model's step."""
        if self.requires_grad:
            self.store.trained.add(self)


stores: weakref.WeakSet[WeightStore] = weakref.WeakSet()
by_address: dict[int, Weight] = {}
"""Graphs are shared between models, and backward may get a weight's memory without its tensor."""
_by_id: dict[int, Weight] = {}
_active: ContextVar[WeightStore | None] = ContextVar("fp8inductor_store", default=None)
_observers: dict[type, contextlib.ExitStack] = {}
"""What undoes the process-wide hooks, by the class that they observe."""


def track(parameters: Iterable[Tensor]) -> None:
    """Invalidate the copies of those that have changed. Call it ahead of each graph."""
    with_grad = torch.is_grad_enabled()
    for parameter in parameters:
        weight, local = _by_id.get(id(parameter)), distributed.local_tensor(parameter)
        if isinstance(local, dispatch.FakeTensor):  # DDP runs each graph on fakes first
            continue
        if weight is None or by_address.get(local.data_ptr()) is not weight:
            weight = _add(parameter, local)
        if weight is None:
            continue
        # A DTensor and its shard count their edits apart.
        version = dispatch.version_of(parameter) + dispatch.version_of(local)
        if weight.version != version:
            weight.version = version
            weight.invalidate()
        if with_grad and not weight.seen_with_grad:  # evaluation said little about its memory
            weight.seen_with_grad, weight.calls = True, 0
            weight.invalidate()
        if with_grad and parameter.requires_grad and not weight.is_trained:
            weight.is_trained = True
            memory.of(local.device).expect_training(local)
        weight.requires_grad = parameter.requires_grad
        weight.mark_used()
        weight.calls += 1


def reset_measurements() -> None:
    for weight in list(by_address.values()):
        weight.calls, weight.is_trained = 0, False
    for budget in memory.budgets.values():
        budget.reset()


def _add(parameter: Tensor, local: Tensor) -> Weight | None:
    if not local.numel():
        return None
    address = local.data_ptr()
    for old in filter(None, (by_address.get(address), _by_id.get(id(parameter)))):
        old.forget()
    if parameter.is_inference():
        warn_once(_NO_VERSION)
        return None
    if (store := _active.get()) is None or store not in stores:
        return None
    _observe(type(parameter))
    weight = by_address[address] = _by_id[id(parameter)] = Weight(store, id(parameter))
    weight.forget = weakref.finalize(local.untyped_storage(), _forget, address, weight)
    store.weights.add(weight)
    return weight


def _forget(address: int, weight: Weight) -> None:
    weight.invalidate(is_gone=True)
    weight.store.weights.discard(weight)
    weight.store.trained.discard(weight)
    for table, key in ((by_address, address), (_by_id, weight.parameter_id)):
        if table.get(key) is weight:
            del table[key]


def _observe(kind: type) -> None:
    """Hook every optimiser and this class's ``.data``. Both hooks act only on tracked weights."""
    if not _observers:
        undo = _observers[torch.optim.Optimizer] = contextlib.ExitStack()
        undo.enter_context(register_optimizer_step_pre_hook(_before_step))
        undo.enter_context(register_optimizer_step_post_hook(_after_step))
    if kind not in _observers:
        _observers[kind] = contextlib.ExitStack()
        _observers[kind].enter_context(monkeypatches.observe_data(kind, _on_data))


def _on_state_dict(module: nn.Module, *_: Any) -> None:
    for parameter in module.parameters(recurse=False):
        _on_data(parameter)


def _on_data(parameter: Tensor) -> None:
    if weight := _by_id.get(id(parameter)):
        weight.invalidate()


@torch.compiler.disable
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Free the copies, to leave the step their memory."""
    held = (_by_id.get(id(x)) for group in optimizer.param_groups for x in group["params"])
    # An optimiser may hold master weights, which are then copied to the model's.
    changed = {*filter(None, held)}.union(*(store.trained for store in stores))
    memory.before_release()
    for weight in changed:
        weight.invalidate()
        weight.store.trained.discard(weight)


@torch.compiler.disable
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Free them again, because the step's closure may have cast."""
    _before_step(optimizer)
    memory.count_step()
