"""Finds a model's LM heads and MoE routers from its modules alone, without a graph."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from . import layers, names, roles
from .roles import Finding, Role

_GATE = re.compile(r"(\w+_)?(gate|gating|router)")


class Structure:
    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        """Take every module by its FQN, with the model itself under ""."""
        self.modules = modules
        embeddings = [x for x in modules.values() if isinstance(x, nn.Embedding)]
        self._embedding_weights = {id(x) for table in embeddings for x in _own_parameters(table)}
        self._vocabularies = {table.num_embeddings for table in embeddings}
        self._linears = [name for name, x in modules.items() if layers.weight_shape(x)]
        self._parts_of_heads = roles.parts_of_heads(self._linears)
        self._declared_heads = set(_declared_heads(modules))

    @classmethod
    def of(cls, model: nn.Module) -> "Structure":
        modules = model.named_modules(remove_duplicate=False)
        # A wrapped module has the same FQN as its wrapper, and replaces it.
        return cls({names.clean_fqn(name): module for name, module in modules})

    def finding(self, name: str) -> Finding | None:
        """Return why this module or top-level parameter is an LM head or a MoE router, or None."""
        if found := roles.by_name(name):
            return found
        if name not in self.modules:
            return None
        return self._head(name) or self._router(name) or self._head_by_width(name)

    def is_tied(self, parameter: nn.Parameter) -> bool:
        """Return whether the parameter is an embedding's weight."""
        return id(parameter) in self._embedding_weights

    def _head(self, name: str) -> Finding | None:
        module = self.modules[name]
        if any(map(self.is_tied, _own_parameters(module))):
            return roles.TIED_HEAD
        if name in self._parts_of_heads:
            return roles.PART_OF_A_HEAD
        if module in self._declared_heads:
            return Finding(Role.HEAD, "get_output_embeddings returns it")
        layer = names.adapted_layer(name) or names.without_peft(name)
        return (
            roles.NAMED_HEAD if layer.endswith(".output") and self._has_vocab_width(layer) else None
        )

    def _has_vocab_width(self, name: str) -> bool:
        """Return whether the layer's width is the vocabulary size of an embedding beside it."""
        beside = self.modules[names.parent(name)].modules() if name in self.modules else ()
        sizes = {x.num_embeddings for x in beside if isinstance(x, nn.Embedding)}
        return bool(sizes) and self._width(name) in sizes

    def _router(self, name: str) -> Finding | None:
        parts = name.split(".")
        for at, part in enumerate(parts):
            if (experts := self.modules.get(names.join(*parts[:at], "experts"))) is None:
                continue
            width, gate = self._width(names.join(*parts[: at + 1])), _GATE.fullmatch(part)
            # A prefixed name may be a projection's, as in `shared_gate`.
            if gate and not (gate[1] and width and width > layers.count_experts(experts)):
                return Finding(Role.ROUTER, "it is the gate beside the experts")
            if at == len(parts) - 1 and width and width == layers.count_experts(experts):
                return Finding(Role.ROUTER, "it has one output for each of the experts beside it")
        return None

    def _head_by_width(self, name: str) -> Finding | None:
        if name == self._last_top_level_linear and self._width(name) in self._vocabularies:
            return Finding(Role.HEAD, "it is as wide as an embedding is long")
        return None

    @functools.cached_property
    def _last_top_level_linear(self) -> str | None:
        """The last top-level linear's name, or None if some linear is known to be the head."""
        if any(roles.is_head(roles.by_name(x) or self._head(x)) for x in self._linears):
            return None
        return next((x for x in reversed(self._linears) if x and "." not in x), None)

    def _width(self, name: str) -> int | None:
        return getattr(self.modules.get(name), "out_features", None)


def _own_parameters(module: nn.Module) -> Iterator[nn.Parameter]:
    """Return a module's own parameters. Reading ``.weight`` would make ZeRO-3 gather it."""
    return module.parameters(recurse=False)


def _declared_heads(modules: Mapping[str, Any]) -> Iterator[nn.Module]:
    """Yield the LM heads that transformers' models declare, with the PEFT layers inside them."""
    for module in modules.values():
        if hasattr(type(module), "get_output_embeddings"):
            with contextlib.suppress(NotImplementedError, AttributeError):
                yield from module.get_output_embeddings().modules()
