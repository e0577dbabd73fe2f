"""Named views of the nodes that stand for GEMMs and casts."""

import operator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from torch import fx

from ... import ops
from ...compat import schemas, symbolic
from ...core.formats import Format
from ...core.recipes import FACTORS, GemmRole, Operand
from . import graphs
from .graphs import arg, aten

_View = TypeVar("_View", bound="View")

_SHORT_CONTRACTION = 16384


class _Argument:
    """A descriptor for an op's argument, by its schema name. Reads None if the op lacks it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, view: "View", owner: type) -> Any:
        return self._all(view.node).get(self._name)

    def __set__(self, view: "View", value: Any) -> None:
        arguments = self._all(view.node) | {self._name: value}
        view.node.args, view.node.kwargs = tuple(arguments.values()), {}

    @staticmethod
    def _all(node: Any) -> dict[str, Any]:
        defaults = schemas.parameters(node.target)
        return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


class _Meta:
    """A descriptor for an entry of `node.meta`. Reads None on a node that is not ours."""

    def __init__(self, name: str) -> None:
        self._key = f"fp8_{name}"

    def __get__(self, view: "View", owner: type) -> Any:
        return view.node.meta.get(self._key)

    def __set__(self, view: "View", value: Any) -> None:
        view.node.meta[self._key] = value


@dataclass(unsafe_hash=True)
class View:
    node: fx.Node
    targets: ClassVar[tuple[Any, ...]]

    @classmethod
    def of(cls: type[_View], node: fx.Node | None) -> _View | None:
        return cls(node) if node is not None and node.target in cls.targets else None

    @classmethod
    def all(cls: type[_View], graph: fx.Graph) -> list[_View]:
        """Return the matching nodes in graph order."""
        return [cls(node) for node in graph.nodes if node.target in cls.targets]


class Gemm(View):
    """A high-precision GEMM. One that has a role is planned for FP8."""

    role = _Meta("role")
    weight = _Meta("weight_side")
    """Which factor (0 or 1) is the weight, or None."""
    gradient = _Meta("gradient_side")

    @classmethod
    def all(cls, graph: fx.Graph) -> list["Gemm"]:
        return [cls(node) for node in graph.nodes if cls.matches(node) and cls(node).role]

    @staticmethod
    def matches(node: fx.Node) -> bool:
        return getattr(node.target, "overloadpacket", None) in (*ops.GEMMS, aten._grouped_mm)

    @property
    def is_grouped(self) -> bool:
        return self.node.target is aten._grouped_mm.default

    @property
    def factors(self) -> list[fx.Node]:
        """Return the two matrices, without addmm's bias or a grouped GEMM's `offs`."""
        tensors: list[Any] = list(filter(graphs.is_tensor, self.node.args))
        return tensors[:2] if self.is_grouped else tensors[-2:]

    def operand(self, side: int) -> Operand:
        sides = {self.weight: Operand.WEIGHT, self.gradient: Operand.GRAD_OUTPUT}
        return sides.get(side, Operand.INPUT)

    def label(self, role: GemmRole, weight: int | None, gradient: int | None) -> None:
        self.role, self.weight, self.gradient = role, weight, gradient
        assert {self.operand(0), self.operand(1)} == set(FACTORS[role])


class Amax(View):
    targets = (ops.amax,)
    x, offs, stack = _Argument("x"), _Argument("offs"), _Argument("stack")

    @property
    def is_grouped(self) -> bool:
        return self.offs is not None or self.stack > 1


class Quantize(View):
    targets = (ops.quantize,)
    x, amax, _format = _Argument("x"), _Argument("amax"), _Argument("format")
    transpose, pad_rows = _Argument("transpose"), _Argument("pad_rows")
    group_ids = _Argument("group_ids")
    role, operand = _Meta("role"), _Meta("operand")

    @property
    def format(self) -> Format:
        return Format.decode(self._format)

    @property
    def settings(self) -> tuple[Any, ...]:
        """Return the non-tensor arguments."""
        return (self._format, self.transpose, self.pad_rows)

    @property
    def amaxes(self) -> Amax | None:
        """Return the `amax` op that directly supplies this cast's amax, or None."""
        is_item = self.amax is not None and self.amax.target is operator.getitem
        return Amax.of(arg(self.amax, 0)) if is_item else None

    @property
    def results(self) -> dict[int, fx.Node]:
        """Return the used outputs by position: 0 is the data and 1 the scale."""
        return dict(graphs.results(self.node))


class ScaledMm(View):
    """A dense FP8 GEMM."""

    targets = (aten._scaled_mm.default, ops.block_scaled_mm)
    a, b, bias = _Argument("self"), _Argument("mat2"), _Argument("bias")
    scale_a, scale_b = _Argument("scale_a"), _Argument("scale_b")
    out_dtype, fast_accum = _Argument("out_dtype"), _Argument("use_fast_accum")
    role = _Meta("role")

    @classmethod
    def ours(cls, graph: fx.Graph) -> list["ScaledMm"]:
        """Return the rowwise and tensorwise GEMMs that we emitted, and not the model's own."""
        return [gemm for gemm in cls.all(graph) if gemm.role and not gemm.is_blockwise]

    @property
    def is_blockwise(self) -> bool:
        return self.node.target is ops.block_scaled_mm

    @property
    def is_slowed_by_scales(self) -> bool:
        """Return whether rowwise scaling costs more in the GEMM than in a pass over its result."""
        is_long = symbolic.hint(graphs.val(self.a).shape[1]) > _SHORT_CONTRACTION
        return is_long and not self.fast_accum and bool(graphs.shape(self.scale_a))

    @property
    def casts(self) -> list[Quantize]:
        """Return both operands' casts, or [] if either is a concatenation or arrived in FP8."""
        views = (aten.permute.default, operator.getitem)
        casts = [Quantize(graphs.skip(x, views)) for x in (self.a, self.b)]
        return casts if all(Quantize.of(cast.node) for cast in casts) else []

    def with_operands(
        self, emit: graphs.Emitter, a: fx.Node, scale_a: fx.Node, **others: fx.Node | None
    ) -> fx.Node:
        arguments = _Argument._all(self.node) | {"self": a, "scale_a": scale_a, **others}
        new = ScaledMm(emit(aten._scaled_mm.default, *arguments.values()))
        new.role = self.role
        return new.node


class GroupedMm(View):
    """A grouped FP8 GEMM. `b` is a stack of matrices, except in wgrad, which is K-grouped."""

    targets = (ops.grouped_scaled_mm,)
    a, b, offs = _Argument("a"), _Argument("b"), _Argument("offs")
    scale_a, scale_b = _Argument("scale_a"), _Argument("scale_b")
    accumulation, sources = _Argument("accumulation"), _Argument("sources")
