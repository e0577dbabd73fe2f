"""Carries the plan from the dynamo graph to the joint graph.

AOTAutograd copies a dynamo node's ``meta["custom"]`` to every op traced from it, forward and
backward. A converted matmul is tagged, and its weight is passed through a tagged alias, which tells
a projection from the attention inside one ``nn.MultiheadAttention`` node, and grad-input from
grad-weight.
"""

from collections.abc import Mapping
from typing import Any

from torch import fx

MATMUL = "fp8_matmul"
WEIGHT = "fp8_weight"
"""The value of either tag is the index of its site."""


def put(node: fx.Node, key: str, value: str) -> None:
    node.meta["custom"] = {**node.meta.get("custom", {}), key: value}


def get(meta: Mapping[str, Any], key: str) -> str | None:
    return (meta.get("custom") or {}).get(key)
