"""`monitor_every`: on sampled steps, measures the FP8 error of each site's inputs and gradients.

The step itself runs as ever. Each of its graphs is then replayed on the side by
`inspection/replay.py`, with the gradient that it received. That needs no second compile, and runs
no module's hook a second time.
"""

import contextlib
import functools
import glob
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import backend
from ..compat import dispatch
from ..compat.dispatch import tensors_in
from ..core.diagnostics import warn_once
from ..inspection import rounding
from ..inspection.numerics import HARMFUL_SQNR
from ..inspection.replay import Replay, is_finite
from ..reporting.graph_runs import GraphRuns
from ..reporting.runs import Graph
from .prepared import PreparedModel
from .region import Call
from .stats import Sample

_DEGRADED = (
    "{name} is losing precision in FP8: the worst row or column of its {operand} has an SQNR of "
    "{sqnr:.1f} dB, where 23 or more is usual. To keep it in high precision, call prepare again "
    "with {pattern!r} in `exclude`"
)
_NO_REPLAY = "monitor_every cannot replay a graph, so its sites have no figures: {}"


def install(prepared: PreparedModel) -> None:
    if prepared.options.monitor_every:
        monitor = _Monitor(prepared)
        for module in prepared.compiled:
            # Under `head`, the loss's gradient goes around the head's own graph.
            sample = functools.partial(monitor.sample, not prepared.is_wanted_head(module))
            prepared.add_hook(module, _Sampler(sample, prepared.options.monitor_every))


class _Sampler:
    """Picks every nth training call of one region, starting with the first."""

    def __init__(self, sample: Callable[[int], Any], every: int) -> None:
        self._sample, self._every = sample, every
        self._calls, self._had_grad = 0, False

    def __call__(self, _: Call) -> contextlib.AbstractContextManager[None]:
        if dispatch.current_sequence_nr() is None:
            counts = self._had_grad = torch.is_grad_enabled()
        else:  # a recomputation, which is the only call with gradients of a reentrant checkpoint
            counts = torch.is_grad_enabled() and not self._had_grad
        self._calls += counts
        if counts and (self._calls - 1) % self._every == 0:
            return self._sample(self._calls)
        return contextlib.nullcontext()


class _Monitor:
    def __init__(self, prepared: PreparedModel) -> None:
        self._samples = prepared.stats.samples
        self._model: nn.Module = prepared.model
        self._steps: dict[str, int] = {}
        """The step that each site's sample is from."""
        self._warned: set[str] = set()
        self._broken_step = 0
        """The last step whose forward pass gave a non-finite value."""

    @contextlib.contextmanager
    def sample(self, has_backward: bool, step: int) -> Iterator[None]:
        with backend.runs.observe(functools.partial(self._after_graph, has_backward, step)):
            yield

    def _after_graph(
        self, has_backward: bool, step: int, graph: Graph, inputs: Sequence[Any], outputs: Any
    ) -> None:
        # DDP runs each graph on fakes first.
        tensors = tensors_in(inputs)
        if not (graph.module and tensors) or any(
            isinstance(x, dispatch.FakeTensor) for x in tensors
        ):
            return
        runs = GraphRuns(self._model)
        runs.record_run(graph.sites, inputs)
        replay = Replay(graph, [entry.site.name for entry in runs.entries], inputs)
        if not replay.is_safe:
            if any(graph.recipes):
                warn_once(_NO_REPLAY.format("it changes an integer tensor in place"))
            return
        block = runs.frames.pop() or "the model"
        is_origin = self._broken_step != step and not all(map(is_finite, tensors_in(outputs)))
        self._broken_step = step if is_origin else self._broken_step
        run = functools.partial(self._run, step, replay, block if is_origin else None)
        results = {
            at: x
            for at, x in enumerate(outputs)
            if isinstance(x, Tensor) and x.grad_fn and not any(x is y for y in inputs)
        }
        # A job may stop at a non-finite loss, before any backward pass.
        if not (results and has_backward) or (is_origin and not replay.communicates):
            run({})
        else:
            _call_with_gradients(results, run)

    @torch.compiler.disable
    def _run(self, step: int, replay: Replay, origin: str | None, given: dict[int, Tensor]) -> None:
        try:
            casts, non_finite = replay.run(given)
        except Exception as problem:  # such as too little memory. The job itself is unharmed
            warn_once(_NO_REPLAY.format(type(problem).__name__))
            return
        for name, operand, sqnr, underflow in casts:
            self._record(step, name, operand, Sample(sqnr, underflow))
        for name, _ in non_finite:
            self._record(step, name, "", Sample(math.nan, 0))
        phase = "forward" if origin else "backward"
        if (origin or (non_finite and self._broken_step != step)) and phase not in self._warned:
            self._warned.add(phase)
            where = (
                "the {1} of {0}".format(*non_finite[0]) if non_finite else f"the output of {origin}"
            )
            warn_once(f"in step {step}, the first non-finite value is in {where}")

    def _record(self, step: int, name: str, operand: str, new: Sample) -> None:
        old = self._samples[name] if self._steps.get(name) == step else new
        sqnr = rounding.lowest((old.sqnr, new.sqnr))
        self._samples[name], self._steps[name] = (
            Sample(sqnr, max(old.underflow, new.underflow)),
            step,
        )
        if new.sqnr < HARMFUL_SQNR and name not in self._warned:
            self._warned.add(name)
            details = {"operand": operand, "sqnr": new.sqnr, "pattern": glob.escape(name)}
            warn_once(_DEGRADED.format(name=name, **details))


def _call_with_gradients(
    results: dict[int, Tensor], function: Callable[[dict[int, Tensor]], None]
) -> None:
    """Call `function` once, just before the graph's backward, when FSDP2 has gathered its weights.

    Torch's `register_multi_grad_hook` would keep the graph alive in a cycle, and a tensor's hook
    would pass for the user's.
    """
    gradients: dict[int, Tensor] = {}
    pending = [function]

    def collect(at: int, output_nr: int, given: Sequence[Tensor | None]) -> None:
        if pending and (gradient := given[output_nr]) is not None:
            gradients[at] = gradient

    def call(_: Any) -> None:
        if pending:
            pending.pop()(gradients.copy())
            gradients.clear()

    nodes: list[Any] = [x.grad_fn for x in results.values()]
    for node, (at, x) in zip(nodes, results.items(), strict=True):
        node.register_prehook(functools.partial(collect, at, x.output_nr))
    min(nodes, key=lambda node: node._sequence_nr()).register_prehook(call)
