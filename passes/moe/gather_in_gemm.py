"""Lets the experts' GEMMs read each token where it lies, so that no copies of it are written.

    grouped_scaled_mm(data[i], ...)                  ->  grouped_scaled_mm(data, ..., sources=i)
    grouped_scaled_mm(where(mask, data[i], 0), ...)  ->  the same, with i = -1 where it is masked

The copies are those that `cast_before_dispatch` leaves.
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
    for copies in dict.fromkeys(gemm.a for gemm in GroupedMm.all(graph)):
        gemms = [GroupedMm(user) for user in copies.users]
        if not all(GroupedMm.of(x.node) and val(x.b).dim() == 3 for x in gemms):
            continue
        width = sum(symbolic.hint(val(gemm.b).shape[1]) for gemm in gemms)
        if cost.should_fuse_gather(width, context.target(copies).gpu) and _gather(copies, gemms):
            gathered += len(gemms)
    return gathered


def _gather(copies: fx.Node, gemms: list[GroupedMm]) -> bool:
    if copies.target is not aten.view.dtype:
        return False
    words, masks = arg(copies, 0), []
    while masking := routing.masked_rows(words):
        words, mask = masking
        masks.append(mask)
    if not routing.is_gather(words) or arg(words, 0).target is not aten.view.dtype:
        return False
    data, numbers = arg(arg(words, 0), 0), arg(words, 1)[0]
    if val(data).dtype != val(copies).dtype or shape(data)[1:] != shape(copies)[1:]:
        return False
    with graphs.emit_before(copies) as emit:
        sources = emit.convert(routing.from_start(emit, numbers, data), torch.int32)
        sources = routing.mask_rows(emit, emit(aten.unsqueeze.default, sources, 1), masks, -1)
        sources = emit(aten.squeeze.dim, sources, 1)
    for gemm in gemms:
        gemm.a, gemm.sources = data, sources
    graphs.erase_unused(copies)
    return True
