"""Fuse the MoE token gather into the grouped GEMM's load of A.

    grouped_scaled_mm(data[i], ...)                  ->  grouped_scaled_mm(data, ..., sources=i)
    grouped_scaled_mm(where(mask, data[i], 0), ...)  ->  the same, with i = -1 where it is masked

The gather is the one that `cast_before_dispatch` emits. Its result is then never materialized.
"""

import torch
from torch import fx

from ...compat import symbolic
from ...planning import cost
from ..ir import graphs, routing
from ..ir.context import Context
from ..ir.graphs import arg, aten, shape, val
from ..ir.nodes import GroupedMm


def gather_in_gemms(graph: fx.Graph, context: Context) -> int:
    gathered = 0
    for permuted in dict.fromkeys(gemm.a for gemm in GroupedMm.all(graph)):
        gemms = [GroupedMm(user) for user in permuted.users]
        if not all(GroupedMm.of(x.node) and val(x.b).dim() == 3 for x in gemms):
            continue
        width = sum(symbolic.hint(val(gemm.b).shape[1]) for gemm in gemms)
        if cost.should_fuse_gather(width, context.target(permuted).gpu):
            gathered += len(gemms) if _fuse_gather(permuted, gemms) else 0
    return gathered


def _fuse_gather(permuted: fx.Node, gemms: list[GroupedMm]) -> bool:
    if permuted.target is not aten.view.dtype:
        return False
    words, masks = arg(permuted, 0), []
    while masking := routing.match_row_mask(words):
        words, mask = masking
        masks.append(mask)
    if not routing.is_gather(words) or arg(words, 0).target is not aten.view.dtype:
        return False
    data, indices = arg(arg(words, 0), 0), arg(words, 1)[0]
    if val(data).dtype != val(permuted).dtype or shape(data)[1:] != shape(permuted)[1:]:
        return False
    with graphs.emit_before(permuted) as emit:
        sources = emit.convert(routing.wrap_negative(emit, indices, data), torch.int32)
        sources = routing.mask_rows(emit, emit(aten.unsqueeze.default, sources, 1), masks, -1)
        sources = emit(aten.squeeze.dim, sources, 1)
    for gemm in gemms:
        gemm.a, gemm.sources = data, sources
    graphs.erase_unused(permuted)
    return True
