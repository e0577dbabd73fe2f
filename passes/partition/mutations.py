"""Keep the backward pass from reading an input that may have changed since forward.

    f(buffer); buffer.copy_(...)  ->  f(snapshot(buffer)); buffer.copy_(...)
    quantize(convert(weight))     ->  quantize(convert(snapshot(weight)))

The first works around the partitioner, which recomputes from mutated inputs (pytorch#197039).
The second is autocast. Eager saves the 16-bit copy, so a program may step its optimiser before the
backward pass, by a write that no version counter sees. Any other operand that is computed from an
input is alike. An input that eager's backward reads too needs no snapshot.
"""

import torch
from torch import fx

from ... import ops
from ...compat import inductor
from ...core import tags
from ...core.formats import Format
from ...core.recipes import Operand
from ..ir import graphs, snapshots, weight_casts
from ..ir.context import Context
from ..ir.graphs import arg, aten, val
from ..ir.inlining import is_fusible
from ..ir.nodes import Quantize


def save_mutated_inputs(graph: fx.Graph, context: Context) -> int:
    return sum(map(snapshots.take, inductor.mutated_inputs(graph)))


def save_copied_inputs(graph: fx.Graph, context: Context) -> int:
    forward, cached = inductor.forward_nodes(graph), weight_casts.cached_inputs(graph, context)
    inputs = filter(graphs.is_high_precision, graph.find_nodes(op="placeholder"))
    copied = [x for x in inputs if x in forward and x not in cached and _is_only_copied(x, forward)]
    for x in copied:
        _, readers = graphs.downstream(x, lambda y: y in forward and _is_view_or_convert(y))
        for cast in filter(None, map(Quantize.of, readers)):
            if cast.node not in forward and cast.operand is Operand.WEIGHT:
                _transpose_in_backward(cast)
    return sum(map(snapshots.take, copied))


def _is_view_or_convert(node: fx.Node) -> bool:
    return graphs.is_view(node) or node.target is graphs.CONVERT


def _transpose_in_backward(cast: Quantize) -> None:
    """Save a weight by rows, which the kernel that casts it for the forward GEMM can write too.

    To save backward's own operand would take more launches in the forward pass, which is the first
    to wait for the host. With powers of two in both casts, the second rounds nothing.
    """
    to, x = cast.format, cast.x
    if not (cast.transpose and to.per_row and to.power_of_two and graphs.is_contiguous(x)):
        return
    if all(size.is_number for size in graphs.shape(x)) and graphs.is_aligned(graphs.shape(x)[1]):
        with x.graph.inserting_before(x.next):
            cast.x = snapshots.save_in_fp8(x, Format(to.dtype, to.block), Operand.WEIGHT)


def _is_only_copied(x: fx.Node, forward: set[fx.Node]) -> bool:
    """Return whether backward would read `x` only to compute again what eager has saved."""

    def in_backward(nodes: list[fx.Node]) -> list[fx.Node]:
        return [x for x in nodes if x not in forward and x.target is not aten.sym_size.int]

    _, readers = graphs.downstream(x, _is_same_tensor)
    if in_backward(readers) or any("recompute" in node.meta for node in readers):
        return False  # a checkpoint reads its inputs again in eager too
    _, later = graphs.downstream(
        x, lambda node: _is_same_tensor(node) or (node in forward and is_fusible(node))
    )
    if not (later := in_backward(later)):
        return False
    # For other readers Inductor computes values again too, which spares a norm's fp32 copy.
    return any(map(_narrows, readers)) or all(y.target in (ops.amax, ops.quantize) for y in later)


def _is_same_tensor(node: fx.Node) -> bool:
    """Return whether the node is a view, or a clone that only serves a converted GEMM's layout."""
    is_layout = node.target is aten.clone.default and tags.get(node.meta, tags.MATMUL) is not None
    return is_layout or graphs.is_view(node)


def _narrows(node: fx.Node) -> bool:
    """Return whether the node is a downcast or a comparison."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    if not (node.target is graphs.CONVERT or is_pointwise) or not graphs.is_tensor(arg(node, 0)):
        return False
    return val(node).itemsize < val(arg(node, 0)).itemsize
