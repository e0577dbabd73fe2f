"""Keeps each block's verdicts: whether our attention may replace its own, and whether it may be
given a flat batch. A probe is repeated only when the block or its kind of inputs has changed.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ...compat import dynamo
from . import probe
from .inputs import NO_MASK, SCALARS, Inputs
from .outside import BLIND_HOOKS


class Survey(NamedTuple):
    """A block as it is now. Users swap modules and add hooks between steps."""

    modules: list[nn.Module]
    identity: int
    has_hooks: bool

    @classmethod
    def of(cls, block: nn.Module) -> "Survey":
        modules, hooked = dynamo.walk(block)
        identity = hash((*map(id, modules), *map(type, modules), *[x.training for x in modules]))
        return cls(modules, identity, _has_hooks(hooked))


class Verdicts:
    def __init__(self) -> None:
        self._by_identity: dict[Any, Any] = {}
        self._by_kind: dict[Any, Any] = {}

    def attention(self, block: Survey, inputs: Inputs) -> tuple[probe.Attention, list[nn.Module]]:
        """Return the verdict, and the attention modules."""
        found = self._cached(probe.attention, block, inputs, _kind_of_call(inputs))
        paths = [_path(block.modules[0], name) for name in found.modules]
        if block.has_hooks and not found.refusal and any(map(_has_hooks, paths)):
            found = found._replace(refusal="a hook on the block or its attention may use the mask")
        return found, [path[-1] for path in paths]

    def mixing(self, stack: Iterable[Survey], inputs: Inputs) -> str:
        """Return why these blocks need their shapes, or "". One that mixes tokens would carry
        the others' zeros into real tokens.
        """
        call = _kind_of_call(inputs)
        probes = (probe.mixing, probe.foresight) if inputs.mask is NO_MASK else (probe.mixing,)
        for block in stack:
            if block.has_hooks:
                return "a hook inside a block would see other shapes"
            for run in probes:
                if how := self._cached(run, block, inputs, call):
                    return f"{type(block.modules[0]).__name__} {how}"
        return ""

    def _cached(self, run: Callable[..., Any], block: Survey, inputs: Inputs, call: Any) -> Any:
        identity = run, call, block.identity
        if identity not in self._by_identity:
            kind = run, call, *map(_settings, block.modules)
            if kind not in self._by_kind:
                with probe.unobserved():
                    self._by_kind[kind] = run(block.modules[0], inputs, dtype=call[0])
            self._by_identity[identity] = self._by_kind[kind]
        return self._by_identity[identity]


def _kind_of_call(inputs: Inputs) -> tuple[Any, ...]:
    device = inputs.hidden.device
    is_autocast = torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if is_autocast else inputs.hidden.dtype
    return dtype, is_autocast, device, inputs.structure()


def _path(block: nn.Module, name: str) -> list[nn.Module]:
    path: list[Any] = [block]
    for step in filter(None, name.split(".")):
        path.append(path[-1]._modules[step])
    return path


def _has_hooks(modules: Sequence[nn.Module]) -> bool:
    hooks = (hook for module in modules for hook in dynamo.hooks_of(module))
    return dynamo.has_global_hooks() or not all(dynamo.is_defined_in(x, BLIND_HOOKS) for x in hooks)


def _settings(module: nn.Module) -> tuple[Any, ...]:
    """Blocks that differ only in their index share a probe."""
    attributes = vars(module).items()
    plain = [(k, x) for k, x in attributes if isinstance(x, SCALARS) and k != "layer_idx"]
    shapes = (x.shape for x in module.parameters(recurse=False))
    return type(module), *module._modules, *plain, *shapes
