"""The kernel IR: loads, pointwise ops and reductions over one matrix, and the tensors they fill.

Every value but an index is fp32, and a boolean is 0 or 1. A value varies along the rows, the
columns, both or neither, and broadcasts along the rest.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import sympy
import torch

from ..compat import symbolic
from ..core.formats import ALIGNMENT
from . import indexing
from .indexing import AXES, Digit, Index, Size

REDUCTIONS = ("amax", "sum")
LOADS = ("load", "index", "gather", "lookup", "ends")
GROUPS = ("ends", "stack")


class Value(NamedTuple):
    """One step of a program. `args` are positions of earlier values; `attr` depends on `op`:

    ``load``: (input position, Index). ``const``: the number as text. ``amax`` (of absolute
    values) and ``sum``: the axes reduced. ``block_amax``: the rows and columns that share
    their amax. ``scale``: (FP8 dtype, power of two). The ops of `pointwise.OPS`: None.

    ``index`` loads a vector of row numbers, and ``gather`` takes one to load ``input[numbers]``.
    Both have an input position and an Index, and ``index`` also the count of rows to choose from.
    ``lookup`` is a gather from a table that is small enough to stay in the cache.

    An ``amax`` over the rows may have groups of rows as a second argument, and then has a row of
    results for each. ``ends`` loads where each group ends, and has an input position, an empty
    Index and their count. ``stack`` stands for as many equal groups as its `attr` says.
    """

    op: str
    args: tuple[int, ...] = ()
    attr: Any = None

    @property
    def reduces_rows(self) -> bool:
        return self.op in REDUCTIONS and indexing.ROW in self.attr

    @property
    def is_grouped_amax(self) -> bool:
        return self.op == "amax" and len(self.args) == 2


class Output(NamedTuple):
    """A new contiguous tensor that holds a value."""

    value: int
    dtype: torch.dtype
    indices: Index
    multiples: tuple[int, int] = (1, 1)
    """Its rows and its columns are filled up with zeros to multiples of these."""
    block: tuple[int, int] = (1, 1)
    """It has one entry for this many rows and columns."""

    @property
    def padded(self) -> tuple[int, ...]:
        return tuple(axis for axis in AXES if self.multiples[axis] > 1)

    @property
    def blocked(self) -> tuple[int, ...]:
        return tuple(axis for axis in AXES if self.block[axis] > 1)

    @property
    def is_transposed(self) -> bool:
        """Whether it is the whole matrix, laid out column by column."""
        axes = [digit.axis for digits in self.indices for digit in digits]
        return axes == [indexing.COL, indexing.ROW] and not self.blocked

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(
            aligned(size, self.multiples[digits[0].axis])
            if digits and digits[0].axis in self.padded and digits[0].step == 1
            else size
            for digits, size in zip(self.indices, indexing.shape_of(self.indices), strict=True)
        )


def aligned(size: Size, multiple: int = ALIGNMENT) -> Size:
    """Never zero: for a data-dependent size, `_scaled_mm` could not otherwise check its layouts."""
    return block_count(size, multiple) * multiple


def block_count(size: Size, block: int) -> Size:
    size = symbolic.Max(size, 1) if isinstance(size, sympy.Expr) else torch.sym_max(size, 1)
    return indexing.ceil_div(size, block)


@dataclass(frozen=True)
class Program:
    shape: tuple[Size, Size]
    values: tuple[Value, ...]
    outputs: tuple[Output, ...]

    @cached_property
    def spans(self) -> tuple[frozenset[int], ...]:
        """For each value, the axes along which it varies."""
        spans: list[frozenset[int]] = []
        for op, args, attr in self.values:
            if op in LOADS:
                spans.append(indexing.axes_of(attr[1]))
            elif op == "block_amax":
                spans.append(frozenset(AXES))
            elif op in REDUCTIONS:
                spans.append(frozenset(AXES) - set(attr))
            else:
                spans.append(frozenset().union(*(spans[arg] for arg in args)))
        return tuple(spans)

    @cached_property
    def matrix_loads(self) -> list[tuple[int, Index]]:
        """The loads that take time: those that vary along both axes."""
        return [
            value.attr
            for value, span in zip(self.values, self.spans, strict=True)
            if value.op in ("load", "gather") and len(span) == len(AXES)
        ]

    @cached_property
    def without_matrix(self) -> frozenset[int]:
        """The values that are reduced or stored before they meet any of `matrix_loads`."""
        from_matrix: set[int] = set()
        for position, (op, args, _) in enumerate(self.values):
            is_matrix = len(self.spans[position]) == len(AXES)
            if is_matrix and (op in LOADS or not from_matrix.isdisjoint(args)):
                from_matrix.add(position)
        ends = {output.value for output in self.outputs}
        ends |= {x.args[0] for x in self.values if x.op in (*REDUCTIONS, "block_amax")}
        found = {x for x in ends if len(self.spans[x]) == len(AXES)} - from_matrix
        for position in reversed(range(len(self.values))):
            if position in found:
                found.update(self.values[position].args)
        return frozenset(found)

    @cached_property
    def reduces_rows(self) -> bool:
        return any(value.reduces_rows for value in self.values)

    @cached_property
    def groups(self) -> list[Value]:
        return [value for value in self.values if value.op in GROUPS]

    @cached_property
    def is_cast(self) -> bool:
        return any(value.op in ("scale", "lookup") for value in self.values)

    @cached_property
    def needs_whole_rows(self) -> bool:
        """Whether the program computes with one of its own reductions, or sums along a row."""
        return any(
            (value.op == "sum" and indexing.COL in value.attr)
            or any(self.values[arg].op in REDUCTIONS for arg in value.args)
            for value in self.values
        )

    @cached_property
    def block_sides(self) -> frozenset[tuple[int, int]]:
        """Each axis along which a tile must hold whole blocks, with the length of one."""
        blocks = (value.attr for value in self.values if value.op == "block_amax")
        return frozenset(
            (axis, block[axis]) for block in blocks for axis in AXES if block[axis] > 1
        )

    @cached_property
    def blocked(self) -> frozenset[int]:
        return frozenset(dict(self.block_sides))

    @cached_property
    def is_mx(self) -> bool:
        return any(value.op == "e8m0" for value in self.values)

    @cached_property
    def blocked_values(self) -> int:
        """How many different matrices it scales by block."""
        return len({value.args for value in self.values if value.op == "block_amax"})

    def blocked_axes_of(self, output: int) -> frozenset[int]:
        """The axes of the blocks that an output depends on."""
        builder = Builder(self.shape)
        outputs = builder.replay(self, range(len(self.values)))
        return builder.finish([outputs[output]])[0].blocked

    @cached_property
    def has_only_1d_blocks(self) -> bool:
        return all(len(self.blocked_axes_of(output)) == 1 for output in range(len(self.outputs)))

    @cached_property
    def transposes(self) -> bool:
        return any(output.is_transposed for output in self.outputs)

    def transposed(self) -> "Program":
        """The same computation with rows and columns swapped."""
        assert not self.groups

        def swap(value: Value) -> Value:
            if value.op in LOADS:
                source, index, *rest = value.attr
                return value._replace(attr=(source, indexing.swap_axes(index), *rest))
            if value.op == "block_amax":
                return value._replace(attr=value.attr[::-1])
            if value.op in REDUCTIONS:
                return value._replace(attr=_other_axes(value.attr))
            return value

        outputs = (
            o._replace(
                indices=indexing.swap_axes(o.indices),
                multiples=o.multiples[::-1],
                block=o.block[::-1],
            )
            for o in self.outputs
        )
        return Program(self.shape[::-1], tuple(map(swap, self.values)), tuple(outputs))

    def encode(self) -> tuple[str, list[sympy.Expr]]:
        """The program as text for an op's argument, and the symbolic sizes that it refers to."""
        sizes: dict[sympy.Expr, int] = {}

        def plain(item: Any) -> Any:
            if isinstance(item, torch.dtype):
                return {"dtype": str(item).removeprefix("torch.")}
            return int(item) if item.is_number else {"size": sizes.setdefault(item, len(sizes))}

        fields = (self.shape, self.values, self.outputs)
        text = json.dumps(fields, default=plain, separators=(",", ":"))
        # Inductor's C++ wrapper pastes a string between double quotes, without escaping it.
        return text.replace('"', "'"), list(sizes)

    @staticmethod
    def decode(text: str, sizes: Sequence[Size]) -> "Program":
        def thaw(item: Any) -> Any:
            if isinstance(item, dict):
                return sizes[item["size"]] if "size" in item else getattr(torch, item["dtype"])
            return tuple(map(thaw, item)) if isinstance(item, list) else item

        def index(dims: Iterable[Iterable[tuple[int, Size, Size]]]) -> Index:
            return tuple(tuple(Digit(*digit) for digit in digits) for digits in dims)

        shape, values, outputs = thaw(json.loads(text.replace("'", '"')))
        return Program(
            shape,
            tuple(
                Value(op, args, (attr[0], index(attr[1]), *attr[2:]) if op in LOADS else attr)
                for op, args, attr in values
            ),
            tuple(
                Output(value, dtype, index(dims), *rest) for value, dtype, dims, *rest in outputs
            ),
        )


