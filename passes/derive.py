"""Makes grad_output's transposed FP8 copy from its row-major one.

    q, s = quantize(g); quantize(g, transpose)  ->  q, s = quantize(g); quantize(q * s, transpose)

`cast_in_one_pass` can then cast `g` in the same read as its amax, and the second layout reads one
byte per element. Between power-of-two scales, casting again is exact, except for elements more
than 2**15 times smaller than the largest of their row, which the first cast has made subnormal.
"""

import torch
from torch import fx

from .. import ops
from ..options import Options
from ..recipes import RECIPES
from . import graphs
from .graphs import arg, aten, shape
from .kernel_nodes import fits_in_one_row_block
from .rewrite import OPERAND


def derive_transposes(graph: fx.Graph, options: Options) -> int:
    recipe = RECIPES[options.recipe]
    if not (recipe.per_slice and recipe.power_of_two):
        return 0
    derived = 0
    for amax in graphs.find(graph, ops.amax):
        casts = {
            position: cast
            for position, result in graphs.results(amax)
            for cast in result.users
            if cast.target is ops.quantize and cast.meta.get(OPERAND) == "grad_output"
        }
        rows, columns = casts.get(ops.PER_ROW), casts.get(ops.PER_COLUMN)
        if rows is None or columns is None or not _is_one_pass(rows):
            continue
        # Both casts are of the amax's matrix, so the row cast can follow the amax at once.
        old = arg(columns, 0)
        rows.update_arg(0, arg(amax, 0))
        results = dict(graphs.results(rows))
        for node in reversed([arg(rows, 1), rows, *results.values()]):
            amax.append(node)
        with graphs.emit_before(columns) as emit:
            data = emit.convert(results[0], torch.float32)
            columns.update_arg(0, emit(aten.mul.Tensor, data, results[1]))
        graphs.erase_unused(old)
        derived += 1
    return derived


def _is_one_pass(cast: fx.Node) -> bool:
    x = arg(cast, 0)
    unpadded = graphs.is_aligned(shape(x)[1]) and not arg(cast, 5)
    return unpadded and graphs.strides(x)[1] == 1 and fits_in_one_row_block(shape(x))
