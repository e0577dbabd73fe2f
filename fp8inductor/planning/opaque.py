"""Finds the weights that are multiplied inside a call that dynamo does not trace into.

A function under ``allow_in_graph`` or ``nonstrict_trace`` must support fake tensors, so it is run
on them. A custom op, a Triton kernel or a leaf function need not, and is judged by its shapes.
"""

import contextlib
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
from .meta_tensors import SourceTracker, meta_like
from .provenance import Provenance, is_torch_op, op_name, shape_hint, tensor_values, value_of

_Key = TypeVar("_Key")

_KINDS = {
    "flat_apply": "a nonstrict_trace function",
    "flat_apply_capture": "a nonstrict_trace function",
    "invoke_leaf_function": "a leaf function",
    "triton_kernel_wrapper_mutation": "a Triton kernel",
    "trampoline_autograd_apply": "an autograd.Function under allow_in_graph",
}
_MIN_DIM = 32
"""A skinnier parameter is more likely a convolution's filter or a state-space model's decay."""


class MatmulSize(NamedTuple):
    tokens: int
    out_features: int
    in_features: int


def describe_call(node: fx.Node) -> str | None:
    """Return a description of an opaque call for a warning, or None if it is not opaque."""
    if node.op != "call_function":
        return None
    if op_name(node) in _KINDS:
        return _KINDS[op_name(node)]
    if name := schemas.custom_op_name(node.target):
        return f"the custom op {name}" if "::" in name and not is_torch_op(node) else None
    return None if is_torch_op(node) else f"{op_name(node)}, which is under allow_in_graph,"


def multiplied_weights(node: fx.Node, provenance: Provenance) -> dict[fx.Node, MatmulSize]:
    """Return the inputs that are matmul weights inside the call, with each matmul's size."""
    tensors = tensor_values(node.all_input_nodes)
    weights = {x: value for x, value in tensors.items() if provenance.parameters(x)}
    data = {x: value for x, value in tensors.items() if provenance.is_activation(x)}
    too_small = (x.dim() < 2 and symbolic.hint(x.numel()) < _MIN_DIM**2 for x in weights.values())
    if not data or all(too_small):
        return {}
    if not schemas.custom_op_name(node.target):
        # The call may need more than a fake tensor has, such as a DTensor's mesh.
        with contextlib.suppress(Exception):
            return _by_tracing(node, set(weights), set(data))
    return by_shape(weights, list(data.values()), value_of(node))


def by_shape(
    weights: Mapping[_Key, Tensor], data: Sequence[Tensor], result: Any
) -> dict[_Key, MatmulSize]:
    """Guess from shapes which weights a call multiplies by its data."""
    results = [shape_hint(x) for x in tensors_in(result)]
    shapes = [shape_hint(x) for x in data if x.is_floating_point() and x.dim()]
    matrices = {node: shape_hint(x)[-2:] for node, x in weights.items() if x.dim() > 1}
    found = {}
    for (node, matrix), shape in itertools.product(matrices.items(), shapes):
        # A matmul with one non-square matrix changes the width. Adding positions does not.
        is_alone = len(matrices) == 1 or shape[-2:] == matrix
        is_pointwise = is_alone and matrix[0] != matrix[1] and results[:1] == [shape]
        if min(matrix) >= _MIN_DIM and shape[-1] in matrix and not is_pointwise:
            found[node] = MatmulSize(shape[:-1].numel(), *matrix)
    return found


def _by_tracing(
    node: fx.Node, weights: set[fx.Node], data: set[fx.Node]
) -> dict[fx.Node, MatmulSize]:
    # A fake mode of its own keeps guards and data-dependent sizes out of the graph being compiled.
    mode = dispatch.FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    with dispatch.no_dispatch_modes(), mode:
        fakes = {x: _fake_input(x) for x in node.all_input_nodes}
        args, kwargs = fx.map_arg((node.args, node.kwargs), fakes.__getitem__)
        assert callable(node.target)
        with _Recorder(fakes, weights, data) as recorder:
            node.target(*args, **kwargs)
    return recorder.found


def _fake_input(node: fx.Node) -> Any:
    if node.op == "get_attr" and not isinstance(value_of(node), Tensor):
        return operator.attrgetter(str(node.target))(node.graph.owning_module)
    return meta_like(value_of(node), fake=True)


class _Recorder(SourceTracker[fx.Node]):
    def __init__(
        self, inputs: Mapping[fx.Node, Any], weights: set[fx.Node], data: set[fx.Node]
    ) -> None:
        super().__init__(inputs.items())
        self.found: dict[fx.Node, MatmulSize] = {}
        self._weights = {x: inputs[x] for x in weights}
        self._data = data

    def on_op(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        tensors = tensors_in((args, kwargs))
        if op.overloadpacket in GEMMS:
            self._record_gemm(*tensors_in(args)[-2:])
        elif op.overloadpacket is torch.ops.aten._grouped_mm:
            self._record_gemm(*tensors[:2])
        elif op.namespace != "aten":
            weights = {node: x for x in tensors for node in self._source_weights(x)}
            self.found |= by_shape(weights, [*filter(self._is_data, tensors)], result)

    def _record_gemm(self, a: Tensor, b: Tensor) -> None:
        for weight, data in ((a, b), (b, a)):
            if self._is_data(data):
                tokens = data.numel() // max(a.shape[-1], 1)
                for node in self._source_weights(weight):
                    matrix = self._weights[node]
                    if matrix.dim() < 2:
                        matrix = weight.mT if weight is b else weight
                    self.found[node] = MatmulSize(symbolic.hint(tokens), *shape_hint(matrix)[-2:])

    def _is_data(self, x: Tensor) -> bool:
        return not self._data.isdisjoint(self.sources(x))

    def _source_weights(self, x: Tensor) -> set[fx.Node]:
        """Return the weights behind `x`. A flat one counts if, unlike a scale, it can hold `x`."""
        sources = set() if self._is_data(x) else self._weights.keys() & self.sources(x)
        is_matrix = x.dim() > 1 and min(shape_hint(x)[-2:]) >= _MIN_DIM
        return {
            node
            for node in sources
            if self._weights[node].dim() > 1
            or (is_matrix and self._weights[node].numel() >= shape_hint(x)[-2:].numel())
        }
