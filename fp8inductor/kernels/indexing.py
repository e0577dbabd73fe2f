"""How the elements of a kernel's matrix map onto a tensor of any rank.

A kernel iterates over a (rows, columns) matrix. Each coordinate is split into mixed-radix digits,
and each dimension of a tensor is indexed by some of them. A view then only regroups the digits, a
permute reorders them and a broadcast drops them, so none of these is materialized.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sympy

from ..compat.symbolic import FloorDiv

Size = Any
"""A sympy expression while compiling, a SymInt under fake tensors and an int at run time."""

ROW, COL = 0, 1
AXES = (ROW, COL)


class Digit(NamedTuple):
    """``coordinate[axis] // step % size``"""

    axis: int
    step: Size
    size: Size


Index = tuple[tuple[Digit, ...], ...]
"""For each dimension of a tensor, its digits, the most significant first."""


def ceil_div(size: Size, divisor: int) -> Size:
    if isinstance(size, sympy.Expr):
        return FloorDiv(size + divisor - 1, divisor)
    return (size + divisor - 1) // divisor


def divides(divisor: Size, size: Size) -> bool:
    """Return whether `size` is a multiple of `divisor` for every value of the symbols."""
    return bool((sympy.sympify(size) / divisor).is_integer)


def matrix_index(shape: Sequence[Size]) -> Index:
    return tuple((Digit(axis, 1, shape[axis]),) for axis in AXES)


def contiguous_strides(shape: Sequence[Size]) -> list[Size]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def shape_of(index: Index) -> tuple[Size, ...]:
    return tuple(math.prod(digit.size for digit in digits) for digits in index)


def axes_of(index: Index) -> frozenset[int]:
    return frozenset(digit.axis for digits in index for digit in digits)


def shared_columns(index: Index) -> int:
    """Return the largest power of two n such that each block of n columns reads one element."""
    steps = [sympy.sympify(d.step) for digits in index for d in digits if d.axis == COL]
    common = math.gcd(*(int(step) if step.is_number else 1 for step in steps))
    return common & -common


def without_units(index: Index) -> Index:
    return tuple(tuple(digit for digit in digits if digit.size != 1) for digits in index)


def swap_axes(index: Index) -> Index:
    return tuple(tuple(d._replace(axis=1 - d.axis) for d in digits) for digits in index)


def _coalesce(digits: Iterable[Digit]) -> list[Digit]:
    merged: list[Digit] = []
    for digit in digits:
        if digit.size == 1:
            continue
        if merged and merged[-1][:2] == (digit.axis, digit.step * digit.size):
            digit = digit._replace(size=merged.pop().size * digit.size)
        merged.append(digit)
    return merged


def reshape(index: Index, shape: Sequence[Size]) -> Index | None:
    """Index the same elements under another shape, or return None if a digit splits unevenly."""
    digits = _coalesce(digit for dim in index for digit in dim)
    dims: list[tuple[Digit, ...]] = []
    for size in reversed(shape):
        taken: list[Digit] = []
        missing = sympy.sympify(size)
        while missing != 1:
            if not digits:
                return None
            digit = digits.pop()
            if not divides(digit.size, missing):
                if not divides(missing, digit.size):
                    return None
                digits.append(Digit(digit.axis, digit.step * missing, digit.size / missing))
                digit = digit._replace(size=missing)
            taken.insert(0, digit)
            missing /= digit.size
        dims.insert(0, tuple(taken))
    return None if digits else tuple(dims)


def unbroadcast(index: Index, shape: Sequence[Size]) -> Index:
    """Index a tensor of `shape` that was broadcast to the shape of `index`."""
    trailing = index[len(index) - len(shape) :]
    return tuple(() if size == 1 else dim for dim, size in zip(trailing, shape, strict=True))


def unpermute(index: Index, dims: Sequence[int]) -> Index:
    """Index the input of ``permute(input, dims)``."""
    by_input_dim = {dim % len(index): digits for dim, digits in zip(dims, index, strict=True)}
    return tuple(by_input_dim[dim] for dim in range(len(index)))


def strided_digits(index: Index, strides: Sequence[Size], axis: int) -> list[tuple[Digit, Size]]:
    """Return the digits of `axis`, each with its stride in memory, least significant first."""
    by_step = {}
    for digits, stride in zip(index, strides, strict=True):
        for digit in reversed(digits):
            if digit.axis == axis and digit.size != 1:
                by_step[digit.step] = (digit, stride)
            stride = stride * digit.size
    steps = sorted(by_step, key=lambda step: sum(divides(other, step) for other in by_step))
    terms: list[tuple[Digit, Size]] = []
    for digit, stride in map(by_step.__getitem__, steps):
        if terms:
            low, low_stride = terms[-1]
            if (digit.step, stride) == (low.step * low.size, low_stride * low.size):
                terms[-1] = (low._replace(size=low.size * digit.size), low_stride)
                continue
        terms.append((digit, stride))
    return terms
