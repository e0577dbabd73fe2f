"""Lets neighbouring kernels take their amax accumulators from one buffer, zeroed by one launch."""

from torch import fx

from .. import compat, lowering, ops
from ..options import Options
from . import graphs
from .graphs import val
from .kernel_nodes import program_of

_POOL_SIZE = 16
"""Inductor orders all users of a mutated buffer, at a cost that is quadratic in their number."""


def pool_accumulators(graph: fx.Graph, options: Options) -> int:
    accumulators = [
        result
        for node in sorted(graphs.find(graph, ops.kernel))
        for position, result in graphs.results(node)
        if program_of(node).values[program_of(node).outputs[position].value].op == "amax"
        and not compat.is_data_dependent(val(result).numel())
    ]
    for start in range(0, len(accumulators), _POOL_SIZE):
        pool = accumulators[start : start + _POOL_SIZE]
        sizes = tuple(compat.expression(val(result).numel()) for result in pool)
        for slot, result in enumerate(pool):
            result.meta[lowering.POOL] = lowering.Slot(start, sizes, slot)
    return len(accumulators)
