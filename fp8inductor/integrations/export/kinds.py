"""Tells layers apart without a graph: by their names, their classes and their places."""

import re
from typing import Any

from torch import nn

from ...core.options import Options
from ...planning import linears, rules
from ...reporting.names import is_within, join, parent
from .. import blocks
from . import skeleton
from .state import State


class Kinds:
    def __init__(self, state: State) -> None:
        self._state = state
        model: Any = state.skeleton
        modules = dict(model.named_modules(remove_duplicate=False))
        tables = [x for x in state.modules.values() if isinstance(x, nn.Embedding)]
        self._tables = {id(table.weight) for table in tables}
        self._vocabularies = {table.num_embeddings for table in tables}
        head = getattr(model, "get_output_embeddings", lambda: None)()
        self._heads = {name for name, module in modules.items() if module is head}
        repeated = blocks.repeated(state.model) or [state.model]
        self._in_blocks = {x for block in repeated for x in block.modules()}
        self.towers: list[str] = []
        """The encoders and projectors of a multimodal model."""
        self._layer_lists = [""]
        if skeleton.is_pretrained(model):
            self.towers = skeleton.towers(model)
            lists = [name for name, x in modules.items() if isinstance(x, nn.ModuleList)]
            self._layer_lists = lists or [""]

    def is_stack(self, key: str) -> bool:
        tensor = self._state.tensors[key]
        of_experts = "Experts" in type(self._state.modules.get(parent(key))).__name__
        of_experts |= "experts" in parent(key).split(".")
        return of_experts and tensor.dim() == 3 and isinstance(tensor, nn.Parameter)

    def is_weight(self, key: str) -> bool:
        """Return whether a loader may take the tensor for the weight of a linear or of experts."""
        name = parent(key)
        is_matrix = key == join(name, "weight") and self._state.tensors[key].dim() == 2
        is_layer = is_matrix and (self._is_linear(name) or self.is_router(name))
        return is_layer or self.is_stack(key)

    def _is_linear(self, name: str) -> bool:
        return name in self._state.modules and bool(linears.weight_shape(self._state.modules[name]))

    def is_conv1d(self, name: str) -> bool:
        return self._is_linear(name) and not isinstance(self._state.modules[name], nn.Linear)

    def is_router(self, name: str) -> bool:
        """Return whether the layer is a MoE router, by its name or by the experts beside it."""
        gate = re.fullmatch(r"(.*\.)?(\w*gate|\w*router)(\..*)?", name)
        is_gate = bool(gate and f"{gate[1] or ''}experts" in self._state.modules)
        return "router" in name.split(".") or is_gate or self._scores_experts(name)

    def _scores_experts(self, name: str) -> bool:
        """Return whether the layer has one output for each of the experts beside it."""
        experts = self._state.modules.get(join(parent(name), "experts"))
        if experts is None or not self._is_linear(name):
            return False
        stacks = [x for x in experts.parameters(recurse=False) if x.dim() == 3]
        count = len(stacks[0]) if stacks else len(list(experts.children()))
        return getattr(self._state.modules[name], "out_features", None) == count

    def is_head(self, name: str) -> bool:
        module = self._state.modules[name]
        if not self._is_linear(name) or self.is_router(name):
            return False
        is_wide = "." not in name and getattr(module, "out_features", 0) in self._vocabularies
        is_known = name in self._heads or self.is_tied_to_embedding(name)
        is_named = bool(rules.by_name(name, Options()).head)
        return is_named or is_known or (is_wide and not self._heads)

    def is_tied_to_embedding(self, name: str) -> bool:
        return id(getattr(self._state.modules[name], "weight", None)) in self._tables

    def is_in_a_block(self, name: str) -> bool:
        """Return whether the layer is in a block that `prepare` compiles."""
        return self._state.modules[name] in self._in_blocks

    def is_in_a_language_layer(self, name: str) -> bool:
        """Return whether the layer is in the part of a model that servers build quantised."""
        in_tower = any(is_within(name, tower) for tower in self.towers)
        return not in_tower and any(is_within(name, layers) for layers in self._layer_lists)
