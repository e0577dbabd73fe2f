"""Clone a view that leaves a nested compile region, where Inductor would mishandle it.

    region: return slice(gemm), x  ->  region: return clone(slice(gemm)), clone(x)

Merged GEMMs make such slices. If the outer graph computes with one, Inductor adds its offset a
second time, and reads past the end of the tensor. A region returns an input in order to save it for
backward. Inductor does not know that the two are one buffer, and reuses it for a later result.
Both come from `InvokeSubgraph` in torch 2.11 to 2.13.
"""

from typing import Any

import torch
from torch import fx

from ...compat import schemas, symbolic
from ..ir import graphs
from ..ir.context import Context
from ..ir.graphs import arg, aten, val

_REGION = torch.ops.higher_order.invoke_subgraph


def copy_region_slices(graph: fx.Graph, context: Context) -> int:
    """Edit each region from the outer graph, after the region's own passes have run."""
    copied = 0
    for call in graphs.find(graph, _REGION):
        region = getattr(graph.owning_module, arg(call, 0).target)
        output = region.graph.output_node()
        values = list(arg(output, 0))
        inputs = zip(region.graph.find_nodes(op="placeholder"), call.args[2:], strict=True)
        reusable = {inner for inner, outer in inputs if _may_be_overwritten(outer)}
        for position, result in graphs.results(call):
            if not graphs.is_tensor(value := values[position]):
                continue
            is_offset = symbolic.expression(val(value).storage_offset()) != 0
            is_read = any(x.op != "output" and x.target is not _REGION for x in result.users)
            if (is_offset and is_read) or graphs.base(value) in reusable:
                with region.graph.inserting_before(output):
                    values[position] = graphs.Emitter(value)(aten.clone.default, value)
                copied += 1
        if values != list(arg(output, 0)):
            output.args = (tuple(values),)
            region.recompile()
    return copied


def _may_be_overwritten(operand: Any) -> bool:
    if not graphs.is_tensor(operand):
        return False
    base = graphs.base(operand)
    return base.op != "placeholder" or any(schemas.mutates(user.target) for user in base.users)
