"""Snapshots: clones that keep the backward pass from reading the original value.

    f(x)  ->  f(clone(x)), which is never recomputed

The partitioner assumes that every input is still unchanged in backward. Given a snapshot, it saves
the smallest of the values that are computed from it. Inductor removes the clone unless it is saved.
"""

from dataclasses import replace

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ... import ops
from ...compat import schemas
from ...core.formats import ALL, Format
from ...core.recipes import GemmRole, Operand
from ...kernels.indexing import divides
from . import graphs
from .casts import dequantize, quantize
from .graphs import arg, aten, shape, val

_SNAPSHOT = "fp8_snapshot"
_NEED_THE_INPUT_ITSELF = (
    *(aten.as_strided.default, aten.as_strided_scatter.default),
    *(aten.sym_size.int, aten.sym_stride.int, aten.sym_storage_offset.default),
)


def is_snapshot(node: fx.Node) -> bool:
    return _SNAPSHOT in node.meta


def take(x: fx.Node) -> int:
    """Give the readers of `x` a snapshot of it, and return how many snapshots that took.

    `as_strided` addresses the input's own storage, so its result is cloned instead.
    """
    taken = sum(take(user) for user in list(x.users) if user.target is aten.as_strided.default)
    readers = [
        user
        for user in sorted(x.users)
        if user.op != "output"
        and user.target not in _NEED_THE_INPUT_ITSELF
        and not (schemas.mutates(user.target) and arg(user, 0) is x)
        and not is_snapshot(user)
    ]
    if not readers:
        return taken
    with x.graph.inserting_before(readers[0]):
        copy = graphs.Emitter(x)(aten.clone.default, x)
    copy.meta |= {"recompute": CheckpointPolicy.MUST_SAVE, _SNAPSHOT: True}
    x.replace_all_uses_with(copy, readers.__contains__)
    return taken + 1


def recompute_emitter(origin: fx.Node) -> graphs.Emitter:
    """Return an emitter of nodes that backward must recompute."""
    emit = graphs.Emitter(origin).with_meta(recompute=CheckpointPolicy.MUST_RECOMPUTE)
    emit.meta.pop("ac_graph_id", None)  # at a checkpoint's edge it would be saved
    return emit


def save_in_fp8(x: fx.Node, to: Format, operand: Operand) -> fx.Node:
    """Emit the quantize and dequantize of `x` that make the partitioner save it in FP8.

    A row that is no whole number of blocks has one scale.
    """
    recomputed = recompute_emitter(x)
    emit = recomputed.with_meta()
    del emit.meta["recompute"]
    sizes = emit.sizes(x)
    matrix = x if len(sizes) == 2 else emit.view(emit.contiguous(x), [-1, sizes[-1]])
    is_blockwise, amax = to.is_blockwise and divides(to.block[1], shape(x)[-1]), None
    if not is_blockwise:
        to, amax = replace(to, block=(1, ALL)), emit.item(emit(ops.amax, matrix), ops.PER_ROW)
    data, scale, _ = quantize(emit, matrix, amax, to, (GemmRole.FORWARD, operand))
    # The partitioner doubles the size of a tensor that only fusible ops read, and would sooner save
    # `x`. This op is not fusible, and Inductor removes it afterwards.
    data = recomputed(torch.ops.prims.device_put.default, data, val(x).device)
    if is_blockwise:
        data = recomputed.view(data, [emit.size(scale, 0), emit.size(scale, 1), to.block[1]])
        scale = recomputed(aten.unsqueeze.default, scale, 2)
    else:
        data = recomputed(aten.slice.Tensor, data, 1, 0, sizes[-1])
    values = recomputed.view(dequantize(recomputed, data, scale, torch.float32), sizes)
    return recomputed.convert(values, val(x).dtype)
