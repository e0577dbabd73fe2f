"""The pointwise ops of the kernel IR, each in Triton and in torch."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import torch


class Op(NamedTuple):
    triton: str
    torch: Callable[..., torch.Tensor]


def _comparison(symbol: str, compare: Callable[..., torch.Tensor]) -> Op:
    return Op(f"({{0}} {symbol} {{1}}).to(tl.float32)", lambda a, b: compare(a, b).float())


_E8M0_FLOOR = torch.finfo(torch.float8_e4m3fn).max * 2.0**-127
"""The largest amax that gets e8m0's smallest scale, which is subnormal in fp32."""

OPS = {
    "add": Op("{0} + {1}", torch.add),
    "sub": Op("{0} - {1}", torch.sub),
    "mul": Op("{0} * {1}", torch.mul),
    "div": Op("{0} / {1}", torch.div),
    # Triton's `/` is approximate. A scale's inverse is rounded correctly, as torch's is.
    "invert": Op("tl.div_rn(tl.full([1, 1], 1.0, tl.float32), {0})", torch.reciprocal),
    # Negating the exponent takes one instruction. For a NaN scale the result does not matter.
    "invert_power_of_two": Op(
        "(0x7F000000 - {0}.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)",
        lambda a: (0x7F000000 - a.view(torch.int32)).view(torch.float32),
    ),
    # The biased exponent of a scale, given its amax too. NaN gives 255, which is e8m0's NaN.
    "e8m0": Op(
        f"tl.where({{1}} <= {_E8M0_FLOOR!r}, 0, {{0}}.to(tl.int32, bitcast=True) >> 23 & 255)"
        ".to(tl.float32)",
        lambda a, amax: torch.where(
            amax <= _E8M0_FLOOR, 0, a.view(torch.int32) >> 23 & 255
        ).float(),
    ),
    # As in torch's own cast, a block with the smallest scale is left to underflow.
    "invert_e8m0": Op(
        "tl.where({0} == 0, 1.0, (254 - {0}.to(tl.int32) << 23).to(tl.float32, bitcast=True))",
        lambda a: torch.where(a == 0, 1.0, (254 - a.int() << 23).view(torch.float32)),
    ),
    "pow": Op("libdevice.pow({0}, {1})", torch.pow),
    "maximum": Op("tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})", torch.maximum),
    "minimum": Op("tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})", torch.minimum),
    "where": Op("tl.where({0} != 0, {1}, {2})", lambda c, a, b: torch.where(c != 0, a, b)),
    "neg": Op("-{0}", torch.neg),
    "abs": Op("tl.abs({0})", torch.abs),
    "exp": Op("tl.exp({0})", torch.exp),
    "exp2": Op("tl.exp2({0})", torch.exp2),
    "log": Op("tl.log({0})", torch.log),
    "log2": Op("tl.log2({0})", torch.log2),
    "sqrt": Op("tl.sqrt({0})", torch.sqrt),
    "rsqrt": Op("tl.rsqrt({0})", torch.rsqrt),
    "sigmoid": Op("sigmoid({0})", torch.sigmoid),
    "erf": Op("tl.erf({0})", torch.erf),
    "one_plus_erf": Op("one_plus_erf({0})", lambda a: torch.erfc(-a)),
    "sin": Op("tl.sin({0})", torch.sin),
    "cos": Op("tl.cos({0})", torch.cos),
    "floor": Op("tl.floor({0})", torch.floor),
    "ceil": Op("tl.ceil({0})", torch.ceil),
    "tanh": Op("tanh({0})", torch.tanh),
    "expm1": Op("libdevice.expm1({0})", torch.expm1),
    "log1p": Op("libdevice.log1p({0})", torch.log1p),
    "erfc": Op("libdevice.erfc({0})", torch.erfc),
    "atan": Op("libdevice.atan({0})", torch.atan),
    "round": Op("libdevice.rint({0})", torch.round),
    "eq": _comparison("==", operator.eq),
    "ne": _comparison("!=", operator.ne),
    "lt": _comparison("<", operator.lt),
    "le": _comparison("<=", operator.le),
    "gt": _comparison(">", operator.gt),
    "ge": _comparison(">=", operator.ge),
    "bfloat16": Op("{0}.to(tl.bfloat16).to(tl.float32)", lambda a: a.bfloat16().float()),
    # The two bf16 values whose bits were loaded as one fp32.
    "low_half": Op(
        "({0}.to(tl.int32, bitcast=True) << 16).to(tl.float32, bitcast=True)",
        lambda a: (a.view(torch.int32) << 16).view(torch.float32),
    ),
    "high_half": Op(
        "({0}.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)",
        lambda a: (a.view(torch.int32) & -0x10000).view(torch.float32),
    ),
    "float16": Op("{0}.to(tl.float16).to(tl.float32)", lambda a: a.half().float()),
}
