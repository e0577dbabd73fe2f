"""What an op's schema says about its arguments."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

OpOverload = torch._ops.OpOverload


def mutates(target: Any) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def custom_op_name(target: Any) -> str:
    """Return an op's ``namespace::name``, a higher-order op's name, or "" for a function."""
    return getattr(target, "_qualified_op_name", getattr(target, "_name", ""))


def written_arguments(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the arguments of a call that the op's schema marks as mutated."""
    schema = getattr(getattr(target, "_schema", None), "arguments", ())
    named = dict(zip((x.name for x in schema), args, strict=False)) | dict(kwargs)
    return [named.get(x.name) for x in schema if x.is_write]


@functools.cache
def parameters(op: OpOverload) -> dict[str, Any]:
    """Return each argument's default (None if it has none), by name and in order."""
    return {x.name: x.default_value for x in op._schema.arguments}


def namespace_of(target: Any) -> str | None:
    """Return the library of an op or of its overloads, or None for any other function."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return target._qualified_op_name.partition("::")[0]
    return target.namespace if isinstance(target, torch._ops.OpOverload) else None
