"""Recipes: which GEMMs run in FP8, and the format of each of their operands."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum

from .formats import ALL, E4M3, E5M2, E8M0, Format


class GemmRole(Enum):
    """The three GEMMs of a site: forward, dgrad and wgrad."""

    FORWARD = "forward"
    GRAD_INPUT = "grad_input"
    GRAD_WEIGHT = "grad_weight"


class Operand(Enum):
    INPUT = "input"
    WEIGHT = "weight"
    GRAD_OUTPUT = "grad_output"


FACTORS = {
    GemmRole.FORWARD: (Operand.INPUT, Operand.WEIGHT),
    GemmRole.GRAD_INPUT: (Operand.GRAD_OUTPUT, Operand.WEIGHT),
    GemmRole.GRAD_WEIGHT: (Operand.GRAD_OUTPUT, Operand.INPUT),
}


@dataclass(frozen=True)
class Recipe:
    name: str
    formats: Mapping[tuple[GemmRole, Operand], Format]
    """A GEMM that is not listed stays in high precision."""
    wire: Format
    """The format that an all-gather carries. A gradient keeps the dtype that its GEMMs take.

    Where the forward GEMM can take it directly, this is that GEMM's format, so that gathering
    changes no forward result and an export has the same bytes. Under exact scales, backward then
    rounds that operand a second time.
    """

    @property
    def roles(self) -> tuple[GemmRole, ...]:
        return tuple(dict.fromkeys(role for role, _ in self.formats))

    @property
    def weight_format(self) -> Format:
        """The weight's format in the first GEMM that takes it in FP8."""
        return self.formats[self.roles[0], Operand.WEIGHT]

    @property
    def without_forward(self) -> "Recipe":
        backward = {use: x for use, x in self.formats.items() if use[0] is not GemmRole.FORWARD}
        return replace(self, formats=backward)

    @property
    def for_heads(self) -> "Recipe":
        """The recipe for an LM head or a MoE router, with power-of-two forward weight scales.

        A softmax ignores the component that all rows of the weight share, which can be large.
        Powers of two round it the same way in each row, while exact scales turn it into noise.
        """
        use = (GemmRole.FORWARD, Operand.WEIGHT)
        if self.formats[use] != _EXACT_ROWS:
            return self
        return replace(self, formats={**self.formats, use: _ROWS})

    @property
    def for_groups(self) -> "Recipe":
        """The recipe for grouped GEMMs, which support only rowwise scales."""
        return self if all(x.per_row for x in self.formats.values()) else RECIPES["rowwise"]


def formats(
    input: Format,
    weight: Format,
    grad_output: Format,
    roles: tuple[GemmRole, ...] = tuple(GemmRole),
) -> dict[tuple[GemmRole, Operand], Format]:
    """Return the formats of a recipe in which each operand has one format in both of its GEMMs."""
    by_operand = dict(zip(Operand, (input, weight, grad_output), strict=True))
    return {(role, operand): by_operand[operand] for role in roles for operand in FACTORS[role]}


_ROWS = Format(E4M3, (1, ALL))
_EXACT_ROWS = replace(_ROWS, power_of_two=False)
_TENSOR = Format(E4M3, (ALL, ALL), power_of_two=False)
_1X128 = Format(E4M3, (1, 128), transposed_scales=True)  # as cuBLAS reads them
_MX = Format(E4M3, (1, 32), scale_dtype=E8M0)

# An exact scale does not round a row's largest value, which in a trained model often dominates the
# row. Backward keeps powers of two, which `defer_scales` and `merge_grad_input_gemms` need.
_ROWWISE = formats(_ROWS, _ROWS, _ROWS) | formats(
    _EXACT_ROWS, _EXACT_ROWS, _ROWS, (GemmRole.FORWARD,)
)
_ROWWISE_NO_WGRAD = {use: x for use, x in _ROWWISE.items() if use[0] is not GemmRole.GRAD_WEIGHT}

RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("rowwise", _ROWWISE, wire=_EXACT_ROWS),
        Recipe("tensorwise", formats(_TENSOR, _TENSOR, replace(_TENSOR, dtype=E5M2)), wire=_TENSOR),
        Recipe("rowwise_with_gw_hp", _ROWWISE_NO_WGRAD, wire=_EXACT_ROWS),
        Recipe("blockwise", formats(_1X128, Format(E4M3, (128, 128)), _1X128), wire=_ROWS),
        Recipe("mxfp8", formats(_MX, _MX, _MX), wire=_ROWS),
    )
}
