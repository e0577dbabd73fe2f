"""The object that owns a prepared model: its options, structure, regions and hooks."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from .. import backend
from ..compat import dynamo
from ..model import layers, names
from ..model.roles import Finding
from ..model.rules import Rule
from ..model.structure import Structure
from ..planning import rules
from .region import Hook, Region

Feature = Callable[["PreparedModel"], None]
"""Adds its hooks to the regions, and pushes on `undo` whatever else it changes."""


class PreparedModel:
    def __init__(
        self, model: nn.Module, compiler: backend.Compiler, features: Sequence[Feature]
    ) -> None:
        self.model, self.compiler, self.options = model, compiler, compiler.options
        self._features = features
        self._regions: dict[nn.Module, Region] = {}
        self.undo = contextlib.ExitStack()
        self.findings: dict[str, Finding] = {}
        """The heads and routers that the planner has found in the graphs, by FQN."""
        self.gathers_in_fp8 = False
        self.cast_weights: set[tuple[nn.Module, str]] = set()
        """`fp8_frozen_weights` casts none again, since an adapter may have been merged into it."""
        self.recomputation_hooks: list[Hook] = []
        """They open around a checkpointed function that is no part of its block's graph."""
        self.stats: Any = None
        """The `Stats` of `stats.py`."""
        self._describe()

    def for_model(self, model: nn.Module) -> "PreparedModel":
        """Return an owner for another model, with the same options and graphs."""
        return PreparedModel(model, self.compiler, self._features)

    def _describe(self) -> None:
        model, structure = self.model, Structure.of(self.model)
        self.names = names.module_fqns(model)
        self.rules: dict[str, Rule] = rules.of_model(model, structure, self.options)
        """By the FQN of each site."""
        packed = [x for x in self.names if layers.is_quantized(x)]
        self.quantized = [self.names[x] for x in packed if not self.rule_of(x).excluded]
        """They get one warning together, and neither they nor their adapters get another."""
        adapted = set(map(names.without_peft, self.quantized))
        adapters = [x for x in self.rules if names.adapted_layer(x) in adapted]
        for name in (*self.quantized, *adapters):
            self.rules[name] = Rule(excluded="its own quantization")
        self.blocks = layers.repeated_blocks(model) or [model]
        inside = {module for block in self.blocks for module in block.modules()}
        linears = [x for x in self.names if layers.is_linear(x) and x not in self.blocks]
        self.inner_linears = [x for x in linears if x in inside]
        self.outer_linears = [x for x in linears if x not in inside]
        self.compiled = [*self.blocks, *filter(self._is_asked_for, self.outer_linears)]
        """The modules that dynamo compiles."""
        self._embeddings = {x: x.num_embeddings for x in self.names if isinstance(x, nn.Embedding)}
        self._outer_edges = [
            (parent, name, child)
            for parent in self.names
            for name, child in parent.named_children()
            if child in self.outer_linears
        ]

    def rule_of(self, module: nn.Module) -> Rule:
        """Return a module's rule, with what the planner has found out about it so far."""
        name = self.names[module]
        rule = self.rules.get(name) or Rule.of(name, self.options)
        return rule._replace(finding=rule.finding or self.findings.get(name))

    def is_large(self, linear: nn.Module) -> bool:
        return self.options.policy == "always" or layers.is_large_linear(linear)

    def is_wanted_head(self, linear: nn.Module) -> bool:
        return self.rule_of(linear).is_wanted_head(self.options) and self.is_large(linear)

    def _is_asked_for(self, linear: nn.Module) -> bool:
        return self.rule_of(linear).is_included or self.is_wanted_head(linear)

    def region(self, module: nn.Module) -> Region:
        if module not in self._regions:
            self._regions[module] = Region(dynamo.plain_call(module), module)
            self._regions[module].owner = self
        return self._regions[module]

    def add_hook(self, module: nn.Module, hook: Hook) -> None:
        self.region(module).hooks.append(hook)

    def install(self) -> None:
        """Leave the model as it was if a feature raises."""
        try:
            self.undo.callback(rules.stamp(self.model, self.rules))
            for feature in self._features:
                feature(self)
        except BaseException:
            self.remove()
            raise
        for module, region in self._regions.items():
            dynamo.replace_call(module, region)

    def remove(self) -> None:
        self.undo.close()
        self.recomputation_hooks = []
        for module, region in self._regions.items():
            region.function, region.hooks = dynamo.plain_call(module), []
            if dynamo.replaced_call(module) is region:
                dynamo.replace_call(module, None)

    def refresh(self) -> None:
        """Start over if the vocabulary was resized, or a linear outside the blocks was replaced."""
        is_resized = any(x.num_embeddings != size for x, size in self._embeddings.items())
        moved = [x for parent, name, x in self._outer_edges if getattr(parent, name, None) is not x]
        if not (is_resized or moved):
            return
        if not is_resized and set(self.model.modules()).issuperset(moved):  # only wrapped
            self._outer_edges = [edge for edge in self._outer_edges if edge[2] not in moved]
            return
        self.remove()
        self._regions = {self.model: self.region(self.model)}
        # The first step's trace is garbage that holds autograd's nodes for the old shapes.
        gc.collect()
        self._describe()
        self.install()


def owners(model: nn.Module) -> Iterator[PreparedModel]:
    """Yield the owner of each prepared model that overlaps this one."""
    calls = map(dynamo.replaced_call, model.modules())
    yield from dict.fromkeys(x.owner for x in calls if isinstance(x, Region))
