"""`stats`: the share of a prepared model's matmul FLOPs that ran in FP8, and the monitor's figures.

Each region keeps what ran in its latest call, so nothing needs to know where a step begins. A call
only notes which graphs ran, and at which sizes. FLOPs are worked out when someone asks.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import backend
from ..compat import dynamo
from ..inspection.rounding import lowest
from ..model import layers
from ..reporting.records import SiteReport
from ..reporting.runs import Graph
from .prepared import PreparedModel, owners
from .region import Call

_Run = tuple[Graph, dict[int, Any]]
"""A graph, and its dynamic sizes by input index."""


class Sample(NamedTuple):
    """The worst of a site's casts of inputs and gradients, in the last sampled step."""

    sqnr: float
    underflow: float


class _Work:
    """What ran in one call of a region."""

    __slots__ = ("eager_flops", "runs")

    def __init__(self) -> None:
        self.runs: list[_Run] = []
        self.eager_flops = 0

    def record(self, graph: Graph, inputs: Sequence[Any], _: Any) -> None:
        if graph.sites:
            self.runs.append((graph, {at: inputs[at] for at in graph.sites[0].symbols}))


class Stats:
    """Holds no module, so that it can outlive its model."""

    def __init__(self) -> None:
        self.samples: dict[str, Sample] = {}
        self.is_removed = False
        self.head: tuple[str, int, int] | None = None
        """The only head's FQN, its weight's size, and how many GEMMs it takes in training."""
        self._work: dict[bool, dict[str, _Work]] = {True: {}, False: {}}
        """By whether gradients were enabled, and then by the region's FQN."""
        self._open: _Work | None = None

    @contextlib.contextmanager
    def in_compiled(self, name: str, _: Call) -> Iterator[None]:
        outer, work = self._open, _Work()
        try:
            self._open = work
            with backend.runs.observe(work.record):
                yield
        finally:
            self._open = outer
        self._work[torch.is_grad_enabled()][name] = work  # a recomputation may stop early

    @contextlib.contextmanager
    def in_linear(self, name: str, linear: nn.Module, size: int, call: Call) -> Iterator[None]:
        """Count a linear's FLOPs if it runs in no graph."""
        before = backend.runs.count
        yield
        x = call.args[0] if call.args else None
        if backend.runs.count != before or not isinstance(x, Tensor) or x.is_nested:
            return
        work = self._open or _Work()
        has_grad = torch.is_grad_enabled()
        is_trained = any(weight.requires_grad for weight in linear.parameters())
        gemms = 1 + has_grad * (x.requires_grad + is_trained)
        work.eager_flops += 2 * math.prod(x.shape[:-1]) * size * gemms
        if self._open is None:
            self._work[has_grad][name] = work

    @property
    def has_run(self) -> bool:
        return any(self._work.values())

    def sites(self) -> list[SiteReport]:
        """Return those of the last step, at its sizes."""
        return [
            planned.resized_for(sizes).site
            for work in (self._work[True] or self._work[False]).values()
            for graph, sizes in work.runs
            for planned in graph.sites
        ]

    def coverage(self) -> float:
        training, sites = self._work[True], self.sites()
        regions = training or self._work[False]
        total = sum(x.flops for x in sites) + sum(x.eager_flops for x in regions.values())
        tokens = [x.shape[0] for x in sites if x.shape]
        if self.head and training and self.head[0] not in training and tokens:
            total += 2 * min(tokens) * self.head[1] * self.head[2]  # a fused loss reads its weight
        return sum(x.fp8_flops for x in sites) / total if total else 0.0

    def as_dict(self) -> dict[str, float]:
        found = {"fp8/coverage": self.coverage()}
        if samples := self.samples:
            found["fp8/worst_sqnr"] = lowest(x.sqnr for x in samples.values())
            found["fp8/underflow"] = max(x.underflow for x in samples.values())
            found |= {f"fp8/sqnr/{name}": x.sqnr for name, x in sorted(samples.items())}
        return found


def install(prepared: PreparedModel) -> None:
    prepared.stats = found = prepared.stats or Stats()  # a resized model is installed again
    found.is_removed = False
    prepared.undo.callback(setattr, found, "is_removed", True)
    for module in prepared.compiled:
        prepared.add_hook(module, functools.partial(found.in_compiled, prepared.names[module]))
    heads = [x for x in prepared.outer_linears if prepared.rule_of(x).is_head]
    for linear in (*prepared.inner_linears, *prepared.outer_linears):
        if shape := layers.weight_shape(linear):
            name, size = prepared.names[linear], math.prod(shape)
            prepared.add_hook(linear, functools.partial(found.in_linear, name, linear, size))
            if heads == [linear]:
                found.head = name, size, 2 + any(x.requires_grad for x in linear.parameters())


def stats(model: nn.Module) -> dict[str, float]:
    """Return `fp8/coverage` of the last step and, after a step that `monitor_every` has sampled,
    `fp8/worst_sqnr`, `fp8/underflow` and each site's `fp8/sqnr/FQN`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fp8inductor: stats takes an nn.Module, not {type(model).__name__}")
    found = list(owners(dynamo.original_module(model)))
    if len(found) != 1:
        raise ValueError(
            f"fp8inductor: stats needs one prepared model, and this module holds {len(found)}. "
            "Pass the model that was given to fp8inductor.prepare"
        )
    return found[0].stats.as_dict()
