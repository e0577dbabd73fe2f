"""Recognises an ``autograd.Function`` that is a plain linear, such as DeepSpeed ZeRO-3's.

    forward:   x @ w.t() + bias
    backward:  grad @ w,  grad.t() @ x,  grad.sum(0)       ->  linear(x, w, bias)

Both bodies are reduced to matrix expressions, in which leading dimensions are flattened into rows.
Any other op or gradient, such as a straight-through estimator's, leaves the Function as it is.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..compat import symbolic
from ..core.formats import HIGH_PRECISION
from .provenance import is_torch_op, meta_without_value, op_name, value_of

_RESHAPES = {"view", "reshape", "flatten", "unflatten", "contiguous"}
_CASTS = {"to", "type_as", "float", "bfloat16", "half"}
_AUTOCAST = {"_enter_autocast", "_exit_autocast"}


@dataclass(frozen=True)
class _Operand:
    position: int | None
    """The index among the call's arguments, or None for grad_output."""
    transposed: bool = False


@dataclass(frozen=True)
class _Product:
    left: "_Expression"
    right: "_Expression"
    bias: _Operand | None = None


@dataclass(frozen=True)
class _ColumnSum:
    matrix: "_Expression"


_Expression = _Operand | _Product | _ColumnSum
_GRAD = _Operand(None)


class _NotLinearError(Exception):
    """A body does something that a linear and its gradients do not."""


class LinearFunction(NamedTuple):
    """The positions of a linear's operands among the arguments of the Function's call."""

    input: int
    weight: int
    bias: int | None
    is_out_by_in: bool
    """True if the weight is stored as (out, in), as in ``nn.Linear``."""


def match(call: fx.Node) -> LinearFunction | None:
    """Return the linear that this node computes, if it calls a Function that is exactly one."""
    if op_name(call) != "autograd_function_apply":
        return None
    try:
        return _match(call)
    except _NotLinearError:
        return None


def inline(call: fx.Node, linear: LinearFunction) -> None:
    """Replace the call by ``aten.linear``, which takes over its tags."""
    graph, (result,) = call.graph, _used_results(call)
    arguments: Any = call.args

    def emit(op: Any, *args: Any) -> fx.Node:
        with graph.inserting_before(call):
            node = graph.call_function(op, args)
        node.meta = meta_without_value(call)
        return node

    weight, bias = arguments[linear.weight], linear.bias and arguments[linear.bias]
    weight = weight if linear.is_out_by_in else emit(torch.ops.aten.t.default, weight)
    product = emit(torch.ops.aten.linear.default, arguments[linear.input], weight, bias)
    product.meta["example_value"] = value_of(result)
    result.replace_all_uses_with(product)
    bodies = [body for body in arguments[:2] if len(body.users) == 1]
    for node in (*call.users, call, *bodies):
        graph.erase_node(node)


def _used_results(call: fx.Node) -> list[fx.Node]:
    """Return the call's outputs that have users. Dynamo also returns intermediate values."""
    return [user for user in call.users if user.users or op_name(user) != "getitem"]


def _match(call: fx.Node) -> LinearFunction:
    arguments: Any = call.args
    used = _used_results(call)
    _require(len(used) == 1 and op_name(used[0]) == "getitem")
    _require(not call.kwargs.get("non_differentiable_idx") and not call.kwargs.get("dirty_idx"))
    forward, backward = (
        operator.attrgetter(body.target)(call.graph.owning_module).graph for body in arguments[:2]
    )
    positions = range(2, len(arguments))

    values = _evaluate(forward, [_Operand(at) for at in positions], is_backward=False)
    results, saved = forward.output_node().args[0]
    index = used[0].args[1]
    product = values.get(results[index])
    if not isinstance(product, _Product):
        raise _NotLinearError
    linear = _as_linear(product, [*map(value_of, arguments)], value_of(used[0]))

    incoming = [_GRAD if at == index else None for at in range(len(results))]
    values = _evaluate(backward, [*incoming, *map(values.get, saved)], is_backward=True)
    grad_right = _Product(_transpose(product.left), _GRAD)
    expected: dict[int | None, _Expression] = {
        linear.input: _Product(_GRAD, _transpose(product.right)),
        linear.weight: _transpose(grad_right) if linear.is_out_by_in else grad_right,
        linear.bias: _ColumnSum(_GRAD),
    }
    for at, gradient in zip(positions, backward.output_node().args[0], strict=True):
        if getattr(value_of(arguments[at]), "requires_grad", False):
            _require(values.get(gradient) == expected.get(at))
    return linear


