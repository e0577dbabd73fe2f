"""What each converted site keeps for the backward pass. The joint passes carry it out."""

from typing import NamedTuple

from ..core.formats import E4M3, Format
from ..core.options import Options
from .plan import Decision
from .provenance import Provenance

_SAVED_RESULT = Format(E4M3, (1, 128))


class Saving(NamedTuple):
    """By default a site keeps its input and its weight as they are, and their amaxes."""

    computed_weight: bool = False
    """Whether a weight that is computed is saved too. Without parameters, it comes from buffers or
    data, which may change before the backward pass."""
    cached_weight: bool = False
    """Whether its weight's casts outlive the call, so that not even their amaxes are saved."""
    result: Format | None = None
    """The format in which its result is saved, if an activation needs it."""


def choose(decision: Decision, options: Options, provenance: Provenance) -> Saving:
    return Saving(
        computed_weight=not decision.site.parameters(provenance),
        cached_weight=decision.is_cached,
        result=_SAVED_RESULT if options.fp8_activations else None,
    )
