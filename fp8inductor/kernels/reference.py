"""Plain-torch references: they define what each kernel computes, and run where there is no GPU."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import indexing
from .indexing import AXES, Index
from .pointwise import OPS
from .program import Output, Program, block_count


def scale(amax: Tensor, dtype: torch.dtype, power_of_two: bool) -> Tensor:
    """Return the dequantization scale for `amax`.

    It is a normal number, so its inverse is finite. An infinite or NaN amax gives NaN, which the
    GEMM propagates to the results that depend on it, although the cast itself saturates.
    """
    limit = torch.finfo(dtype).max
    tiny = torch.finfo(torch.float32).tiny
    if power_of_two:
        ratio = (amax.double() / limit).clamp_min(tiny)
        mantissa, _ = torch.frexp(ratio)
        result = torch.where(mantissa == 0.5, ratio, ratio / mantissa).float()
    else:
        result = (amax * (1 / limit)).clamp_min(tiny)
    return torch.where(amax.isfinite(), result, torch.nan)


def run(program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    last_use = {arg: at for at, value in enumerate(program.values) for arg in value.args}
    stored = {output.value for output in program.outputs}
    values: dict[int, Tensor] = {}
    for position, (op, arg_positions, attr) in enumerate(program.values):
        args = [values[arg] for arg in arg_positions]
        if op == "load":
            result = _load(inputs[attr[0]], attr[1], program.shape)
        elif op in ("index", "ends"):
            result = inputs[attr[0]]
        elif op == "stack":
            result = torch.arange(1, attr + 1) * (program.shape[0] // attr)
        elif op in ("gather", "lookup"):
            result = _load(inputs[attr[0]][args[0]], attr[1], program.shape)
        elif op == "const":
            result = inputs[0].new_full((1, 1), float(attr), dtype=torch.float32)
        elif program.values[position].is_grouped_amax:
            x, bounds = args[0].expand(program.shape), itertools.pairwise([0, *args[1].tolist()])
            result = torch.cat([_amax(x[start:end], attr) for start, end in bounds])
        elif op == "amax":
            result = _amax(args[0].expand(program.shape), attr)
        elif op == "block_amax":
            result = block_maxima(args[0].expand(program.shape), attr)
        elif op == "sum":
            result = args[0].expand(program.shape).sum(attr, keepdim=True)
        elif op == "scale":
            result = scale(args[0], *attr)
        else:
            result = OPS[op].torch(*args)
        values[position] = result
        for arg in set(arg_positions) - stored:
            if last_use[arg] == position:
                del values[arg]
    return [
        values[output.value]
        if program.values[output.value].is_grouped_amax
        else _store(values[output.value], output, program.shape)
        for output in program.outputs
    ]


def _amax(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if x.numel() == 0:  # a data-dependent size can be zero at run time
        return x.sum(axes, keepdim=True)
    return x.abs().amax(axes, keepdim=True)


def block_maxima(x: Tensor, block: Sequence[int]) -> Tensor:
    """Return, for each element, the amax of its block in the last two dimensions."""
    x = x.abs()
    for dim, side in zip((-2, -1), block, strict=True):
        if side == 1:
            continue
        length, count = x.shape[dim], block_count(x.shape[dim], side)
        blocks = F.pad(x.movedim(dim, -1), (0, count * side - length)).unflatten(-1, (count, side))
        x = blocks.amax(-1).repeat_interleave(side, -1)[..., :length].movedim(-1, dim)
    return x


def _by_digits(x: Tensor, index: Index, shape: Sequence[int]) -> tuple[Tensor, list[int]]:
    """Return a view of `x` with one dimension per digit, and the matrix shape it flattens to."""
    sizes: list[int] = []
    strides: list[int] = []
    flat = []
    for axis in reversed(AXES):
        terms = indexing.strided_digits(index, x.stride(), axis)
        covered = 1
        for digit, stride in terms:
            sizes += [digit.step // covered, digit.size]
            strides += [0, stride]
            covered = digit.step * digit.size
        if terms:
            sizes.append(shape[axis] // covered)
            strides.append(0)
        flat.append(shape[axis] if terms else 1)
    return x.as_strided(sizes[::-1], strides[::-1]), flat[::-1]


def _load(x: Tensor, index: Index, shape: Sequence[int]) -> Tensor:
    if x.numel() == 0:
        return x.new_zeros(shape, dtype=torch.float32)
    view, flat = _by_digits(x, index, shape)
    return view.reshape(flat).float()


def _store(value: Tensor, output: Output, shape: Sequence[int]) -> Tensor:
    result = value.new_zeros(output.shape, dtype=output.dtype)
    if output.blocked:
        value = value[:: output.block[0], :: output.block[1]]
        # The blocks that hold only padding get the scale that zeros would.
        digits = [digit for dim in output.indices for digit in dim]
        sizes = [math.prod(digit.size for digit in digits if digit.axis == axis) for axis in AXES]
        missing = (0, sizes[1] - value.shape[1], 0, sizes[0] - value.shape[0])
        value = F.pad(value, missing, value=torch.finfo(torch.float32).tiny)
        shape = value.shape
    if all(shape[axis] for axis in indexing.axes_of(output.indices)):
        if output.dtype.is_floating_point and output.dtype.itemsize == 1:
            # torch versions disagree on what an overflowing cast gives; the GPU saturates.
            limit = torch.finfo(output.dtype).max
            value = value.clamp(-limit, limit)
        view, flat = _by_digits(result, output.indices, shape)
        view.copy_(value.to(output.dtype).expand(flat).reshape(view.shape))
    return result
