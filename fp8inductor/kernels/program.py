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

    ``index`` loads a vector of row indices, and ``gather`` takes one to load ``input[indices]``.
    Both have an input position and an Index, and ``index`` also the indexed tensor's row count.
    ``lookup`` is a gather from a table that is small enough to stay in the cache.

    An ``amax`` over the rows may take row groups as a second argument, and then has one row of
    results per group. ``ends`` loads the groups' `offs`, and has an input position, an empty Index
    and the number of groups. ``stack`` stands for `attr` groups of equal size.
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
    """The rows and the columns are zero-padded to multiples of these."""
    block: tuple[int, int] = (1, 1)
    """The rows and columns of the matrix that share one element."""

    @property
    def padded(self) -> tuple[int, ...]:
        return tuple(axis for axis in AXES if self.multiples[axis] > 1)

    @property
    def blocked(self) -> tuple[int, ...]:
        return tuple(axis for axis in AXES if self.block[axis] > 1)

    @property
    def is_transposed(self) -> bool:
        """Return whether the output is the whole matrix in column-major order."""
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
    """Round up to a nonzero multiple, so `_scaled_mm` can check layouts of data-dependent size."""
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
        """Return, for each value, the axes along which it varies."""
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
        """Return the loads that vary along both axes, which dominate the memory traffic."""
        return [
            value.attr
            for value, span in zip(self.values, self.spans, strict=True)
            if value.op in ("load", "gather") and len(span) == len(AXES)
        ]

    @cached_property
    def matrix_independent(self) -> frozenset[int]:
        """Return the values behind each stored or reduced matrix that uses no `matrix_loads`."""
        from_matrix: set[int] = set()
        for position, (op, args, _) in enumerate(self.values):
            is_matrix = len(self.spans[position]) == len(AXES)
            if is_matrix and (op in LOADS or not from_matrix.isdisjoint(args)):
                from_matrix.add(position)
        sinks = {output.value for output in self.outputs}
        sinks |= {x.args[0] for x in self.values if x.op in (*REDUCTIONS, "block_amax")}
        roots = {x for x in sinks if len(self.spans[x]) == len(AXES)} - from_matrix
        return frozenset(with_ancestors(self.values, roots))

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
        """Return whether the program consumes one of its own reductions, or sums along a row."""
        return any(
            (value.op == "sum" and indexing.COL in value.attr)
            or any(self.values[arg].op in REDUCTIONS for arg in value.args)
            for value in self.values
        )

    @cached_property
    def block_sides(self) -> frozenset[tuple[int, int]]:
        """Return (axis, block size) for each axis along which a tile must hold whole blocks."""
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
        """Return how many distinct matrices get block scales."""
        return len({value.args for value in self.values if value.op == "block_amax"})

    def select(self, outputs: Iterable[int]) -> tuple["Program", list[int]]:
        """Return the program that computes only these outputs, and the positions of its inputs."""
        builder = Builder(self.shape)
        replayed = builder.replay(self, range(len(self.values)))
        return builder.finish([replayed[i] for i in outputs])

    @cached_property
    def has_only_1d_blocks(self) -> bool:
        return all(len(self.select([i])[0].blocked) == 1 for i in range(len(self.outputs)))

    @cached_property
    def transposes(self) -> bool:
        return any(output.is_transposed for output in self.outputs)

    def transposed(self) -> "Program":
        """Return the same computation with rows and columns swapped."""
        assert not self.groups

        def swap(value: Value) -> Value:
            if value.op in LOADS:
                source, index, *rest = value.attr
                return value._replace(attr=(source, indexing.swap_axes(index), *rest))
            if value.op == "block_amax":
                return value._replace(attr=value.attr[::-1])
            if value.op in REDUCTIONS:
                return value._replace(attr=tuple(sorted(1 - axis for axis in value.attr)))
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
        """Serialize the program for an op's argument, and return its symbolic sizes too."""
        sizes: dict[sympy.Expr, int] = {}

        def to_json(item: Any) -> Any:
            if isinstance(item, torch.dtype):
                return {"dtype": str(item).removeprefix("torch.")}
            return int(item) if item.is_number else {"size": sizes.setdefault(item, len(sizes))}

        fields = (self.shape, self.values, self.outputs)
        text = json.dumps(fields, default=to_json, separators=(",", ":"))
        # Inductor's C++ wrapper double-quotes a string without escaping it (torch 2.11 and 2.13).
        return text.replace('"', "'"), list(sizes)

    @staticmethod
    def decode(text: str, sizes: Sequence[Size]) -> "Program":
        def from_json(item: Any) -> Any:
            if isinstance(item, dict):
                return sizes[item["size"]] if "size" in item else getattr(torch, item["dtype"])
            return tuple(map(from_json, item)) if isinstance(item, list) else item

        def index(dims: Iterable[Iterable[tuple[int, Size, Size]]]) -> Index:
            return tuple(tuple(Digit(*digit) for digit in digits) for digits in dims)

        shape, values, outputs = from_json(json.loads(text.replace("'", '"')))
        values = (
            Value(op, args, (attr[0], index(attr[1]), *attr[2:]) if op in LOADS else attr)
            for op, args, attr in values
        )
        outputs = (Output(x, dtype, index(dims), *rest) for x, dtype, dims, *rest in outputs)
        return Program(shape, tuple(values), tuple(outputs))


def with_ancestors(values: Sequence[Value], roots: Iterable[int]) -> set[int]:
    found = set(roots)
    for position in reversed(range(len(values))):
        if position in found:
            found.update(values[position].args)
    return found


class Builder:
    """Builds a program with common subexpression elimination. An input is any hashable handle."""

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
        self, source: Any, rows: Size, indices: Any, index: Index, op: str = "gather"
    ) -> int:
        """Add ``source[indices]``, where `source` has `rows` rows."""
        index = indexing.without_units(index)
        loaded = self.add("index", attr=(indices, index[:1], rows))
        return self.add(op, loaded, attr=(source, index))

    def match_silu_denominator(self, position: int) -> int | None:
        """Add ``sigmoid(x)`` if the value is ``exp(-x) + 1``, as in torch's decomposed SiLU."""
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
        """Return the program after dead code elimination, and the inputs that it loads."""
        values = list(self._positions)
        live = with_ancestors(values, (output.value for output in outputs))
        new = {old: position for position, old in enumerate(sorted(live))}
        inputs: dict[Any, int] = {}
        kept = []
        for op, args, attr in map(values.__getitem__, new):
            if op in LOADS:
                attr = (inputs.setdefault(attr[0], len(inputs)), *attr[1:])
            kept.append(Value(op, tuple(new[arg] for arg in args), attr))
        renumbered = tuple(output._replace(value=new[output.value]) for output in outputs)
        return Program(self.shape, tuple(kept), renumbered), list(inputs)
