"""Translate ATen views, pointwise ops, gathers and row reductions into the kernel IR."""

import math
import operator
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import fx

from ...compat import inductor, schemas
from ...kernels import indexing
from ...kernels.indexing import COL, Index, Size
from ...kernels.pointwise import OPS
from ...kernels.program import Builder
from . import graphs
from .graphs import arg, aten, val
from .routing import IOTA, is_gather

VIEWS = (*graphs.LAYOUT_OPS, aten.expand.default, aten.clone.default)
ROUNDING = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
"""The kernel op that rounds to each 16-bit dtype."""

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.bool)
_RENAMED = {"clamp_min": "maximum", "clamp_max": "minimum", "true_divide": "div"}
# Decompositions into kernel ops. `b` is the Builder.
_DECOMPS: dict[str, Callable[..., int]] = {
    "reciprocal": lambda b, x: b.add("div", b.const(1), x),
    "relu": lambda b, x: b.add("maximum", x, b.const(0)),
    "rsub": lambda b, x, y: b.add("sub", y, x),
    "fma": lambda b, x, y, z: b.add("add", b.add("mul", x, y), z),
    "sign": lambda b, x: b.add("sub", b.add("gt", x, b.const(0)), b.add("lt", x, b.const(0))),
    "isnan": lambda b, x: b.add("ne", x, x),
    "isinf": lambda b, x: b.add("eq", b.add("abs", x), b.const(float("inf"))),
    "logical_not": lambda b, x: b.add("eq", x, b.const(0)),
    "logical_and": lambda b, x, y: b.add("minimum", _to_bool(b, x), _to_bool(b, y)),
    "logical_or": lambda b, x, y: b.add("maximum", _to_bool(b, x), _to_bool(b, y)),
}
# Only boolean operands get this far, so the bitwise ops are the logical ones.
_DECOMPS |= {f"bitwise_{op}": _DECOMPS[f"logical_{op}"] for op in ("not", "and", "or")}
_REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim, aten.var_mean.correction)
_SMALL_POWERS = (1, 2, 3, 4)

_Step = Generator[tuple[fx.Node, Index], int, int]


def _to_bool(builder: Builder, x: int) -> int:
    return builder.add("ne", x, builder.const(0))


def _name(node: fx.Node) -> str:
    if not isinstance(node.target, schemas.OpOverload):
        return ""
    name = node.target.overloadpacket.__name__
    is_known = node.target.namespace in ("aten", "prims", "fp8inductor")
    return _RENAMED.get(name, name) if is_known else ""


def is_pointwise(node: fx.Node) -> bool:
    """Return whether the node is a constant or a pointwise op that `Translator` can compute."""
    result = val(node)
    if not isinstance(result, torch.Tensor) or result.dtype not in _DTYPES:
        return False
    if node.target in graphs.CONSTANTS:
        return isinstance(node.args[graphs.CONSTANTS[node.target]], int | float)
    if node.target is graphs.CONVERT:
        return not val(arg(node, 0)).is_complex()

    if _name(node) == "eq" and any(map(_is_small_arange, node.args)):  # one-hot labels
        values = [val(x) if isinstance(x, fx.Node) else None for x in node.args]
        if all(getattr(x, "dtype", None) in (torch.int32, torch.int64) for x in values):
            return all(val(x).device == result.device for x in node.all_input_nodes)

    def is_operand(x: Any) -> bool:
        if not isinstance(x, fx.Node):
            return isinstance(x, int | float)
        if not isinstance(val(x), torch.Tensor) or val(x).dtype not in _DTYPES:
            return False
        return val(x).device == result.device or (x.target in graphs.CONSTANTS and is_pointwise(x))

    name = _name(node)
    known = name in OPS or name in _DECOMPS
    scaled = name in ("add", "sub") and set(node.kwargs) == {"alpha"}
    operands = [*node.args, *node.kwargs.values()]
    return known and (scaled or not node.kwargs) and all(map(is_operand, operands))


def is_pointwise_or_view(node: fx.Node) -> bool:
    return node.target in VIEWS or is_pointwise(node)


def _is_small_arange(node: Any) -> bool:
    """Return whether the node is an `arange` from 0 whose values are all exact in fp32."""
    if not isinstance(node, fx.Node) or (node := graphs.skip(node, VIEWS)).target is not IOTA:
        return False
    counts_up = (node.kwargs["start"], node.kwargs["step"]) == (0, 1)
    return counts_up and isinstance(node.args[0], int) and node.args[0] <= 2**24


def _reduction(node: fx.Node) -> fx.Node:
    return arg(node, 0) if node.target is operator.getitem else node


def reduced_dims(node: fx.Node) -> list[int]:
    """Return the dimensions of a sum, mean or variance, or [] for any other node."""
    reduction = _reduction(node)
    if reduction.target not in _REDUCTIONS or not isinstance(val(node), torch.Tensor):
        return []
    source = val(arg(reduction, 0))
    floats = {source.dtype, val(node).dtype} <= set(_DTYPES) - {torch.bool}
    if not floats or len(reduction.args) < 2 or not source.dim():
        return []
    return sorted(dim % source.dim() for dim in arg(reduction, 1) or ())


