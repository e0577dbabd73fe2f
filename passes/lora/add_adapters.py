"""Fuse the add of LoRA adapters' results into the base FP8 GEMM, so that one matrix is read.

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
from ..ir.skinny import K, scalar_factor, skinny_dim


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
        found = filter(None, (_match_adapter(part, start) for part, start in _parts(gemm.node)))
        tags = graphs.partition_tags(gemm.node)
        adapters = [x for x in found if graphs.partition_tags(x.gemm) == tags]
        # Columns without an adapter cost a write and a read of zeros.
        if 2 * sum(shape(x.gemm)[1] for x in adapters) <= width:
            continue
        gemms = sorted([gemm.node, *(x.gemm for x in adapters)])
        if not graphs.sink_users(gemms):
            continue
        with graph.inserting_before(gemms[-1]):
            emit = Emitter(gemm.node)
            total = _block_diag_mm(cast_emitter(emit), adapters, int(width))
            operands = (gemm.a, cast_emitter(emit).transpose(gemm.b), gemm.scale_a, gemm.scale_b)
            whole = emit(ops.scaled_addmm, total, *operands, gemm.fast_accum)
        graphs.replace(gemm.node, whole)
        for adapter in adapters:
            sums.drop(adapter.term)
        added += 1
    return added


def _parts(gemm: fx.Node) -> list[tuple[fx.Node, int]]:
    """Return the result of each sibling that was merged into the GEMM, with its first column."""
    users = list(gemm.users)
    if not all(x.target is aten.slice.Tensor and len(x.args) == 4 for x in users):
        return [(gemm, 0)]
    parts, end = [], 0
    for part in sorted(users, key=lambda x: str(arg(x, 2)).zfill(20)):
        copy = next(iter(part.users), part)
        is_next_slice = part.args[1:3] == (1, end)
        if not is_next_slice or len(part.users) > 1 or copy.target is not aten.clone.default:
            return []
        parts.append((copy, end))
        end = arg(part, 3)
    return parts


def _match_adapter(part: fx.Node, start: int) -> _Adapter | None:
    base = sums.term(part)
    if not (add := sums.add_of(base)) or val(base).dtype != val(part).dtype:
        return None
    node = term = arg(add, 1 - add.args.index(base))
    factor = 1.0
    while len(node.users) == 1 and (node.target in graphs.RESHAPES or scalar_factor(node)):
        node, factor = arg(node, 0), factor * (scalar_factor(node) or 1)
    if len(node.users) > 1 or skinny_dim(node) != K:
        return None
    return _Adapter(node, factor, term, start) if graphs.same_shape_and_dtype(node, part) else None


def _block_diag_mm(emit: Emitter, adapters: list[_Adapter], width: int) -> fx.Node:
    blocks = []
    for gemm, factor, _, start in adapters:
        block = arg(gemm, 1) if factor == 1 else emit(aten.mul.Tensor, arg(gemm, 1), factor)
        padding = [start, width - start - int(shape(gemm)[1])]
        blocks.append(emit(aten.constant_pad_nd.default, block, padding) if any(padding) else block)
    lefts = [arg(x.gemm, 0) for x in adapters]
    if len(adapters) == 1:
        return emit(aten.mm.default, lefts[0], blocks[0])
    left = _unsplit(lefts) or emit(aten.cat.default, lefts, 1)
    return emit(aten.mm.default, left, emit(aten.cat.default, blocks))


def _unsplit(parts: list[fx.Node]) -> fx.Node | None:
    """Return the matrix that `merge_adapters` has split into `parts`, in this order, or None."""
    whole = graphs.base(parts[0])
    rows, cols = shape(parts[0])
    if whole.target is not aten.mm.default or shape(whole) != (rows, len(parts) * cols):
        return None
    for position, part in enumerate(parts):
        layout = (shape(part), graphs.strides(part), val(part).storage_offset())
        expected = ((rows, cols), graphs.strides(whole), position * cols)
        if graphs.base(part) is not whole or layout != expected:
            return None
    return whole
