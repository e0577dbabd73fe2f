"""Unwrap a model from torch.compile, DDP and PEFT, and read its state_dict."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ..distributed.precision import parameter_dtypes
from ..model.names import clean_fqn, join, parent
from ..storage.tensor import FrozenWeight
from . import adapters, ranks, skeleton
from .errors import CannotExportError, listed


class State(NamedTuple):
    """The unwrapped model, by its own FQNs and state_dict keys. No tensor is a copy."""

    model: nn.Module
    skeleton: nn.Module  # the model as a loader builds it, on the meta device if possible
    modules: dict[str, nn.Module]
    tensors: dict[str, Tensor]
    fsdp_param_dtypes: dict[nn.Module, torch.dtype]

    def forward_dtype(self, key: str) -> torch.dtype:
        """Return the dtype that a weight is cast from: FSDP2 rounds it first, autocast does not."""
        return self.fsdp_param_dtypes.get(self.modules[parent(key)], self.tensors[key].dtype)


def read(wrapped: nn.Module) -> State:
    """Return the unwrapped state, or raise `CannotExportError` if no checkpoint can hold it."""
    if any(isinstance(module, FullyShardedDataParallel) for module in wrapped.modules()):
        raise CannotExportError(
            "a model under FSDP1, whose parameters are flat. Load its checkpoint into a plain "
            "model, and export that"
        )
    model = _unwrap(wrapped)
    if getattr(getattr(model, "config", None), "quantization_config", None):
        raise CannotExportError("a model that is already quantised: it has a quantization_config")
    modules = {clean_fqn(name): x for name, x in model.named_modules(remove_duplicate=False)}
    wrappers = adapters.find_wrappers(modules)

    def plain(by_name: dict[str, Any]) -> dict[str, Any]:
        names = {name: adapters.base_name(clean_fqn(name), wrappers) for name in by_name}
        return {new: by_name[old] for old, new in names.items() if new is not None}

    tensors = plain(model.state_dict(keep_vars=True))
    if ranks.is_sharded(tensors):  # first, so that the checks below fail on all ranks or on none
        ranks.check_same_keys(tensors)
    state = State(model, model, plain(modules), tensors, parameter_dtypes(wrapped))
    _check_tensors(state)
    return state._replace(skeleton=skeleton.build(model, tensors))


def _unwrap(model: Any) -> nn.Module:
    if "_orig_mod" in dict(model.named_children()):
        return _unwrap(model._orig_mod)
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        return _unwrap(model.module)
    if hasattr(type(model), "get_base_model") and hasattr(model, "active_peft_config"):
        if model.active_peft_config.is_prompt_learning:
            raise CannotExportError("PEFT's learned prompts, which no weight of the model holds")
        return _unwrap(model.get_base_model())
    return model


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
    if is_split and not ranks.is_sharded(state.tensors):
        raise CannotExportError("tensor-parallel shards that are not DTensors")


def _problem(tensor: Any) -> str | None:
    if hasattr(tensor, "ds_id"):
        return "DeepSpeed ZeRO-3 holds the values. Export its consolidated checkpoint"
    if type(tensor) not in (Tensor, nn.Parameter, DTensor, FrozenWeight):
        return f"a {type(tensor).__name__} is not a plain tensor"
    if tensor.is_meta:
        return "the values are offloaded, or were never loaded (the device is meta)"
    if tensor.layout != torch.strided:
        return "a sparse tensor has no place in safetensors"
    if tensor.dim() > 1 and tensor.dtype.itemsize == 1 and isinstance(tensor, nn.Parameter):
        return f"it is already quantised, to {tensor.dtype}"
    return None
