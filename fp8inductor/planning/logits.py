"""Detects logits by following a matmul's output to a loss or a top-k.

A cross-entropy may be written by hand, so each value on the way is given a kind. The loss is where
labels index the log-probabilities, or where logsumexp is combined with the label's logit.
Attention, gates and pooling normalise too, but do neither.
"""

import enum
import heapq
import re
from typing import Any

import torch
from torch import fx

from ..compat import symbolic
from ..model.roles import Finding, Role
from .provenance import Provenance, mutated_inputs, op_name, tensor_inputs, value_of

LOSS = Finding(Role.HEAD, "it feeds a cross-entropy")
_CONSUMERS = {
    **dict.fromkeys(("cross_entropy", "cross_entropy_loss", "nll_loss", "kl_div"), LOSS),
    "topk": Finding(Role.ROUTER, "it feeds a top-k"),
}


class Kind(enum.Enum):
    LOGITS = enum.auto()
    MAX = enum.auto()
    EXP = enum.auto()
    SUM_OF_EXP = enum.auto()
    LOGSUMEXP = enum.auto()
    PROBS = enum.auto()
    LOG_PROBS = enum.auto()
    PICKED_LOGITS = enum.auto()
    PICKED_EXP = enum.auto()
    PICKED_PROBS = enum.auto()
    LOSS = enum.auto()


# What any kind passes through: reshaping, casts, temperature, soft caps and TP.
_KEEP_KIND = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute"),
    *("t", "getitem", "contiguous", "clone", "chunk", "split", "narrow", "detach", "getattr"),
    *("unbind", "select", "stack", "cat", "concat", "movedim", "swapaxes", "moveaxis", "swapdims"),
    *("tensor_split", "split_with_sizes", "pad", "roll", "flip", "repeat", "ravel"),
    *("bfloat16", "half", "cpu", "cuda", "clamp_max", "nan_to_num", "minimum", "maximum"),
    *("to", "float", "double", "type", "type_as", "view_as", "reshape_as", "expand", "expand_as"),
    *("mul", "div", "add", "sub", "neg", "tanh", "sigmoid", "clamp", "clamp_min", "clip"),
    *("redistribute", "to_local", "full_tensor"),
    *("prim_redistribute", "prim_to_local"),  # their names in torch 2.11
}
# These keep a kind even though their other inputs are activations: masks, or indices of tokens.
_SELECTS = {"masked_fill", "where", "getitem", "index_select", "broadcast_tensors"}
_GATHERS = {"gather", "take_along_dim"}
_SYNONYMS = {"truediv": "div", "rsub": "sub", "amax": "max", "mean": "sum", "xlogy": "log"}

# The kind of an op's result, by the kind of its input and the op's name.
_TRANSITIONS = {
    (Kind.LOGITS, "softmax"): Kind.PROBS,
    (Kind.LOGITS, "log_softmax"): Kind.LOG_PROBS,
    (Kind.LOGITS, "logsumexp"): Kind.LOGSUMEXP,
    (Kind.LOGITS, "max"): Kind.MAX,
    (Kind.LOGITS, "exp"): Kind.EXP,
    (Kind.LOGITS, "sum"): Kind.PICKED_LOGITS,
    (Kind.EXP, "sum"): Kind.SUM_OF_EXP,
    (Kind.SUM_OF_EXP, "log"): Kind.LOGSUMEXP,
    (Kind.PROBS, "log"): Kind.LOG_PROBS,
    (Kind.LOG_PROBS, "exp"): Kind.PROBS,
    (Kind.LOG_PROBS, "softmax"): Kind.PROBS,
    (Kind.LOG_PROBS, "log_softmax"): Kind.LOG_PROBS,
    (Kind.LOG_PROBS, "sum"): Kind.LOSS,
    (Kind.PICKED_LOGITS, "exp"): Kind.PICKED_EXP,
    (Kind.PICKED_PROBS, "log"): Kind.LOSS,
    **{(x, "sum"): x for x in (Kind.PICKED_LOGITS, Kind.PICKED_PROBS, Kind.LOGSUMEXP)},
}
# The kind that is left once labels have picked one class for each token.
_PICKED = {
    Kind.LOGITS: Kind.PICKED_LOGITS,
    Kind.EXP: Kind.PICKED_EXP,
    Kind.PROBS: Kind.PICKED_PROBS,
    Kind.LOG_PROBS: Kind.LOSS,
}
# The kind of a product with an activation: one-hot or soft labels, or a mask on the tokens.
_WEIGHTED = {
    **{x: x for x in (Kind.LOG_PROBS, Kind.LOGSUMEXP, Kind.PICKED_LOGITS)},
    Kind.LOGITS: Kind.PICKED_LOGITS,
    Kind.PROBS: Kind.PICKED_PROBS,
}
# The kind of a sum, difference, product or quotient of two different kinds.
_COMBINED = {
    frozenset([Kind.LOGITS, Kind.MAX]): Kind.LOGITS,
    frozenset([Kind.LOGSUMEXP, Kind.MAX]): Kind.LOGSUMEXP,
    frozenset([Kind.PICKED_LOGITS, Kind.MAX]): Kind.PICKED_LOGITS,
    frozenset([Kind.LOGITS, Kind.LOGSUMEXP]): Kind.LOG_PROBS,
    frozenset([Kind.PICKED_LOGITS, Kind.LOGSUMEXP]): Kind.LOSS,
    frozenset([Kind.EXP, Kind.SUM_OF_EXP]): Kind.PROBS,
    frozenset([Kind.PICKED_EXP, Kind.SUM_OF_EXP]): Kind.PICKED_PROBS,
    frozenset([Kind.PROBS, Kind.LOG_PROBS]): Kind.LOG_PROBS,
}
_SCORES = {Kind.LOGITS, Kind.PROBS, Kind.LOG_PROBS}


