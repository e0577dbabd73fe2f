"""Map a model's state_dict keys and tensors to its checkpoint's, a group at a time.

transformers renames, splits and joins tensors when it loads them, and undoes that when it saves.
Servers read the saved form, such as a matrix for each expert where the model has a stack.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.formats import Format
from ..model.names import parent
from .errors import CannotExportError, listed
from .skeleton import is_pretrained
from .state import State

_Convert = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


class Group(NamedTuple):
    """Tensors that are converted together. Most groups have one."""

    keys: tuple[str, ...]
    saved_keys: tuple[str, ...]
    reshape: _Convert | None = None
    is_transposed: bool = False
    """True if the model holds the tensors as [..., K, N], and `saved` takes them as [..., N, K]."""

    def saved(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the group's tensors under the checkpoint's keys, in the checkpoint's shapes."""
        if self.reshape:
            return self.reshape(tensors)
        return {self.saved_keys[0]: tensors[self.keys[0]]}

    def saved_scales(self, scales: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the scales of the group's weights, under the keys of the saved weights."""
        if not self.reshape:
            return self.saved(scales)
        # Some transformers releases before 5.27 squeeze a split stack, which drops a lone column.
        doubled = {key: torch.cat([x, x], -1) for key, x in scales.items()}
        return {key: x[..., : x.shape[-1] // 2] for key, x in self.reshape(doubled).items()}

    def saves_matrices(self, tensors: Mapping[str, Tensor]) -> bool:
        """Return whether the weights are saved as linears with whole rows, which scales need."""
        metas = {key: _meta_tensor(*tensors[key].shape) for key in self.keys}
        metas = {key: x.mT if self.is_transposed else x for key, x in metas.items()}
        data = self.saved(metas)
        columns = {key: _meta_tensor(*x.shape[:-1], 1) for key, x in metas.items()}
        scales = {key: x.shape for key, x in _try_convert(self.saved_scales, columns).items()}
        are_weights = all(f".{key}".endswith(".weight") for key in data)
        return are_weights and scales == {key: (len(x), 1) for key, x in data.items()}


def groups(state: State, to: Format) -> list[Group]:
    """Return groups that hold each of the model's tensors once."""
    model: Any = state.skeleton
    found = _groups(model, state.tensors)
    if getattr(model, "_weight_conversions", None) is not None and _count_stacks(found, state):
        # transformers saves experts as it loaded them, and reads FP8 only one expert at a time.
        fresh = copy.copy(model)
        fresh._weight_conversions = None
        default = _groups(fresh, state.tensors)
        found = default if _count_stacks(default, state) < _count_stacks(found, state) else found
    if to.is_blockwise or not is_pretrained(model):
        return found
    return [_as_mlps(group, state) or group for group in found]


def _groups(model: nn.Module, tensors: Mapping[str, Tensor]) -> list[Group]:
    """Find groups by converting meta tensors: all at once, and then those that change, in parts."""
    save = functools.partial(_revert_conversion, model)
    metas = {key: _meta_tensor(*tensor.shape) for key, tensor in tensors.items()}
    whole = save(metas)
    renamed = {id(meta): key for key, meta in whole.items()}

    def reshaped(*keys: str) -> Group | None:
        part = _try_convert(save, {key: metas[key] for key in keys})
        fits = part and all(key in whole and whole[key].shape == part[key].shape for key in part)
        return Group(keys, tuple(part), save) if fits else None

    found = []
    joined: dict[tuple[str, str], list[str]] = {}
    for key, meta in metas.items():
        if id(meta) in renamed:
            found.append(Group((key,), (renamed[id(meta)],)))
        elif group := reshaped(key):
            found.append(group)
        else:
            joined.setdefault((parent(parent(key)), key.rpartition(".")[2]), []).append(key)
    found += filter(None, (reshaped(*keys) for keys in joined.values()))
    if lost := set(whole).difference(key for group in found for key in group.saved_keys):
        raise CannotExportError(
            f"{listed(sorted(lost))}: transformers joins it from tensors of several modules"
        )
    return found


def _count_stacks(found: list[Group], state: State) -> int:
    """Count the stacks of experts that are saved whole."""
    whole = (x.keys[0] for x in found if len(x.saved_keys) == 1)
    return sum(".experts." in key and state.tensors[key].dim() == 3 for key in whole)


def _as_mlps(group: Group, state: State) -> Group | None:
    """Return a group that splits a stack, if transformers replaces its module with a list of MLPs.

    It does so to Llama 4's experts in any compressed-tensors checkpoint, in FP8 or not.
    """
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    key = group.keys[0]
    classes = type(state.modules.get(parent(key))).__mro__
    patches = [MODULES_TO_PATCH_FOR_QUANTIZATION.get(cls.__name__, {}) for cls in classes]
    if not any("compressed-tensors" in x.get("quantization_methods", ()) for x in patches):
        return None
    stack, _, own = group.saved_keys[0].rpartition(".")
    layers = ("gate_proj", "up_proj") if own == "gate_up_proj" else (own,)

    def split(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            f"{stack}.{index}.{layer}.weight": weight
            for index, expert in enumerate(tensors[key])
            for layer, weight in zip(layers, expert.chunk(len(layers)), strict=True)
        }

    saved_keys = tuple(split({key: _meta_tensor(*state.tensors[key].shape).mT}))
    return Group(group.keys, saved_keys, split, is_transposed=True)


def _meta_tensor(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta")


def _revert_conversion(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if not is_pretrained(model):
        return dict(tensors)
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, dict(tensors))


def _try_convert(convert: _Convert, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    try:
        return convert(tensors)
    except Exception:  # each conversion has its own error for a missing tensor or a wrong shape
        return {}
