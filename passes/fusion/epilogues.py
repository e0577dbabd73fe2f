"""Fuse a kernel that reads a forward GEMM's result into that GEMM's epilogue.

    kernel(_scaled_mm(a, b))  ->  gemm_kernel(a, b), for dense and grouped GEMMs

That saves reading the result, and writing it unless something else needs it. But the Triton GEMM is
slower than cuBLAS, and its tensor cores wait for the epilogue, so the cost model weighs the two.
"""

import torch
from torch import fx

from ... import ops
from ...compat import symbolic
from ...core import devices
from ...kernels import indexing
from ...kernels.gemm import epilogue
from ...kernels.indexing import AXES, ROW, Index
from ...kernels.program import Builder
from ...planning import cost
from ..ir import graphs
from ..ir.context import Context
from ..ir.graphs import shape, val
from ..ir.kernel_nodes import drop_unused_outputs, kernel, program_of, replay
from ..ir.nodes import GroupedMm, ScaledMm

_VIEWS = (*graphs.RESHAPES, *graphs.SLICES)


def fuse_epilogues(graph: fx.Graph, context: Context) -> int:
    drop_unused_outputs(graph)
    fused = 0
    gemms: list[ScaledMm | GroupedMm] = [*ScaledMm.ours(graph), *GroupedMm.all(graph)]
    for gemm in filter(_can_take_epilogue, gemms):
        gpu, support = context.target(gemm.node)
        views, readers = graphs.downstream(gemm.node, _VIEWS)
        first = next((node for node in readers if node.target is kernel), None)
        if gpu and support.triton and first:
            fused += _fuse(gemm, views, first, len(readers) > 1, gpu)
    return fused


def _can_take_epilogue(gemm: ScaledMm | GroupedMm) -> bool:
    if not all(size.is_number for size in (*shape(gemm.node), *shape(gemm.a))):
        return False
    if isinstance(gemm, GroupedMm):
        return gemm.accumulation == "fast" and graphs.is_contiguous(gemm.b)
    return gemm.fast_accum and gemm.out_dtype == torch.bfloat16


def _part(view: fx.Node, index: Index, gemm: fx.Node, width: int) -> int | None:
    """Return which `width`-column slice of the GEMM's result the load reads in order, or None."""
    rows, cols = shape(gemm)
    terms = [indexing.strided_digits(index, graphs.strides(view), axis) for axis in AXES]
    found = [[(digit.step, digit.size, stride) for digit, stride in axis] for axis in terms]
    part, rest = divmod(symbolic.expression(val(view).storage_offset()), width)
    return int(part) if found == [[(1, rows, cols)], [(1, width, 1)]] and not rest else None


def _fuse(
    mm: ScaledMm | GroupedMm, views: list[fx.Node], node: fx.Node, kept: bool, gpu: devices.Gpu
) -> bool:
    gemm, program, (rows, cols) = mm.node, program_of(node), shape(mm.node)
    parts = next((n for n in (1, 2) if program.shape == (rows, cols / n)), None)
    if parts is None or program.encode()[1] or not epilogue.fits(program, parts):
        return False
    feeds_concat = any(user.target is ops.concat for result in node.users for user in result.users)
    if feeds_concat or not graphs.is_aligned(program.shape[1]):
        return False
    if isinstance(mm, GroupedMm) and any(ROW in output.padded for output in program.outputs):
        return False
    if not cost.should_fuse_epilogue(int(shape(mm.a)[1]), int(cols), program, kept, gpu):
        return False

    builder, matrix = Builder(program.shape), indexing.matrix_index(program.shape)
    products = [builder.load(part, matrix) for part in range(parts)]

    def load(x: fx.Node, index: Index) -> int:
        part = _part(x, index, gemm, program.shape[1]) if x in views else None
        return builder.load(x, index) if part is None else products[part]

    results = replay(node, builder, load)
    fused, inputs = builder.finish([output for output, _ in results])
    delayed = graphs.dependents_before([gemm], node)
    if inputs[:parts] != [*range(parts)] or delayed is None or {gemm, *delayed} & set(inputs):
        return False
    graphs.move_before(delayed, node.next)
    with graphs.emit_before(node) as emit:
        if isinstance(mm, GroupedMm):
            b, bias, offs = mm.b, None, mm.offs
        else:
            b, bias, offs = emit.transpose(mm.b), mm.bias, None
        operands = (mm.a, b, mm.scale_a, mm.scale_b, bias, offs)
        new = emit(ops.gemm_kernel, *operands, fused.encode()[0], inputs[parts:], parts, kept)
        new.meta["fp8_program"] = fused
        replaced = [old for _, old in results] + [gemm] * kept
        items = [emit.item(new, position) for position in range(len(replaced))]
    for old, item in zip(replaced, items, strict=True):
        graphs.replace(old, item)
    return True
