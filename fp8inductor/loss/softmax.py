"""The softmax's work on one chunk of logits: a reduction, and the gradient that overwrites them.

A GPU runs `kernels/cross_entropy.py`, and a CPU its reference. Both compute in fp32. The logits
may have more columns than `classes`, which are padding.
"""

from typing import Any

import torch
from torch import Tensor

from .settings import Settings

Columns = dict[str, Tensor]
"""Values with one element for each row, by name."""

_REFERENCE_ELEMENTS = 2**17
"""How many logits the reference takes at a time, which bounds its fp32 temporaries."""


def result_dtype(name: str) -> torch.dtype:
    return torch.int64 if name == "argmax" else torch.float32


def kernel_(
    settings: Settings,
    classes: int,
    logits: Tensor,
    labels: Tensor,
    class_weight: Tensor | None,
    given: Columns,
) -> Columns:
    """Return each row's "loss" and extras. `given` their gradients, the logits become theirs."""
    from ..kernels import cross_entropy

    names = ("loss", *settings.extras)
    found = {x: labels.new_empty(len(labels), dtype=result_dtype(x)) for x in names}
    cross_entropy.run_(
        *(logits, labels, class_weight, found, given),
        classes=classes,
        scale=settings.scale,
        cap=settings.cap,
        ignore_index=settings.ignore_index,
        smoothing=settings.label_smoothing,
    )
    return found


def reference_(
    settings: Settings,
    classes: int,
    logits: Tensor,
    labels: Tensor,
    class_weight: Tensor | None,
    given: Columns,
) -> Columns:
    parts, step = [], max(_REFERENCE_ELEMENTS // classes, 1)
    for rows in (slice(x, x + step) for x in range(0, len(logits), step)):
        arguments = settings, classes, logits[rows], class_weight
        parts.append(_reduce(*arguments, labels[rows]))
        if given:
            gradients = {f"grad_{name}": x[rows] for name, x in given.items()}
            _to_gradient_(*arguments, {"labels": labels[rows], **parts[-1], **gradients})
    return {name: torch.cat([x[name] for x in parts]) for name in ("loss", *settings.extras)}


def _apply_steps(settings: Settings, logits: Tensor) -> tuple[Tensor, Any]:
    """Return the softmax's input, and its derivative by the logits."""
    z = logits.float() * settings.scale
    if settings.cap is None:
        return z, settings.scale
    z = z.tanh()
    return z * settings.cap, settings.scale * settings.cap * (1 - z * z)


def _label_terms(
    settings: Settings, class_weight: Tensor | None, labels: Tensor
) -> tuple[Tensor, Tensor, Any]:
    """Return which labels count, indices that are safe to read, and the weights of their terms."""
    counts = labels != settings.ignore_index
    index = torch.where(counts, labels, 0)
    weight = 1.0 if class_weight is None else class_weight[index]
    return counts, index, weight * (1 - settings.label_smoothing)


def _reduce(
    settings: Settings, classes: int, logits: Tensor, class_weight: Tensor | None, labels: Tensor
) -> Columns:
    counts, index, label_weight = _label_terms(settings, class_weight, labels)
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
