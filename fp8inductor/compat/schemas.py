"""What an op's schema says about its arguments."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

OpOverload = torch._ops.OpOverload


def mutates(target: Any) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def custom_op_name(target: Any) -> str:
    """``namespace::name`` of an op, the name of a higher-order op, and nothing for a function."""
    return getattr(target, "_qualified_op_name", getattr(target, "_name", ""))


def written_arguments(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Those arguments of a call that the op's schema says it writes to."""
    schema = getattr(getattr(target, "_schema", None), "arguments", ())
    named = dict(zip((x.name for x in schema), args, strict=False)) | dict(kwargs)
    return [named.get(x.name) for x in schema if x.is_write]


@functools.cache
def parameters(op: OpOverload) -> dict[str, Any]:
    """Each argument's default, by name and in order. None if it has none."""
    return {x.name: x.default_value for x in op._schema.arguments}
