"""The softmax's work on one chunk of logits: a reduction, and the gradient that overwrites them.

Inductor compiles each into a kernel, for any number of rows. Both compute in fp32.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..compat import dynamo, inductor
from .settings import Settings

Columns = dict[str, Tensor]
"""Values with one element for each row, by name."""


class Softmax:
    """The logits may have more columns than `classes`. Those are padding."""

    def __init__(self, settings: Settings, classes: int, class_weight: Tensor | None) -> None:
        self._constants = settings._replace(formats=(), fast_accum=False, target=None), classes
        self._class_weight = None if class_weight is None else class_weight.float()

    def reduce(self, logits: Tensor, labels: Tensor) -> Columns:
        """Return each row's "loss", its extras, and what `to_gradient_` needs."""
        return self._run(_reduce, logits, {"labels": labels})

    def to_gradient_(self, logits: Tensor, labels: Tensor, found: Columns, given: Columns) -> None:
        """Overwrite the logits with their gradient, `given` those of the results in `found`."""
        gradients = {f"grad_{name}": x for name, x in given.items()}
        self._run(_to_gradient_, logits, {"labels": labels, **found, **gradients})

    def _run(self, function: Callable[..., Any], logits: Tensor, columns: Columns) -> Any:
        kind = repr((self._constants, self._class_weight is None, logits.device, logits.size(1)))
        # Dynamo would guard on the sizes of a view's base.
        logits, columns = logits.detach(), {name: x.detach() for name, x in columns.items()}
        for x in (logits, *columns.values()):
            dynamo.with_dynamic_size(x, 0)
        return _compile(function, kind)(*self._constants, logits, self._class_weight, columns)


@functools.cache
def _compile(function: Callable[..., Any], kind: str) -> Callable[..., Any]:
    return torch.compile(dynamo.with_own_code(function, kind), backend=_inductor, dynamic=False)


def _inductor(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    return inductor.run(module, inputs, {"triton.cudagraphs": False})


def _apply_steps(settings: Settings, logits: Tensor) -> tuple[Tensor, Any]:
    """Return the softmax's input, and its derivative by the logits."""
    z = logits.float()
    slope: Any = 1.0
    for name, number in settings.steps:
        z = z * number if name == "mul" else z.tanh()
        slope = slope * (number if name == "mul" else 1 - z * z)
    return z, slope


def _label_terms(
    settings: Settings, class_weight: Tensor | None, labels: Tensor
) -> tuple[Tensor, Tensor, Any]:
    """Return which labels count, indices that are safe to read, and the weights of their terms."""
    counts = labels != settings.ignore_index
    index = torch.where(counts, labels, 0)
    weight = 1.0 if class_weight is None else class_weight[index]
    return counts, index, weight * (1 - settings.label_smoothing)


def _reduce(
    settings: Settings, classes: int, logits: Tensor, class_weight: Tensor | None, rows: Columns
) -> Columns:
    counts, index, label_weight = _label_terms(settings, class_weight, rows["labels"])
    z, _ = _apply_steps(settings, logits[:, :classes])  # (rows, classes)
    top = z.amax(1, keepdim=True)
    log_sum = (z - top).exp().sum(1, keepdim=True).log()
    picked, _ = _apply_steps(settings, logits.gather(1, index[:, None]))
    loss = (top - picked + log_sum)[:, 0] * label_weight
    if settings.label_smoothing:
        surprise = top - z + log_sum
        surprise = surprise if class_weight is None else surprise * class_weight
        loss = loss + surprise.sum(1) * (settings.label_smoothing / classes)
    found = {"loss": torch.where(counts, loss, 0), "top": top[:, 0], "log_sum": log_sum[:, 0]}
    if "logsumexp" in settings.extras:
        found["logsumexp"] = (top + log_sum)[:, 0]
    if "entropy" in settings.extras:
        found["entropy"] = _entropy_terms(z - top - log_sum).sum(1)
    if "argmax" in settings.extras:
        found["argmax"] = z.argmax(1)
    return found


def _entropy_terms(log_probs: Tensor) -> Tensor:
    return torch.where(log_probs == -torch.inf, 0, -log_probs.exp() * log_probs)


def _to_gradient_(
    settings: Settings, classes: int, logits: Tensor, class_weight: Tensor | None, rows: Columns
) -> None:
    rows = {name: x[:, None] for name, x in rows.items()}
    counts, index, label_weight = _label_terms(settings, class_weight, rows["labels"])
    z, slope = _apply_steps(settings, logits)
    log_probs = z - rows["top"] - rows["log_sum"]
    probs, column = log_probs.exp(), torch.arange(logits.size(1), device=logits.device)
    grad_loss = torch.where(counts, rows["grad_loss"], 0)
    gradient = torch.where(column == index, probs - 1, probs) * (grad_loss * label_weight)
    if settings.label_smoothing:
        if class_weight is None:
            smoothed = probs * classes - 1
        else:
            smoothed = probs * class_weight.sum() - class_weight[column.clamp(max=classes - 1)]
        gradient = gradient + smoothed * (grad_loss * (settings.label_smoothing / classes))
    if "grad_logsumexp" in rows:
        gradient = gradient + probs * rows["grad_logsumexp"]
    if "grad_entropy" in rows:
        centered = _entropy_terms(log_probs) - probs * rows["entropy"]
        gradient = gradient + centered * rows["grad_entropy"]
    logits.copy_(torch.where(column < classes, gradient * slope, 0))
