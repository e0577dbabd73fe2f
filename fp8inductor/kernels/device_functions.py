"""Triton functions that generated kernels call. `reference` has their counterparts in torch."""

import triton
import triton.language as tl


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    # |x| as an integer. Integers order these as floats do, with NaN above infinity, so an integer
    # max propagates NaN and has a native atomic.
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def exact_scale(amax: tl.tensor, inverse_limit: tl.constexpr) -> tl.tensor:
    scale = tl.maximum(amax * inverse_limit, 1.1754943508222875e-38)
    return tl.where(magnitude(amax) < 0x7F800000, scale, float("nan"))


@triton.jit
def power_of_two_scale(amax: tl.tensor, limit_exponent: tl.constexpr) -> tl.tensor:
    # Both FP8 formats end at 1.75 * 2**limit_exponent. The addition carries into the exponent
    # just when the mantissa is over 1.75.
    bits = magnitude(amax)
    exponent = tl.maximum(((bits + 0x1FFFFF) >> 23) - limit_exponent, 1)
    scale = (exponent << 23).to(tl.float32, bitcast=True)
    return tl.where(bits < 0x7F800000, scale, float("nan"))


@triton.jit
def one_plus_erf(x: tl.tensor) -> tl.tensor:
    # GELU's kernels are compute-bound, and this costs under half of what `erf` does. The
    # polynomial is a minimax fit of log2(erfc(a)), which leaves erfc within 6e-7.
    a = tl.abs(x)
    p = (((-0.00294415777 * a + 0.0295900422) * a - 0.148665629) * a - 0.918509365) * a - 1.62788901
    tail = tl.exp2(p * a)
    return tl.where(x < 0, tail, 2.0 - tail)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    # Four instructions. Triton's own spends eight more on subnormal numbers, which are zero here.
    return tl.inline_asm_elementwise(
        "{ .reg .f32 t; ex2.approx.ftz.f32 t, $1; add.f32 t, t, 1.0; rcp.approx.ftz.f32 $0, t; }",
        "=r,r",
        [x * -1.4426950408889634],
        tl.float32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Within 3e-6 of tanh. libdevice's has a branch, which keeps elements from being interleaved.
    square = x * x
    series = x * (1.0 + square * (-1 / 3 + square * (2 / 15)))
    return tl.where(square < 0.02, series, 2.0 * sigmoid(2.0 * x) - 1.0)


@triton.jit
def load_indices(address: tl.tensor, size: tl.tensor, mask: tl.tensor = None) -> tl.tensor:
    # As in torch, a negative index counts from the end. Inductor compiles the assertion in.
    index = tl.load(address, mask=mask).to(tl.int64)
    index = tl.where(index < 0, index + size, index)
    tl.device_assert((index >= 0) & (index < size), "index out of bounds", mask=mask)
    return index


@triton.jit
def four_rows(x: tl.tensor, lanes: tl.constexpr) -> tl.tuple:
    # Split the four rows that each thread holds (`Tiling.vector`) into four tiles. No data moves.
    quarter: tl.constexpr = (x.shape[0] // 4, x.shape[1])
    digits = x.reshape(x.shape[0] // (4 * lanes), 2, 2, lanes, x.shape[1])
    even, odd = digits.permute(0, 3, 4, 1, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return (
        first.reshape(quarter),
        second.reshape(quarter),
        third.reshape(quarter),
        fourth.reshape(quarter),
    )
