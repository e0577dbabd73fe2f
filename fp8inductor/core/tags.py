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
NO_PARAMETER = "fp8_no_parameter"
"""On a matmul whose weight is computed from buffers or data alone."""
SAME_ON_ALL_RANKS = "fp8_same_on_all_ranks"
"""On a matmul that every rank converts and traces alike, so that its collectives may be changed."""


def put(node: fx.Node, key: str, value: str) -> None:
    node.meta["custom"] = {**node.meta.get("custom", {}), key: value}


def get(meta: Mapping[str, Any], key: str) -> str | None:
    return (meta.get("custom") or {}).get(key)
