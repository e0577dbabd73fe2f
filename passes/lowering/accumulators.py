"""Pool neighbouring kernels' amax accumulators in one buffer, which one launch zeroes."""

import torch
from torch import fx

from ... import ops
from ...compat import symbolic
from ..ir import graphs
from ..ir.context import Context
from ..ir.graphs import val
from ..ir.kernel_nodes import POOL, Slot, program_of

_POOL_SIZE = 16
"""Inductor orders all users of a mutated buffer, at a cost that is quadratic in their number."""


def pool_accumulators(graph: fx.Graph, context: Context) -> int:
    accumulators = [
        result
        for node in sorted(graphs.find(graph, ops.kernel))
        for position, result in graphs.results(node)
        if program_of(node).values[program_of(node).outputs[position].value].op == "amax"
        and not symbolic.is_data_dependent(val(result).numel())
    ]
    pools: list[list[fx.Node]] = []
    filling: dict[torch.device, list[fx.Node]] = {}
    for result in accumulators:
        device = val(result).device
        if device not in filling or len(filling[device]) == _POOL_SIZE:
            filling[device] = []
            pools.append(filling[device])
        filling[device].append(result)
    for index, pool in enumerate(pools):
        sizes = tuple(symbolic.expression(val(result).numel()) for result in pool)
        for slot, result in enumerate(pool):
            result.meta[POOL] = Slot(index, sizes, slot)
    return len(accumulators)
