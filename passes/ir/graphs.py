"""Helpers for reading and editing ATen graphs."""

import contextlib
import copy
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from ...compat import dispatch, schemas, symbolic
from ...core.formats import ALIGNMENT
from ...kernels.indexing import Size, contiguous_strides, divides

aten = torch.ops.aten

RESHAPES = (
    aten.view.default,
    aten.reshape.default,
    aten._unsafe_view.default,
    aten.alias.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
LAYOUT_OPS = (*RESHAPES, aten.permute.default)
SLICES = (aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default, operator.getitem)
CONSTANTS: dict[Any, int] = {aten.full.default: 1, aten.scalar_tensor.default: 0}
"""Maps each op that makes a constant to the position of its value argument."""
CONVERT = torch.ops.prims.convert_element_type.default
ALL_GATHER = torch.ops._c10d_functional.all_gather_into_tensor.default
REDUCE_SCATTER = torch.ops._c10d_functional.reduce_scatter_tensor.default
WAIT = torch.ops._c10d_functional.wait_tensor.default

# Without `recompute` and `ac_graph_id`, a new node silently undoes activation checkpointing.
_INHERITED = ("recompute", "ac_graph_id", "partitioner_tag", "custom", "seq_nr", "stack_trace")


def val(node: Any) -> Any:
    """Return the fake tensor, or other value, that a node computes."""
    return node.meta.get("val")


def arg(node: fx.Node, position: int) -> Any:
    return node.args[position]


def shape(node: fx.Node) -> tuple[Size, ...]:
    return tuple(map(symbolic.expression, val(node).shape))


def strides(node: fx.Node) -> tuple[Size, ...]:
    return tuple(map(symbolic.expression, val(node).stride()))


def is_contiguous(node: fx.Node) -> bool:
    layout = zip(shape(node), strides(node), contiguous_strides(shape(node)), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in layout)


def is_aligned(size: Size) -> bool:
    return divides(ALIGNMENT, size)


def numel(node: fx.Node) -> int:
    """Estimate the stored elements from size hints. A broadcast dimension counts as 1."""
    dims = zip(val(node).shape, val(node).stride(), strict=True)
    return math.prod(symbolic.hint(size) for size, stride in dims if symbolic.hint(stride))


def stored_bytes(node: fx.Node) -> int:
    return numel(node) * val(node).dtype.itemsize


def find(graph: fx.Graph, target: Any) -> list[fx.Node]:
    return graph.find_nodes(op="call_function", target=target)


def results(node: fx.Node) -> list[tuple[int, fx.Node]]:
    """Return the used `getitem`s of a multi-output node, each with its position."""
    return [(arg(user, 1), user) for user in node.users if user.users]


def downstream(
    node: fx.Node, through: tuple[Any, ...] | Callable[[fx.Node], bool]
) -> tuple[list[fx.Node], list[fx.Node]]:
    """Follow users `through` some ops. Return `node` with those, and all their other readers."""
    chain, readers, pending = {node}, set(), [node]
    while pending:
        for user in pending.pop().users:
            if not (user.target in through if isinstance(through, tuple) else through(user)):
                readers.add(user)
            elif user not in chain:
                chain.add(user)
                pending.append(user)
    return sorted(chain), sorted(readers)


def skip(node: fx.Node, targets: tuple[Any, ...]) -> fx.Node:
    """Follow first arguments up through `targets`, and return the node that feeds them."""
    while node.target in targets:
        node = arg(node, 0)
    return node


def is_view(node: fx.Node) -> bool:
    view = arg(node, 0) if node.target is operator.getitem else node
    return view.target in RESHAPES or getattr(view.target, "is_view", False)


def base(node: fx.Node) -> fx.Node:
    """Return the node whose storage `node` views, or `node` itself."""
    while is_view(node):
        node = arg(node, 0)
    return node


def is_returned(node: fx.Node) -> bool:
    """Return whether the graph hands the node's storage to its caller."""
    return any(user.op == "output" for user in downstream(node, is_view)[1])


def is_tensor(x: Any) -> bool:
    return isinstance(x, fx.Node) and isinstance(val(x), torch.Tensor)


def is_high_precision(node: fx.Node) -> bool:
    return is_tensor(node) and val(node).is_floating_point() and val(node).itemsize > 1


def same_shape_and_dtype(a: fx.Node, b: fx.Node) -> bool:
    return shape(a) == shape(b) and val(a).dtype == val(b).dtype


def erase_unused(*nodes: fx.Node) -> None:
    """Erase each node that nothing uses, and then whatever only it used."""
    pending, erased = list(nodes), set()
    while pending:
        node = pending.pop()
        if node not in erased and not node.users and not node.is_impure():
            pending += node.all_input_nodes
            erased.add(node)
            node.graph.erase_node(node)


def replace(old: fx.Node, new: fx.Node) -> None:
    old.replace_all_uses_with(new)
    erase_unused(old)


def fake_result(node: Any) -> Any:
    args, kwargs = fx.map_arg(node.args, val), fx.map_arg(node.kwargs, val)
    with dispatch.fake_mode_of([val(x) for x in node.all_input_nodes]):
        return node.target(*args, **kwargs)


class Emitter:
    """Inserts nodes, with fake values and with the tags of the `origin` that they replace."""

    def __init__(self, origin: fx.Node) -> None:
        self.graph = origin.graph
        self.meta = {key: origin.meta[key] for key in _INHERITED if key in origin.meta}

    def __call__(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        node = self.graph.call_function(target, args, kwargs)
        node.meta = self.meta | {"val": fake_result(node)}
        return node

    def with_meta(self, **meta: Any) -> "Emitter":
        other = copy.copy(self)
        other.meta = self.meta | meta
        return other

    def item(self, node: fx.Node, position: int) -> fx.Node:
        return self(operator.getitem, node, position)

    def size(self, node: fx.Node, dim: int) -> int | fx.Node:
        if (size := shape(node)[dim]).is_number:
            return int(size)
        # For a size that backward reads off a tensor, the partitioner saves the whole tensor.
        for other in itertools.takewhile(lambda x: x is not node, self.graph.nodes):
            if isinstance(val(other), torch.SymInt) and symbolic.expression(val(other)) == size:
                return other
        return self(aten.sym_size.int, node, dim)

    def sizes(self, node: fx.Node) -> list[int | fx.Node]:
        return [self.size(node, dim) for dim in range(val(node).dim())]

    def narrow_like(self, node: fx.Node, dim: int, like: fx.Node) -> fx.Node:
        """Narrow a contiguous matrix along `dim` to the size that `like` has there."""
        if not symbolic.is_data_dependent(val(like).shape[dim]):
            return self(aten.slice.Tensor, node, dim, 0, self.size(like, dim))
        # A slice would guard on whether the unbacked end is in bounds, and fail.
        sizes = [self.size(like if d == dim else node, d) for d in range(2)]
        return self(aten.as_strided.default, node, sizes, [self.size(node, 1), 1])

    def transpose(self, node: fx.Node) -> fx.Node:
        *batch, rows, cols = range(val(node).dim())
        return self(aten.permute.default, node, [*batch, cols, rows])

    def contiguous(self, node: fx.Node) -> fx.Node:
        return self(aten.clone.default, node, memory_format=torch.contiguous_format)

    def convert(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if val(node).dtype == dtype else self(CONVERT, node, dtype)

    def full(
        self,
        like: fx.Node,
        sizes: Sequence[int | fx.Node],
        value: float,
        dtype: torch.dtype | None = None,
    ) -> fx.Node:
        kind = {"dtype": dtype or val(like).dtype, "device": val(like).device}
        return self(aten.full.default, list(sizes), value, **kind)

    def view(self, node: fx.Node, sizes: Sequence[int | fx.Node]) -> fx.Node:
        return self(aten.view.default, node, list(sizes))


@contextlib.contextmanager
def emit_before(node: fx.Node) -> Iterator[Emitter]:
    with node.graph.inserting_before(node):
        yield Emitter(node)


def add_bias(emit: Emitter, product: fx.Node, gemm: fx.Node) -> fx.Node:
    """Apply the bias, alpha and beta of an addmm or baddbmm to `product`. Others have none."""
    if getattr(gemm.target, "overloadpacket", None) not in (aten.addmm, aten.baddbmm):
        return product
    bias, alpha, beta = arg(gemm, 0), gemm.kwargs.get("alpha", 1), gemm.kwargs.get("beta", 1)
    if alpha != 1:
        product = emit(aten.mul.Tensor, product, alpha)
    if beta == 0:  # the bias is then ignored, even if it is NaN
        return product
    return emit(aten.add.Tensor, product, bias if beta == 1 else emit(aten.mul.Tensor, bias, beta))


def between(start: fx.Node, end: fx.Node) -> Iterator[fx.Node]:
    while (start := start.next) is not end:
        yield start


def dependents_before(nodes: Sequence[fx.Node], end: fx.Node) -> dict[fx.Node, None] | None:
    """Return the nodes before `end` that depend on `nodes`, and must move if those sink to `end`.

    Return None if that would reorder a side effect: ranks must agree on the order of collectives.
    """
    dependents = dict.fromkeys(nodes)
    for node in between(min(nodes), end):
        if any(x in dependents for x in node.all_input_nodes):
            namespace = getattr(node.target, "namespace", "")
            if node.is_impure() or "c10d" in namespace or namespace == "higher_order":
                return None
            dependents[node] = None
        elif schemas.mutates(node.target):
            return None
    return {node: None for node in dependents if node not in nodes}


def move_before(nodes: Iterable[fx.Node], anchor: fx.Node) -> None:
    for node in nodes:
        anchor.prepend(node)


def sink_users(nodes: Sequence[fx.Node]) -> bool:
    """Move the users of `nodes` after the last one, so that one node there can replace them all.

    Return False if one of them needs another's result, or a side effect is in the way.
    """
    *earlier, last = nodes
    delayed = dependents_before(earlier, last)
    inputs = {x for node in nodes for x in node.all_input_nodes}
    if delayed is None or inputs & {*delayed, *nodes}:
        return False
    move_before(delayed, last.next)
    return True


def partition_tags(node: fx.Node) -> tuple[Any, ...]:
    """Return the tags that steer the partitioner: checkpointing, and forward or backward."""
    return tuple(map(node.meta.get, ("recompute", "ac_graph_id", "partitioner_tag")))
