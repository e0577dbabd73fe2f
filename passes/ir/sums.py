"""Match GEMMs that are terms of a sum."""

from collections.abc import Hashable

from torch import fx

from . import graphs
from .graphs import arg, aten, shape


def term(gemm: fx.Node) -> fx.Node:
    """Return the GEMM's result as it enters a sum, after reshapes and non-FP8 conversions."""
    while len(gemm.users) == 1 and _keeps_values(user := next(iter(gemm.users))):
        gemm = user
    return gemm


def _keeps_values(node: fx.Node) -> bool:
    if node.target is graphs.CONVERT:
        return graphs.is_high_precision(node)
    return node.target in graphs.RESHAPES


def add_of(node: fx.Node) -> fx.Node | None:
    """Return the node's only user, if that adds another tensor of the same shape and dtype."""
    add = next(iter(node.users), None)
    if add is None or len(node.users) > 1 or add.target is not aten.add.Tensor or add.kwargs:
        return None
    terms = add.all_input_nodes
    is_alike = all(graphs.is_tensor(x) and graphs.same_shape_and_dtype(x, node) for x in terms)
    return add if is_alike and len(terms) == 2 else None


def sum_of(gemm: fx.Node) -> Hashable | None:
    """Return a key that is equal for GEMMs whose only use is the same sum, or None."""
    node = first = term(gemm)
    while add := add_of(node):
        node = add
    return None if node is first else (node, shape(gemm))


def drop(node: fx.Node) -> None:
    """Remove a term from its sum."""
    (add,) = node.users
    graphs.replace(add, arg(add, 1 - add.args.index(node)))
