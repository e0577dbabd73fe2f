"""Gives a GEMM the FP8 values that an all-gather brought, rather than casting them a second time.

    quantize(data * scale, amax(data * scale))  ->  data, scale

The other layout, and both if they are scaled by block, is still cast from ``data * scale``, which
its kernel computes as it reads `data`. That changes no value short of underflow: the scales are
powers of two, or the scale is the same.
"""

import operator

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ... import ops
from ...core.options import Options
from ..ir import dequantized, graphs
from ..ir.graphs import arg, aten, shape, val


def reuse_fp8(graph: fx.Graph, options: Options) -> int:
    reused = 0
    for cast in graphs.find(graph, ops.quantize):
        x, amax, dtype, _, transpose, _ = (arg(cast, position) for position in range(6))
        if (source := dequantized.match(x)) is None:
            continue
        for step in source.steps:  # backward keeps the FP8 data, not a wider copy
            step.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        if amax is None or amax.target is not operator.getitem:  # by block, or shared by parts
            continue
        if val(source.data).dtype != dtype or val(source.scale).dim() != val(amax).dim():
            continue
        results = dict(graphs.results(cast))
        is_dense = graphs.is_contiguous(source.data) and graphs.is_contiguous(source.scale)
        if not transpose and is_dense and shape(results[0]) == shape(source.data):
            for position, result in results.items():
                graphs.replace(result, source[position])  # type: ignore[arg-type]
            reused += 1
        elif val(amax).dim() == 0:
            with graphs.emit_before(cast) as emit:
                cast.update_arg(1, emit(aten.mul.Tensor, source.scale, torch.finfo(dtype).max))
            graphs.erase_unused(amax)
    return reused
