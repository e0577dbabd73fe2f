"""What a site's name says about it: whether it is excluded, included or a head.

The backend sees names relative to the compiled block, and one graph serves many blocks. So
`prepare` matches full names ahead of time and stores the result in an attribute of each module, its
stamp. A graph is guarded on the stamps that its plan read, so it is shared by exactly those blocks
that would get that plan.
"""

import json
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from ..compat import sources
from ..core.options import Options
from .heads import TIED, is_output_head, reason_by_name
from .provenance import Provenance, dotted_name, unwrapped
from .sites import Site

_STAMP = "_fp8inductor_rules"


class Rule(NamedTuple):
    excluded: str | None
    """The pattern that matched."""
    included: str | None
    head: str | None
    """Why it is a head or a router."""

    @property
    def keeps_high_precision(self) -> bool:
        """By name alone, that is unless `is_wanted_head`."""
        return bool(self.excluded or (self.head and not self.included))

    def is_wanted_head(self, options: Options) -> bool:
        """Whether the option `head` asks for it, and no pattern has settled it."""
        is_open = not (self.excluded or self.included)
        return is_open and options.head != "high" and is_output_head(self.head)


def matching(name: str, patterns: Sequence[str]) -> str | None:
    """The leading dot lets ``*.k_proj`` match when the attention module alone was compiled."""
    names = [name, f".{name}", _without_peft_suffix(name), f".{_without_peft_suffix(name)}"]
    return next((p for p in patterns if any(fnmatchcase(name, p) for name in names)), None)


def _without_peft_suffix(name: str) -> str:
    """PEFT moves a linear one level down, next to its adapters or to the copy that it trains."""
    return re.sub(r"\.base_layer$|\.(original_module|modules_to_save\.[^.]+)(?=\.|$)", "", name)


def by_name(name: str, options: Options) -> Rule:
    return Rule(
        matching(name, options.exclude),
        matching(name, options.include),
        reason_by_name(_without_peft_suffix(name)),
    )


def weights(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Each parameter as the full name of its site, its module and its attribute."""
    for path, module in model.named_modules():
        for attribute, _ in module.named_parameters(recurse=False, remove_duplicate=False):
            owner, _, parametrized = f".{unwrapped(path)}".partition(".parametrizations.")
            yield owner[1:] or parametrized or attribute, module, attribute


def site_names(model: nn.Module) -> list[str]:
    """The names that a pattern can be meant for."""
    return [name for name, owner, x in weights(model) if sources.may_be_a_matrix(getattr(owner, x))]


def stamp(model: nn.Module, options: Options) -> dict[str, Rule]:
    """Stores on each module the rules of its parameters, and returns all rules by full name."""
    embeddings = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    rules: dict[str, Rule] = {}
    stamps: dict[nn.Module, dict[str, Rule]] = {}
    for name, module, attribute in weights(model):
        rule = by_name(name, options)
        if id(getattr(module, attribute)) in embeddings:
            rule = rule._replace(head=rule.head or TIED)
        stamps.setdefault(module, {})[attribute] = rule
        rules.setdefault(name, rule)
    for module, own in stamps.items():
        setattr(module, _STAMP, json.dumps(own))
    return rules


def stamped(site: Site, provenance: Provenance) -> Rule | None:
    """The rules of the parameters behind a site's weight, taken together."""
    found = []
    for parameter in sorted(site.parameters(provenance)):
        owner = sources.owner_of(parameter)
        if owner and hasattr(owner.module, _STAMP):
            own = json.loads(owner.read_guarded(_STAMP))
            # Pruning a linear after `prepare` renames its parameter, but not the site.
            rule = own.get(owner.attribute) or own.get(owner.parameter_name())
            rule = rule or own.get(owner.attribute.rpartition("_")[0])
            found += [rule] if rule else []
    return _together(found) if found else None


def unstamped(site: Site, provenance: Provenance, options: Options) -> Rule:
    """The rule for a site's own name, in a model that `prepare` has not stamped.

    An unsupported call, such as a fused loss, also matches by the layers whose weights it takes.
    """
    names = [site.name or site.weight_name]
    if site.unsupported:
        for parameter in sorted(site.parameters(provenance)):
            paths = map(dotted_name, sources.aliases(parameter))
            names += [path.rpartition(".")[0] or path for path in paths]
    return _together([by_name(name, options) for name in names])


def _together(rules: Sequence[Sequence[str | None]]) -> Rule:
    return Rule(*(next(filter(None, field), None) for field in zip(*rules, strict=True)))
