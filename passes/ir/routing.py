"""Match the indices with which an MoE router permutes and unpermutes tokens."""

import operator
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import fx

from ...compat import symbolic
from . import graphs
from .graphs import Emitter, arg, aten, shape, val
from .nodes import Gemm

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
IOTA = torch.ops.prims.iota.default
_SORTS = (aten.sort.default, aten.sort.stable)


class RowMask(NamedTuple):
    """A boolean column. The rows at which `flags` equals `zeroes` are zeroed."""

    flags: fx.Node
    zeroes: bool


class ExpertResult(NamedTuple):
    gemm: fx.Node
    bias: fx.Node | None
    """The gather that gives each row its expert's bias."""


def match_expert(x: fx.Node) -> ExpertResult | None:
    """Match the result of a grouped GEMM that is planned for FP8, with or without a bias."""
    gemm, bias = strip_noops(x), None
    if gemm.target is aten.add.Tensor and not gemm.kwargs and all(map(graphs.is_tensor, gemm.args)):
        gemm, bias = sorted((strip_noops(arg(gemm, at)) for at in (0, 1)), key=is_gather)
        if not (is_gather(bias) and all(graphs.same_shape_and_dtype(y, x) for y in (gemm, bias))):
            return None
    return ExpertResult(gemm, bias) if Gemm(gemm).is_grouped and Gemm(gemm).role else None


def has_experts(graph: fx.Graph) -> bool:
    return any(gemm.is_grouped for gemm in Gemm.all(graph))


def strip_noops(x: fx.Node) -> fx.Node:
    """Return the value under any reshapes, expands and clones that keep the shape."""
    noops = (*graphs.RESHAPES, aten.expand.default, aten.clone.default)
    while x.target in noops and shape(arg(x, 0)) == shape(x):
        x = arg(x, 0)
    return x


def is_zeros(x: fx.Node) -> bool:
    x = graphs.skip(x, (*graphs.RESHAPES, aten.expand.default))
    return x.target in graphs.CONSTANTS and arg(x, graphs.CONSTANTS[x.target]) == 0


def match_row_mask(x: fx.Node) -> tuple[fx.Node, RowMask] | None:
    """Return the unmasked matrix and the mask, if `x` is a `where` that zeroes whole rows."""
    if x.target is not aten.where.self or shape(arg(x, 0)) != (shape(x)[0], 1):
        return None
    zeroes = is_zeros(arg(x, 1))
    if not (zeroes or is_zeros(arg(x, 2))):
        return None
    kept = arg(x, 2 if zeroes else 1)
    return (kept, RowMask(arg(x, 0), zeroes)) if shape(kept) == shape(x) else None


def mask_rows(emit: Emitter, x: fx.Node, masks: Iterable[RowMask], fill: int = 0) -> fx.Node:
    for flags, zeroes in masks:
        filler = emit.full(x, [], fill)
        x = emit(aten.where.self, flags, *((filler, x) if zeroes else (x, filler)))
    return x


def row_indices(node: fx.Node) -> fx.Node | None:
    """Return the indices of an `index` or `index_put` of whole rows, if a vector on its device."""
    indices, *others = arg(node, 1)
    if indices is None or any(others) or val(indices).device != val(node).device:
        return None
    is_vector = val(indices).dim() == 1 and val(indices).dtype in (torch.int32, torch.int64)
    return indices if is_vector else None


def is_gather(node: fx.Node) -> bool:
    return node.target is aten.index.Tensor and row_indices(node) is not None


def has_rows(x: fx.Node) -> bool:
    """Return whether `x` is known to have at least one row."""
    return not symbolic.is_data_dependent(val(x).shape[0]) and shape(x)[0] != 0


def duplicates_rows(gather: fx.Node) -> bool:
    """Return whether the gather outputs at least twice as many rows as its source has."""
    taken, rows = (val(x).shape[0] for x in (gather, arg(gather, 0)))
    if any(map(symbolic.is_data_dependent, (taken, rows))):
        return False
    return symbolic.hint(taken) >= 2 * symbolic.hint(rows)


def wrap_negative(emit: Emitter, indices: fx.Node, rows: fx.Node) -> fx.Node:
    """Return the indices into `rows`, with negative ones wrapped around."""
    wrapped = emit(aten.add.Tensor, indices, emit.size(rows, 0))
    return emit(aten.where.self, emit(aten.lt.Scalar, indices, 0), wrapped, indices)


def match_permutation(indices: fx.Node, rows: fx.Node) -> tuple[fx.Node, int] | None:
    """Return `order` and `top_k`, if the indices into `rows` are a permutation ``// top_k``."""
    order, top_k = strip_noops(indices), 1
    if order.target in (aten.div.Tensor_mode, aten.floor_divide.default):
        order, top_k = arg(order, 0), arg(order, 1)
        if not (isinstance(top_k, int) and graphs.is_tensor(order)):
            return None
    order = strip_noops(order)
    is_whole = _is_permutation(order) and shape(order)[0] == top_k * shape(rows)[0]
    return (order, top_k) if is_whole else None


def arange_like(emit: Emitter, like: fx.Node, dtype: torch.dtype) -> fx.Node:
    """Emit ``arange(len(like))``."""
    settings = {"start": 0, "step": 1, "dtype": dtype, "requires_grad": False}
    return emit(IOTA, emit.size(like, 0), device=val(like).device, **settings)


def inverse(emit: Emitter, order: fx.Node, before: fx.Node) -> fx.Node:
    """Return the inverse of a permutation, reusing one that is computed ahead of `before`."""
    known = [x for user in order.users for x in (user, *user.users) if inverse_of(x) is order]
    if found := inverse_of(order) or min((x for x in known if x < before), default=None):
        return found
    return invert_indices(emit, order, emit.size(order, 0))


def invert_indices(emit: Emitter, indices: fx.Node, rows: int | fx.Node) -> fx.Node:
    """Emit, for each of `rows` rows, a position at which `indices` names it, or 0."""
    positions = arange_like(emit, indices, val(indices).dtype)
    return emit(aten.index_put.default, emit.full(indices, [rows], 0), [indices], positions)


def _sort_of(node: fx.Node) -> fx.Node | None:
    """Return the sort whose indices output the node is, or None."""
    is_indices = node.target is operator.getitem and arg(node, 1) == 1
    return arg(node, 0) if is_indices and arg(node, 0).target in _SORTS else None


def _is_permutation(node: fx.Node) -> bool:
    return val(node).dim() == 1 and bool(_sort_of(node) or inverse_of(node))


def inverse_of(node: fx.Node) -> fx.Node | None:
    """Return `p` if the node inverts that permutation: ``p.argsort()`` or ``x[p] = arange(n)``."""
    order = None
    if (sort := _sort_of(node)) and not any((*sort.args[2:], sort.kwargs.get("descending"))):
        order = arg(sort, 0)
    elif node.target is aten.index_put.default and not any(node.args[3:]):
        values = strip_noops(arg(node, 2))
        if values.target is IOTA and (values.kwargs["start"], values.kwargs["step"]) == (0, 1):
            order = row_indices(node) if shape(values) == shape(node) else None
    if order is None or shape(order) != shape(node) or val(order).dtype != val(node).dtype:
        return None
    return strip_noops(order) if _is_permutation(strip_noops(order)) else None