def _as_linear(product: _Product, arguments: Sequence[Any], result: Tensor) -> LinearFunction:
    x, weight = product.left, product.right
    bias = product.bias.position if product.bias else None
    if not (isinstance(x, _Operand) and isinstance(weight, _Operand)):
        raise _NotLinearError
    assert x.position is not None and weight.position is not None
    _require(not x.transposed and x.position != weight.position)
    _require(arguments[weight.position].dim() == 2)
    _require(_shape(result)[:-1] == _shape(arguments[x.position])[:-1])
    _require(bias is None or _shape(arguments[bias]) == _shape(result)[-1:])
    return LinearFunction(x.position, weight.position, bias, weight.transposed)


def _evaluate(
    body: fx.Graph, inputs: Sequence[_Expression | None], *, is_backward: bool
) -> dict[fx.Node, _Expression]:
    """Return the expression of each tensor in a body, given those of its placeholders."""
    placeholders = zip(body.find_nodes(op="placeholder"), inputs, strict=True)
    values = {node: value for node, value in placeholders if value is not None}
    for node in body.nodes:
        name = op_name(node)
        is_size = isinstance(value_of(node), int | torch.SymInt | torch.Size)
        is_setting = name == "_set_grad_enabled" or (is_backward and name in _AUTOCAST)
        if node.op in ("placeholder", "output") or is_size or is_setting:
            continue
        _require(is_torch_op(node) or node.target is getattr)
        _require(isinstance(value_of(node), Tensor))
        # A cast in backward only rounds a gradient. One in forward may change the result's dtype.
        _require(is_backward or name not in _CASTS)
        values[node] = _expression_of(node, values)
        if name in ("iadd", "add_"):
            target = node.all_input_nodes[0]
            _require(op_name(target) in ("matmul", "mm", "linear"))
            _require(all(user is node or user.op == "output" for user in target.users))
            values[target] = values[node]
    return values


def _expression_of(node: fx.Node, values: dict[fx.Node, _Expression]) -> _Expression:
    name, result = op_name(node), value_of(node)
    inputs = [x for x in node.args if isinstance(value_of(x), Tensor) and isinstance(x, fx.Node)]
    _require(bool(inputs) and all(x in values for x in inputs) and result.dtype in HIGH_PRECISION)
    _require(name in _CASTS or node.kwargs.keys() <= {"dim"})
    tensors, operands = [value_of(x) for x in inputs], [values[x] for x in inputs]
    first = tensors[0]
    if name in _CASTS and result.device == first.device:
        return operands[0]
    is_reshape = name in _RESHAPES and result.dtype == first.dtype
    if is_reshape and _shape(result)[-1:] == _shape(first)[-1:]:
        return operands[0]
    if first.dim() == 2 and _is_transpose(node):
        return _transpose(operands[0])
    if name in ("matmul", "mm") and tensors[1].dim() == 2:
        return _Product(operands[0], operands[1])
    if name == "linear" and tensors[1].dim() == 2:
        product = _Product(operands[0], _transpose(operands[1]))
        return _add_bias(product, operands[2]) if operands[2:] else product
    if name == "addmm" and len(node.args) == 3:
        return _add_bias(_Product(operands[1], operands[2]), operands[0])
    if name in ("add", "iadd", "add_") and len(operands) == 2 and result.dtype == first.dtype:
        return _add_bias(operands[0], operands[1])
    if name == "sum" and _sums_rows(node, first.dim()):
        return _ColumnSum(operands[0])
    raise _NotLinearError


def _is_transpose(node: fx.Node) -> bool:
    name, dims = op_name(node), node.args[1:]
    if name == "transpose":
        return set(dims) in ({0, 1}, {-2, -1}, {0, -1}, {-2, 1})
    return name == "t" or (name == "getattr" and dims[0] in ("T", "mT"))


def _sums_rows(node: fx.Node, rank: int) -> bool:
    dims: Any = node.args[1] if len(node.args) == 2 else node.kwargs.get("dim")
    dims = dims if isinstance(dims, list | tuple) else [dims]
    is_static = all(isinstance(dim, int) for dim in dims)
    return rank > 1 and is_static and {dim % rank for dim in dims} == set(range(rank - 1))


def _transpose(matrix: _Expression) -> _Expression:
    if isinstance(matrix, _Operand):
        return _Operand(matrix.position, not matrix.transposed)
    if isinstance(matrix, _Product) and matrix.bias is None:
        return _Product(_transpose(matrix.right), _transpose(matrix.left))
    raise _NotLinearError


def _add_bias(product: _Expression, bias: _Expression) -> _Expression:
    if not (isinstance(product, _Product) and isinstance(bias, _Operand)):
        raise _NotLinearError
    _require(product.bias is None and not bias.transposed)
    return _Product(product.left, product.right, bias)


def _shape(tensor: Tensor) -> list[Any]:
    """Return sizes that compare without adding a guard."""
    return [*map(symbolic.expression, tensor.shape)]


def _require(condition: bool) -> None:
    if not condition:
        raise _NotLinearError
