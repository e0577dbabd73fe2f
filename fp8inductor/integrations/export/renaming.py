"""Maps a model's tensors to its checkpoint's, a few at a time.

transformers renames, splits and joins tensors when it loads them, and undoes that when it saves.
Servers read the saved form, such as a matrix for each expert where the model has a stack.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...core.formats import Format
from ...reporting.names import parent
from .errors import CannotExportError, listed
from .pretrained import is_pretrained


class Group(NamedTuple):
    """Tensors that are converted together. Most groups have one."""

    keys: tuple[str, ...]
    saved_keys: tuple[str, ...]
    is_reshaped: bool

    def saved(self, model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.is_reshaped:
            return _saved(model, tensors)
        return {self.saved_keys[0]: tensors[self.keys[0]]}


def groups(
    model: nn.Module, tensors: Mapping[str, Tensor], formats: Mapping[str, Format]
) -> list[Group]:
    """Found by converting meta tensors: all at once, and then those that change, in parts."""
    blanks = {key: _blank(*tensor.shape) for key, tensor in tensors.items()}
    whole = _saved(model, blanks)
    renamed = {id(blank): key for key, blank in whole.items()}

    def reshaped(*keys: str) -> Group | None:
        part = _attempt(model, {key: blanks[key] for key in keys})
        fits = part and all(key in whole and whole[key].shape == part[key].shape for key in part)
        return Group(keys, tuple(part), True) if fits else None

    found = []
    joined: dict[tuple[str, str], list[str]] = {}
    for key, blank in blanks.items():
        if id(blank) in renamed:
            found.append(Group((key,), (renamed[id(blank)],), False))
        elif group := reshaped(key):
            found.append(group)
        else:
            joined.setdefault((parent(parent(key)), key.rpartition(".")[2]), []).append(key)
    found += filter(None, (reshaped(*keys) for keys in joined.values()))
    if lost := set(whole).difference(key for group in found for key in group.saved_keys):
        raise CannotExportError(
            f"{listed(sorted(lost))}: transformers joins it from tensors of several modules"
        )
    _check_fp8(model, [x for x in found if any(key in formats for key in x.keys)], blanks, formats)
    return found


def _check_fp8(
    model: nn.Module,
    found: list[Group],
    blanks: Mapping[str, Tensor],
    formats: Mapping[str, Format],
) -> None:
    """Each FP8 weight must end up as matrices with whole rows, which take their scales along."""
    unreadable: list[str] = []
    for group in found:
        if kept := [parent(key) for key in group.keys if key not in formats]:
            others = listed(parent(key) for key in group.keys if key in formats)
            raise CannotExportError(
                f"{others} in FP8 and {listed(kept)} in high precision: the checkpoint holds them "
                "as one tensor. Name all of them in `exclude`, or in `include`"
            )
        if group.is_reshaped and formats[group.keys[0]].in_blocks:
            raise CannotExportError(
                f"{listed(map(parent, group.keys))}: transformers rearranges the weights as it "
                "loads them, and would lose the scales of their blocks. Use the recipe 'rowwise'"
            )
        data = group.saved(model, {key: blanks[key] for key in group.keys})
        columns = {key: _blank(*blanks[key].shape[:-1], 1) for key in group.keys}
        scales = _attempt(model, columns) if group.is_reshaped else group.saved(model, columns)
        wanted = {key: (len(x), 1) for key, x in data.items() if f".{key}".endswith(".weight")}
        if len(wanted) != len(data) or wanted != {key: x.shape for key, x in scales.items()}:
            unreadable += map(parent, group.keys)
    if unreadable:
        raise CannotExportError(
            f"{listed(unreadable)}: loaders read FP8 only as the matrix of a linear, and the "
            "checkpoint holds a stack or another layout. Name these layers in `exclude`"
        )


def _blank(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta")


def _saved(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if not is_pretrained(model):
        return dict(tensors)
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, dict(tensors))


def _attempt(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    try:
        return _saved(model, tensors)
    except Exception:  # each conversion has its own error for a missing tensor or a wrong shape
        return {}
