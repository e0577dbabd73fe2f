"""Gives a GEMM the FP8 values that an all-gather brought, rather than casting them a second time.

    quantize(data * scale, amax(data * scale))  ->  data, scale

The other layout, and both if they are scaled by block, is still cast from ``data * scale``, which
its kernel computes as it reads `data`. That changes no value short of underflow: the scales are
powers of two, or the scale is the same.
"""

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ..ir import dequantized, graphs
from ..ir.context import Context
from ..ir.graphs import aten, shape, val
from ..ir.nodes import Quantize


def reuse_fp8(graph: fx.Graph, context: Context) -> int:
    reused = 0
    for cast in Quantize.all(graph):
        if (source := dequantized.match(cast.x)) is None:
            continue
        for step in source.steps:  # backward keeps the FP8 data, not a wider copy
            step.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        to, amax, results = cast.format, cast.amax, cast.results
        if cast.amaxes is None:  # its scales are by block, or shared with other parts
            continue
        if val(source.data).dtype != to.dtype or val(source.scale).dim() != val(amax).dim():
            continue
        is_dense = graphs.is_contiguous(source.data) and graphs.is_contiguous(source.scale)
        if not cast.transpose and is_dense and shape(results[0]) == shape(source.data):
            for position, result in results.items():
                graphs.replace(result, source.scale if position else source.data)
            reused += 1
        elif to.per_tensor:
            with graphs.emit_before(cast.node) as emit:
                cast.amax = emit(aten.mul.Tensor, source.scale, torch.finfo(to.dtype).max)
            graphs.erase_unused(amax)
    return reused
