"""The roles that keep a weight out of FP8 by default, LM head and MoE router, and their names."""

import enum
import re
from collections.abc import Iterable
from typing import NamedTuple

from . import names


class Role(str, enum.Enum):
    """An ordinary linear or an expert has no role."""

    HEAD = "output head"
    ROUTER = "router"


class Finding(NamedTuple):
    role: Role
    evidence: str

    @property
    def reason(self) -> str:
        return f"{self.role.value}: {self.evidence}"


NAMED_HEAD = Finding(Role.HEAD, "by its name")
TIED_HEAD = Finding(Role.HEAD, "its weight is tied to an embedding")
PART_OF_A_HEAD = Finding(Role.HEAD, "by the name of the module around it")

_HEAD_NAMES = {"lm_head", "embed_out", "output_layer", "classifier", "head", "score"}
_HEAD_PATHS = ("predictions.decoder", "lm_head.decoder")


def is_head(finding: Finding | None) -> bool:
    return finding is not None and finding.role is Role.HEAD


def by_name(name: str) -> Finding | None:
    name = names.without_peft(name)
    if "router" in name.split("."):
        return Finding(Role.ROUTER, "by its name")
    # `output` is the head of Meta's Llama, but deeper in a model it names ordinary layers.
    if name.rpartition(".")[2] in _HEAD_NAMES or name == "output" or name.endswith(_HEAD_PATHS):
        return NAMED_HEAD
    return None


def parts_of_heads(linears: Iterable[str]) -> set[str]:
    """Return the linears that are an LM head's LoRA adapters, or a multi-layer head's last."""
    adapters, last = set(), {}
    for name in filter(None, linears):
        if (layer := names.adapted_layer(name)) and is_head(by_name(layer)):
            adapters.add(name)
        elif head := re.match(rf"(.*\.)?({'|'.join(_HEAD_NAMES)})\.", name):
            last[head[0]] = name
    return adapters.union(last.values())
