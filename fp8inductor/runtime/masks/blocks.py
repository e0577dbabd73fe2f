"""Keeps each block's verdicts: whether our attention may replace its own, and whether it may be
given a flat batch. A probe is repeated only when the block or its kind of inputs has changed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ...compat import dynamo
from . import probe
from .inputs import SCALARS, Inputs

_BLIND_HOOKS = (
    "fp8inductor.runtime.adapters.",
    "fp8inductor.runtime.compiling",
    "transformers.utils.output_capturing",
    "torch.distributed.fsdp",
)
"""Hooks from these packages take any shape, and any mask."""


class Verdicts:
    def __init__(self) -> None:
        self._by_identity: dict[Any, Any] = {}
        self._by_kind: dict[Any, Any] = {}

    def attention(
        self, block: nn.Module, inputs: Inputs
    ) -> tuple[probe.Attention, list[nn.Module]]:
        """Return the verdict, and the attention modules."""
        found = self._cached(probe.attention, _walk(block), inputs)
        paths = [_path(block, name) for name in found.modules]
        if not found.refusal and _has_hooks([x for path in paths for x in path]):
            found = found._replace(refusal="a hook on the block or its attention may use the mask")
        return found, [path[-1] for path in paths]

    def mixing(self, stack: Sequence[nn.Module], inputs: Inputs) -> str:
        """Return why these blocks need their padding, or "". One that mixes tokens would carry
        the others' zeros into real tokens.
        """
        for block in stack:
            modules = _walk(block)
            if _has_hooks(modules):
                return "a hook inside a block would see other shapes"
            if how := self._cached(probe.mixing, modules, inputs):
                return f"{type(block).__name__} {how}"
        return ""

    def _cached(self, run: Callable[..., Any], modules: list[nn.Module], inputs: Inputs) -> Any:
        hidden = inputs.hidden
        is_autocast = torch.is_autocast_enabled(hidden.device.type)
        dtype = torch.get_autocast_dtype(hidden.device.type) if is_autocast else hidden.dtype
        call = run, inputs.structure(), hidden.device, dtype, is_autocast
        identity = call, *((id(x), type(x), x.training) for x in modules)
        if identity not in self._by_identity:
            kind = call, *map(_settings, modules)
            if kind not in self._by_kind:
                with probe.unobserved():
                    self._by_kind[kind] = run(modules[0], inputs, dtype)
            self._by_identity[identity] = self._by_kind[kind]
        return self._by_identity[identity]


def _walk(module: Any) -> list[nn.Module]:
    """A faster `modules()`, which builds no names."""
    found = [module]
    for member in found:
        found += [x for x in member._modules.values() if x is not None]
    return found


def _path(block: nn.Module, name: str) -> list[nn.Module]:
    path: list[Any] = [block]
    for step in filter(None, name.split(".")):
        path.append(path[-1]._modules[step])
    return path


def _has_hooks(modules: Sequence[nn.Module]) -> bool:
    hooks = (hook for module in modules for hook in dynamo.hooks_of(module))
    packages = (str(getattr(hook, "__module__", None)) for hook in hooks)
    return dynamo.has_global_hooks() or not all(x.startswith(_BLIND_HOOKS) for x in packages)


def _settings(module: nn.Module) -> tuple[Any, ...]:
    """Blocks that differ only in their index share a probe."""
    attributes = vars(module).items()
    plain = [(k, x) for k, x in attributes if isinstance(x, SCALARS) and k != "layer_idx"]
    shapes = (x.shape for x in module.parameters(recurse=False))
    return type(module), *module._modules, *plain, *shapes
