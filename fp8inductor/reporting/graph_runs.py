"""Records the graphs that run during one call of a model, and resolves their sites' FQNs.

The backend sees names relative to the frame that dynamo compiled, and one graph may serve every
block of a model. Only the parameters that a graph is called with tell which block it is.
"""

import dataclasses
import inspect
from collections import defaultdict
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from ..compat import dynamo
from ..model import names
from .describe import PlannedSite
from .records import SiteReport

_UNITS = ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "bytes"))


class Entry(NamedTuple):
    """One run of one site."""

    site: SiteReport
    label: str
    """The name that `include` and `exclude` are matched against."""
    weights: frozenset[str]
    """Every FQN of the parameters behind the weight."""
    forward_flops: int
    gain: float | None
    """As in `PlannedSite`."""
    cached_bytes: int

    def moved(self, old: str, new: str) -> "Entry":
        """Return the entry with the module prefix `old` replaced by `new` in its names."""
        site = dataclasses.replace(self.site, name=names.replace_prefix(self.site.name, old, new))
        weights = frozenset(names.replace_prefix(weight, old, new) for weight in self.weights)
        return self._replace(
            site=site, label=names.replace_prefix(self.label, old, new), weights=weights
        )


def memory_notes(entries: Sequence[Entry]) -> tuple[str, ...]:
    """Return a note on the memory that `cache_weights` takes. A reused weight counts once."""
    by_weight: dict[frozenset[str], int] = defaultdict(int)
    for entry in entries:
        key = entry.weights or frozenset([entry.site.name])
        by_weight[key] = max(by_weight[key], entry.cached_bytes)
    if not (total := sum(by_weight.values())):
        return ()
    unit, name = next(x for x in _UNITS if total >= x[0])
    return (f"cache_weights keeps {total / unit:.1f} {name} of FP8 copies, as memory allows",)


def active_calls() -> list[tuple[FrameType, Any]]:
    """Return the modules and compiled functions on this thread's stack, innermost first."""
    calls = []
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if (called := dynamo.callee(frame)) is not None:
            calls.append((frame, called))
    return calls


class GraphRuns:
    """The graphs that have run during one call of `model`."""

    def __init__(self, model: nn.Module | None) -> None:
        self.graphs: list[list[Entry]] = []
        """The sites of each run of a graph."""
        self.frames: set[str] = set()
        """The modules from which a graph was called."""
        self.module_names = names.module_fqns(model) if model is not None else {}

    @property
    def entries(self) -> list[Entry]:
        return [entry for graph in self.graphs for entry in graph]

    def record_run(self, graph: Sequence[PlannedSite], inputs: Sequence[Any]) -> None:
        modules = [x for _, x in active_calls() if isinstance(x, nn.Module)]
        stack = [module for module in modules if module in self.module_names]
        frame = self.module_names[stack[0]] if stack else ""
        self.frames.add(frame)
        self.graphs.append([])
        wanted = {id(inputs[position]) for planned in graph for position in planned.weights}
        found = self._find_parameters(wanted, stack)
        for planned in graph:
            site, weights, flops, *_ = planned.resized_for(inputs)
            pairs = [(full, own) for at, own in weights.items() for full in found[id(inputs[at])]]
            prefixes = (
                full.removesuffix(own).rstrip(".")
                for full, own in pairs
                if f".{full}".endswith(f".{own}")
            )
            name = names.join(next(prefixes, frame), site.name)
            # The site's name and its weight's may be relative to different local variables.
            if not self._is_known(name, pairs):
                name = names.site_fqn(frame, pairs[0][0]) if pairs else frame or site.name
            renamed = dataclasses.replace(site, name=name)
            fqns = frozenset(full for full, _ in pairs)
            # A single layer's graph keeps the FQN of the first layer that it was compiled for.
            label = site.name if f".{name}".endswith(f".{site.name}") else name
            entry = Entry(renamed, label, fqns, flops, planned.gain, planned.cached_bytes)
            self.graphs[-1].append(entry)

    def _is_known(self, name: str, pairs: Sequence[tuple[str, str]]) -> bool:
        return name in self.module_names.values() or any(name == full == own for full, own in pairs)

    def _find_parameters(self, ids: set[int], stack: Sequence[nn.Module]) -> dict[int, list[str]]:
        """Return each parameter's FQNs by its id. Not cached: FSDP2 swaps parameters as it runs."""
        found: dict[int, list[str]] = defaultdict(list)
        for module in stack:
            missing = ids - found.keys()
            if not missing:
                break
            for name, parameter in module.named_parameters(remove_duplicate=False):
                if id(parameter) in missing:
                    fqn = names.join(self.module_names[module], names.clean_fqn(name))
                    found[id(parameter)].append(fqn)
        return found
