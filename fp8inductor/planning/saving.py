"""Chooses what each converted site saves for backward. The joint-graph passes apply it."""

from typing import NamedTuple

from ..core.formats import E4M3, Format
from ..core.options import Options
from .plan import Decision
from .provenance import Provenance

_SAVED_RESULT = Format(E4M3, (1, 128))


class Saving(NamedTuple):
    """By default a site saves its input and weight in high precision, and their amaxes."""

    computed_weight: bool = False
    """True if a computed weight is saved instead of recomputed. One that derives from no parameter
    comes from buffers or data, which may change before the backward pass."""
    cached_weight: bool = False
    """True if the weight's FP8 casts are cached across calls, so that no amax of it is saved."""
    result: Format | None = None
    """The format in which the site's output is saved, if an activation needs it."""


def choose(decision: Decision, options: Options, provenance: Provenance) -> Saving:
    return Saving(
        computed_weight=not decision.site.parameters(provenance),
        cached_weight=decision.is_cached,
        result=_SAVED_RESULT if options.fp8_activations else None,
    )
