"""Plan a model on FakeTensors, without compiling it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from .. import backend
from ..compat import dispatch, dynamo, monkeypatches
from ..core.devices import TARGETS
from ..core.diagnostics import Fp8DidNotRunError, fp8_did_not_run
from ..core.options import parse
from ..model import layers
from ..model.structure import Structure
from ..planning import rules
from ..planning.host_time import RepeatCounts
from ..planning.plan import Decision
from ..reporting import capture, messages, tables
from ..reporting.breaks import BreakLog
from ..reporting.describe import describe
from ..reporting.graph_runs import Entry, GraphRuns, memory_notes
from ..reporting.records import GraphBreak, Report
from ..storage import checkpoints, freezing
from . import estimate, folding, masks
from .eager_trace import EagerTrace
from .fakes import CannotInspectError, FakeMode, fake_copy

_GUESSED = (
    "the model reads tensors' values, which fake tensors lack, so they were taken to be ones. "
    "A real run may take other branches: check it with fp8inductor.capture()"
)
ADOPTED = (
    "this FP8 checkpoint is shown as fp8inductor.prepare runs it: frozen weights keep their bytes, "
    "and trained ones become 16-bit"
)


def explain(
    model: nn.Module,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Report:
    """Report what the backend would convert, with these options, in ``model(*inputs, **kwargs)``.

    It works on a FakeTensor copy, so the model may be on the meta device. Like
    ``torch._dynamo.explain``, it calls ``torch.compiler.reset()``.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fp8inductor: explain takes an nn.Module, not {type(model).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"fp8inductor: kwargs must be a dict, not {type(kwargs).__name__}")
    with dispatch.without_meta_default():
        return FakeRun(Example(model, inputs, dict(kwargs or {})), options).explain().report


class Example(NamedTuple):
    model: nn.Module
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Explanation(NamedTuple):
    report: Report
    entries: list[Entry]


