"""Finds what a graph computes from cached weights alone: their amaxes, casts and scales."""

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
"""In the metadata of a graph's input. The partitioner hands it on to both halves."""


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
    """In the joint graph, where it is still known which inputs are parameters."""
    for node in cached_inputs(graph, context):
        node.meta[_CACHED] = True


def find(graph: fx.Graph) -> set[fx.Node]:
    """The amaxes and casts of marked inputs, and all that is computed from them and no others."""
    constant, found = set[fx.Node](), set[fx.Node]()
    for node in graph.nodes:
        inputs = node.all_input_nodes
        is_cached_input = node.op == "placeholder" and node.meta.get(_CACHED)
        if (is_cached_input or _is_pure(node)) and constant.issuperset(inputs) and _is_static(node):
            constant.add(node)
            is_cast = node.target in (ops.amax, ops.quantize) and _reads_an_input(node)
            if is_cast or not found.isdisjoint(inputs):
                found.add(node)
    return found


def ancestors(
    nodes: Iterable[fx.Node], within: Callable[[fx.Node], bool] = lambda node: True
) -> list[fx.Node]:
    """With the nodes themselves, each after its inputs. The graph's own order has no say in it."""
    done: dict[fx.Node, None] = {}
    pending = [(node, False) for node in reversed(list(nodes))]
    while pending:
        node, has_inputs = pending.pop()
        if has_inputs:
            done[node] = None
        elif node not in done and within(node):
            pending += [(node, True), *((x, False) for x in reversed(node.all_input_nodes))]
    return list(done)


def _reads_an_input(node: fx.Node) -> bool:
    return any(x.op == "placeholder" for x in ancestors([node]))


def _is_pure(node: fx.Node) -> bool:
    """Collectives are not: ranks keep different copies, as their memory allows."""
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
