"""What the options and a model's structure decide for one weight, before the cost model runs."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..core.options import Options
from . import layers, names, roles
from .roles import Finding


class Rule(NamedTuple):
    excluded: str | None = None
    """The pattern that matched."""
    included: str | None = None
    finding: Finding | None = None
    """The evidence that the weight is an LM head's or a MoE router's."""

    @classmethod
    def of(cls, name: str, options: Options, finding: Finding | None = None) -> "Rule":
        """Return the rule for a name. Without a `finding`, the name alone gives the role."""
        excluded, included = (
            names.first_match(name, x) for x in (options.exclude, options.include)
        )
        return cls(excluded, included, finding or roles.by_name(name))

    @classmethod
    def merged(cls, rules: Iterable["Rule"]) -> "Rule":
        """Return a rule with the first value that any of them has in each field."""
        return cls(*(next(filter(None, field), None) for field in zip(*rules, strict=True)))

    @property
    def is_head(self) -> bool:
        return roles.is_head(self.finding)

    @property
    def is_included(self) -> bool:
        return bool(self.included and not self.excluded)

    def is_wanted_head(self, options: Options) -> bool:
        """Return whether this is an LM head that the option `head` wants and no pattern matches."""
        return not (self.excluded or self.included) and options.head != "high" and self.is_head

    def why_not(self, shape: Sequence[int], options: Options) -> str | None:
        """Return why a weight of this shape stays in high precision, ignoring the option `head`."""
        if self.excluded:
            return f"excluded by {self.excluded!r}"
        if self.included:
            return None
        if self.finding:
            return self.finding.reason
        if options.policy == "auto" and not layers.is_large(shape):
            return f"it is smaller than {layers.MIN_WEIGHT} by {layers.MIN_WEIGHT}"
        return None
