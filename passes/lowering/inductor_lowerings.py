"""Inductor lowerings that allocate our kernels' outputs and launch them without a Python op."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ... import ops
from ...compat import inductor_ir, symbolic
from ...kernels import codegen, launch, tiling
from ...kernels.indexing import Size, contiguous_strides
from ...kernels.program import Program, aligned
from ..ir.kernel_nodes import POOL


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def register() -> None:
    inductor_ir.register_lowering(ops.kernel)(_lower_kernel)
    inductor_ir.register_lowering(ops.concat)(_lower_concat)
    inductor_ir.register_lowering(ops.scaled_addmm)(_lower_addmm)


def _lower_kernel(text: str, inputs: Sequence[Any], sizes: Sequence[Any]) -> Sequence[Any]:
    device = inputs[0].get_device()
    if not runs_triton(device):
        return inductor_ir.call_eagerly(ops.kernel, text, inputs, sizes)
    program = Program.decode(text, [inductor_ir.simplify(size) for size in sizes])
    inputs, strides = zip(*map(inductor_ir.realize, inputs), strict=True)
    placed = {}
    for result in inductor_ir.current_node().users:
        if concat := _concat_of(result):
            placed[result.args[1]] = _window(result, concat)
        elif POOL in result.meta:
            placed[result.args[1]] = _pooled(result, device)
    width = inductor_ir.hint(program.shape[1])
    tiles = tiling.choose(program, width, [x.get_dtype() for x in inputs], device)
    placed_strides: Any = {position: x.get_stride() for position, x in placed.items()}
    code = codegen.generate(program, tiles, strides, placed_strides)
    buffers = [
        placed[i] if i in placed else inductor_ir.allocate(b.shape, b.dtype, device, b.zeroed)
        for i, b in enumerate(code.buffers)
    ]
    function = launch.load(code.name, code.source, tiles.warps)
    inductor_ir.launch_triton(function, code.blocks, [*inputs, *buffers, *code.sizes])
    return [
        inductor_ir.sum_first_dim(tensor, output.dtype) if buffer.partial else tensor
        for tensor, buffer, output in zip(buffers, code.buffers, program.outputs, strict=True)
    ]


def _lower_concat(parts: Sequence[Any], dim: int) -> Any:
    whole = inductor_ir.state().get(inductor_ir.current_node())
    return inductor_ir.call_eagerly(ops.concat, parts, dim) if whole is None else whole


def _lower_addmm(c: Any, *gemm: Any) -> Any:
    """Lower `scaled_addmm`, in place if its addend is an `mm` that nothing else reads."""
    addend: Any = inductor_ir.current_node().args[0]
    if addend.target is not torch.ops.aten.mm.default or len(addend.users) > 1:
        return inductor_ir.call_eagerly(ops.scaled_addmm, c, *gemm)
    c, _ = inductor_ir.realize(c)
    inductor_ir.call_eagerly(ops.scaled_addmm_, c, *gemm)
    return c


def _concat_of(result: fx.Node) -> fx.Node | None:
    """Return the concatenation into which `result` and all its other parts can be written."""
    concat: Any = next(iter(result.users), None)
    if concat is None or concat.target is not ops.concat:
        return None
    parts = concat.args[0]
    exclusive = len(set(parts)) == len(parts) and all(len(part.users) == 1 for part in parts)
    from_kernels = all(part.args and part.args[0].target is ops.kernel for part in parts)
    return concat if exclusive and from_kernels else None


def _shape(node: fx.Node) -> list[Size]:
    return [inductor_ir.simplify(symbolic.expression(size)) for size in node.meta["val"].shape]


def _window(part: fx.Node, concat: Any) -> Any:
    parts, dim = concat.args
    wholes, like = inductor_ir.state(), concat.meta["val"]
    if concat not in wholes:
        wholes[concat] = inductor_ir.allocate(_shape(concat), like.dtype, like.device, zeroed=False)
    strides = contiguous_strides(_shape(concat))
    start = sum(_shape(earlier)[dim] for earlier in parts[: parts.index(part)])
    return inductor_ir.window(wholes[concat], _shape(part), strides, start * strides[dim])


def _pooled(result: fx.Node, device: torch.device) -> Any:
    slot, pools = result.meta[POOL], inductor_ir.state()
    sizes = [aligned(inductor_ir.simplify(size)) for size in slot.sizes]
    if slot.pool not in pools:
        pools[slot.pool] = inductor_ir.allocate([sum(sizes)], torch.float32, device, zeroed=True)
    shape, offset = _shape(result), sum(sizes[: slot.position])
    return inductor_ir.window(pools[slot.pool], shape, contiguous_strides(shape), offset)
