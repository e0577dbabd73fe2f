"""Loads generated kernels, and launches them outside Inductor."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import compat
from . import codegen, tiling
from .program import Program


@functools.cache
def load(name: str, source: str, warps: int) -> Any:
    """Import a kernel. Inductor takes launch options from an autotuner, here one with no choice."""
    import triton

    function = getattr(compat.import_source(source), name)
    return triton.autotune([triton.Config({}, num_warps=warps)], key=[])(function)


def run(
    program: Program, inputs: Sequence[Tensor], tiles: tiling.Tiling | None = None
) -> list[Tensor]:
    """The Triton counterpart of `twin.run`."""
    tiles = tiles or tiling.choose(program, program.shape)
    kernel = codegen.generate(program, [x.stride() for x in inputs], tiles)
    buffers = [
        (torch.zeros if b.zeroed else torch.empty)(b.shape, dtype=b.dtype, device=inputs[0].device)
        for b in kernel.buffers
    ]
    load(kernel.name, kernel.source, tiles.warps)[(int(kernel.blocks),)](*inputs, *buffers)
    return [
        tensor.sum(0).to(output.dtype) if buffer.partial else tensor
        for tensor, buffer, output in zip(buffers, kernel.buffers, program.outputs, strict=True)
    ]
