"""Turn each GEMM of a converted site into casts and a scaled matmul.

    mm(a, b)  ->  _scaled_mm(quantize(a, amax(a)), quantize(b.T, amax(b.T)).T)

CUDA needs both operands K-major, so `b` is cast as its transpose. A cast pads with zeros, which add
nothing to a product. Padded columns are sliced off the result.
"""

import torch
from torch import fx

from ...compat import symbolic
from ..ir import graphs
from ..ir.casts import cast_operand, scaled_mm, uses_fast_accum
from ..ir.context import Context
from ..ir.graphs import arg, aten, shape, val
from ..ir.nodes import Gemm


def rewrite_gemms(graph: fx.Graph, context: Context) -> int:
    gemms = [gemm for gemm in Gemm.all(graph) if not gemm.is_grouped]
    for gemm in gemms:
        graphs.replace(gemm.node, _rewrite(gemm, context))
    return len(gemms)


def _rewrite(gemm: Gemm, context: Context) -> fx.Node:
    node = gemm.node
    dtype = out_dtype = val(node).dtype
    with graphs.emit_before(node) as emit:
        a, b = (cast_operand(gemm, i, x, i == 1, context) for i, x in enumerate(gemm.factors))
        if a.format.per_row and not context.target(node).gemms.rowwise_to_any_dtype:
            out_dtype = torch.bfloat16
        padded = shape(b.data)[0] != shape(node)[1]
        bias = (
            None if padded or a.format.is_blockwise or out_dtype != dtype else _fusable_bias(node)
        )
        fast_accum = uses_fast_accum(gemm.role, a, context)
        result = scaled_mm(emit, gemm.role, a, b, bias, out_dtype, fast_accum)
        for dim, operand in enumerate(gemm.factors):
            if shape(result)[dim] != shape(node)[dim]:
                result = emit.contiguous(emit.narrow_like(result, dim, operand))
        result = emit.convert(result, dtype)
        return result if bias else graphs.add_bias(emit, result, node)


def _fusable_bias(node: fx.Node) -> fx.Node | None:
    if node.target is not aten.addmm.default or node.kwargs:
        return None
    bias = arg(node, 0)
    dense = shape(bias) == shape(node)[1:] and graphs.strides(bias) == (1,)
    aligned = graphs.is_aligned(symbolic.expression(val(bias).storage_offset()))
    return bias if dense and aligned and val(bias).dtype != torch.float32 else None
