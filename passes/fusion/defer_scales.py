"""Applies a backward GEMM's row and column scales after the GEMM, in the kernel that reads it.

    _scaled_mm(a, b, per_row, per_column)  ->  _scaled_mm(a, b, 1, 1) * per_row * per_column

Without fast accumulation, cuBLAS has few kernels for such scales. They fall behind those for one
scale as the contraction grows: by about 5% at 8192, and by 60% at 57344. The scales are powers of
two and bf16 has fp32's range, so the result is the same.
"""

import torch
from torch import fx

from ... import ops
from ...compat import symbolic
from ...core.options import Options
from ...core.recipes import RECIPES
from ..ir import graphs, producers
from ..ir.graphs import arg, aten, val
from ..joint.rewrite import ROLE

_SHORT_CONTRACTION = 16384
"""Up to here, the faster GEMM gains no more than a pass of its own over the result costs."""


def defer_scales(graph: fx.Graph, options: Options) -> int:
    if not RECIPES[options.recipe].power_of_two:
        return 0
    gemms = [gemm for gemm in sorted(graphs.find(graph, aten._scaled_mm.default)) if _gains(gemm)]
    ones: dict[torch.device, fx.Node] = {}
    for gemm in gemms:
        with graphs.emit_before(gemm) as emit:
            if (device := val(gemm).device) not in ones:
                one = emit(aten.full.default, [1], 1.0, dtype=torch.float32, device=device)
                ones[device] = emit.view(one, [])
            one = ones[device]
            result = emit(aten._scaled_mm.default, *gemm.args[:2], one, one, *gemm.args[4:])
            result.meta[ROLE] = gemm.meta[ROLE]
            for scale in gemm.args[2:4]:
                result = emit(aten.mul.Tensor, result, scale)
            graphs.replace(gemm, emit.convert(result, val(gemm).dtype))
    return len(gemms)


def _gains(gemm: fx.Node) -> bool:
    if ROLE not in gemm.meta or val(gemm).dtype == torch.float16:
        return False
    _, _, scale, _, bias, _, _, fast_accum = gemm.args
    if fast_accum or bias is not None or val(scale).dim() == 0:
        return False
    return symbolic.hint(val(arg(gemm, 0)).shape[1]) > _SHORT_CONTRACTION or _is_fused_away(gemm)


def _is_fused_away(node: fx.Node) -> bool:
    _, readers = graphs.downstream(node, graphs.one_of(*producers.VIEWS, aten.slice.Tensor))
    return all(
        user.target in (ops.amax, ops.quantize)
        or producers.is_pointwise(user)
        or producers.reduced_dims(user)
        for user in readers
    )
