"""Tracks which values of a dynamo graph and its subgraphs are weights, and which activations."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx

from ..compat import dispatch, schemas, sources, symbolic
from ..model.names import WRAPPERS

_CONTAINERS = {"_modules", "_parameters", "_buffers", "__dict__", "getattr"}
_INPLACE = re.compile(
    r"\w*[^_]_|(__)?(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|matmul|and|or|xor))(__)?"
)
# These read only the shape, dtype or device of their second argument, or of their first.
_LIKE_SECOND = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_LIKE_FIRST = re.compile(r"new_\w+|\w+_like")


def op_name(node: fx.Node) -> str:
    """Return one name for ``torch.mm``, ``Tensor.mm`` and ``aten.mm.default``."""
    if node.op == "call_method":
        return str(node.target)
    if node.op == "call_function":
        return getattr(node.target, "__name__", "").split(".")[0]
    return ""


def is_torch_op(node: fx.Node) -> bool:
    if name := schemas.custom_op_name(node.target):
        return name.startswith("aten::")
    package = (getattr(node.target, "__module__", None) or "torch").split(".")[0]
    return package in ("torch", "_operator")


def value_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def meta_without_value(node: fx.Node) -> dict[str, Any]:
    return {key: value for key, value in node.meta.items() if key != "example_value"}


def tensor_values(nodes: Iterable[fx.Node]) -> dict[fx.Node, torch.Tensor]:
    return {x: value for x in nodes if isinstance(value := value_of(x), torch.Tensor)}


def shape_hint(tensor: torch.Tensor) -> torch.Size:
    return torch.Size(map(symbolic.hint, tensor.shape))


def tensor_inputs(node: fx.Node) -> list[fx.Node]:
    """Return the inputs whose data the node reads, as opposed to only their metadata."""
    inputs = [
        x for x in node.all_input_nodes if isinstance(value_of(x), torch.Tensor | tuple | list)
    ]
    if _LIKE_FIRST.fullmatch(op_name(node)):
        return inputs[1:]
    return inputs[:1] if op_name(node) in _LIKE_SECOND else inputs


def mutated_inputs(node: fx.Node) -> list[fx.Node]:
    """Return the inputs that the node mutates."""
    targets = schemas.written_arguments(node.target, node.args, node.kwargs)
    targets.append(node.kwargs.get("out"))
    if _INPLACE.fullmatch(op_name(node)) or _is_told_inplace(node):
        targets.append(node.args[0] if node.args else node.all_input_nodes[:1])
    written: list[fx.Node] = []
    fx.map_arg(targets, written.append)
    return written


def _is_told_inplace(node: fx.Node) -> bool:
    names = inspect.getfullargspec(node.target).args if inspect.isfunction(node.target) else []
    return bool((dict(zip(names, node.args, strict=False)) | node.kwargs).get("inplace"))


def dotted_name(source: str) -> str:
    """Turn the source ``L['self']._modules['layers']._modules['0'].mlp`` into ``layers.0.mlp``."""
    _, _, path = source.partition("]")
    path = re.sub(r"^\[\d+\]", "", path) if re.search(r"\['args'\]", source) else path
    parts = re.findall(r"[^\s.,'\"\[\]()]+", path)
    return ".".join(part for part in parts if part not in WRAPPERS | _CONTAINERS)


def module_name(node: fx.Node, parameter: str = "") -> str:
    """Return the name of the model's innermost module whose forward created this node.

    The model is the variable that holds the source `parameter`, or else the outermost caller. Other
    modules are skipped, such as the global ones that Hugging Face wraps kernels in.
    """
    stack = sources.module_stack(node)
    if not stack:
        return ""
    is_registered = re.search(r"\b_parameters\b", parameter)
    variable = (parameter if is_registered else stack[0]).partition("]")[0].rpartition("(")[2]
    return next((dotted_name(x) for x in reversed(stack) if f"{variable}]" in x), "")


class Provenance:
    """Tells a graph's weights from its activations.

    A weight is a parameter, or is computed from parameters, buffers and constants alone.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self.enclosing: dict[fx.Node, tuple[str, ...]] = {}
        """Every node in program order, with the higher-order ops whose body it is in."""
        self.same_value_as: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        """The nodes that hold the same value on the other side of a subgraph's boundary."""
        self.callers: dict[fx.Graph, fx.Node] = {}
        """The call of the higher-order op that each subgraph is the body of."""
        self._parameters = {x: _as_input(x) for x in module.graph.find_nodes(op="placeholder")}
        self._overwritten: set[int] = set()
        """The storages that an activation was written to."""
        self._filled: dict[int, frozenset[fx.Node]] = defaultdict(frozenset)
        """The parameters that were written to each storage."""
        self._walk(module, ())

    def parameters(self, node: fx.Node) -> frozenset[fx.Node]:
        """Return the parameters that a weight derives from, or an empty set for any other value."""
        own = self._parameters.get(node)
        if own is None or own or _storage(node) in self._overwritten:
            return own or frozenset()
        return self._filled.get(_storage(node), own)

    def is_activation(self, node: fx.Node) -> bool:
        return self._parameters.get(node) is None

    def _walk(self, module: fx.GraphModule, enclosing: tuple[str, ...]) -> None:
        for node in module.graph.nodes:
            self.enclosing[node] = enclosing
            if node.op != "placeholder":
                found = self._parameters[node] = self._derive(node)
                for storage in map(_storage, mutated_inputs(node)):
                    if found is None:
                        self._overwritten.add(storage)
                    else:
                        self._filled[storage] |= found
            if bodies := list(_bodies(module, node)):
                self._enter(bodies, node, (*enclosing, op_name(node)))

    def _derive(self, node: fx.Node) -> frozenset[fx.Node] | None:
        """Return the parameters that the node derives from, or None for an activation."""
        found: frozenset[fx.Node] = frozenset()
        for source in tensor_inputs(node):
            if self.is_activation(source) or _storage(source) in self._overwritten:
                return None
            found |= self.parameters(source)
        return found

    def _enter(
        self, bodies: list[fx.GraphModule], call: fx.Node, enclosing: tuple[str, ...]
    ) -> None:
        operands: list[Any] = []
        fx.map_arg(call.args, operands.append)
        for body in bodies:
            if body.graph in self.callers:  # one body, called several times
                continue
            self.callers[body.graph] = call
            placeholders = body.graph.find_nodes(op="placeholder")
            # An input with no operand is a result's gradient, and a weight's is not an activation.
            self._parameters.update(dict.fromkeys(placeholders, self._parameters[call]))
            for outer, inner in zip(reversed(operands), reversed(placeholders), strict=False):
                self._parameters[inner] = self._parameters.get(outer)
                self.same_value_as[outer].append(inner)
            self._walk(body, enclosing)
            results: Any = body.graph.output_node().args[0]
            if op_name(call) == "autograd_function_apply":
                # The forward returns its outputs and the saved tensors, which the backward takes.
                results, operands = results if body is bodies[0] else (None, [])
                results = [results] if isinstance(results, fx.Node) else results
            for user in call.users:
                if op_name(user) == "getitem" and isinstance(results, tuple | list):
                    at: Any = user.args[1]
                    if at < len(results) and isinstance(results[at], fx.Node):
                        self.same_value_as[results[at]].append(user)


