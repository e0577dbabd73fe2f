"""Recognises a model that torchao has already converted."""

import re

from torch import fx

REASON = "torchao has already converted this model"
ADVICE = (
    f"{REASON}, so it is left alone. To use this backend instead, set accelerate's "
    "`mixed_precision` to bf16 or torchtune's `enable_fp8_training` to False, drop torchtitan's "
    "float8 converter, or remove your call of convert_to_float8_training"
)


def is_fp8_layer(kind: type) -> bool:
    return any(base.__module__ == "torchao.float8.float8_linear" for base in kind.__mro__)


def is_fp8_matmul(node: fx.Node) -> bool:
    """Return whether the node calls the ``autograd.Function`` of torchao's Float8Linear."""
    return "autograd" in getattr(node.target, "__name__", "") and bool(
        re.search(r"torchao.float8.float8_linear", node.meta.get("stack_trace") or "")
    )
