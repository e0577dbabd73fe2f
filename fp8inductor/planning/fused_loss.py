"""Finds the heads whose logits feed only a cross-entropy, so that both can become one op.

    linear [+ a LoRA adapter] -> casts, scales, tanh, reshapes, slices of tokens -> cross_entropy

The softmax's input may also feed ``logsumexp``, as for a z-loss, ``argmax`` and an entropy.
"""

import operator
from collections.abc import Iterator, Mapping, Set
from typing import Any, NamedTuple

import sympy
import torch
import torch.nn.functional as F
from torch import fx

from ..compat import dispatch, symbolic
from ..core.formats import HIGH_PRECISION
from ..loss.settings import Step
from .provenance import is_torch_op, mutated_inputs, op_name, tensor_inputs, tensor_values, value_of
from .sites import Site

MIN_LOGITS = 2**27
"""Fewer logits take too little memory and time to be worth the launches of a fused loss."""

_CASTS = {"float", "bfloat16", "half", "to", "type", "type_as", "contiguous", "clone"}
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_QUERIES = {"size", "dim", "numel"}
_OPERANDS = ("input", "weight", "bias")
_GRAD_MODE = "_set_grad_enabled"
_LOSS_DEFAULTS = {
    **dict.fromkeys(("input", "target", "weight", "size_average")),
    **{"ignore_index": -100, "reduce": None, "reduction": "mean", "label_smoothing": 0.0},
}


class NotFusableError(Exception):
    """Says why a head stays apart from its loss."""


class Linear(NamedTuple):
    """A ``linear`` or a ``matmul``. Marking another site may replace the node of its input."""

    node: fx.Node

    @property
    def operands(self) -> list[Any]:
        """The input, the weight and the bias, if there is one."""
        named = dict(zip(_OPERANDS, self.node.args, strict=False)) | self.node.kwargs
        return [named[name] for name in _OPERANDS if named.get(name) is not None]

    @property
    def is_out_by_in(self) -> bool:
        return op_name(self.node) == "linear"


class Path(NamedTuple):
    """What has happened to the head's output."""

    steps: tuple[Step, ...] = ()
    slices: tuple[fx.Node, ...] = ()
    """The ``getitem`` nodes that have picked tokens."""
    adapter: Linear | None = None
    adapter_scale: float = 1.0


class FusedLoss(NamedTuple):
    head: Linear
    path: Path
    loss: fx.Node
    extras: Mapping[fx.Node, str]
    """The other readers of the softmax's input, each with its name in `Settings.extras`."""

    @property
    def arguments(self) -> dict[str, Any]:
        return _loss_arguments(self.loss)


