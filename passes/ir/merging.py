"""Merge two kernels into one, if registers and the order of the graph allow it."""

from torch import fx

from ... import ops
from ...kernels import tiling
from ...kernels.indexing import COL
from ...kernels.program import REDUCTIONS, Builder, Program
from . import graphs
from .kernel_nodes import emit_kernel, forward_stores, program_of, replay, row_fits

_MAX_OUTPUTS = 12
_MAX_BARE_LOADS = 4
_MAX_OVERTAKING_GEMMS = 1
"""Delaying the first kernel and its users keeps their operands alive, so the delay is bounded."""


def merge(first: fx.Node, second: fx.Node) -> fx.Node | None:
    """Replace both kernels with one at the position of `second`. Return it, or None if illegal."""
    if len(first.users) + len(second.users) > _MAX_OUTPUTS:
        return None
    builder = Builder(program_of(first).shape)
    results = replay(first, builder)
    results += replay(second, builder, forward_stores(builder, results))
    program, inputs = builder.finish([output for output, _ in results])
    is_mixed = bool(program_of(first).blocked) != bool(program_of(second).blocked)
    if is_mixed and not _can_mix(program):
        return None
    if program.needs_whole_rows and (program.transposes or not _holds_whole_rows(program)):
        return None
    if len(program.groups) > 1 or (program.groups and (program.transposes or program.blocked)):
        return None
    if len(program.block_sides) > len(program.blocked):  # no tile fits both sizes of block
        return None
    if program.blocked and program.blocked_values > _max_blockwise(program):
        return None
    delayed = graphs.dependents_before([first], second)
    if delayed is None or delayed.keys() & set(inputs):
        return None
    overtaking = [x for x in graphs.between(first, second) if x not in delayed]
    if sum(x.target in ops.FP8_GEMMS for x in overtaking) > _MAX_OVERTAKING_GEMMS:
        return None
    graphs.move_before(delayed, second.next)
    return emit_kernel(second, builder, results)


def _can_mix(program: Program) -> bool:
    """Return whether the tile that the non-blockwise casts need also holds whole blocks."""
    if program.blocked != {COL} or program.is_mx or program.transposes:
        return False
    return program.needs_whole_rows or not any(x.op in REDUCTIONS for x in program.values)


def _max_blockwise(program: Program) -> int:
    """Return how many blockwise values fit in registers. A 128x128 fp32 tile takes a quarter."""
    return 3 if program.has_only_1d_blocks else 2


def _holds_whole_rows(program: Program) -> bool:
    """Return whether a row fits in registers. Longer ones do with one store and no accumulator."""
    written = {output.value for output in program.outputs if len(program.spans[output.value]) > 1}
    is_light = len(written) == 1 and len(program.matrix_loads) <= _MAX_BARE_LOADS
    if is_light and not program.reduces_rows:
        return row_fits(program.shape, tiling.MAX_BARE_ROW_LENGTH)
    return row_fits(program.shape)
