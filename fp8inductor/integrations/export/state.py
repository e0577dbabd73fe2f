"""Finds a model and its tensors under the wrappers that training adds."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ...fsdp.precision import parameter_dtypes
from ...planning.provenance import unwrapped
from ...reporting.names import is_within, join, parent
from .errors import CannotExportError, listed

_MERGE = "Export the result of merge_and_unload()"


class State(NamedTuple):
    """Names are those of the plain model. No tensor is a copy."""

    model: nn.Module
    modules: dict[str, nn.Module]
    tensors: dict[str, Tensor]
    gathered_as: dict[nn.Module, torch.dtype]

    def forward_dtype(self, key: str) -> torch.dtype:
        """FSDP2 rounds a master weight ahead of its cast. Autocast's rounding is fused away."""
        return self.gathered_as.get(self.modules[parent(key)], self.tensors[key].dtype)


def read(wrapped: nn.Module) -> State:
    if any(isinstance(module, FullyShardedDataParallel) for module in wrapped.modules()):
        raise CannotExportError(
            "a model under FSDP1, whose parameters are flat. Load its checkpoint into a plain "
            "model, and export that"
        )
    model = _innermost(wrapped)
    if getattr(getattr(model, "config", None), "quantization_config", None):
        raise CannotExportError("a model that is already quantised: it has a quantization_config")
    modules = {unwrapped(name): x for name, x in model.named_modules(remove_duplicate=False)}
    adapted = _adapted(modules)

    def plain(by_name: dict[str, Any]) -> dict[str, Any]:
        names = {name: _without_adapters(unwrapped(name), adapted) for name in by_name}
        return {new: by_name[old] for old, new in names.items() if new is not None}

    tensors = plain(model.state_dict(keep_vars=True))
    state = State(model, plain(modules), tensors, parameter_dtypes(wrapped))
    _check_tensors(state)
    return state


def _innermost(model: Any) -> nn.Module:
    if "_orig_mod" in dict(model.named_children()):
        return _innermost(model._orig_mod)
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        return _innermost(model.module)
    if hasattr(type(model), "get_base_model") and hasattr(model, "active_peft_config"):
        if model.active_peft_config.is_prompt_learning:
            raise CannotExportError("PEFT's learned prompts, which no weight of the model holds")
        return _innermost(model.get_base_model())
    return model


def _adapted(modules: dict[str, Any]) -> set[str]:
    """PEFT's layers, all of whose adapters must have been merged."""
    layers = {name: x for name, x in modules.items() if hasattr(type(x), "get_base_layer")}
    if unmerged := [name for name, layer in layers.items() if _has_unmerged_adapter(layer)]:
        raise CannotExportError(f"{listed(unmerged)}: the adapters are not merged. {_MERGE}")
    if copies := [parent(name) for name in modules if name.endswith(".original_module")]:
        raise CannotExportError(f"{listed(copies)}: PEFT trains a copy in its place. {_MERGE}")
    return set(layers)


def _has_unmerged_adapter(layer: Any) -> bool:
    own = {name for kind in layer.adapter_layer_names for name in getattr(layer, kind)}
    return bool(own.intersection(layer.active_adapters).difference(layer.merged_adapters))


def _without_adapters(name: str, adapted: set[str]) -> str | None:
    """None for a part of an adapter."""
    layer = name
    while layer := parent(layer):
        if layer in adapted and not is_within(name, join(layer, "base_layer")):
            return None
    return name.replace(".base_layer", "") if adapted else name


def _check_tensors(state: State) -> None:
    problems: dict[str, list[str]] = {}
    for key, tensor in state.tensors.items():
        if problem := _problem(tensor):
            problems.setdefault(problem, []).append(key)
    for name, module in state.modules.items():
        if isinstance(module, nn.Linear) and join(name, "weight") not in state.tensors:
            problem = "the weight is computed. Remove its parametrisation or pruning first"
            problems.setdefault(problem, []).append(name)
    for problem, names in problems.items():
        raise CannotExportError(f"{listed(names)}: {problem}")
    is_split = (getattr(state.model, "tp_size", None) or 1) > 1
    if is_split and not any(isinstance(x, DTensor) for x in state.tensors.values()):
        raise CannotExportError("tensor-parallel shards that are not DTensors")


def _problem(tensor: Any) -> str | None:
    if hasattr(tensor, "ds_id"):
        return "DeepSpeed ZeRO-3 holds the values. Export its consolidated checkpoint"
    if type(tensor) not in (Tensor, nn.Parameter, DTensor):
        return f"a {type(tensor).__name__} is not a plain tensor"
    if tensor.is_meta:
        return "the values are offloaded, or were never loaded (the device is meta)"
    if tensor.layout != torch.strided:
        return "a sparse tensor has no place in safetensors"
    if tensor.dim() > 1 and tensor.dtype.itemsize == 1 and isinstance(tensor, nn.Parameter):
        return f"it is already quantised, to {tensor.dtype}"
    return None
