"""Times the steps of one model under several sets of options, which share its parameters."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from . import measure, steps
from .end_to_end import Prepare
from .explain import Example

Row = dict[str, Any]
"""What `measure.in_turns` gives, with `first_step_s` and `converted`, or else only `error`."""

OUT_OF_MEMORY = "out of memory"


class _OutOfMemoryError(Exception):
    """Its argument is the contender's name."""


def run(
    example: Example,
    contenders: Mapping[str, Mapping[str, Any]],
    prepare: Prepare,
    rounds: int,
    progress: Callable[[str], None],
) -> dict[str, Row]:
    """Without gradients, a step is the forward pass alone."""
    trainer = _Trainer(example)
    rows: dict[str, Row] = {name: {"error": OUT_OF_MEMORY} for name in contenders}
    try:
        trainer.allocate_optimizer_state()
    except torch.OutOfMemoryError:
        return rows
    running: dict[str, measure.Step] = {}
    own_bytes, first = {}, {}
    for name, options in contenders.items():
        progress(f"compiling {name}")
        before = measure.allocated()
        with contextlib.suppress(_OutOfMemoryError):
            step = trainer.step_of(name, prepare(steps.sharing_parameters(example), options))
            seconds, sites = measure.first_step(step)
            first[name], running[name] = {"first_step_s": seconds, "converted": sites}, step
        trainer.clear()
        own_bytes[name] = measure.allocated() - before
    while running:
        try:
            found = measure.in_turns(running, rounds, own_bytes, progress=progress)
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
        self._optimizer = torch.optim.AdamW(trained, 1e-5, fused=True) if is_training else None

    def allocate_optimizer_state(self) -> None:
        if self._optimizer:
            measure.allocate_state(self._optimizer)

    def step_of(self, name: str, model: nn.Module) -> measure.Step:
        autocast = steps.in_16_bits(model)

        def forward() -> Any:
            """Only the loss is kept, so that the logits are freed as they are in training."""
            with autocast:
                output = model(*self._example.args, **self._example.kwargs)
            return output if (loss := steps.loss_of(output)) is None else loss

        def step() -> None:
            torch.compiler.cudagraph_mark_step_begin()
            with _blaming(name):
                self._backward(forward())
                if self._optimizer:
                    self._optimizer.step()
            self._drop_gradients()

        return step

    def _drop_gradients(self) -> None:
        for leaf in self._leaves:
            leaf.grad = None

    def clear(self) -> None:
        """Frees what a step that failed has left behind."""
        self._drop_gradients()
        gc.collect()
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # While it compiles, torch wraps the error in one of its own.
        if isinstance(getattr(error, "inner_exception", error), torch.OutOfMemoryError):
            raise _OutOfMemoryError(name) from None
        raise