def _other_axes(axes: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(1 - axis for axis in axes))


class Builder:
    """Builds a program in which equal values are one value. An input is any hashable handle."""

    def __init__(self, shape: Sequence[Size]) -> None:
        self.shape = (shape[0], shape[1])
        self._positions: dict[Value, int] = {}

    def add(self, op: str, *args: int, attr: Any = None) -> int:
        return self._positions.setdefault(Value(op, args, attr), len(self._positions))

    def const(self, number: float) -> int:
        return self.add("const", attr=repr(float(number)))

    def load(self, source: Any, index: Index) -> int:
        return self.add("load", attr=(source, indexing.without_units(index)))

    def gather(
        self, source: Any, rows: Size, numbers: Any, index: Index, op: str = "gather"
    ) -> int:
        """``source[numbers]``, of a source with that many rows."""
        index = indexing.without_units(index)
        chosen = self.add("index", attr=(numbers, index[:1], rows))
        return self.add(op, chosen, attr=(source, index))

    def sigmoid_of_inverse(self, position: int) -> int | None:
        """``sigmoid(x)``, if the value is ``exp(-x) + 1``, as torch decomposes SiLU."""
        values = list(self._positions)
        op, args, _ = values[position]
        if op != "add" or values[args[1]] != Value("const", (), "1.0"):
            return None
        if values[args[0]].op != "exp" or (negated := values[values[args[0]].args[0]]).op != "neg":
            return None
        return self.add("sigmoid", *negated.args)

    def reduces_rows(self, position: int) -> bool:
        return list(self._positions)[position].reduces_rows

    def replay(
        self,
        program: Program,
        inputs: Sequence[Any],
        load: Callable[[Any, Index], int] | None = None,
    ) -> list[Output]:
        """Add all of `program`, passing its loads to `load`, and return its outputs."""
        load = load or self.load
        new: list[int] = []
        for op, args, attr in program.values:
            if op == "load":
                new.append(load(inputs[attr[0]], attr[1]))
                continue
            if op in LOADS:
                attr = (inputs[attr[0]], *attr[1:])
            new.append(self.add(op, *(new[arg] for arg in args), attr=attr))
        return [output._replace(value=new[output.value]) for output in program.outputs]

    def finish(self, outputs: Sequence[Output]) -> tuple[Program, list[Any]]:
        """The program without its dead values, and the inputs that it loads."""
        values = list(self._positions)
        live = {output.value for output in outputs}
        for position in reversed(range(len(values))):
            if position in live:
                live.update(values[position].args)
        new = {old: position for position, old in enumerate(sorted(live))}
        inputs: dict[Any, int] = {}
        kept = []
        for op, args, attr in map(values.__getitem__, new):
            if op in LOADS:
                attr = (inputs.setdefault(attr[0], len(inputs)), *attr[1:])
            kept.append(Value(op, tuple(new[arg] for arg in args), attr))
        renumbered = tuple(output._replace(value=new[output.value]) for output in outputs)
        return Program(self.shape, tuple(kept), renumbered), list(inputs)
