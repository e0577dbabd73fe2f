"""Recipes: which GEMMs run in FP8, in which formats and with which scales."""

from dataclasses import dataclass
from enum import Enum

import torch

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2


class Role(Enum):
    """The three GEMMs of a site."""

    FORWARD = "forward"
    GRAD_INPUT = "grad_input"
    GRAD_WEIGHT = "grad_weight"


@dataclass(frozen=True)
class Recipe:
    name: str
    per_slice: bool
    """One scale per slice along the GEMM's contraction, rather than one per tensor."""
    power_of_two: bool
    gradient_dtype: torch.dtype = E4M3
    roles: tuple[Role, ...] = tuple(Role)
    blocks: bool = False
    """A GEMM's operands have a scale for each strip of a slice, and weights for each square.

    `per_slice` then describes only what an all-gather carries.
    """

    @property
    def for_groups(self) -> "Recipe":
        """What grouped GEMMs run under: CUDA has them only with a scale for each slice."""
        return self if self.per_slice and not self.blocks else RECIPES["rowwise"]


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("rowwise", per_slice=True, power_of_two=True),
        Recipe("tensorwise", per_slice=False, power_of_two=False, gradient_dtype=E5M2),
        Recipe(
            "rowwise_with_gw_hp",
            per_slice=True,
            power_of_two=True,
            roles=(Role.FORWARD, Role.GRAD_INPUT),
        ),
        Recipe("blockwise", per_slice=True, power_of_two=True, blocks=True),
    )
}
