"""Merges two kernels into one, if registers and the order of the graph allow it."""

from torch import fx

from ... import ops
from ...kernels import tiling
from ...kernels.indexing import COL
from ...kernels.program import REDUCTIONS, Builder, Program
from . import graphs
from .kernel_nodes import (
    emit_kernel,
    fits_in_one_row_block,
    forwarding,
    program_of,
    replay,
)

_MAX_OUTPUTS = 12
_MAX_BARE_LOADS = 4
_MAX_OVERTAKING_GEMMS = 1
"""What waits for the first kernel keeps its operands alive, so it should not wait for long."""


def merge(first: fx.Node, second: fx.Node) -> fx.Node | None:
    """One kernel in the place of `second` that does the work of both, if there can be one."""
    if len(first.users) + len(second.users) > _MAX_OUTPUTS:
        return None
    builder = Builder(program_of(first).shape)
    results = replay(first, builder)
    results += replay(second, builder, forwarding(builder, results))
    program, inputs = builder.finish([output for output, _ in results])
    is_mixed = bool(program_of(first).blocked) != bool(program_of(second).blocked)
    if is_mixed and not _can_mix(program):
        return None
    if program.needs_whole_rows and (program.transposes or not _holds_whole_rows(program)):
        return None
    if len(program.groups) > 1 or (program.groups and program.transposes):
        return None
    if len(program.block_sides) > len(program.blocked):  # no tile fits both sizes of block
        return None
    if program.blocked and program.blocked_values > _most_blocks(program):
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
    """Whether the tile that its other casts need also holds whole blocks."""
    if program.blocked != {COL} or program.is_mx or program.transposes:
        return False
    return program.needs_whole_rows or not any(x.op in REDUCTIONS for x in program.values)


def _most_blocks(program: Program) -> int:
    """Before registers spill. A 128x128 tile of fp32 values takes a quarter of an SM's."""
    return 3 if program.has_only_1d_blocks else 2


def _holds_whole_rows(program: Program) -> bool:
    """A block has registers for a longer row if it writes one matrix and accumulates nothing."""
    written = {output.value for output in program.outputs if len(program.spans[output.value]) > 1}
    is_light = len(written) == 1 and len(program.matrix_loads) <= _MAX_BARE_LOADS
    if is_light and not program.reduces_rows:
        return fits_in_one_row_block(program.shape, tiling.MAX_BARE_ROW_LENGTH)
    return fits_in_one_row_block(program.shape)
