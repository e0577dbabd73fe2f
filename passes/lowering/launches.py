"""Lower kernel nodes and GEMMs to ops that Inductor can run.

kernel node         ->  ops.kernel(encoded program, inputs, symbolic sizes)
_scaled_mm on a CPU ->  ops.emulated_scaled_mm
low_half, high_half ->  integer ops
_grouped_mm(x.T, y) ->  _grouped_mm(x.T, y), with `x` materialized
"""

import functools
from typing import Any

import sympy
import torch
from torch import fx

from ... import ops
from ...compat import inductor, symbolic
from ..ir import graphs
from ..ir.casts import strip_transposes
from ..ir.context import Context
from ..ir.graphs import Emitter, aten, val
from ..ir.kernel_nodes import drop_unused_outputs, inputs_of, kernel, program_of
from ..ir.nodes import Gemm, ScaledMm

_KnownSizes = dict[sympy.Expr, tuple[fx.Node, int | None]]
"""Maps a size to a SymInt node, or to a tensor and its dimension."""


def lower(graph: fx.Graph, context: Context) -> int:
    drop_unused_outputs(graph)
    known: _KnownSizes = {}
    lowered = 0
    for node in list(graph.nodes):
        if node.target is kernel:
            text, unknowns = program_of(node).encode()
            with graphs.emit_before(node) as emit:
                values = [_size_node(emit, size, known) for size in unknowns]
            node.target, node.args = ops.kernel, (text, inputs_of(node), values)
            lowered += 1
        elif (
            (gemm := ScaledMm.of(node)) and gemm.role and not gemm.is_blockwise and val(node).is_cpu
        ):
            args = (gemm.a, gemm.b, gemm.scale_a, gemm.scale_b, gemm.bias, gemm.out_dtype)
            node.target, node.args = ops.emulated_scaled_mm, args
        elif node.target is aten._grouped_mm.default:
            _materialize_transposed_factors(node)
        elif node.target in (ops.low_half, ops.high_half):
            node = _decompose_half(node)
        if isinstance(val(node), torch.SymInt):
            known.setdefault(symbolic.expression(val(node)), (node, None))
        elif isinstance(val(node), torch.Tensor):
            for dim, size in enumerate(graphs.shape(node)):
                known.setdefault(size, (node, dim))
    return lowered


def _decompose_half(half: fx.Node) -> fx.Node:
    with graphs.emit_before(half) as emit:
        bits = emit(aten.view.dtype, graphs.arg(half, 0), torch.int32)
        if half.target is ops.low_half:
            bits = emit(aten.bitwise_left_shift.Tensor_Scalar, bits, 16)
        else:
            bits = emit(aten.bitwise_and.Scalar, bits, -0x10000)
        result = emit.convert(emit(aten.view.dtype, bits, torch.float32), torch.bfloat16)
    graphs.replace(half, result)
    return result


def _materialize_transposed_factors(gemm: fx.Node) -> None:
    """Materialize transposed factors row-major, which torch 2.11 to 2.13 do not enforce.

    If nothing else stores one, and its rows are data-dependent, Inductor would materialize the
    transpose. The GEMM rejects that unless the count of rows happens to be a multiple of 8.
    """
    for position, factor in enumerate(Gemm(gemm).factors):
        x, is_transposed = strip_transposes(factor)
        if is_transposed and val(x).dim() == 2 and graphs.is_contiguous(x):
            with graphs.emit_before(gemm) as emit:
                stored = emit(inductor.FORCE_STRIDES, x, [emit.size(x, 1), 1])
                gemm.update_arg(position, emit.transpose(stored))
            graphs.erase_unused(factor)


def _size_node(emit: Emitter, size: sympy.Expr, known: _KnownSizes) -> Any:
    """Find, or emit, the node that computes a symbolic size."""
    if size.is_number:
        return int(size)
    if size in known:
        node, dim = known[size]
        return node if dim is None else emit.size(node, dim)
    combine = functools.partial(emit, symbolic.python_operator(size))
    return functools.reduce(combine, (_size_node(emit, x, known) for x in size.args))
