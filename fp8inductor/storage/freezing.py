"""Chooses the weights that `fp8_frozen_weights` stores in FP8, and puts them there and back."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import dispatch, distributed
from ..core.formats import HIGH_PRECISION
from ..core.options import Options
from ..core.recipes import RECIPES
from ..model import layers, names
from ..model.rules import Rule
from .layout import Layout
from .tensor import FrozenWeight, SavedWeight, become, dense

Owner = tuple[nn.Module, str]
"""A module, and the name under which it holds a parameter."""


def choose(
    model: nn.Module, compiled: Collection[nn.Module], rules: Mapping[str, Rule], options: Options
) -> Iterator[tuple[Owner, Layout]]:
    """Yield the frozen weights that run in FP8 wherever they are used, as far as rules can tell."""
    inside = {module for region in compiled for module in region.modules()}
    uses: dict[int, list[tuple[Owner, Layout | None]]] = defaultdict(list)
    for name, module, attribute in names.weight_fqns(model):
        rule = rules.get(name) or Rule.of(name, options)
        layout = _layout(name, module, attribute, rule, options) if module in inside else None
        uses[id(getattr(module, attribute))].append(((module, attribute), layout))
    for tied in uses.values():
        if (layout := tied[0][1]) and all(other == layout for _, other in tied):
            yield from ((owner, layout) for owner, _ in tied)


def _layout(
    name: str, module: nn.Module, attribute: str, rule: Rule, options: Options
) -> Layout | None:
    weight, recipe = getattr(module, attribute), RECIPES[options.recipe]
    # PEFT freezes an adapter for as long as it is disabled, or another one is active.
    if weight.requires_grad or weight.dtype not in HIGH_PRECISION or names.is_in_adapter(name):
        return None
    if attribute == "weight" and weight.dim() == 2 and layers.weight_shape(module):
        transposed = not isinstance(module, nn.Linear)
        recipe = recipe.for_heads if rule.finding else recipe
    elif layers.is_expert_stack(module, name, weight):
        transposed, recipe = getattr(module, "is_transposed", False), recipe.for_groups
    else:
        return None
    if 0 in weight.shape or rule.why_not(weight.shape, options):
        return None
    to = recipe.wire if recipe.weight_format.is_mx else recipe.weight_format
    return Layout(tuple(weight.shape), to, transposed)


def is_in_fp8(weight: Tensor) -> bool:
    local = distributed.local_tensor(weight)
    return isinstance(local, FrozenWeight) and local.in_fp8


def can_cast(weight: Tensor) -> bool:
    """Return whether the values are there, in a tensor whose class means nothing more."""
    plain = type(weight) in (Tensor, nn.Parameter, FrozenWeight, dispatch.FakeTensor)
    return plain and not weight.is_meta


def cast(weight: Tensor, layout: Layout) -> FrozenWeight:
    with torch.inference_mode(False), torch.no_grad():
        return FrozenWeight(*layout.cast(dense(weight).detach()), layout, weight.dtype)


def freeze(owner: Owner, layout: Layout) -> None:
    weight = getattr(*owner)
    store(owner, weight if is_in_fp8(weight) else cast(weight, layout))


def store(owner: Owner, new: FrozenWeight) -> None:
    """Put `new` in a parameter's place, which frees what it held."""
    module, attribute = owner
    if (weight := getattr(module, attribute)) is not new:
        become(weight, new)
    if _save_lazily not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_save_lazily)


def _save_lazily(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for attribute in module._parameters:
        x = state.get(prefix + attribute)
        if isinstance(x, FrozenWeight) and not isinstance(x, nn.Parameter):  # or `keep_vars`
            state[prefix + attribute] = SavedWeight(x._data, x._scale, x.fp8_layout, x.dtype)


def thaw_trained(model: nn.Module) -> None:
    for weight in model.parameters():
        if isinstance(weight, FrozenWeight) and weight.in_fp8 and weight.requires_grad:
            weight.thaw()


def restore(module: nn.Module) -> None:
    """Make the module's own frozen weights plain parameters, with the values that they have."""
    for weight in module.parameters(recurse=False):
        if isinstance(weight, FrozenWeight):
            with torch.inference_mode(False):
                become(weight, dense(weight))
    for key, hook in list(module._state_dict_hooks.items()):
        if hook is _save_lazily:
            del module._state_dict_hooks[key]
