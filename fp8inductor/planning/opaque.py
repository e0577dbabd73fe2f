"""Finds the weights that are multiplied inside a call that dynamo does not trace into.

A function under ``allow_in_graph`` or ``nonstrict_trace`` must work on fake tensors, so it is run
on some. A custom op, a Triton kernel or a leaf function need not, and is judged by its shapes.
"""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ..compat import dispatch, schemas, symbolic
from ..compat.dispatch import tensors_in
from ..ops import GEMMS
from .provenance import Provenance, is_torch_op, op_name, value_of
from .stand_ins import SourceTracker, stand_in

_Key = TypeVar("_Key")

_KINDS = {
    "flat_apply": "a nonstrict_trace function",
    "flat_apply_capture": "a nonstrict_trace function",
    "invoke_leaf_function": "a leaf function",
    "triton_kernel_wrapper_mutation": "a Triton kernel",
    "trampoline_autograd_apply": "an autograd.Function under allow_in_graph",
}
_THINNEST = 32
"""A thinner parameter is more likely a convolution's taps or a state-space model's decay."""


class Product(NamedTuple):
    tokens: int
    out_features: int
    in_features: int


def kind_of(node: fx.Node) -> str | None:
    """How a warning describes the call. None if it is not opaque."""
    if node.op != "call_function":
        return None
    if op_name(node) in _KINDS:
        return _KINDS[op_name(node)]
    if name := schemas.custom_op_name(node.target):
        return f"the custom op {name}" if "::" in name and not is_torch_op(node) else None
    return None if is_torch_op(node) else f"{op_name(node)}, which is under allow_in_graph,"


def multiplied_weights(node: fx.Node, provenance: Provenance) -> dict[fx.Node, Product]:
    """The inputs that are the weight of a matmul within the call."""
    tensors = {x: value for x in node.all_input_nodes if isinstance(value := value_of(x), Tensor)}
    weights = {x: value for x, value in tensors.items() if provenance.parameters(x)}
    data = {x: value for x, value in tensors.items() if provenance.is_activation(x)}
    if not data or all(
        x.dim() < 2 and symbolic.hint(x.numel()) < _THINNEST**2 for x in weights.values()
    ):
        return {}
    if not schemas.custom_op_name(node.target):
        try:
            return _by_running(node, set(weights), set(data))
        except Exception:  # it may need more than a stand-in has, such as a DTensor's mesh
            pass
    return by_shape(weights, list(data.values()), value_of(node))


def by_shape(
    weights: Mapping[_Key, Tensor], data: Sequence[Tensor], result: Any
) -> dict[_Key, Product]:
    """The weights that a call seems to multiply by its data."""
    results = [_shape(x) for x in tensors_in(result)]
    shapes = [_shape(x) for x in data if x.is_floating_point() and x.dim()]
    matrices = {node: _shape(x)[-2:] for node, x in weights.items() if x.dim() > 1}
    found = {}
    for (node, matrix), shape in itertools.product(matrices.items(), shapes):
        # A matmul with one non-square matrix changes the width. Adding positions does not.
        is_alone = len(matrices) == 1 or shape[-2:] == matrix
        is_pointwise = is_alone and matrix[0] != matrix[1] and results[:1] == [shape]
        if min(matrix) >= _THINNEST and shape[-1] in matrix and not is_pointwise:
            found[node] = Product(shape[:-1].numel(), *matrix)
    return found


def _shape(tensor: Tensor) -> torch.Size:
    return torch.Size(map(symbolic.hint, tensor.shape))


def _by_running(node: fx.Node, weights: set[fx.Node], data: set[fx.Node]) -> dict[fx.Node, Product]:
    # A fake mode of its own keeps guards and data-dependent sizes out of the graph being compiled.
    mode = dispatch.FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    with dispatch.no_dispatch_modes(), mode:
        stand_ins = {x: _stand_in(x) for x in node.all_input_nodes}
        args, kwargs = fx.map_arg((node.args, node.kwargs), stand_ins.__getitem__)
        assert callable(node.target)
        with _Recorder(stand_ins, weights, data) as recorder:
            node.target(*args, **kwargs)
    return recorder.found


def _stand_in(node: fx.Node) -> Any:
    if node.op == "get_attr" and not isinstance(value_of(node), Tensor):
        return operator.attrgetter(str(node.target))(node.graph.owning_module)
    return stand_in(value_of(node), meta=False)


class _Recorder(SourceTracker[fx.Node]):
    def __init__(
        self, inputs: Mapping[fx.Node, Any], weights: set[fx.Node], data: set[fx.Node]
    ) -> None:
        super().__init__(inputs.items())
        self.found: dict[fx.Node, Product] = {}
        self._weights = {x: inputs[x] for x in weights}
        self._data = data

    def on_op(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        tensors = tensors_in((args, kwargs))
        if op.overloadpacket in GEMMS:
            self._record_gemm(*tensors_in(args)[-2:])
        elif op.overloadpacket is torch.ops.aten._grouped_mm:
            self._record_gemm(*tensors[:2])
        elif op.namespace != "aten":
            weights = {node: x for x in tensors for node in self._weights_behind(x)}
            self.found |= by_shape(weights, [*filter(self._is_data, tensors)], result)

    def _record_gemm(self, a: Tensor, b: Tensor) -> None:
        for weight, data in ((a, b), (b, a)):
            if self._is_data(data):
                tokens = data.numel() // max(a.shape[-1], 1)
                for node in self._weights_behind(weight):
                    own = self._weights[node]
                    matrix = _shape(own if own.dim() > 1 else weight.mT if weight is b else weight)
                    self.found[node] = Product(symbolic.hint(tokens), *matrix[-2:])

    def _is_data(self, x: Tensor) -> bool:
        return not self._data.isdisjoint(self.sources(x))

    def _weights_behind(self, x: Tensor) -> set[fx.Node]:
        """A flat parameter counts if it is large enough to be the matrix, unlike a scale."""
        weights = set() if self._is_data(x) else self._weights.keys() & self.sources(x)
        is_matrix = x.dim() > 1 and min(_shape(x)[-2:]) >= _THINNEST
        return {
            node
            for node in weights
            if self._weights[node].dim() > 1
            or (is_matrix and self._weights[node].numel() >= _shape(x)[-2:].numel())
        }
