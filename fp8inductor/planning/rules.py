"""Finds each site's rule: whether it is excluded, included, an LM head or a MoE router.

The backend sees names relative to the compiled block, and one graph serves many blocks. So
`prepare` matches FQNs ahead of time and stores the result in an attribute of each module, its
stamp. A graph guards on the stamps that its plan read, so only blocks with the same plan share it.

Without `prepare`, the compiled module is looked up in the enclosing model, and the graph guards on
what the FQNs add to the relative names.
"""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ..compat import sources
from ..core.options import Options
from ..model import names, roles
from ..model.names import clean_fqn
from ..model.roles import Finding, Role
from ..model.rules import Rule
from ..model.structure import Structure
from . import hierarchy
from .provenance import Provenance, dotted_name
from .sites import Site

_STAMP = "_fp8inductor_rules"


def of_model(model: nn.Module, structure: Structure, options: Options) -> dict[str, Rule]:
    """Return the rule of each site, by its FQN."""
    rules: dict[str, Rule] = {}
    for name, module, attribute in names.weight_fqns(model):
        is_tied = structure.is_tied(getattr(module, attribute))
        finding = structure.finding(name) or (roles.TIED_HEAD if is_tied else None)
        rules.setdefault(name, Rule.of(name, options, finding))
    return rules


def stamp(model: nn.Module, rules: Mapping[str, Rule]) -> Callable[[], None]:
    """Store on each module the rules of its parameters. Return a function that removes them."""
    stamps: dict[nn.Module, dict[str, Rule]] = {}
    for name, module, attribute in names.weight_fqns(model):
        stamps.setdefault(module, {})[attribute] = rules[name]
    for module, own in stamps.items():
        setattr(module, _STAMP, json.dumps(own))

    def undo() -> None:
        for module in stamps:
            vars(module).pop(_STAMP, None)

    return undo


def from_stamps(site: Site, provenance: Provenance) -> Rule | None:
    """Return the merged stamps of the parameters behind a site's weight, and guard on them."""
    found = []
    for parameter in sorted(site.parameters(provenance)):
        owner = sources.owner_of(parameter)
        if owner and hasattr(owner.module, _STAMP):
            own = json.loads(owner.read_guarded(_STAMP))
            # Pruning a linear after `prepare` renames its parameter, but not the site.
            rule = own.get(owner.attribute) or own.get(owner.parameter_name())
            rule = rule or own.get(owner.attribute.rpartition("_")[0])
            if rule:
                excluded, included, finding = rule
                finding = finding and Finding(Role(finding[0]), finding[1])
                found.append(Rule(excluded, included, finding))
    return Rule.merged(found) if found else None


def from_names(site: Site, provenance: Provenance, options: Options, fqn_rules: "FqnRules") -> Rule:
    """Return the rule for a site's names, in a model that `prepare` has not stamped.

    An unsupported call, such as a fused loss, also matches by the layers whose weights it takes.
    """
    aliases = [site.name or site.weight_name]
    if site.unsupported:
        for parameter in sorted(site.parameters(provenance)):
            paths = map(dotted_name, sources.aliases(parameter))
            aliases += [path.rpartition(".")[0] or path for path in paths]
    return Rule.merged([*(Rule.of(name, options) for name in aliases), fqn_rules.rule(site)])


class FqnRules:
    """The rules that match the FQNs of a graph's modules but not their relative names."""

    def __init__(self, provenance: Provenance, options: Options) -> None:
        self._provenance, self._options = provenance, options
        self._locate = functools.cache(hierarchy.locate)
        self._rules: dict[nn.Module, dict[nn.Module, Rule]] = {}

    def prefix(self, site: Site) -> str:
        """Return the FQN of the compiled module that holds the site's weight."""
        roots = filter(None, map(sources.root_of, sorted(site.parameters(self._provenance))))
        return next((self._locate(root.module).prefix for root in roots), "")

    def rule(self, site: Site) -> Rule:
        """Return the rule for the site's weights, and guard the graph on it."""
        found = [Rule()]
        for parameter in sorted(site.parameters(self._provenance)):
            root, owner = sources.root_of(parameter), sources.owner_of(parameter)
            if root and owner:
                found.append(self._guarded_rules(root).get(owner.module, Rule()))
        return Rule.merged(found)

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
                if (name := clean_fqn(path)) in rules
            }
        return self._rules[root.module]


def _rules_within(
    module: nn.Module, location: hierarchy.Location, options: Options
) -> dict[str, Rule]:
    """Return the rules that FQNs add for the submodules that have parameters, by relative name.

    A pattern may be relative to any ancestor of the compiled module, such as a trainer's wrapper.
    """
    if not location.prefix:
        return {}
    outer, rules = location.prefix.split("."), {}
    for path, member in module.named_modules():
        if next(member.parameters(recurse=False), None) is None:
            continue
        name = f".{clean_fqn(path)}".partition(".parametrizations.")[0][1:]
        aliases = [f"{'.'.join(outer[at:])}.{name}".rstrip(".") for at in range(len(outer))]
        found = [Rule.of(x, options) for x in aliases]
        finding = found[0].finding or location.findings.get(name)
        rule = Rule.merged(found)._replace(finding=finding)
        # What the relative name matches needs no guard: it is the same for every module.
        added: Any = zip(rule, Rule.of(name, options) if name else Rule(), strict=True)
        if any(rule := Rule(*(None if relative else full for full, relative in added))):
            rules[clean_fqn(path)] = rule
    return rules


def _effects(rules: dict[str, Rule]) -> dict[str, tuple[bool, ...]]:
    """Reduce the rules to booleans, so that a different wording alone causes no recompile."""
    return {name: (*map(bool, rule), rule.is_head) for name, rule in rules.items()}