def is_row_reduction(node: fx.Node, length: Size) -> bool:
    """Return whether the node reduces the last `length` elements of its input to one."""
    if not (dims := reduced_dims(node)):
        return False
    source = graphs.shape(arg(_reduction(node), 0))
    return dims == list(range(dims[0], len(source))) and math.prod(source[dims[0] :]) == length


class Translator:
    """Computes nodes inside a kernel, as far up as `inline` allows, and loads the rest.

    As in Inductor's own kernels, values stay in fp32 from load to store, unless the user has set
    `emulate_precision_casts`.
    """

    def __init__(
        self,
        builder: Builder,
        inline: Callable[[fx.Node], bool],
        load: Callable[[fx.Node, Index], int] | None = None,
    ) -> None:
        self.builder, self.inline, self.load = builder, inline, load or builder.load
        self._rounds = inductor.setting("emulate_precision_casts")
        self._values: dict[tuple[fx.Node, Index], int] = {}

    def __call__(self, node: fx.Node, index: Index) -> int:
        """Return the node's value. Steps yield their operands, so a long chain does not recurse."""
        steps = [((node, index), self._translate(node, index))]
        value: Any = None
        while steps:
            key, step = steps[-1]
            try:
                needed = step.send(value)
            except StopIteration as done:
                value = self._values[key] = done.value
                steps.pop()
            else:
                if (value := self._values.get(needed)) is None:
                    steps.append((needed, self._translate(*needed)))
        return value

    def _translate(self, node: fx.Node, index: Index) -> _Step:
        if node.target in VIEWS and (source := _source_index(node, index)) is not None:
            return (yield arg(node, 0), source)
        if node.target in VIEWS or not self.inline(node):
            return self.load(node, index)
        if is_gather(node):
            return self._gather(node, index)
        value, dtype = (yield from self._compute(node, index)), val(node).dtype
        if dtype == torch.bool:
            return _to_bool(self.builder, value)
        if self._rounds and dtype in ROUNDING:
            return self.builder.add(ROUNDING[dtype], value)
        return value

    def _gather(self, node: fx.Node, index: Index) -> int:
        """Inline a gather if its indices vary along one axis, and its columns along the other."""
        if indexing.axes_of(index[:1]) & indexing.axes_of(index[1:]) or len(index[0]) != 1:
            return self.load(node, index)
        x, (indices, *_) = arg(node, 0), arg(node, 1)
        return self.builder.gather(x, graphs.shape(x)[0], indices, index)

    def _compute(self, node: fx.Node, index: Index) -> _Step:
        builder, name = self.builder, _name(node)

        def operand(x: Any) -> _Step:
            if isinstance(x, fx.Node):
                return (yield x, indexing.unbroadcast(index, graphs.shape(x)))
            return builder.const(x)

        if node.target in graphs.CONSTANTS:
            return builder.const(arg(node, graphs.CONSTANTS[node.target]))
        if reduced_dims(node):
            return (yield from self._reduce_row(node, index))
        if node.target is graphs.CONVERT:
            return (yield from operand(node.args[0]))
        if name == "add" and node.args[1] == 1 and not node.kwargs and not self._rounds:
            erf = arg(node, 0)
            if erf.target is aten.erf.default and self.inline(erf):
                return builder.add("one_plus_erf", (yield from operand(arg(erf, 0))))
        args = []
        for x in node.args:
            args.append((yield from operand(x)))
        sigmoid = (
            builder.match_silu_denominator(args[-1]) if name in ("div", "reciprocal") else None
        )
        if sigmoid is not None:
            return sigmoid if name == "reciprocal" else builder.add("mul", args[0], sigmoid)
        if "alpha" in node.kwargs:
            args[1] = builder.add("mul", args[1], (yield from operand(node.kwargs["alpha"])))
        if name == "pow" and node.args[1] in _SMALL_POWERS:
            power = args[0]
            for _ in range(int(arg(node, 1)) - 1):
                power = builder.add("mul", power, args[0])
            return power
        return _DECOMPS[name](builder, *args) if name in _DECOMPS else builder.add(name, *args)

    def _reduce_row(self, node: fx.Node, index: Index) -> _Step:
        builder, reduction, first = self.builder, _reduction(node), reduced_dims(node)[0]
        source, length = arg(reduction, 0), builder.shape[COL]
        columns = indexing.matrix_index(builder.shape)[1:]
        row = indexing.reshape(columns, graphs.shape(source)[first:])
        assert row is not None
        x = yield source, index[:first] + row

        def total(term: int, divisor: float) -> int:
            result = builder.add("sum", term, attr=(COL,))
            return result if divisor == 1 else builder.add("div", result, builder.const(divisor))

        if reduction.target is aten.sum.dim_IntList:
            return total(x, 1)
        mean = total(x, length)
        if reduction.target is aten.mean.dim or arg(node, 1) == 1:
            return mean
        correction: Any = reduction.kwargs.get("correction")
        deviation = builder.add("sub", x, mean)
        dof = max(length - (1 if correction is None else correction), 0)
        return total(builder.add("mul", deviation, deviation), dof)


def _source_index(view: fx.Node, index: Index) -> Index | None:
    source = graphs.shape(arg(view, 0))
    if view.target is aten.permute.default:
        return indexing.unpermute(index, arg(view, 1))
    if view.target is aten.expand.default:
        return indexing.unbroadcast(index, source)
    return index if source == graphs.shape(view) else indexing.reshape(index, source)