class Logits:
    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self._order = {node: at for at, node in enumerate(provenance.enclosing)}
        self._depends_on_weights: set[fx.Node] = set()
        for node in provenance.enclosing:
            sources = [node, *tensor_inputs(node)]
            if provenance.parameters(node) or self._depends_on_weights.intersection(sources):
                self._depends_on_weights.update([node, *provenance.same_value_as.get(node, ())])

    def consumer(self, start: fx.Node, classes: int) -> Finding | None:
        """Return the evidence that `start`, with `classes` features, feeds a loss or a top-k."""
        kinds = {start: Kind.LOGITS}
        pending, seen = [(self._order[start], start)], {start}
        while pending:
            _, node = heapq.heappop(pending)  # in program order, so its inputs' kinds are known
            if node not in kinds:
                name = _canonical_name(node)
                scores = tensor_inputs(node)[: 2 if name == "kl_div" else 1]
                if name in _CONSUMERS and any(kinds.get(x) in _SCORES for x in scores):
                    return _CONSUMERS[name]
                if (kind := self._kind(node, kinds, classes)) is None:
                    continue
                if kind is Kind.LOSS:
                    return LOSS
                kinds.update(dict.fromkeys([node, *mutated_inputs(node)], kind))
            carried = self._provenance.same_value_as.get(node, [])
            kinds.update(dict.fromkeys(carried, kinds[node]))
            for user in {*node.users, *carried} - seen:
                heapq.heappush(pending, (self._order[user], user))
                seen.add(user)
        return None

    def _kind(self, node: fx.Node, kinds: dict[fx.Node, Kind], classes: int) -> Kind | None:
        name, inputs = _canonical_name(node), tensor_inputs(node)
        known = [x for x in inputs if x in kinds]
        if not known:
            return None
        source, kind = known[0], kinds[known[0]]
        if len(distinct := frozenset(kinds[x] for x in known)) > 1:
            return _COMBINED.get(distinct) if name in ("add", "sub", "mul", "div") else None
        if _picks_classes(node, source, classes):
            return _PICKED.get(kind)
        normalises = name in ("log_softmax", "logsumexp") or (kind, name) == (Kind.EXP, "sum")
        if normalises and not _is_class_dim(source, _argument(node, 1, "dim"), classes):
            return Kind.PROBS if name == "log_softmax" else None  # it pools over tokens
        if (kind, name) in _TRANSITIONS:
            return _TRANSITIONS[kind, name]
        if name in _SELECTS | _GATHERS:
            return kind
        if not any(self._provenance.is_activation(x) for x in inputs if x not in kinds):
            return kind if name in _KEEP_KIND else None
        if kind is Kind.LOGITS and name in ("add", "sub"):
            return kind if all(x in kinds or self._is_mask(x, node) for x in inputs) else None
        if name in ("einsum", "linalg_vecdot"):
            return Kind.PICKED_LOGITS if kind is Kind.LOGITS else _TRANSITIONS.get((kind, "sum"))
        return _WEIGHTED.get(kind) if name in ("mul", "div") else None

    def _is_mask(self, x: fx.Node, added_by: fx.Node) -> bool:
        """Tell a mask from a residual: it depends on no parameter, and has fed no layer yet."""
        pending, seen = [x], {x}
        while pending:
            if (node := pending.pop()) in self._depends_on_weights:
                return False
            earlier = {y for y in node.users if self._order[y] < self._order[added_by]}
            pending += earlier - seen
            seen |= earlier
        return True


def _canonical_name(node: fx.Node) -> str:
    """Return one name for all spellings of an op: ``sub``, ``sub_``, ``-=`` and ``__rsub__``."""
    name = re.sub(r"^special_|^i(?=add$|sub$|mul$|truediv$)", "", op_name(node).strip("_"))
    return _SYNONYMS.get(name, name)


def _argument(node: fx.Node, position: int, keyword: str) -> Any:
    default = node.kwargs.get(keyword, node.kwargs.get("axis"))
    return node.args[position] if position < len(node.args) else default


def _is_class_dim(source: fx.Node, dim: Any, classes: int) -> bool:
    value = value_of(source)
    if isinstance(dim, tuple | list) and len(dim) == 1:
        (dim,) = dim
    if not isinstance(dim, int) or not isinstance(value, torch.Tensor) or not value.dim():
        return dim is None
    return dim in (-1, value.dim() - 1) or symbolic.hint(value.shape[dim]) == classes


def _picks_classes(node: fx.Node, source: fx.Node, classes: int) -> bool:
    name = op_name(node)
    if name in _GATHERS:
        dim = _argument(node, 1 if name == "gather" else 2, "dim")
        return _is_class_dim(source, dim, classes)
    if name != "getitem" or not isinstance(value_of(source), torch.Tensor):
        return name in ("take", "masked_select")
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    parts = [value_of(x) for x in index if x is not None]
    if not parts or not isinstance(parts[-1], torch.Tensor):
        return False
    # A boolean mask indexes as many dimensions as it has.
    covered = sum(x.dim() if getattr(x, "dtype", None) == torch.bool else 1 for x in parts)
    return covered == value_of(source).dim() or any(x is Ellipsis for x in parts)
