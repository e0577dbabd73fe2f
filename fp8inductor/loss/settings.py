"""The constants of one fused loss, which its ops take as a string."""

import functools
import itertools
import json
import math
from typing import NamedTuple

import torch

from ..core.formats import Format
from ..core.recipes import FACTORS, GemmRole, Recipe

Step = tuple[str, float]
"""What happens to the logits ahead of the loss: "mul" by the number, or one "tanh"."""

_FP16_GAIN = 2.0**12


class Settings(NamedTuple):
    dtype_name: str
    """The dtype of the logits, and of the operands of high-precision GEMMs."""
    steps: tuple[Step, ...] = ()
    ignore_index: int = -100
    label_smoothing: float = 0.0
    extras: tuple[str, ...] = ()
    """Which of "logsumexp", "entropy" and "argmax" are wanted, for ignored tokens too."""
    formats: tuple[tuple[str, str, str], ...] = ()
    """Each FP8 GEMM's role, and the encoded formats of its two factors."""
    fast_accum: bool = False
    target: str | None = None

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name)

    @property
    def scale(self) -> float:
        """The factor on the logits, ahead of the "tanh" if there is one."""
        return math.prod(x for _, x in itertools.takewhile(_is_factor, self.steps))

    @property
    def cap(self) -> float | None:
        """The factor after the "tanh", or None without one."""
        rest = list(itertools.dropwhile(_is_factor, self.steps))
        return math.prod(x for _, x in rest[1:]) if rest else None

    @property
    def gain(self) -> float:
        """The factor on gradients that are computed ahead of the backward pass.

        A `GradScaler`'s scale is not known yet, and without one fp16 would flush them to zero.
        """
        if self.dtype != torch.float16:
            return 1.0
        return _FP16_GAIN / (math.prod(abs(x) for name, x in self.steps if name == "mul") or 1)

    def formats_of(self, role: GemmRole) -> list[Format]:
        """Return the formats of a GEMM's factors, or [] if it runs in high precision."""
        pairs = (pair for name, *pair in self.formats if name == role.value)
        return [*map(Format.decode, next(pairs, ()))]

    def with_recipe(self, recipe: Recipe) -> "Settings":
        def encode(role: GemmRole) -> tuple[str, str, str]:
            left, right = (recipe.formats[role, x].encode() for x in FACTORS[role])
            return role.value, left, right

        return self._replace(formats=tuple(map(encode, recipe.roles)))

    def encode(self) -> str:
        return json.dumps(self)

    @staticmethod
    @functools.cache
    def decode(text: str) -> "Settings":
        return Settings(*_to_tuples(json.loads(text)))


def _is_factor(step: Step) -> bool:
    return step[0] == "mul"


def _to_tuples(x: list) -> tuple:
    return tuple(_to_tuples(item) if isinstance(item, list) else item for item in x)
