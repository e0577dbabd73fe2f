"""Chooses the weights that are written in FP8, by the backend's rules that need no graph."""

import json
import re
from typing import NamedTuple

import torch
from torch import nn

from ...core.diagnostics import fp8_did_not_run, warn_once
from ...core.formats import Format
from ...core.options import Options
from ...core.recipes import RECIPES
from ...planning import linears, plan, rules
from ...reporting.names import join, parent
from .. import blocks
from .errors import CannotExportError, listed
from .state import State


class Choice(NamedTuple):
    formats: dict[str, Format]
    """Of the weights that go into FP8, by key."""
    kept: list[str]
    """The keys of the other weights that a loader may take for a linear's."""
    heads: list[str]
    """The keys of the output heads that go into FP8."""


def choose(state: State, options: Options) -> Choice:
    recipe, kinds = RECIPES[options.recipe], _Kinds(state)
    choice = Choice({}, [], [])
    refused: dict[str, list[str]] = {}
    left: dict[str, list[str]] = {}
    for key in filter(kinds.is_weight, state.tensors):
        name = parent(key)
        if not _trains_in_fp8(key, state, kinds, options):
            choice.kept.append(key)
        elif reason := kinds.why_loaders_keep(name):
            left.setdefault(reason, []).append(name)
            choice.kept.append(key)
        elif problem := _obstacle(key, state, kinds, options):
            refused.setdefault(problem, []).append(name)
        else:
            own = recipe.for_heads if kinds.is_head(name) else recipe
            choice.formats[key] = (own.for_groups if kinds.is_stack(key) else own).weight_format
            choice.heads.extend([key] if kinds.is_head(name) else [])
    for problem, names in refused.items():
        raise CannotExportError(f"{listed(names)}: {problem}")
    if not choice.formats:
        raise CannotExportError(
            "this model: no weight would be in FP8. It has no linear, or each is excluded, a head, "
            f"a router, or smaller than {plan.MIN_WEIGHT} by {plan.MIN_WEIGHT}"
        )
    for reason, names in left.items():
        message = f"{listed(names)} is exported in high precision, because {reason}"
        fp8_did_not_run(message, strict=options.strict)
    sites = [parent(key) for key, tensor in state.tensors.items() if tensor.dim() > 1]
    for pattern in (*options.include, *options.exclude):
        if not any(rules.matching(name, [pattern]) for name in sites):
            warn_once(f"the pattern {pattern!r} matches no layer of the exported model")
    return choice


class _Kinds:
    """Tells layers apart by their names and classes."""

    def __init__(self, state: State) -> None:
        self._state, model = state, state.model
        tables = [x for x in state.modules.values() if isinstance(x, nn.Embedding)]
        self._tables = {id(table.weight) for table in tables}
        self._vocabularies = {table.num_embeddings for table in tables}
        self._in_blocks = {
            x for block in blocks.repeated(model) or [model] for x in block.modules()
        }
        self._head = getattr(model, "get_output_embeddings", lambda: None)()
        self._in_fp32 = getattr(model, "_keep_in_fp32_modules", None) or ()

    def is_stack(self, key: str) -> bool:
        tensor = self._state.tensors[key]
        of_experts = "Experts" in type(self._state.modules.get(parent(key))).__name__
        of_experts |= "experts" in parent(key).split(".")
        return of_experts and tensor.dim() == 3 and isinstance(tensor, nn.Parameter)

    def is_weight(self, key: str) -> bool:
        name = parent(key)
        is_matrix = key == join(name, "weight") and self._state.tensors[key].dim() == 2
        is_layer = is_matrix and (self._is_linear(name) or self.is_router(name))
        return is_layer or self.is_stack(key)

    def _is_linear(self, name: str) -> bool:
        return name in self._state.modules and bool(linears.weight_shape(self._state.modules[name]))

    def is_router(self, name: str) -> bool:
        """The backend knows Hugging Face's `mlp.gate` by its top-k, and this by its neighbour."""
        gate = re.fullmatch(r"(.*\.)?(\w*gate|\w*router)(\..*)?", name)
        return "router" in name.split(".") or bool(
            gate and f"{gate[1] or ''}experts" in self._state.modules
        )

    def is_head(self, name: str) -> bool:
        module = self._state.modules[name]
        if not self._is_linear(name) or self.is_router(name):
            return False
        is_wide = "." not in name and getattr(module, "out_features", 0) in self._vocabularies
        is_known = module is self._head or id(module.weight) in self._tables
        is_named = bool(rules.by_name(name, Options()).head)
        return is_named or is_known or (is_wide and self._head is None)

    def is_in_a_block(self, name: str) -> bool:
        return self._state.modules[name] in self._in_blocks

    def why_loaders_keep(self, name: str) -> str | None:
        if self.is_router(name):
            return "servers read no router in FP8"
        if isinstance(self._state.modules[parent(name)], nn.MultiheadAttention):
            return "nn.MultiheadAttention reads its weights without their scales"
        if any(f".{part}." in f".{name}." for part in self._in_fp32):
            return "transformers loads it in float32"
        return None


def _trains_in_fp8(key: str, state: State, kinds: _Kinds, options: Options) -> bool:
    name, _, attribute = key.rpartition(".")
    tensor, rule = state.tensors[key], rules.by_name(name, options)
    stamp = json.loads(getattr(state.modules[name], rules._STAMP, "{}")).get(attribute)
    if stamp:  # the patterns that `prepare` was given hold, unless others replace them
        prepared = rules.Rule(*stamp)
        rule = rule if options.exclude else rule._replace(excluded=prepared.excluded)
        rule = rule if options.include else rule._replace(included=prepared.included)
    if rule.excluded or tensor.dtype == torch.float64 or not tensor.numel():
        return False
    if rule.included:
        return True
    if kinds.is_head(name):
        if options.head != "all":
            return False
    elif kinds.is_router(name) or (stamp and not kinds.is_in_a_block(name)):
        return False
    return options.policy == "always" or min(tensor.shape[-2:]) >= plan.MIN_WEIGHT


def _obstacle(key: str, state: State, kinds: _Kinds, options: Options) -> str | None:
    """Why a loader could not read the bytes that training uses."""
    module, to = state.modules[parent(key)], RECIPES[options.recipe].weight_format
    if kinds.is_stack(key):
        if getattr(module, "is_transposed", False):
            return "loaders read no FP8 experts that are stored transposed. Name them in `exclude`"
    elif not isinstance(module, nn.Linear):
        return (
            f"loaders read FP8 into an nn.Linear, and not into a {type(module).__name__}. "
            "Name these layers in `exclude`"
        )
    if not to.in_blocks:
        return None
    remedy = "Use the recipe 'rowwise', or name these layers in `exclude`"
    if kinds.is_stack(key):
        return f"experts train with a scale for each row, which blocks cannot hold. {remedy}"
    if kinds.is_head(parent(key)):
        return f"servers read no output head that is scaled in blocks. {remedy}"
    if type(module).forward is not nn.Linear.forward:
        return f"transformers reads no blocks into a {type(module).__name__}. {remedy}"
    shape = state.tensors[key].shape
    if any(size > side and size % side for size, side in zip(shape, to.block, strict=True)):
        return (
            "blocks of {} by {} do not divide the weight, ".format(*to.block)
            + f"so transformers would apply the wrong scales. {remedy}"
        )
    return None
