"""GEMMs as the terms of a sum."""

from collections.abc import Hashable

from torch import fx

from . import graphs
from .graphs import arg, aten, shape, val


def term(gemm: fx.Node) -> fx.Node:
    """The GEMM's result as it enters a sum, reshaped or in another high-precision dtype."""
    while len(gemm.users) == 1 and _keeps_values(user := next(iter(gemm.users))):
        gemm = user
    return gemm


def _keeps_values(node: fx.Node) -> bool:
    if node.target is graphs.CONVERT:
        return val(node).is_floating_point() and val(node).itemsize > 1
    return node.target in graphs.RESHAPES


def add_of(node: fx.Node) -> fx.Node | None:
    """Its only user, if that adds another tensor of its shape and dtype to it."""
    add = next(iter(node.users), None)
    if add is None or len(node.users) > 1 or add.target is not aten.add.Tensor or add.kwargs:
        return None
    is_alike = all(
        graphs.is_tensor(x) and (shape(x), val(x).dtype) == (shape(node), val(node).dtype)
        for x in add.all_input_nodes
    )
    return add if is_alike and len(add.all_input_nodes) == 2 else None


def sum_of(gemm: fx.Node) -> Hashable | None:
    """Equal for the GEMMs whose only use is one and the same sum."""
    node = first = term(gemm)
    while add := add_of(node):
        node = add
    return None if node is first else (node, shape(gemm))


def drop(node: fx.Node) -> None:
    """Takes a term out of its sum."""
    (add,) = node.users
    graphs.replace(add, arg(add, 1 - add.args.index(node)))
