"""Loads generated kernels, and launches them outside Inductor."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat import inductor
from . import codegen, tiling
from .program import Program
from .writer import Buffer, Kernel


@functools.cache
def load(name: str, source: str, warps: int) -> Any:
    """Import a kernel, in a one-config autotuner, from which Inductor takes launch options."""
    import triton

    function = getattr(inductor.import_source(source), name)
    return triton.autotune([triton.Config({}, num_warps=warps)], key=[])(function)


_generate = functools.lru_cache(maxsize=1024)(codegen.generate)


@functools.lru_cache(maxsize=1024)
def _choose(program: Program, dtypes: Sequence[torch.dtype], device: torch.device) -> tiling.Tiling:
    return tiling.choose(program, program.shape[1], dtypes, device)


def allocate(kernel: Kernel, device: torch.device) -> list[Tensor]:
    return [
        (torch.zeros if b.zeroed else torch.empty)(b.shape, dtype=b.dtype, device=device)
        for b in kernel.buffers
    ]


def prepare(
    program: Program, inputs: Sequence[Tensor], tiles: tiling.Tiling
) -> tuple[Callable[[], object], list[tuple[Buffer, Tensor]]]:
    """Return a function that launches the kernel, and the tensors that it writes."""
    kernel = _generate(program, tiles, tuple(x.stride() for x in inputs))
    tensors = allocate(kernel, inputs[0].device)
    function = load(kernel.name, kernel.source, tiles.warps).fn[(int(kernel.blocks),)]
    start = functools.partial(function, *inputs, *tensors, num_warps=tiles.warps)
    return start, list(zip(kernel.buffers, tensors, strict=True))


def run(
    program: Program, inputs: Sequence[Tensor], tiles: tiling.Tiling | None = None
) -> list[Tensor]:
    """Run the program in Triton, as `reference.run` does in torch."""
    tiles = tiles or _choose(program, tuple(x.dtype for x in inputs), inputs[0].device)
    start, written = prepare(program, inputs, tiles)
    start()
    return [
        tensor.sum(0).to(output.dtype) if buffer.partial else tensor
        for (buffer, tensor), output in zip(written, program.outputs, strict=True)
    ]
