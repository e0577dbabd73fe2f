"""Classify the layers of an exported model, as loaders and servers see them."""

from typing import Any

from torch import nn

from ..core.options import Options
from ..model import layers
from ..model.names import is_within, join, parent
from ..model.roles import Role
from ..model.rules import Rule
from ..model.structure import Structure
from ..runtime import prepared
from . import skeleton
from .state import State


class LayerKinds:
    def __init__(self, state: State) -> None:
        self._state, self._structure = state, Structure(state.modules)
        self._owners = {x: owner for owner in prepared.owners(state.model) for x in owner.names}
        self._compiled = {
            x for owner in set(self._owners.values()) for y in owner.blocks for x in y.modules()
        }
        model: Any = state.skeleton
        self.towers: list[str] = []
        """The encoders and projectors of a multimodal model."""
        self._layer_lists = [""]
        if skeleton.is_pretrained(model):
            self.towers = skeleton.towers(model)
            lists = [name for name, x in model.named_modules() if isinstance(x, nn.ModuleList)]
            self._layer_lists = lists or [""]

    def rule(self, name: str, options: Options) -> Rule:
        """Return a layer's rule. `prepare`'s patterns hold, unless others replace them."""
        rule = Rule.of(name, options, self._structure.finding(name))
        if owner := self._owners.get(self._state.modules[name]):
            trained = owner.rule_of(self._state.modules[name])
            rule = Rule(
                rule.excluded if options.exclude else trained.excluded,
                rule.included if options.include else trained.included,
                rule.finding or trained.finding,
            )
        return rule

    def _has_role(self, name: str, role: Role) -> bool:
        finding = self.rule(name, Options()).finding if name in self._state.modules else None
        return finding is not None and finding.role is role

    def is_expert_stack(self, key: str) -> bool:
        owner = self._state.modules.get(parent(key))
        return layers.is_expert_stack(owner, parent(key), self._state.tensors[key])

    def is_weight(self, key: str) -> bool:
        """Return whether a loader may treat the state_dict key as a linear's or experts' weight."""
        name = parent(key)
        is_matrix = key == join(name, "weight") and self._state.tensors[key].dim() == 2
        is_layer = is_matrix and (self._is_linear(name) or self.is_router(name))
        return is_layer or self.is_expert_stack(key)

    def _is_linear(self, name: str) -> bool:
        return name in self._state.modules and bool(layers.weight_shape(self._state.modules[name]))

    def is_conv1d(self, name: str) -> bool:
        return self._is_linear(name) and not isinstance(self._state.modules[name], nn.Linear)

    def is_router(self, name: str) -> bool:
        return self._has_role(name, Role.ROUTER)

    def is_head(self, name: str) -> bool:
        return self._is_linear(name) and self._has_role(name, Role.HEAD)

    def is_tied_to_embedding(self, name: str) -> bool:
        return any(map(self._structure.is_tied, self._state.modules[name].parameters(False)))

    def is_left_eager(self, name: str) -> bool:
        """Return whether the layer is outside the blocks of a prepared model."""
        module = self._state.modules[name]
        return module in self._owners and module not in self._compiled

    def is_in_language_block(self, name: str) -> bool:
        """Return whether the layer is in the language model's blocks, which servers quantize."""
        in_tower = any(is_within(name, tower) for tower in self.towers)
        return not in_tower and any(is_within(name, layers) for layers in self._layer_lists)
