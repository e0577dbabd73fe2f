"""Under `fast_casts`, scales an activation by a proven bound, so that its cast needs no amax.

    quantize(h, amax(h)), h = silu(x @ g.T) * (x @ u.T)  ->  quantize(h, |x|^2 * max|g| * max|u|)

An entry of a product is at most the product of its two rows' lengths, and `_bound` carries that
through the activation. A row's bound depends on that token and the weights alone. It is loose: see
`_MAX_SLACK`, and the warning in the option's documentation.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ... import ops
from ...core.recipes import Operand, Role
from ..ir import graphs
from ..ir.context import Context
from ..ir.graphs import Emitter, arg, aten, shape, val
from ..ir.kernel_nodes import fits_in_one_row_block
from ..ir.nodes import Amax, Quantize, ScaledMm

Bound = fx.Node | float | None
"""On the magnitudes in each row: a column vector, a constant, or none that can be proven."""

_MAX_DEPTH = 16
_ROUNDING = 1.25
"""Each FP8 operand can grow by 1/16, and each of up to `_MAX_DEPTH` later results by 1/256."""
_MAX_SLACK = 4096
"""On random data, a product's bound is the root of its contraction times a typical entry, and such
factors multiply. Beyond this, typical values would be subnormal in e4m3.
"""

_NO_LARGER = (graphs.CONVERT, aten.clone.default, aten.neg.default, aten.relu.default)
_WITHIN_ONE = (aten.sigmoid.default, aten.tanh.default, aten.erf.default)


def bound_scales(graph: fx.Graph, context: Context) -> int:
    if not context.options.fast_casts:
        return 0
    bounded = 0
    lengths: dict[fx.Node, fx.Node] = {}
    amaxes = {
        cast.amaxes.node
        for cast in Quantize.all(graph)
        if cast.amaxes and (cast.role, cast.operand) == (Role.FORWARD, Operand.INPUT)
        if _has_row_amax(cast)
    }
    for amax in sorted(amaxes):
        first = amax.prev
        with graphs.emit_before(amax) as emit:
            prover = _Prover(emit, lengths)
            bound = prover.bound(Amax(amax).x, _MAX_DEPTH)
        emitted = list(graphs.between(first, amax))
        if isinstance(bound, fx.Node) and prover.slack[bound] <= _MAX_SLACK:
            Amax(amax).row_bound = bound
            bounded += 1
        for node in reversed(emitted):
            if not node.users:
                graph.erase_node(node)
        lengths = {x: length for x, length in lengths.items() if length.users}
    return bounded


def _has_row_amax(cast: Quantize) -> bool:
    amaxes = cast.amaxes
    is_plain = amaxes is not None and not (amaxes.counted or amaxes.row_bound)
    return is_plain and cast.format.per_row and not cast.transpose


class _Prover:
    def __init__(self, emit: Emitter, lengths: dict[fx.Node, fx.Node]) -> None:
        self.emit, self.lengths = emit, lengths
        self.slack: dict[Bound, float] = defaultdict(lambda: 1.0)
        self.bound = functools.cache(self._bound)

    def _bound(self, node: Any, depth: int) -> Bound:
        if not isinstance(node, fx.Node):
            return float(abs(node))
        if not depth or not graphs.is_tensor(node) or not val(node).dim():
            return None
        while (source := _same_rows(node)) is not None:
            node = source
        if node.target in _WITHIN_ONE or val(node).dtype == torch.bool:
            return 1.0
        if node.target is aten._scaled_mm.default:
            return self._of_product(ScaledMm(node))

        def of(position: int) -> Bound:
            x = arg(node, position)
            bound = self.bound(x, depth - 1)
            return None if isinstance(bound, fx.Node) and shape(x) != shape(node) else bound

        if node.target in _NO_LARGER or _divides_by_over_one(node):
            return of(0)
        if node.target is aten.mul.Tensor:
            return self._combine(aten.mul.Tensor, operator.mul, of(0), of(1))
        if node.target in (aten.add.Tensor, aten.sub.Tensor) and not node.kwargs:
            return self._combine(aten.add.Tensor, operator.add, of(0), of(1))
        if node.target is aten.pow.Tensor_Scalar and arg(node, 1) == 2:
            return self._combine(aten.mul.Tensor, operator.mul, *[of(0)] * 2)
        return None

    def _combine(self, op: Any, fold: Callable[..., float], a: Bound, b: Bound) -> Bound:
        if a is None or b is None:
            return None
        if not (isinstance(a, fx.Node) or isinstance(b, fx.Node)):
            return fold(a, b)
        result = self.emit(op, a, b) if isinstance(a, fx.Node) else self.emit(op, b, a)
        slacks = (self.slack[a], self.slack[b])
        self.slack[result] = math.prod(slacks) if op is aten.mul.Tensor else max(slacks)
        return result

    def _of_product(self, gemm: ScaledMm) -> Bound:
        casts, emit = gemm.casts, self.emit
        if gemm.role is not Role.FORWARD or not casts:
            return None
        if casts[1].operand is not Operand.WEIGHT or not all(map(_has_row_amax, casts)):
            return None
        x, weight = (cast.x for cast in casts)
        if shape(x)[0] != shape(gemm.node)[0] or not fits_in_one_row_block(shape(x)):
            return None
        if graphs.strides(x)[1] != 1 or graphs.strides(weight)[1] != 1:
            return None
        for matrix in (x, weight):
            if matrix not in self.lengths:
                self.lengths[matrix] = emit.item(emit(ops.row_lengths, matrix), 0)
        longest = emit(aten.amax.default, self.lengths[weight], [0, 1])
        bound = emit(aten.mul.Tensor, self.lengths[x], longest)
        if (bias := gemm.bias) is not None:
            largest = emit(aten.amax.default, emit(aten.abs.default, bias), [0])
            bound = emit(aten.add.Tensor, bound, largest)
        bound = emit(aten.mul.Tensor, bound, _ROUNDING)
        self.slack[bound] = math.sqrt(shape(x)[1])
        return bound


def _same_rows(node: fx.Node) -> fx.Node | None:
    """The tensor whose rows the node regroups, or takes some columns of."""
    view = arg(node, 0) if node.target is operator.getitem else node
    if view.target in graphs.RESHAPES:
        return arg(view, 0) if shape(arg(view, 0))[-1:] == shape(node)[-1:] else None
    if view.target in (aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default):
        source, dim = arg(view, 0), view.args[1 if view is node else 2 :][:1]
        return source if dim in ((-1,), (val(source).dim() - 1,)) else None
    return None


def _divides_by_over_one(node: fx.Node) -> bool:
    """As SiLU does, by ``exp(-x) + 1``."""
    if node.target is not aten.div.Tensor:
        return False
    divisor = arg(node, 1)
    if getattr(divisor, "target", None) is not aten.add.Tensor or divisor.kwargs:
        return False
    return arg(divisor, 1) == 1 and arg(divisor, 0).target is aten.exp.default