class FakeRun:
    """A FakeTensor copy of a model that has run once eagerly, and is ready to be traced."""

    def __init__(self, example: Example, options: Mapping[str, Any] | None) -> None:
        self.compiler = backend.Compiler(*parse(options))
        self.options = self.compiler.options
        self._mode = FakeMode()
        model = dynamo.original_module(example.model)
        self._model, (self._args, self._kwargs) = fake_copy(model, example[1:], self._mode)
        with self._mode:
            self._notes = self._store_weights()
        self._notes += masks.notes(example.kwargs)
        self._eager = EagerTrace(self._model)
        with self._fake_mode(), torch.compiler.set_stance("force_eager"), self._eager.observe():
            self._run(self._model)
        self._multiplicities: RepeatCounts = {}
        self.foldable = True

    def _store_weights(self) -> list[str]:
        """Keep the copy's frozen weights in FP8 where `prepare` would. Return notes on that."""
        model, options = self._model, self.options
        try:
            notes = [ADOPTED] if checkpoints.adopt(model) else []
        except checkpoints.CannotAdoptError as error:
            notes = [str(error)]
        if torch.is_grad_enabled():
            freezing.thaw_trained(model)
        if options.fp8_frozen_weights:
            by_name = rules.of_model(model, Structure.of(model), options)
            blocks = layers.repeated_blocks(model) or [model]
            for owner, layout in freezing.choose(model, blocks, by_name, options):
                if freezing.can_cast(getattr(*owner)):
                    freezing.freeze(owner, layout)
        if stored := [x for x in model.parameters() if freezing.is_in_fp8(x)]:
            size = sum(x.numel() for x in stored)
            notes.append(f"{len(stored)} frozen weights are stored in FP8 alone, in {size:,} bytes")
        return notes

    def _run(self, model: Callable[..., Any]) -> None:
        """Call the model, cloning the inputs whose values are known, since it may mutate them."""

        def clone_known(x: torch.Tensor) -> torch.Tensor:
            return x.clone() if self._mode.values.knows(x) else x

        args, kwargs = dispatch.tree_map_only(torch.Tensor, clone_known, (self._args, self._kwargs))
        model(*args, **kwargs)

    @contextlib.contextmanager
    def _fake_mode(self) -> Iterator[None]:
        try:
            with (
                self._mode,
                monkeypatches.flex_attention_anywhere(),
                monkeypatches.reading_fakes(self._mode, self._mode.item),
            ):
                yield
        except (RuntimeError, IndexError, ValueError) as error:
            if not self._mode.guesses or isinstance(error, CannotInspectError | Fp8DidNotRunError):
                raise
            problem = str(error).strip().partition("\n")[0]
            raise CannotInspectError(
                "fp8inductor: the model read values that fake tensors lack, was given ones, and "
                f"failed ({problem}). Use fp8inductor.capture() around a real run"
            ) from error

    def repeats(self, keep_ends: bool) -> list[folding.Repeat]:
        blocks = self._eager.blocks if self.foldable else []
        return folding.find_repeats(blocks, self.options, keep_ends)

    def trace(
        self, compiler: Callable[..., Any], repeats: Sequence[folding.Repeat]
    ) -> tuple[GraphBreak, ...]:
        """Compile the model without its repeated blocks. Dynamo is reset before and after."""
        self._multiplicities = folding.multiplicities(self._model, repeats)
        with folding.skip_repeats(repeats):
            return self._call(lambda: torch.compile(self._model, backend=compiler))

    def _call(self, compile_model: Callable[[], Callable[..., Any]]) -> tuple[GraphBreak, ...]:
        torch.compiler.reset()
        try:
            log = BreakLog()
            compiled = compile_model()
            with self._fake_mode():
                self._run(compiled)
            return tuple(log.read())
        finally:
            torch.compiler.reset()

    def decide(self, module: fx.GraphModule) -> list[Decision]:
        """Plan a graph of the running `trace`, as if it held the skipped blocks too."""
        return self.compiler.decide(module, self._multiplicities)

    def explain(self) -> Explanation:
        repeats = self.repeats(keep_ends=True)
        graph_runs = GraphRuns(self._model)
        shortfalls: list[str] = []

        def plan_only(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
            decisions = self.decide(module)
            shortfalls.extend(messages.shortfalls(decisions))
            return functools.partial(run, module, self._track_graph(graph_runs, module, decisions))

        def run(module: fx.GraphModule, ran: Callable[[Any], None], *inputs: Any) -> Any:
            ran(inputs)
            return module(*inputs)

        try:
            breaks = self.trace(plan_only, repeats)
            found = self._explanation(folding.unfold(graph_runs.entries, repeats), breaks)
            is_complete = folding.covers_all_matmuls(found.report.unreached, repeats)
            is_equivalent = is_complete and folding.is_equivalent(graph_runs, repeats)
        except Exception:
            if not repeats:
                raise
            # The model ran with all its blocks, so it may need a side effect of a skipped one.
            is_equivalent = False
        if not is_equivalent:
            self.foldable = False
            return self.explain()
        if shortfalls and self.options.strict:
            fp8_did_not_run(shortfalls[0], strict=True)
        messages.log_sites(lambda: found.report, "model")
        return found

    def explain_prepared(self, prepare: Callable[[nn.Module], nn.Module]) -> Explanation:
        """Explain the model as `prepare` compiles it, running everything except Inductor."""
        graph_runs = GraphRuns(self._model)
        with (
            monkeypatches.without_inductor(),
            capture.add_listener(functools.partial(self._track_graph, graph_runs)),
        ):
            breaks = self._call(lambda: prepare(self._model))
        return self._explanation(graph_runs.entries, breaks)

    def _track_graph(
        self, graph_runs: GraphRuns, module: fx.GraphModule, decisions: Sequence[Decision]
    ) -> Callable[[Sequence[Any]], None]:
        graph = describe(module, decisions, self.options)
        if self.options.target:
            speedups = estimate.speedups(decisions, self.options, TARGETS[self.options.target])
            graph = [x._replace(gain=gain) for x, gain in zip(graph, speedups, strict=True)]
        return functools.partial(graph_runs.record_run, graph)

    def _explanation(self, entries: list[Entry], breaks: tuple[GraphBreak, ...]) -> Explanation:
        notes = [*self._notes, *([_GUESSED] if self._mode.guesses else [])]
        if unused := self._eager.unused_modules():
            listed = ", ".join(name for name, _, _ in tables.fold(dict.fromkeys(unused).items()))
            notes.append(
                f"not traced and not counted, as these inputs do not use them: {listed} "
                f"({sum(unused.values()):,} weights)"
            )
        notes += memory_notes(entries)
        sites = tuple(entry.site for entry in entries)
        report = Report(sites, breaks, self._eager.unreached(entries), tuple(notes))
        return Explanation(report, entries)

    def estimate(self, entries: Sequence[Entry]) -> estimate.Estimate:
        """Estimate a step on the `target` GPU, which must be set."""
        assert self.options.target
        gains = {weight: entry.gain for entry in entries if entry.gain for weight in entry.weights}
        matmuls = self._eager.matmuls
        priced = [(x, next(filter(None, map(gains.get, x.weights)), None)) for x in matmuls]
        is_training = any(x.gemms > 1 for x in matmuls)
        trained = [x for x in self._model.parameters() if x.requires_grad and is_training]
        gpu = TARGETS[self.options.target]
        return estimate.estimate_step(priced, self._eager.attention, trained, gpu)
