"""Symbolic sizes, read without adding guards."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

UNKNOWN_SIZE = 8192
"""The hint that heuristics use for an unbacked (data-dependent) size."""


def expression(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def hint(size: int | torch.SymInt) -> int:
    """Return the size in the call that is being compiled, without adding a guard."""
    if not isinstance(size, torch.SymInt):
        return size
    return UNKNOWN_SIZE if size.node.hint is None else int(size.node.hint)


def python_operator(size: sympy.Expr) -> Callable[..., Any]:
    """Return the function that a graph calls for the outermost operation of a symbolic size."""
    operators: dict[Any, Callable[..., Any]] = {
        sympy.Add: operator.add,
        sympy.Mul: operator.mul,
        sympy.Pow: operator.pow,
        FloorDiv: operator.floordiv,
        Mod: operator.mod,
        PythonMod: operator.mod,
        Max: torch.sym_max,
        Min: torch.sym_min,
    }
    return next(operators[kind] for kind in type(size).__mro__ if kind in operators)


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return [*map(expression, a)] == [*map(expression, b)]


def is_data_dependent(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and size.node.hint is None


def can_guard(size: int | torch.SymInt) -> bool:
    """Return whether the size is dynamic, and a guard on it would violate no user-given range."""
    if not isinstance(size, torch.SymInt) or is_data_dependent(size):
        return False
    ranges = [size.node.shape_env.var_to_range[symbol] for symbol in size.node.expr.free_symbols]
    return bool(ranges) and all(r.lower <= 2 and not r.upper.is_Integer for r in ranges)
