"""Finds a compiled module's FQN in the enclosing model, which its graph does not show.

Regional compilation, and the graph breaks of DeepSpeed's hooks, give the backend a bare
``nn.Linear``. Only the enclosing model says that it is ``lm_head``, a MoE router or excluded.
"""

import gc
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from ..compat import sources
from ..model.names import clean_fqn, join
from ..model.roles import Finding
from ..model.structure import Structure

_LORA_LAYER = {"base_layer", "lora_A"}


class Location(NamedTuple):
    prefix: str
    """The module's FQN. Empty if no model holds it."""
    findings: dict[str, Finding]
    """The evidence that a submodule is an LM head or a MoE router, by its relative name."""


_locations: weakref.WeakKeyDictionary[nn.Module, Location] = weakref.WeakKeyDictionary()


def locate(module: nn.Module) -> Location:
    """Search for the module's location, and remember it for `last_location`."""
    found = _find_among_callers(module)
    if found is None and _is_single_layer(module):
        found = _find_in_heap(module)
    location = Location("", {})
    if found:
        structure, prefix = Structure.of(found[0]), clean_fqn(found[1])
        members = (clean_fqn(name) for name, _ in module.named_modules())
        findings = {x: why for x in members if (why := structure.finding(join(prefix, x)))}
        location = Location(prefix, findings)
    _locations[module] = location
    return location


def last_location(module: nn.Module) -> Location:
    """Return the module's location, searching only if it has not been located before."""
    return _locations.get(module) or locate(module)


def _find_among_callers(module: nn.Module) -> tuple[nn.Module, str] | None:
    """Return the outermost running module that holds this one, and the path between them."""
    for model in reversed(sources.running_modules()):
        path = next((name for name, x in model.named_modules() if x is module), "")
        if clean_fqn(path):
            return model, path
    return None


def _is_single_layer(module: nn.Module) -> bool:
    """Return whether the module has no submodule whose name could identify it."""
    children = {name for name, _ in module.named_children()}
    return children <= {"parametrizations"} or children >= _LORA_LAYER


def live_modules() -> Iterator[nn.Module]:
    """Yield every module of the process. The search takes about 0.1 s."""
    return (x for x in gc.get_objects() if issubclass(type(x), nn.Module))


def ancestors(module: nn.Module) -> dict[nn.Module, str]:
    """Return the live modules that hold this one, innermost first, and the paths from them.

    A module has no reference to its parent, which need not be running, as in
    ``torch.compile(model.lm_head)(hidden)``.
    """
    parents: dict[int, list[tuple[nn.Module, str]]] = defaultdict(list)
    for parent in live_modules():
        for name, child in sources.children_of(parent).items():
            parents[id(child)].append((parent, name))
    found, seen = [(module, "")], {id(module)}
    for child, path in found:
        for parent, name in parents[id(child)]:
            if id(parent) not in seen:
                seen.add(id(parent))
                found.append((parent, f"{name}.{path}".rstrip(".")))
    return dict(found[1:])


def _find_in_heap(module: nn.Module) -> tuple[nn.Module, str] | None:
    """Return the outermost live module that holds this one, and the path between them."""
    named = [(model, path) for model, path in ancestors(module).items() if clean_fqn(path)]
    return max(named, key=lambda x: (clean_fqn(x[1]).count("."), x[1]), default=None)
