"""Gives Inductor ops that it can run.

kernel node         ->  ops.kernel(encoded program, inputs, symbolic sizes)
_scaled_mm on a CPU ->  ops.emulated_scaled_mm
"""

import functools
from typing import Any

import sympy
import torch
from torch import fx

from ... import ops
from ...compat import symbolic
from ...core.options import Options
from ..ir import graphs
from ..ir.graphs import Emitter, aten, val
from ..ir.kernel_nodes import drop_unused_outputs, inputs_of, kernel, program_of


def lower(graph: fx.Graph, options: Options) -> int:
    drop_unused_outputs(graph)
    sizes = _Sizes()
    lowered = 0
    for node in list(graph.nodes):
        if node.target is kernel:
            text, unknowns = program_of(node).encode()
            with graphs.emit_before(node) as emit:
                args = (text, inputs_of(node), [sizes.node(emit, size) for size in unknowns])
            node.target, node.args = ops.kernel, args
            lowered += 1
        elif node.target is aten._scaled_mm.default and val(node).device.type == "cpu":
            # Not only those with a role: torch 2.11 traces a nested region again, and drops it.
            if len(node.args) > 6 and node.args[5] is None and node.args[6] and not node.kwargs:
                node.target, node.args = ops.emulated_scaled_mm, (*node.args[:5], node.args[6])
        sizes.learn(node)
    return lowered


class _Sizes:
    """Finds, or builds, the node that computes a symbolic size."""

    def __init__(self) -> None:
        self._known: dict[sympy.Expr, tuple[fx.Node, int | None]] = {}

    def learn(self, node: fx.Node) -> None:
        if isinstance(val(node), torch.SymInt):
            self._known.setdefault(symbolic.expression(val(node)), (node, None))
        elif isinstance(val(node), torch.Tensor):
            for dim, size in enumerate(graphs.shape(node)):
                self._known.setdefault(size, (node, dim))

    def node(self, emit: Emitter, size: sympy.Expr) -> Any:
        if size.is_number:
            return int(size)
        if size in self._known:
            node, dim = self._known[size]
            return node if dim is None else emit.size(node, dim)
        combine = symbolic.python_operator(size)
        return functools.reduce(
            functools.partial(emit, combine), (self.node(emit, x) for x in size.args)
        )
