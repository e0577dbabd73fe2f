"""Fuse the fp32 upcast and ``.grad`` accumulation into the wgrad GEMM.

    convert(_scaled_mm(g, x) -> bf16, fp32)  ->  _scaled_mm(g, x) -> fp32
    return _scaled_mm(g, x)                  ->  return weight_gradient(g, x)

`weight_gradient` decides at run time. If the weight has a ``.grad`` already, and no hook wants to
see the new gradient, the GEMM adds to that, and autograd is left to add zeros that take no kernel.
`grouped_weight_gradient` does both for a stack of experts.
"""

import torch
from torch import fx

from ... import ops
from ...compat import autograd, dispatch, inductor
from ...core.recipes import GemmRole
from ...planning import cost
from ..ir import graphs
from ..ir.context import Context
from ..ir.graphs import arg, aten, shape, val
from ..ir.nodes import GroupedMm, ScaledMm

_RUN_WITHOUT_PYTHON = ("triton.cudagraphs", "cpp_wrapper", "fx_wrapper")


def widen_gradients(graph: fx.Graph, context: Context) -> int:
    upcast = 0
    for gemm in ScaledMm.ours(graph):
        if gemm.role is not GemmRole.GRAD_WEIGHT or gemm.out_dtype != torch.bfloat16:
            continue
        views, readers = graphs.downstream(gemm.node, (*graphs.LAYOUT_OPS, aten.slice.Tensor))
        if gemm.is_slowed_by_scales or not context.target(gemm.node).gemms.rowwise_to_any_dtype:
            continue
        if not all(map(_is_fp32_upcast, readers)) or not _are_disjoint(readers):
            continue
        gemm.out_dtype = torch.float32
        with dispatch.fake_mode_of([val(gemm.node)]):
            gemm.node.meta["val"] = val(gemm.node).float()
        for view in views[1:]:
            view.meta["val"] = graphs.fake_result(view)
        for reader in readers:
            graphs.replace(reader, arg(reader, 0))
        upcast += 1
    return upcast


def _is_fp32_upcast(node: fx.Node) -> bool:
    if node.target is not graphs.CONVERT or val(node).dtype != torch.float32:
        return False
    return graphs.strides(node) == graphs.strides(arg(node, 0))


def _are_disjoint(readers: list[fx.Node]) -> bool:
    """Return whether the readers take consecutive slices. Two gradients must not share memory."""
    spans = [(val(arg(x, 0)).storage_offset(), val(x).numel()) for x in readers]
    if not all(isinstance(number, int) for span in spans for number in span):
        return False
    end = 0
    for start, length in sorted(spans):
        if start != end:
            return False
        end += length
    return bool(spans)


def accumulate_gradients(graph: fx.Graph, context: Context) -> int:
    if any(map(inductor.setting, _RUN_WITHOUT_PYTHON)):
        return 0
    if not autograd.returns_a_gradient_per_input(graph):
        return 0
    results, fused = list(arg(graph.output_node(), 0)), 0
    for position, result in enumerate(results):
        if not isinstance(result, fx.Node) or results.count(result) > 1:
            continue
        if graphs.is_contiguous(result):
            place = [position, len(results)]
            fused += _accumulate(result, place, context) or _accumulate_grouped(result, place)
    return fused


def _is_unshared(node: fx.Node) -> bool:
    return all(len(x.users) == 1 for x in graphs.downstream(node, graphs.is_view)[0])


def _accumulate(result: fx.Node, place: list[int], context: Context) -> bool:
    gemm = ScaledMm.of(graphs.base(result))
    if not gemm or gemm.role is not GemmRole.GRAD_WEIGHT or gemm.is_blockwise or gemm.bias:
        return False
    gpu, gemms = context.target(gemm.node)
    pays = cost.should_fuse_accumulation(graphs.stored_bytes(result), gpu, context.is_replayed)
    if not (gemms.accumulating and pays):
        return False
    if not _is_unshared(gemm.node) or shape(gemm.node) != shape(result):
        return False
    with graphs.emit_before(gemm.node) as emit:
        operands = (gemm.a, emit.transpose(gemm.b), gemm.scale_a, gemm.scale_b)
        gradient = emit(ops.weight_gradient, place, val(result).dtype, *operands)
    graphs.replace(result, gradient)
    return True


def _accumulate_grouped(result: fx.Node, place: list[int]) -> bool:
    """Fuse accumulation into a grouped wgrad at any size: Python launches that GEMM anyway."""
    product = graphs.base(result)
    if _is_fp32_upcast(product) and _is_unshared(product):
        product = graphs.base(arg(product, 0))
    gemm = GroupedMm.of(product)
    if not gemm or val(gemm.b).dim() != 2 or not _is_unshared(product):
        return False
    if shape(product) != shape(result):
        return False
    with graphs.emit_before(product) as emit:
        gradient = emit(ops.grouped_weight_gradient, place, val(result).dtype, *product.args)
    graphs.replace(result, gradient)
    return True
