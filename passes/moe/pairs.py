"""Handle an expert's interleaved gate and up as 32-bit words, since strided accesses are slow.

    mask(gemm + bias[ids])[:, 0::2]         ->  mask(low_half(gemm as words) + bias[:, 0::2][ids])
    mask(scatter(d_gate) + scatter(d_up))   ->  the words of mask(d_gate) and mask(d_up), as bf16

Casts then fuse the activation, with its bias and mask. Its gradient is materialized once.
"""

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ... import ops
from ...kernels.indexing import divides
from ..ir import graphs, producers, routing
from ..ir.context import Context
from ..ir.graphs import Emitter, arg, aten, shape, val

_ALL = 2**63 - 1


def split_pairs(graph: fx.Graph, context: Context) -> int:
    if not routing.has_experts(graph):
        return 0
    results = sum(map(_split_result, graphs.find(graph, aten.slice.Tensor)))
    return results and results + sum(map(_pack_gradient, graphs.find(graph, aten.add.Tensor)))


def _parity(whole: fx.Node, bounds: tuple[object, ...]) -> int | None:
    """Return 0 or 1 if these arguments of a slice take every other column of a bf16 matrix."""
    is_matrix = val(whole).dim() == 2 and val(whole).dtype == torch.bfloat16
    if not (is_matrix and shape(whole)[1].is_number and divides(2, shape(whole)[1])):
        return None
    return next((x for x in (0, 1) for dim in (1, -1) if bounds == (dim, x, _ALL, 2)), None)


def _split_result(part: fx.Node) -> bool:
    whole = arg(part, 0)
    unmasked, mask = routing.match_row_mask(whole) or (whole, None)
    parity, result = _parity(whole, part.args[1:]), routing.match_expert(unmasked)
    if parity is None or not result or not graphs.is_contiguous(result.gemm):
        return False
    if not all(map(producers.is_pointwise, part.users)):  # others may count on its strides
        return False
    with graphs.emit_before(part) as emit:
        emit = emit.with_meta(**{"recompute": CheckpointPolicy.MUST_RECOMPUTE} | emit.meta)
        words = emit(aten.view.dtype, result.gemm, torch.float32)
        half = emit((ops.low_half, ops.high_half)[parity], words)
        if result.bias:
            table = emit.contiguous(emit(aten.slice.Tensor, arg(result.bias, 0), *part.args[1:]))
            half = emit(aten.add.Tensor, half, emit(aten.index.Tensor, table, arg(result.bias, 1)))
        half = routing.mask_rows(emit, half, [mask] if mask else [])
    graphs.replace(part, half)
    return True


def _pack_gradient(total: fx.Node) -> bool:
    parts = {}
    for x in total.all_input_nodes:
        if x.target is aten.slice_scatter.default and routing.is_zeros(arg(x, 0)):
            parts[_parity(x, x.args[2:])] = x
    if total.kwargs or parts.keys() != {0, 1} or not graphs.is_contiguous(total):
        return False
    if not all(graphs.same_shape_and_dtype(x, total) for x in parts.values()):
        return False
    user, *others = total.users or [total]
    masking = None if others else routing.match_row_mask(user)
    masking = masking if graphs.same_shape_and_dtype(user, total) else None
    whole, masks = (user, [masking[1]]) if masking and masking[0] is total else (total, [])
    with graphs.emit_before(whole) as emit:
        low, high = (_bits(emit, routing.mask_rows(emit, arg(parts[x], 1), masks)) for x in (0, 1))
        low, high = emit(aten.bitwise_and.Scalar, low, 0xFFFF), emit(aten.mul.Tensor, high, 1 << 16)
        words = emit.contiguous(emit(aten.bitwise_or.Tensor, low, high))
        packed = emit(aten.view.dtype, words, torch.bfloat16)
    graphs.replace(whole, packed)
    return True


def _bits(emit: Emitter, x: fx.Node) -> fx.Node:
    bits = emit(aten.view.dtype, emit.convert(x, torch.bfloat16), torch.int16)
    return emit.convert(bits, torch.int32)
