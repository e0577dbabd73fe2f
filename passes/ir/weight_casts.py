"""Find what a graph computes from cached weights alone: their amaxes, casts and scales."""

import operator
from collections.abc import Callable, Iterable

import torch
from torch import fx

from ... import ops
from ...compat import inductor, schemas
from ...core.recipes import Operand
from . import graphs
from .context import Context
from .nodes import Quantize

_CACHED = "fp8_cached"
"""A `meta` key of graph inputs. The partitioner copies it to the forward and backward graphs."""


def cached_inputs(graph: fx.Graph, context: Context) -> set[fx.Node]:
    """Return the inputs of a joint graph from which cached weights are computed."""
    cached = [
        cast.x
        for cast in Quantize.all(graph)
        if cast.operand is Operand.WEIGHT and context.site(cast.node).saving.cached_weight
    ]
    inputs = {node for node in ancestors(cached) if node.op == "placeholder"}
    return inputs - set(inductor.mutated_inputs(graph))


def mark_inputs(graph: fx.Graph, context: Context) -> None:
    """Mark cached inputs in the joint graph, where it is still known which are parameters."""
    for node in cached_inputs(graph, context):
        node.meta[_CACHED] = True


def find(graph: fx.Graph) -> set[fx.Node]:
    """Return the amaxes and casts of marked inputs, and all that is computed from those alone."""
    constant, found = set[fx.Node](), set[fx.Node]()
    for node in graph.nodes:
        inputs = node.all_input_nodes
        is_cached_input = node.op == "placeholder" and node.meta.get(_CACHED)
        if (is_cached_input or _is_pure(node)) and constant.issuperset(inputs) and _is_static(node):
            constant.add(node)
            is_cast = node.target in (ops.amax, ops.quantize)
            is_weight_cast = is_cast and any(x.op == "placeholder" for x in ancestors([node]))
            if is_weight_cast or not found.isdisjoint(inputs):
                found.add(node)
    return found


def ancestors(
    nodes: Iterable[fx.Node], within: Callable[[fx.Node], bool] = lambda node: True
) -> list[fx.Node]:
    """Return `nodes` and their ancestors, in a topological order independent of the graph's."""
    done: dict[fx.Node, None] = {}
    pending = [(node, False) for node in reversed(list(nodes))]
    while pending:
        node, has_inputs = pending.pop()
        if has_inputs:
            done[node] = None
        elif node not in done and within(node):
            pending += [(node, True), *((x, False) for x in reversed(node.all_input_nodes))]
    return list(done)


def _is_pure(node: fx.Node) -> bool:
    """Return whether the op can be cached. No collective can: each rank caches what it fits."""
    if node.target is operator.getitem:
        return True
    if getattr(node.target, "namespace", None) not in ("aten", "prims", "fp8inductor"):
        return False
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return not (is_random or schemas.mutates(node.target))


def _is_static(node: fx.Node) -> bool:
    if not graphs.is_tensor(node):
        return isinstance(graphs.val(node), tuple | list)
    return all(size.is_number for size in (*graphs.shape(node), *graphs.strides(node)))
