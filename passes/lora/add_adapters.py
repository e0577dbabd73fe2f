"""Has an FP8 GEMM add its low-rank adapters' result, so that one matrix is read in place of two.

    split(_scaled_mm(x, w)) + (s * u1 @ b1, s * u2 @ b2)
        ->  split(scaled_addmm(cat(u1, u2) @ block_diag(s * b1, s * b2), x, w))

The adapters stay in high precision. What reads the sum, such as a SwiGLU's cast, then fuses as it
does without them.
"""

from typing import NamedTuple

from torch import fx

from ... import ops
from ..ir import graphs, sums
from ..ir.casts import cast_emitter
from ..ir.context import Context
from ..ir.graphs import Emitter, arg, aten, shape, val
from ..ir.nodes import ScaledMm
from ..ir.thin import K, factor_of, thin_dimension


class _Adapter(NamedTuple):
    gemm: fx.Node
    factor: float
    term: fx.Node
    start: int
    """The first column of the FP8 GEMM's result that it is added to."""


def add_adapters(graph: fx.Graph, context: Context) -> int:
    added = 0
    for gemm in ScaledMm.ours(graph):
        width = shape(gemm.node)[1]
        if gemm.bias or gemm.is_slowed_by_scales or not width.is_number:
            continue
        if not context.target(gemm.node).gemms.accumulating:
            continue
        found = (_adapter(part, start) for part, start in _parts(gemm.node))
        adapters = [
            x for x in found if x and graphs.placement(x.gemm) == graphs.placement(gemm.node)
        ]
        # Columns without an adapter cost a write and a read of zeros.
        if 2 * sum(shape(x.gemm)[1] for x in adapters) <= width:
            continue
        gemms = sorted([gemm.node, *(x.gemm for x in adapters)])
        if not graphs.bring_together(gemms):
            continue
        with graph.inserting_before(gemms[-1]):
            emit = Emitter(gemm.node)
            total = _side_by_side(cast_emitter(emit), adapters, int(width))
            operands = (gemm.a, cast_emitter(emit).transpose(gemm.b), gemm.scale_a, gemm.scale_b)
            whole = emit(ops.scaled_addmm, total, *operands, gemm.fast_accum)
        graphs.replace(gemm.node, whole)
        for adapter in adapters:
            sums.drop(adapter.term)
        added += 1
    return added


def _parts(gemm: fx.Node) -> list[tuple[fx.Node, int]]:
    """The results of the siblings that were merged into it, each with its first column."""
    users = list(gemm.users)
    if not all(x.target is aten.slice.Tensor and len(x.args) == 4 for x in users):
        return [(gemm, 0)]
    parts, end = [], 0
    for part in sorted(users, key=lambda x: str(arg(x, 2)).zfill(20)):
        copy = next(iter(part.users), part)
        if (
            part.args[1:3] != (1, end)
            or len(part.users) > 1
            or copy.target is not aten.clone.default
        ):
            return []
        parts.append((copy, end))
        end = arg(part, 3)
    return parts


def _adapter(part: fx.Node, start: int) -> _Adapter | None:
    base = sums.term(part)
    if not (add := sums.add_of(base)) or val(base).dtype != val(part).dtype:
        return None
    node = term = arg(add, 1 - add.args.index(base))
    factor = 1.0
    while len(node.users) == 1 and (node.target in graphs.RESHAPES or factor_of(node)):
        node, factor = arg(node, 0), factor * (factor_of(node) or 1)
    if len(node.users) > 1 or thin_dimension(node) != K:
        return None
    is_alike = (shape(node), val(node).dtype) == (shape(part), val(part).dtype)
    return _Adapter(node, factor, term, start) if is_alike else None


def _side_by_side(emit: Emitter, adapters: list[_Adapter], width: int) -> fx.Node:
    blocks = []
    for gemm, factor, _, start in adapters:
        block = arg(gemm, 1) if factor == 1 else emit(aten.mul.Tensor, arg(gemm, 1), factor)
        margins = [start, width - start - int(shape(gemm)[1])]
        blocks.append(emit(aten.constant_pad_nd.default, block, margins) if any(margins) else block)
    lefts = [arg(x.gemm, 0) for x in adapters]
    if len(adapters) == 1:
        return emit(aten.mm.default, lefts[0], blocks[0])
    left = _whole(lefts) or emit(aten.cat.default, lefts, 1)
    return emit(aten.mm.default, left, emit(aten.cat.default, blocks))


def _whole(parts: list[fx.Node]) -> fx.Node | None:
    """The matrix that `merge_adapters` has cut into these, in this order."""
    whole = graphs.base(parts[0])
    rows, cols = shape(parts[0])
    if whole.target is not aten.mm.default or shape(whole) != (rows, len(parts) * cols):
        return None
    for number, part in enumerate(parts):
        layout = (shape(part), graphs.strides(part), val(part).storage_offset())
        expected = ((rows, cols), graphs.strides(whole), number * cols)
        if graphs.base(part) is not whole or layout != expected:
            return None
    return whole
