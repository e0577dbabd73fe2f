"""Choose the weights to export in FP8: those that train in FP8, and that loaders read in it."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..core.diagnostics import fp8_did_not_run, warn_once
from ..core.formats import Format
from ..core.options import Options
from ..core.recipes import RECIPES
from ..model.layers import MIN_WEIGHT, is_large
from ..model.names import first_match, parent
from ..model.rules import Rule
from . import servers
from .errors import CannotExportError, listed
from .kinds import LayerKinds
from .layouts import Layout
from .renaming import Group
from .skeleton import is_pretrained
from .state import State


class Choice(NamedTuple):
    layout: Layout
    formats: dict[str, Format]  # of the FP8 weights, by state_dict key
    kept: list[str]  # the keys of the high-precision weights that a loader may treat as linears
    heads: list[str]  # the keys of the LM heads in FP8
    towers: list[str]  # the FQNs of a multimodal model's encoders and projectors


def choose(state: State, groups: list[Group], options: Options) -> Choice:
    """Choose the FP8 weights, and warn of each that trains in FP8 but cannot be loaded in FP8."""
    recipe, kinds = RECIPES[options.recipe], LayerKinds(state)
    group_of = {key: group for group in groups for key in group.keys}
    weights = {
        key: kinds.rule(parent(key), options) for key in state.tensors if kinds.is_weight(key)
    }
    wanted = [key for key, rule in weights.items() if _is_wanted(key, rule, state, kinds, options)]
    layout = Layout(recipe.weight_format, any(kinds.is_conv1d(parent(key)) for key in wanted))

    if layout.per_tensor and not layout.to.is_blockwise and is_pretrained(state.model):
        _check_conv1d_support([parent(key) for key in wanted if kinds.is_conv1d(parent(key))])

    left: dict[str, str] = {}
    refused: dict[str, str] = {}
    for key in wanted:
        if reason := _why_high_precision(key, weights[key], group_of[key], state, kinds, layout):
            left[key] = reason
        elif layout.to.is_blockwise and (
            problem := _why_no_blocks(key, group_of[key], state, kinds)
        ):
            refused[key] = problem
    for problem, names in _by_reason(refused).items():
        raise CannotExportError(
            f"{listed(names)}: {problem}. Use the recipe 'rowwise', or name these layers in "
            "`exclude`"
        )
    in_fp8 = set(wanted).difference(left)
    for keys, how in _fused_weights(weights, group_of, state):
        if (cast := [x for x in keys if x in in_fp8]) and len(cast) < len(keys):
            _check_patterns(cast, [x for x in keys if x not in in_fp8], weights, how)
            left |= dict.fromkeys(cast, "it is fused with a layer that is")
            in_fp8.difference_update(cast)
    if not in_fp8:
        why = "".join(f". {listed(names)}: {reason}" for reason, names in _by_reason(left).items())
        raise CannotExportError(
            "this model: no weight would be in FP8. It has no linear, or each is excluded, a head, "
            f"a router, or smaller than {MIN_WEIGHT} by {MIN_WEIGHT}{why}"
        )
    for reason, names in _by_reason(left).items():
        message = f"{listed(names)} is exported in high precision, because {reason}"
        fp8_did_not_run(message, strict=options.strict)
    _warn_of_unmatched_patterns(state, options)

    formats, heads = {}, [key for key in wanted if key in in_fp8 and kinds.is_head(parent(key))]
    for key in filter(in_fp8.__contains__, wanted):
        own = recipe.for_heads if key in heads else recipe
        own = own.for_groups if kinds.is_expert_stack(key) else own
        formats[key] = (RECIPES["tensorwise"] if layout.per_tensor else own).weight_format
    return Choice(layout, formats, [x for x in weights if x not in in_fp8], heads, kinds.towers)


def _check_conv1d_support(names: list[str]) -> None:
    from transformers.integrations import compressed_tensors

    if not hasattr(compressed_tensors, "CompressedTensorsDequantize"):
        raise CannotExportError(
            f"{listed(names)}: this release of transformers would load a Conv1D without its "
            "scale. Upgrade to 5.21 or later"
        )


def _is_wanted(key: str, rule: Rule, state: State, kinds: LayerKinds, options: Options) -> bool:
    name, tensor = parent(key), state.tensors[key]
    if rule.excluded or tensor.dtype == torch.float64 or not tensor.numel():
        return False
    if rule.included:
        return True
    if kinds.is_head(name):  # servers read an FP8 LM head only for some model families
        if options.head != "all" or is_pretrained(state.model):
            return False
    elif kinds.is_router(name) or kinds.is_left_eager(name) or not kinds.is_in_language_block(name):
        return False
    return options.policy == "always" or is_large(tensor.shape)


def _why_high_precision(
    key: str, rule: Rule, group: Group, state: State, kinds: LayerKinds, layout: Layout
) -> str | None:
    """Return why a loader needs this weight in high precision, or None."""
    name = parent(key)
    model: Any = state.skeleton
    if kinds.is_router(name):
        return "servers read no router in FP8"
    if isinstance(state.modules[parent(name)], nn.MultiheadAttention):
        return "nn.MultiheadAttention reads its weights without their scales"
    is_transposed = getattr(state.modules[name], "is_transposed", False) and not group.is_transposed
    is_rearranged = layout.per_tensor and group.reshape is not None
    if is_transposed or is_rearranged or not group.saves_matrices(state.tensors):
        return "the checkpoint holds it in another shape than a linear's, which loses the scales"
    if not is_pretrained(model):
        return None
    if kinds.is_tied_to_embedding(name):
        return "it is tied to the embedding, which servers then use in its place"
    in_fp32 = {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}
    if any(f".{part}." in f".{name}." for part in in_fp32):
        return "transformers loads it in float32"
    if layout.to.is_blockwise and not (kinds.is_expert_stack(key) or kinds.is_head(name)):
        sides = zip(state.tensors[key].shape, layout.to.block, strict=True)
        if any(size % side for size, side in sides):
            return "loaders need whole blocks of {} by {}".format(*layout.to.block)
    return None if rule.included else servers.why_misread(name, model.config.model_type)


def _why_no_blocks(key: str, group: Group, state: State, kinds: LayerKinds) -> str | None:
    """Return why loaders read this weight with rowwise but not blockwise scales, or None."""
    module = state.modules[parent(key)]
    if kinds.is_expert_stack(key):
        return "experts train with a scale for each row, which blocks cannot hold"
    if kinds.is_head(parent(key)):
        return "servers read no output head that is scaled in blocks"
    if type(module).forward is not nn.Linear.forward:
        return f"transformers reads no blocks into a {type(module).__name__}"
    if group.reshape:
        return "transformers rearranges the weights, and would lose the scales of their blocks"
    return None


def _fused_weights(
    weights: Iterable[str], group_of: Mapping[str, Group], state: State
) -> list[tuple[list[str], str]]:
    """Return the sets of weights that must share a precision, each with the reason."""
    joined: dict[tuple[str, ...], list[str]] = {}
    fused: dict[str, list[str]] = {}
    layers = {parent(saved) for key in weights for saved in group_of[key].saved_keys}
    for key in weights:
        joined.setdefault(group_of[key].keys, []).append(key)
        if is_pretrained(state.model):
            for name in {servers.fused_name(parent(x), layers) for x in group_of[key].saved_keys}:
                fused.setdefault(name, []).append(key)
    return [(keys, "the checkpoint holds them as one tensor") for keys in joined.values()] + [
        (keys, "vLLM and SGLang run them as one layer") for keys in fused.values()
    ]


def _check_patterns(
    cast: list[str], kept: list[str], weights: Mapping[str, Rule], how: str
) -> None:
    """Raise `CannotExportError` if the user's patterns are what splits a fused layer."""
    is_included = any(weights[x].included for x in cast)
    if any(weights[x].excluded or (is_included and not weights[x].included) for x in kept):
        raise CannotExportError(
            f"{listed(map(parent, cast))} in FP8 and {listed(map(parent, kept))} in high "
            f"precision: {how}. Name all of them in `exclude`, or in `include`"
        )


def _by_reason(reasons: Mapping[str, str]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for key, reason in reasons.items():
        names.setdefault(reason, []).append(parent(key))
    return names


def _warn_of_unmatched_patterns(state: State, options: Options) -> None:
    sites = [parent(key) for key, tensor in state.tensors.items() if tensor.dim() > 1]
    for pattern in (*options.include, *options.exclude):
        if not any(first_match(name, [pattern]) for name in sites):
            warn_once(f"the pattern {pattern!r} matches no layer of the exported model")
