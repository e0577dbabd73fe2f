"""What is known about the row numbers with which a router sorts tokens, and sorts them back."""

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


class Route(NamedTuple):
    """The row numbers ``order // copies``, where `order` is a permutation."""

    order: fx.Node
    copies: int


class RowMask(NamedTuple):
    """A column of flags. The rows at which it equals `zeroes` become zero."""

    flags: fx.Node
    zeroes: bool


def has_experts(graph: fx.Graph) -> bool:
    return any(gemm.is_grouped for gemm in Gemm.all(graph))


def under_copies(x: fx.Node) -> fx.Node:
    copies = (*graphs.RESHAPES, aten.expand.default, aten.clone.default)
    while x.target in copies and shape(arg(x, 0)) == shape(x):
        x = arg(x, 0)
    return x


def is_zeros(x: fx.Node) -> bool:
    while x.target in (*graphs.RESHAPES, aten.expand.default):
        x = arg(x, 0)
    return x.target in graphs.CONSTANTS and arg(x, graphs.CONSTANTS[x.target]) == 0


def masked_rows(x: fx.Node) -> tuple[fx.Node, RowMask] | None:
    """What is masked, and the mask, if the matrix `x` is a `where` that zeroes whole rows."""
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


def row_numbers(node: fx.Node) -> fx.Node | None:
    """Of an `index` or `index_put` that takes whole rows, by a vector on their own device."""
    numbers, *others = arg(node, 1)
    if numbers is None or any(others) or val(numbers).device != val(node).device:
        return None
    is_vector = val(numbers).dim() == 1 and val(numbers).dtype in (torch.int32, torch.int64)
    return numbers if is_vector else None


def is_gather(node: fx.Node) -> bool:
    return node.target is aten.index.Tensor and row_numbers(node) is not None


def has_rows(x: fx.Node) -> bool:
    """Whatever the inputs are."""
    return not symbolic.is_data_dependent(val(x).shape[0]) and shape(x)[0] != 0


def copies_rows(gather: fx.Node) -> bool:
    """Whether it takes at least twice as many rows as there are."""
    taken, rows = (val(x).shape[0] for x in (gather, arg(gather, 0)))
    if any(map(symbolic.is_data_dependent, (taken, rows))):
        return False
    return symbolic.hint(taken) >= 2 * symbolic.hint(rows)


def from_start(emit: Emitter, numbers: fx.Node, rows: fx.Node) -> fx.Node:
    """The same rows, without numbers that count from the end."""
    wrapped = emit(aten.add.Tensor, numbers, emit.size(rows, 0))
    return emit(aten.where.self, emit(aten.lt.Scalar, numbers, 0), wrapped, numbers)


def route_of(numbers: fx.Node, rows: fx.Node) -> Route | None:
    """If the numbers name each row of `rows` equally often."""
    order, copies = under_copies(numbers), 1
    if order.target in (aten.div.Tensor_mode, aten.floor_divide.default):
        order, copies = arg(order, 0), arg(order, 1)
        if not (isinstance(copies, int) and graphs.is_tensor(order)):
            return None
    order = under_copies(order)
    is_whole = _is_permutation(order) and shape(order)[0] == copies * shape(rows)[0]
    return Route(order, copies) if is_whole else None


def count_up(emit: Emitter, like: fx.Node, dtype: torch.dtype) -> fx.Node:
    """0, 1, 2 and so on, one for each row of `like`."""
    settings = {"start": 0, "step": 1, "dtype": dtype, "requires_grad": False}
    return emit(IOTA, emit.size(like, 0), device=val(like).device, **settings)


def inverse(emit: Emitter, order: fx.Node, before: fx.Node) -> fx.Node:
    """Of a permutation. One that the graph has computed by then is used again."""
    known = [x for user in order.users for x in (user, *user.users) if inverted(x) is order]
    if found := inverted(order) or min((x for x in known if x < before), default=None):
        return found
    return sources(emit, order, emit.size(order, 0))


def sources(emit: Emitter, numbers: fx.Node, rows: int | fx.Node) -> fx.Node:
    """For each of that many rows, a place at which the numbers name it, or 0."""
    places = count_up(emit, numbers, val(numbers).dtype)
    return emit(aten.index_put.default, emit.full(numbers, [rows], 0), [numbers], places)


def _sort_of(node: fx.Node) -> fx.Node | None:
    """The sort of a vector whose indices it is."""
    is_indices = node.target is operator.getitem and arg(node, 1) == 1
    return arg(node, 0) if is_indices and arg(node, 0).target in _SORTS else None


def _is_permutation(node: fx.Node) -> bool:
    return val(node).dim() == 1 and bool(_sort_of(node) or inverted(node))


def inverted(node: fx.Node) -> fx.Node | None:
    """The permutation whose inverse it is: ``p.argsort()``, or ``x[p] = arange(len(p))``."""
    order = None
    if (sort := _sort_of(node)) and not any((*sort.args[2:], sort.kwargs.get("descending"))):
        order = arg(sort, 0)
    elif node.target is aten.index_put.default and not any(node.args[3:]):
        values = under_copies(arg(node, 2))
        if values.target is IOTA and (values.kwargs["start"], values.kwargs["step"]) == (0, 1):
            order = row_numbers(node) if shape(values) == shape(node) else None
    if order is None or shape(order) != shape(node) or val(order).dtype != val(node).dtype:
        return None
    return under_copies(order) if _is_permutation(under_copies(order)) else None