def min_tokens(in_features: int, classes: int) -> int:
    """Return the tokens from which a head is fused.

    Its weight's gradient is then alive between the two passes, and must not outweigh the logits.
    """
    return max(-(-MIN_LOGITS // classes), in_features)


def guardable_sizes(module: fx.GraphModule) -> set[sympy.Expr]:
    """Return the dynamic sizes that may be guarded on. Ask before any guard narrows a range."""
    values = map(value_of, module.graph.find_nodes(op="placeholder"))
    return {symbolic.expression(x) for x in values if symbolic.can_guard(x)}


def is_large(site: Site, guardable: Set[sympy.Expr] = frozenset()) -> bool:
    """Return whether the logits are worth fusing. Another answer recompiles, if it may."""
    tokens = site.symbolic_tokens
    tokens = tokens if symbolic.expression(tokens).free_symbols <= guardable else site.tokens
    return bool(tokens >= min_tokens(site.in_features, site.out_features))


def match(site: Site, module: fx.GraphModule) -> FusedLoss:
    """Return the head's loss, or raise a `NotFusableError`."""
    if site.node.graph is not module.graph:
        raise NotFusableError("it is inside a checkpoint or another higher-order op")
    if not (head := _as_linear(site.node)) or head.operands[1] is not site.weight:
        raise NotFusableError("it is not a linear of plain tensors")
    readers = list(_readers(site.node, Path(), head))
    losses = [node for node, name, _ in readers if name == "loss"]
    if len(losses) != 1:
        raise NotFusableError(f"its logits feed {len(losses)} cross-entropies in this graph")
    (loss,), paths = losses, {path for _, _, path in readers}
    if len(paths) > 1:
        raise NotFusableError("its logits are also read at another point on their way to the loss")
    extras = {node: name for node, name, _ in readers if node is not loss}
    found = FusedLoss(head, paths.pop(), loss, extras)
    _check_loss(found)
    _check_order(found)
    return found


def _as_linear(node: fx.Node) -> Linear | None:
    name = op_name(node) if is_torch_op(node) else ""
    if name != "linear" and not (name in ("matmul", "mm") and len(node.args) == 2):
        return None
    linear = Linear(node)
    values = [value_of(x) for x in (node, *linear.operands)]
    if not all(_is_plain(x) and x.dtype in HIGH_PRECISION for x in values):
        return None
    result, x, weight, *bias = values
    has_plain_bias = all(symbolic.same_shape(b.shape, result.shape[-1:]) for b in bias)
    is_known = not symbolic.is_data_dependent(x.numel())
    return linear if x.dim() > 1 and weight.dim() == 2 and has_plain_bias and is_known else None


def _is_plain(x: Any) -> bool:
    return dispatch.is_plain_tensor(x) and x.device.type in ("cpu", "cuda")


def _readers(node: fx.Node, path: Path, head: Linear) -> Iterator[tuple[fx.Node, str, Path]]:
    """Yield each result that is computed from these logits, with its name and the path to it."""
    for user in node.users:
        if _is_query(user):
            continue
        if reader := _as_reader(user, node):
            yield (*reader, path)
        elif (longer := _extend(path, user, node, head)) is not None:
            yield from _readers(user, longer, head)
        elif user.op == "output":
            raise NotFusableError("its logits leave the graph")
        else:
            raise NotFusableError(f"its logits also feed {op_name(user)}")


def _is_query(node: fx.Node) -> bool:
    return node.op == "call_method" and node.target in _QUERIES


def _only_user(node: fx.Node, name: str) -> fx.Node | None:
    users = [x for x in node.users if not _is_query(x)]
    is_match = len(users) == 1 and op_name(users[0]) == name and is_torch_op(users[0])
    return users[0] if is_match and tensor_inputs(users[0]) == [node] else None


def _reduces_classes(node: fx.Node, source: fx.Node) -> bool:
    dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
    return dim in (-1, value_of(source).dim() - 1) and _is_plain(value_of(node))


def _as_reader(node: fx.Node, logits: fx.Node) -> tuple[fx.Node, str] | None:
    """Return the result that this node computes or starts on, and that result's name."""
    if node.target is F.cross_entropy:
        is_matrix = value_of(logits).dim() == 2
        return (node, "loss") if _loss_arguments(node)["input"] is logits and is_matrix else None
    name = op_name(node)
    if not is_torch_op(node) or tensor_inputs(node) != [logits] or mutated_inputs(node):
        return None
    if name in ("logsumexp", "argmax") and _reduces_classes(node, logits):
        return node, name
    if name == "softmax" and _reduces_classes(node, logits):
        terms = _only_user(node, "special_entr")
        total = terms and _only_user(terms, "sum")
        if total and _reduces_classes(total, logits):
            return total, "entropy"
    users = list(node.users)
    if _swaps_classes_and_tokens(node, logits) and [x.target for x in users] == [F.cross_entropy]:
        return (users[0], "loss") if _loss_arguments(users[0])["input"] is node else None
    return None


def _swaps_classes_and_tokens(node: fx.Node, logits: fx.Node) -> bool:
    """Return whether it makes (batch, classes, tokens), which is how a cross-entropy takes 3D."""
    swaps: dict[str, list[Any]] = {
        "transpose": [(1, 2), (2, 1), (-1, -2), (-2, -1), (1, -1)],
        "permute": [(0, 2, 1)],
    }
    return value_of(logits).dim() == 3 and node.args[1:] in swaps.get(op_name(node), ())


def _extend(path: Path, node: fx.Node, logits: fx.Node, head: Linear) -> Path | None:
    """Return the path with this node at its end, or None if the fused op cannot do its work."""
    name, old, new = op_name(node), value_of(logits), value_of(node)
    if not (is_torch_op(node) and _is_plain(new) and new.dim() > 1) or mutated_inputs(node):
        return None
    if new.dtype not in HIGH_PRECISION or new.device != old.device:
        return None
    if new.requires_grad != old.requires_grad and name != "add":
        return None
    if name == "add" and path == Path() and len(node.all_input_nodes) == 2 and not node.kwargs:
        (other,) = set(node.all_input_nodes) - {logits}
        return _adapter_path(other, head) if symbolic.same_shape(new.shape, old.shape) else None
    if tensor_inputs(node) != [logits]:
        return None
    if name in _CASTS:
        return path
    if name in _RESHAPES:
        keeps_classes = symbolic.same_shape(new.shape[-1:], old.shape[-1:])
        return path if keeps_classes and new.dtype == old.dtype else None
    if node.target is operator.getitem and _picks_tokens(node.args[1], old.dim()):
        return path._replace(slices=(*path.slices, node))
    if (factor := _factor(node)) is not None:
        return path._replace(steps=(*path.steps, ("mul", factor)))
    is_first_cap = name == "tanh" and ("tanh", 0.0) not in path.steps
    return path._replace(steps=(*path.steps, ("tanh", 0.0))) if is_first_cap else None


def _factor(node: fx.Node) -> float | None:
    """Return the constant by which the node multiplies its one tensor."""
    if len(node.args) != 2 or node.kwargs or not is_torch_op(node):
        return None
    name, (left, right) = op_name(node), node.args
    if name == "mul":
        return next((float(x) for x in (left, right) if isinstance(x, int | float)), None)
    if name in ("div", "truediv") and isinstance(right, int | float) and right:
        return 1 / right
    return None


def _picks_tokens(index: Any, rank: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(x, slice) or x is Ellipsis or type(x) is int for x in parts):
        return False
    return parts[-1] == slice(None) or (len(parts) < rank and Ellipsis not in parts)


def _adapter_path(node: fx.Node, head: Linear) -> Path | None:
    """Return the path of ``head + node``, if `node` is a narrower linear that is only scaled."""
    scale = 1.0
    while len(node.users) == 1 and _is_plain(value_of(node)):
        if adapter := _as_linear(node):
            is_narrower = _width(adapter) < _width(head)
            shapes = (value_of(x).shape for x in (node, head.node))
            is_match = is_narrower and len(adapter.operands) == 2 and symbolic.same_shape(*shapes)
            return Path(adapter=adapter, adapter_scale=scale) if is_match else None
        factor = 1.0 if op_name(node) in _CASTS and is_torch_op(node) else _factor(node)
        if factor is None or value_of(node).dtype not in HIGH_PRECISION:
            return None
        scale, node = scale * factor, tensor_inputs(node)[0]
    return None


def _width(linear: Linear) -> int:
    return symbolic.hint(value_of(linear.operands[0]).size(-1))


def _loss_arguments(loss: fx.Node) -> dict[str, Any]:
    return _LOSS_DEFAULTS | dict(zip(_LOSS_DEFAULTS, loss.args, strict=False)) | loss.kwargs


def _check_loss(found: FusedLoss) -> None:
    named = found.arguments
    labels, class_weight = value_of(named["target"]), value_of(named["weight"])
    if not _is_plain(labels) or labels.dtype != torch.int64:
        raise NotFusableError("its labels are not class indices in a plain tensor")
    if class_weight is not None and (not _is_plain(class_weight) or class_weight.requires_grad):
        raise NotFusableError("its class weights are not a plain constant tensor")
    constants = (named["ignore_index"], named["label_smoothing"])
    is_legacy = named["size_average"] is not None or named["reduce"] is not None
    if is_legacy or not all(isinstance(x, int | float) for x in constants):
        raise NotFusableError("an argument of its loss is dynamic or deprecated")
    if not symbolic.hint(labels.numel()) or symbolic.is_data_dependent(labels.numel()):
        raise NotFusableError("its loss takes no tokens, or an unknown number")


def _check_order(found: FusedLoss) -> None:
    """Check that the head, and the extras ahead of the loss, may move to the loss's place."""
    nodes, early = list(found.loss.graph.nodes), early_readers(found)
    linears = [x for x in (found.head, found.path.adapter) if x]
    operands = [value_of(x) for y in linears for x in y.operands]
    first, last = min(nodes.index(x.node) for x in linears), nodes.index(found.loss)
    for node in nodes[first:last]:
        written = tensor_values(mutated_inputs(node)).values()
        is_opaque = node.op == "call_function" and not is_torch_op(node)
        if is_opaque or op_name(node) == _GRAD_MODE or dispatch.is_higher_order(node.target):
            raise NotFusableError(f"{op_name(node)} runs between it and its loss")
        if any(dispatch.shares_storage(x, y) for x in written for y in operands):
            raise NotFusableError("an operand changes between it and its loss")
        has_effect = written or "autocast" in op_name(node)
        if early and has_effect and nodes.index(node) > nodes.index(early[0]):
            raise NotFusableError("a side effect lies between a read of its logits and its loss")
    if not set(early).isdisjoint(found.loss.all_input_nodes):
        raise NotFusableError("its labels depend on its logits")


def early_readers(found: FusedLoss) -> list[fx.Node]:
    """Return the extras ahead of the loss and what is computed from them there, in order."""
    early: dict[fx.Node, None] = {}
    for node in found.loss.graph.nodes:
        if node is found.loss:
            break
        if node in found.extras or any(x in early for x in node.all_input_nodes):
            early[node] = None
    return list(early)
