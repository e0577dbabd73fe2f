"""Cast a row while it is still in registers from finding its amax.

kernel(x) -> row amax; kernel(x, row amax) -> FP8   ->  kernel(x) -> FP8
"""

import operator

from torch import fx

from ...kernels.indexing import Index
from ..ir import graphs
from ..ir.context import Context
from ..ir.graphs import arg
from ..ir.kernel_nodes import inputs_of, is_cast, kernel, matrix_loads, program_of
from ..ir.merging import merge


def cast_in_one_pass(graph: fx.Graph, context: Context) -> int:
    casts = [node for node in graphs.find(graph, kernel) if is_cast(node)]
    transposed = {_reads(node) for node in casts if program_of(node).transposes}
    merged = 0
    for cast in casts:
        reads = _reads(cast)
        if reads in transposed:  # a second read is due anyway, and can write both layouts
            continue
        sources = [arg(x, 0) for x in inputs_of(cast) if x.target is operator.getitem]
        # A cast that needs no amax can still share its read with one that backward needs.
        users = {user for x, _ in reads for user in x.users if user.target is kernel}
        alike = [x for x in users if _reads(x) == reads and x < cast and not is_cast(x)]
        source = max(alike or (x for x in sources if x.target is kernel), default=None)
        if source is not None and program_of(source).shape == program_of(cast).shape:
            merged += merge(source, cast) is not None
    return merged


def _reads(node: fx.Node) -> frozenset[tuple[fx.Node, Index]]:
    return frozenset(matrix_loads(node))
