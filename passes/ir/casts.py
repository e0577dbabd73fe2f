"""Casts several matrices into one operand. That costs nothing: each cast writes its own part."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ... import ops
from ..joint.rewrite import Cast
from .graphs import Emitter, arg, aten, val


def in_blocks(quantize: fx.Node) -> bool:
    return arg(quantize, 1) is None


def join(
    emit: Emitter,
    casts: Sequence[fx.Node],
    dim: int,
    factors: Sequence[tuple[fx.Node, fx.Node]] = (),
) -> Cast:
    """The `quantize` nodes' results, joined along the contraction (dim 1) or across it (dim 0).

    Parts that end up under one scale are cast with the largest of their amaxes. With `factors`,
    a power of two and its inverse for each part, they are cast as if multiplied by those, and the
    scale is the first part's.
    """
    amaxes: list[Any] = [arg(cast, 1) for cast in casts]
    blocks = in_blocks(casts[0])
    one_scale = not blocks and (dim == 1 or val(amaxes[0]).dim() == 0)
    if one_scale:
        again = emit.with_meta(recompute=CheckpointPolicy.MUST_RECOMPUTE)
        for part, (factor, _) in enumerate(factors):
            amaxes[part] = again(aten.mul.Tensor, amaxes[part], factor)
        largest = functools.reduce(functools.partial(again, aten.maximum.default), amaxes)
        amaxes = [largest] * len(casts)
        for part, (_, inverse) in enumerate(factors):
            amaxes[part] = again(aten.mul.Tensor, largest, inverse)
    data: list[fx.Node] = []
    scales: list[fx.Node] = []
    for old, amax in zip(casts, amaxes, strict=True):
        new = emit(ops.quantize, arg(old, 0), amax, *old.args[2:])
        new.meta = old.meta | {"val": val(new)}
        data.append(emit.item(new, 0))
        if not (one_scale and scales):
            scales.append(emit.item(new, 1))
    joined = emit(ops.concat, data, dim)
    if one_scale:
        return Cast(joined, scales[0])
    has_strips = blocks and not arg(casts[0], 6)  # whose scales are transposed
    return Cast(joined, emit(ops.concat, scales, 1 - dim if has_strips else dim), blocks)
