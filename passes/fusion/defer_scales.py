"""Apply a GEMM's row and column scales after the GEMM, in the kernel that reads it.

    _scaled_mm(a, b, per_row, per_column)  ->  _scaled_mm(a, b, 1, 1) * per_row * per_column

Without fast accumulation, cuBLAS has few kernels for such scales. They fall behind those for one
scale as the contraction grows: by about 5% at 8192, and by 60% at 57344. Backward's scales are
powers of two and bf16 has fp32's range, so its results are the same. A forward GEMM's scales are
exact, so its result is rounded to bf16 twice.

On sm_89 before torch 2.12 the row-scaled GEMM runs on the wrong stream, so every one is rewritten.
"""

import torch
from torch import fx

from ... import ops
from ...core.recipes import GemmRole
from ..ir import graphs, producers
from ..ir.context import Context
from ..ir.graphs import aten, shape, val
from ..ir.nodes import ScaledMm


def defer_scales(graph: fx.Graph, context: Context) -> int:
    gemms = [gemm for gemm in ScaledMm.ours(graph) if _should_defer(gemm, context)]
    ones: dict[torch.device, fx.Node] = {}
    for gemm in gemms:
        with graphs.emit_before(gemm.node) as emit:
            if (device := val(gemm.node).device) not in ones:
                one = emit.full(gemm.node, [1], 1.0, torch.float32)
                ones[device] = emit.view(one, [])
            result = gemm.with_operands(emit, gemm.a, ones[device], scale_b=ones[device], bias=None)
            for scale in (gemm.scale_a, gemm.scale_b):
                result = emit(aten.mul.Tensor, result, scale)
            if gemm.bias:
                result = emit(aten.add.Tensor, result, gemm.bias)
            graphs.replace(gemm.node, emit.convert(result, gemm.out_dtype))
    return len(gemms)


def _should_defer(gemm: ScaledMm, context: Context) -> bool:
    if not shape(gemm.scale_a):
        return False
    if not context.target(gemm.node).gemms.rowwise_on_any_stream:  # its result is always bf16
        return True
    if gemm.fast_accum or gemm.bias or gemm.out_dtype == torch.float16:
        return False
    if gemm.is_slowed_by_scales:
        return True
    # No kernel fuses a slice, so scaling merged siblings' results would take an extra kernel.
    is_sliced = any(x.target is aten.slice.Tensor for x in gemm.node.users)
    if gemm.role is GemmRole.FORWARD and is_sliced:
        return False
    _, readers = graphs.downstream(gemm.node, (*producers.VIEWS, aten.slice.Tensor))
    return all(
        user.target in (ops.amax, ops.quantize)
        or producers.is_pointwise(user)
        or producers.reduced_dims(user)
        for user in readers
    )
