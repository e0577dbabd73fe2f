"""Follows the parameters that have FP8 copies, and notices when one changes.

A version counter shows most edits. It misses fused optimisers and writes through ``.data``, so
every optimiser step, every use of ``.data`` and every ``state_dict`` counts as a change too.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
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


@dataclass(eq=False)
class Weight:
    """It holds no reference to its parameter, which ``Module.to`` could then not swap."""

    parameter_id: int = 0
    version: int = 0
    calls: int = 0
    """Of graphs that took it, since it was first used with gradients enabled."""
    seen_with_grad: bool = False
    requires_grad: bool = False
    is_trained: bool = False
    listeners: set[Callable[[bool], None]] = field(default_factory=set)
    """Told of each change, and whether the parameter's memory is gone."""
    forget: Callable[[], None] = field(init=False)
    """Runs once: when its memory is freed, or when the parameter has moved to other memory."""

    def changed(self, is_gone: bool = False) -> None:
        for listener in list(self.listeners):
            listener(is_gone)

    def used(self) -> None:
        """By a forward graph, or for a copy, which backward may make after another's step."""
        if self.requires_grad:
            _trained.add(self)


by_address: dict[int, Weight] = {}
"""Compiled code gets a parameter's memory, but not always the parameter: backward may not."""
_by_id: dict[int, Weight] = {}
_trained: set[Weight] = set()
"""Those used since the last optimiser step."""


def watch(parameters: Iterable[Tensor]) -> None:
    """To be called ahead of each graph that takes them."""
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
            weight.changed()
        if with_grad and not weight.seen_with_grad:  # evaluation said little about its memory
            weight.seen_with_grad, weight.calls = True, 0
            weight.changed()
        if with_grad and parameter.requires_grad and not weight.is_trained:
            weight.is_trained = True
            memory.of(local.device).expect_training(local)
        weight.requires_grad = parameter.requires_grad
        weight.used()
        weight.calls += 1


def watch_state_dicts(model: nn.Module) -> Callable[[], None]:
    """Checkpoint loaders write to the tensors of a `state_dict`, often past the version counter.

    Returns a function that stops watching, and frees the model's FP8 copies.
    """
    owners = [x for x in model.modules() if list(x.parameters(recurse=False))]
    handles = [x.register_state_dict_pre_hook(_on_state_dict) for x in owners]

    def stop() -> None:
        for handle in handles:
            handle.remove()
        for weight in filter(None, (_by_id.get(id(x)) for x in model.parameters())):
            weight.forget()

    return stop


def _on_state_dict(module: nn.Module, *_: Any) -> None:
    for parameter in module.parameters(recurse=False):
        _on_data(parameter)


def start_over() -> None:
    """Forgets what was measured of the job."""
    for weight in list(by_address.values()):
        weight.calls, weight.is_trained = 0, False
    for budget in memory.budgets.values():
        budget.start_over()


def _add(parameter: Tensor, local: Tensor) -> Weight | None:
    if not local.numel():
        return None
    address = local.data_ptr()
    for old in filter(None, (by_address.get(address), _by_id.get(id(parameter)))):
        old.forget()
    if parameter.is_inference():
        warn_once(_NO_VERSION)
        return None
    _hook_optimizers()
    monkeypatches.observe_data(type(parameter), _on_data)
    weight = by_address[address] = _by_id[id(parameter)] = Weight(id(parameter))
    weight.forget = weakref.finalize(local.untyped_storage(), _forget, address, weight)
    return weight


def _forget(address: int, weight: Weight) -> None:
    weight.changed(is_gone=True)
    _trained.discard(weight)
    for table, key in ((by_address, address), (_by_id, weight.parameter_id)):
        if table.get(key) is weight:
            del table[key]


def _on_data(parameter: Tensor) -> None:
    if weight := _by_id.get(id(parameter)):
        weight.changed()


@functools.cache
def _hook_optimizers() -> None:
    """Before a step, to leave it the memory, and after it, because its closure may have cast."""

    @torch.compiler.disable
    def before(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        # An optimiser may hold master weights, which are then copied to the model's.
        held = (_by_id.get(id(x)) for group in optimizer.param_groups for x in group["params"])
        memory.before_release()
        for weight in {*_trained, *filter(None, held)}:
            weight.changed()
        _trained.clear()

    @torch.compiler.disable
    def after(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        before(optimizer)
        memory.count_step()

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)
