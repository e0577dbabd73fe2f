"""Feed a GEMM the FP8 values that were all-gathered or stored, rather than requantizing them.

    quantize(data * scale, amax(data * scale))  ->  data, scale

The other layout, and both if they are scaled by block, is still cast from ``data * scale``, which
its kernel computes as it reads `data`. That changes no value short of underflow if the scale is
the same, or if both are powers of two. Values with an exact scale for each row are rounded again.
Square blocks that were stored as such serve both layouts.
"""

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ..ir import dequantized, graphs
from ..ir.casts import use_pow2_scales
from ..ir.context import Context
from ..ir.graphs import Emitter, aten, shape, val
from ..ir.nodes import Quantize


def reuse_fp8(graph: fx.Graph, context: Context) -> int:
    reused = 0
    for cast in Quantize.all(graph):
        if (source := dequantized.match(cast.x)) is None:
            reused += _reuse_blocks(cast)
            continue
        for step in source.steps:  # backward keeps the FP8 data, not its upcast
            step.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        if source.scale is None and cast.format.per_row:
            use_pow2_scales(cast)
        to, amax, results = cast.format, cast.amax, cast.results
        if cast.amaxes is None:  # its scales are by block, or shared with other parts
            continue
        if val(source.data).dtype != to.dtype or (source.per_row and to.per_tensor):
            continue
        is_dense = graphs.is_contiguous(source.data)
        if not cast.transpose and is_dense and shape(results[0]) == shape(source.data):
            with graphs.emit_before(cast.node) as emit:
                scale = _scale(emit, source, amax)
            for position, result in results.items():
                graphs.replace(result, scale if position else source.data)
            reused += 1
        elif to.per_tensor:
            with graphs.emit_before(cast.node) as emit:
                scale = emit(aten.abs.default, _scale(emit, source, amax))
                cast.amax = emit(aten.mul.Tensor, scale, torch.finfo(to.dtype).max)
            graphs.erase_unused(amax)
    return reused


def _reuse_blocks(cast: Quantize) -> bool:
    to = cast.format
    is_square = to.is_blockwise and to.block[0] == to.block[1] and not to.transposed_scales
    if not is_square or (source := dequantized.match_blocks(cast.x, to.block)) is None:
        return False
    assert source.scale is not None
    if (val(source.data).dtype, val(source.scale).dtype) != (to.dtype, to.scale_dtype):
        return False
    for position, result in cast.results.items():
        stored = source.scale if position else source.data
        with graphs.emit_before(cast.node) as emit:
            emit = emit.with_meta(recompute=CheckpointPolicy.MUST_RECOMPUTE)
            stored = emit.contiguous(emit.transpose(stored) if cast.transpose else stored)
        graphs.replace(result, stored)
    return True


def _scale(emit: Emitter, source: dequantized.Dequantized, amax: fx.Node) -> fx.Node:
    """Return the source's scale as a GEMM takes it: fp32, contiguous and shaped like `amax`."""
    sizes = [emit.size(source.data, 0), 1] if shape(amax) else []
    if source.scale is None:
        return emit.full(amax, sizes, 1.0, torch.float32)
    scale = emit.convert(source.scale, torch.float32)
    if shape(scale) == shape(amax) and graphs.is_contiguous(scale):
        return scale
    scale = emit(aten.expand.default, scale, sizes) if sizes else emit.view(scale, [])
    return emit.contiguous(scale)
