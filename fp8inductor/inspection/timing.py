"""Time the steps of one model under several sets of options, which share its parameters."""

import contextlib
import gc
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..reporting.capture import capture
from . import measure, steps
from .end_to_end import Prepare
from .explain import Example
from .masks import SKIPPED

Row = dict[str, Any]
"""`benchmark_interleaved`'s result with `first_step_s`, `converted` and `notes`; or `error`."""

MASKS_ALONE = "bf16+fast_attention"
"""A run that is left out unless an earlier one has skipped something."""


class _OutOfMemoryError(Exception):
    """A run ran out of memory. The argument is the run's name."""


def run(
    example: Example,
    runs: Mapping[str, Mapping[str, Any]],
    prepare: Prepare,
    rounds: int,
    progress: measure.Progress,
) -> dict[str, Row]:
    """Return a row for each run. With grad disabled, a step is the forward pass alone."""
    trainer = _Trainer(example)
    rows: dict[str, Row] = {name: {"error": "out of memory"} for name in runs}
    try:
        if trainer.optimizer:
            measure.allocate_state(trainer.optimizer)
    except torch.OutOfMemoryError:
        return rows
    running: dict[str, measure.Step] = {}
    first: dict[str, Row] = {}
    own_bytes, unused = {}, {}
    for name, options in runs.items():
        said = [note for row in first.values() for note in row["notes"]]
        if name == MASKS_ALONE and not any(x.startswith(SKIPPED) for x in said):
            del rows[name]
            continue
        progress(f"compiling {name}")
        before = measure.allocated()
        with contextlib.suppress(_OutOfMemoryError):
            model = prepare(steps.sharing_parameters(example), options)
            step, unused[name] = (
                trainer.make_step(name, model),
                steps.unused_bytes(example.model, model),
            )
            with capture() as reports:
                seconds, sites = measure.first_step(step)
            notes = [note for report in reports for note in report.notes]
            first[name] = {"first_step_s": seconds, "converted": sites, "notes": notes}
            running[name] = step
        trainer.clear()
        own_bytes[name] = measure.allocated() - before
    while running:
        try:
            found = measure.benchmark_interleaved(running, rounds, own_bytes, unused, progress)
        except _OutOfMemoryError as error:
            del running[error.args[0]]
        else:
            return rows | {name: first[name] | found[name] for name in found}
        trainer.clear()
    return rows


class _Trainer:
    def __init__(self, example: Example) -> None:
        self._example, self._backward = example, steps.Backward()
        self._leaves = steps.leaves(example)
        trained = [x for x in example.model.parameters() if x.requires_grad]
        is_training = trained and torch.is_grad_enabled()
        self.optimizer = torch.optim.AdamW(trained, 1e-5, fused=True) if is_training else None

    def make_step(self, name: str, model: nn.Module) -> measure.Step:
        autocast = steps.in_16_bits(model)

        def forward() -> Any:
            """Return only the loss, so that the logits are freed as they are in training."""
            with autocast:
                output = model(*self._example.args, **self._example.kwargs)
            return output if (loss := steps.loss_of(output)) is None else loss

        def step() -> None:
            torch.compiler.cudagraph_mark_step_begin()
            try:
                self._backward(forward())
                if self.optimizer:
                    self.optimizer.step()
            except Exception as error:
                # During compilation, torch wraps the error in one of its own.
                if isinstance(getattr(error, "inner_exception", error), torch.OutOfMemoryError):
                    raise _OutOfMemoryError(name) from None
                raise
            steps.zero_grads(self._leaves)

        return step

    def clear(self) -> None:
        """Free what a failed step has left behind."""
        steps.zero_grads(self._leaves)
        gc.collect()
        torch.cuda.empty_cache()