def _as_input(node: fx.Node) -> frozenset[fx.Node] | None:
    """Classify a graph input: {node} for a parameter, {} for a buffer, None for an activation."""
    value = value_of(node)
    if isinstance(value, torch.nn.Parameter):
        return frozenset([node])
    if re.search(r"\b_buffers('\])?\[", sources.source_of(node)):
        return frozenset()
    owner = sources.owner_of(node) if isinstance(value, torch.Tensor) else None
    if owner is None:
        return None
    tensor = sources.real_value(node)
    if tensor is not getattr(owner.module, owner.attribute, None):  # it is in a list, or a cache
        return None
    if owner.parameter_name() or (tensor.is_leaf and tensor.requires_grad):
        return frozenset([node])
    # What is left is a constant, or an activation that the module kept from an earlier call.
    return None if tensor.requires_grad else frozenset()


def _storage(node: Any) -> int:
    value = value_of(node)
    return dispatch.storage_of(value) if isinstance(value, torch.Tensor) else id(node)


def _bodies(module: fx.GraphModule, node: fx.Node) -> Iterator[fx.GraphModule]:
    for argument in node.all_input_nodes:
        if argument.op == "get_attr":
            body = getattr(module, str(argument.target), None)
            if isinstance(body, fx.GraphModule):
                yield body
