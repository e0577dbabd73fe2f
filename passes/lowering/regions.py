"""Copies a slice that leaves a nested compile region, if the outer graph computes with it.

    region: return slice(gemm)  ->  region: return clone(slice(gemm))

Merged GEMMs make such slices. Inductor would add the slice's offset a second time in the outer
graph, and read past the end of the tensor.
"""

import torch
from torch import fx

from ...compat import symbolic
from ..ir import graphs
from ..ir.context import Context
from ..ir.graphs import arg, aten, val

_REGION = torch.ops.higher_order.invoke_subgraph


def copy_region_slices(graph: fx.Graph, context: Context) -> int:
    """This edits the regions from outside, after their own passes have run."""
    copied = 0
    for call in graphs.find(graph, _REGION):
        region = getattr(graph.owning_module, arg(call, 0).target)
        output = region.graph.output_node()
        values = list(arg(output, 0))
        for position, result in graphs.results(call):
            if _has_offset(values[position]) and not _is_only_handed_on(result):
                with region.graph.inserting_before(output):
                    emit = graphs.Emitter(values[position])
                    values[position] = emit(aten.clone.default, values[position])
                copied += 1
        if values != list(arg(output, 0)):
            output.args = (tuple(values),)
            region.recompile()
    return copied


def _has_offset(node: fx.Node | None) -> bool:
    value = val(node) if isinstance(node, fx.Node) else None
    return isinstance(value, torch.Tensor) and symbolic.expression(value.storage_offset()) != 0


def _is_only_handed_on(node: fx.Node) -> bool:
    return all(user.op == "output" or user.target is _REGION for user in node.users)
