"""Casts the shards of one all-gather together, batching shards of one shape into a launch."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .. import ops
from ..core.formats import Format
from ..kernels import casts, tiling
from ..kernels.indexing import Index, matrix_index
from ..kernels.program import Builder, Output, Program

_MAX_ELEMENTS = 16384
"""The limit on the elements that a CTA holds at once: one row from each shard."""
_MAX_SHARDS = 4

_Part = Callable[[Builder, int, int, Format], list[Output]]


def cast_shards(
    shards: Sequence[Tensor],
    dtype: torch.dtype | None,
    wire: Format,
    group: dist.ProcessGroup | None,
) -> list[Sequence[Tensor]]:
    """Return each shard's FP8 data and scale, after rounding it to `dtype` as FSDP2 would."""
    if wire.per_row and all(x.shape[1] <= tiling.MAX_BARE_ROW_LENGTH for x in shards):
        return _run(_amax_and_cast, [(x,) for x in shards], dtype, wire)
    amaxes: Sequence[Tensor] = [x for (x,) in _run(_amax, [(x,) for x in shards], dtype, wire)]
    if wire.per_tensor:
        stacked = torch.stack(list(amaxes))
        # Non-negative floats order as their bits do, and an integer MAX cannot drop a NaN.
        dist.all_reduce(stacked.view(torch.int32), dist.ReduceOp.MAX, group)
        amaxes = stacked.unbind()
    return _run(_cast, list(zip(shards, amaxes, strict=True)), dtype, wire)


def _run(
    part: _Part, inputs: Sequence[Sequence[Tensor]], dtype: torch.dtype | None, wire: Format
) -> list[Sequence[Tensor]]:
    by_shape: dict[tuple[torch.Size, torch.dtype], list[int]] = defaultdict(list)
    for position, (shard, *_) in enumerate(inputs):
        by_shape[shard.shape, dtype or shard.dtype].append(position)
    results: list[Sequence[Tensor]] = [()] * len(inputs)
    for (shape, rounding), positions in by_shape.items():
        batch_size = min(max(_MAX_ELEMENTS // shape[1], 1), _MAX_SHARDS)
        for start in range(0, len(positions), batch_size):
            batch = positions[start : start + batch_size]
            program = _program(part, len(batch), tuple(shape), rounding, wire)
            outputs = ops.run(program, [x for position in batch for x in inputs[position]])
            each = len(outputs) // len(batch)
            for shard_id, position in enumerate(batch):
                results[position] = outputs[shard_id * each : (shard_id + 1) * each]
    return results


@functools.cache
def _program(
    part: _Part, count: int, shape: Sequence[int], dtype: torch.dtype, wire: Format
) -> Program:
    builder, outputs = Builder(shape), []
    for shard_id in range(count):
        x = builder.load(("shard", shard_id), matrix_index(shape))
        if dtype.itemsize == 2:
            x = builder.add(str(dtype).removeprefix("torch."), x)
        outputs += part(builder, shard_id, x, wire)
    return builder.finish(outputs)[0]


def _amax(builder: Builder, shard_id: int, x: int, wire: Format) -> list[Output]:
    outputs = builder.replay(casts.amax(builder.shape), [None], lambda *_: x)
    return [outputs[ops.amax_for(wire)]]


def _cast(
    builder: Builder, shard_id: int, x: int, wire: Format, amax: int | None = None
) -> list[Output]:
    def load(name: str, index: Index) -> int:
        value = x if name == "x" else amax
        return builder.load((name, shard_id), index) if value is None else value

    program = casts.quantize(builder.shape, wire, transpose=False, pad_rows=False)
    return builder.replay(program, ["x", "amax"], load)


def _amax_and_cast(builder: Builder, shard_id: int, x: int, wire: Format) -> list[Output]:
    return _cast(builder, shard_id, x, wire, _amax(builder, shard_id, x, wire)[0].value)
