"""Follows values through a dynamo graph and its subgraphs: which are weights, and who uses them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from .. import compat

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_CONTAINERS = {"_modules", "_parameters", "_buffers", "__dict__", "getattr"}
_INPLACE_OPERATORS = {"setitem", "iadd", "isub", "imul", "itruediv"}
# These read only the shape, dtype or device of their second argument, or of their first.
_LIKE_SECOND = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_LIKE_FIRST = re.compile(r"new_\w+|\w+_like")


def op_name(node: fx.Node) -> str:
    """One name for ``torch.mm``, ``Tensor.mm`` and ``aten.mm.default``."""
    if node.op == "call_method":
        return str(node.target)
    if node.op == "call_function":
        return getattr(node.target, "__name__", "").split(".")[0]
    return ""


def value_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def tensor_inputs(node: fx.Node) -> list[fx.Node]:
    """The inputs whose contents the node reads."""
    inputs = [
        x for x in node.all_input_nodes if isinstance(value_of(x), torch.Tensor | tuple | list)
    ]
    if _LIKE_FIRST.fullmatch(op_name(node)):
        return inputs[1:]
    return inputs[:1] if op_name(node) in _LIKE_SECOND else inputs


def dotted_name(source: str) -> str:
    """``L['self']._modules['layers']._modules['0'].mlp`` becomes ``layers.0.mlp``."""
    _, _, path = source.partition("]")
    path = re.sub(r"^\[\d+\]", "", path) if re.search(r"\['args'\]", source) else path
    parts = re.findall(r"[^\s.,'\"\[\]()]+", path)
    return ".".join(part for part in parts if part not in _WRAPPERS | _CONTAINERS)


def unwrapped(name: str) -> str:
    """A name from ``named_modules()`` without the levels that torch's wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def module_name(node: fx.Node) -> str:
    """The innermost module whose forward made this node, relative to what was compiled."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return dotted_name(stack[-1][0]) if stack else ""


class Provenance:
    """A weight is a parameter, or is computed from parameters, buffers and constants alone."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.enclosing: dict[fx.Node, tuple[str, ...]] = {}
        """Every node in program order, with the higher-order ops whose body it is in."""
        self.continues_as: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        """The nodes that hold the same value on the other side of a subgraph's boundary."""
        self._parameters: dict[fx.Node, frozenset[fx.Node] | None] = {}
        self._overwritten: set[int] = set()
        for node in module.graph.find_nodes(op="placeholder"):
            if isinstance(value_of(node), torch.nn.Parameter):
                self._parameters[node] = frozenset([node])
            elif "._buffers[" in compat.source_of(node):
                self._parameters[node] = frozenset()
        self._walk(module, ())

    def parameters(self, node: fx.Node) -> frozenset[fx.Node]:
        """The parameters that a weight is computed from. Empty for any other value."""
        return self._parameters.get(node) or frozenset()

    def is_activation(self, node: fx.Node) -> bool:
        return self._parameters.get(node) is None

    def _walk(self, module: fx.GraphModule, enclosing: tuple[str, ...]) -> None:
        for node in module.graph.nodes:
            self.enclosing[node] = enclosing
            if node.op != "placeholder":
                self._parameters[node] = self._derive(node)
            for body in _bodies(module, node):
                self._enter(body, node, (*enclosing, op_name(node)))

    def _derive(self, node: fx.Node) -> frozenset[fx.Node] | None:
        """None for an activation."""
        found: frozenset[fx.Node] = frozenset()
        for source in tensor_inputs(node):
            parameters = self._parameters.get(source)
            if parameters is None or _storage(source) in self._overwritten:
                name = op_name(node)
                if name in _INPLACE_OPERATORS or re.fullmatch(r"\w+[^_]_", name):
                    self._overwritten.add(_storage(node.args[0]))
                return None
            found |= parameters
        return found

    def _enter(self, body: fx.GraphModule, call: fx.Node, enclosing: tuple[str, ...]) -> None:
        if next(iter(body.graph.nodes)) in self.enclosing:  # one body, called several times
            return
        operands: list[fx.Node] = []
        fx.map_arg(call.args, operands.append)
        placeholders = body.graph.find_nodes(op="placeholder")
        for outer, inner in zip(reversed(operands), reversed(placeholders), strict=False):
            self._parameters[inner] = self._parameters.get(outer)
            self.continues_as[outer].append(inner)
        self._walk(body, enclosing)
        results = body.graph.output_node().args[0]
        for user in call.users:
            if op_name(user) == "getitem" and isinstance(results, tuple | list):
                result = results[user.args[1]]  # type: ignore[index]
                if isinstance(result, fx.Node):
                    self.continues_as[result].append(user)


def _storage(node: Any) -> int:
    value = value_of(node)
    return compat.storage_of(value) if isinstance(value, torch.Tensor) else id(node)


def _bodies(module: fx.GraphModule, node: fx.Node) -> Iterator[fx.GraphModule]:
    for argument in node.all_input_nodes:
        if argument.op == "get_attr":
            body = getattr(module, str(argument.target), None)
            if isinstance(body, fx.GraphModule):
                yield body
