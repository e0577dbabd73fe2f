"""What a site's name says about it: whether it is excluded, included or a head.

The backend sees names relative to the compiled block, and one graph serves many blocks. So
`prepare` matches full names ahead of time and stores the result in an attribute of each module, its
stamp. A graph is guarded on the stamps that its plan read, so it is shared by exactly those blocks
that would get that plan.

Without `prepare`, the compiled module is looked up in the model around it, and the graph is guarded
on what the full names add.
"""

import json
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import fx, nn

from ..compat import sources
from ..core.options import Options
from . import hierarchy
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


_NO_RULE = Rule(None, None, None)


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


def unstamped(
    site: Site, provenance: Provenance, options: Options, full_names: "FullNameRules"
) -> Rule:
    """Return the rule for a site's names, in a model that `prepare` has not stamped.

    An unsupported call, such as a fused loss, also matches by the layers whose weights it takes.
    """
    names = [site.name or site.weight_name]
    if site.unsupported:
        for parameter in sorted(site.parameters(provenance)):
            paths = map(dotted_name, sources.aliases(parameter))
            names += [path.rpartition(".")[0] or path for path in paths]
    return _together([*(by_name(name, options) for name in names), full_names.rule(site)])


class FullNameRules:
    """The rules that the model around a graph's modules adds to those of their relative names."""

    def __init__(self, provenance: Provenance, options: Options) -> None:
        self._provenance, self._options = provenance, options
        self._locations: dict[nn.Module, hierarchy.Location] = {}
        self._rules: dict[nn.Module, dict[nn.Module, Rule]] = {}

    def prefix(self, site: Site) -> str:
        """Return the full name of the compiled module that holds the site's weight."""
        roots = filter(None, map(sources.root_of, self._parameters(site)))
        return next((self._locate(root.module).prefix for root in roots), "")

    def rule(self, site: Site) -> Rule:
        """Return the rule for the site's weights, and guard the graph on it."""
        found = [_NO_RULE]
        for parameter in self._parameters(site):
            root, owner = sources.root_of(parameter), sources.owner_of(parameter)
            if root and owner:
                found.append(self._guarded_rules(root).get(owner.module, _NO_RULE))
        return _together(found)

    def _parameters(self, site: Site) -> list[fx.Node]:
        return sorted(site.parameters(self._provenance))

    def _locate(self, module: nn.Module) -> hierarchy.Location:
        if module not in self._locations:
            self._locations[module] = hierarchy.locate(module)
        return self._locations[module]

    def _guarded_rules(self, root: sources.Root) -> dict[nn.Module, Rule]:
        if root.module not in self._rules:
            options = self._options
            rules = _rules_within(root.module, self._locate(root.module), options)
            expected = _effects(rules)

            def is_planned_alike(module: nn.Module) -> bool:
                location = hierarchy.last_location(module)
                return _effects(_rules_within(module, location, options)) == expected

            root.guard(is_planned_alike, "fp8inductor: the same sites are heads or match a pattern")
            self._rules[root.module] = {
                module: rules[name]
                for path, module in root.module.named_modules()
                if (name := unwrapped(path)) in rules
            }
        return self._rules[root.module]


def _rules_within(
    module: nn.Module, location: hierarchy.Location, options: Options
) -> dict[str, Rule]:
    """Return what their full names add for the submodules that have parameters, by relative name.

    A pattern may be relative to any module around the compiled one, such as a trainer's wrapper.
    """
    if not location.prefix:
        return {}
    outer, rules = location.prefix.split("."), {}
    for path, member in module.named_modules():
        if next(member.parameters(recurse=False), None) is None:
            continue
        name = f".{unwrapped(path)}".partition(".parametrizations.")[0][1:]
        names = [f"{'.'.join(outer[at:])}.{name}".rstrip(".") for at in range(len(outer))]
        found = [by_name(x, options) for x in names]
        head = found[0].head or location.heads.get(name)
        rule = _together(found)._replace(head=head)
        # What the relative name says needs no guard: it is the same for every module.
        added = zip(rule, by_name(name, options) if name else _NO_RULE, strict=True)
        if any(rule := Rule(*(None if relative else full for full, relative in added))):
            rules[unwrapped(path)] = rule
    return rules


def _effects(rules: dict[str, Rule]) -> dict[str, tuple[bool, ...]]:
    """Return the rules without their wording, which is no reason to compile another graph."""
    return {name: (*map(bool, rule), is_output_head(rule.head)) for name, rule in rules.items()}


def _together(rules: Sequence[Sequence[str | None]]) -> Rule:
    return Rule(*(next(filter(None, field), None) for field in zip(*rules, strict=True)))
