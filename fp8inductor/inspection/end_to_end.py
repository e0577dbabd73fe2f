"""Compare a whole model, compiled by the real backend, with its eager run in its own precision."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compat.dispatch import tensors_in, tree_map_only
from ..model import names, roles
from ..reporting.capture import capture
from . import steps
from .explain import Example

Prepare = Callable[[nn.Module, Mapping[str, Any]], nn.Module]

_KL_CHUNK_ROWS = 256  # rows of logits that are upcast to float64 at a time


class CannotCompileError(Exception):
    """The model runs eagerly, but not compiled. There may be no C++ compiler, for example."""


class Change(NamedTuple):
    """A run's differences from the reference. A metric is None if the model has no such result."""

    output_error: float | None  # relative, in the 2-norm: of the logits, or else of all outputs
    loss_change: float | None
    kl: float | None  # KL(reference || actual), in nats per row of logits
    top1_changed: float | None  # the share of rows whose argmax differs
    gradient_cosine: float | None


class EndToEnd(NamedTuple):
    fp8: Change
    bf16: Change
    loss: float | None  # the reference's
    fp8_sites: int


class _Results(NamedTuple):
    outputs: list[Tensor]
    logits: Tensor | None
    loss: float | None
    gradients: list[Tensor | None]


def compare(
    example: Example, options: Mapping[str, Any], prepare: Prepare, progress: Callable[[str], None]
) -> EndToEnd:
    backward = steps.Backward()

    def compiled(settings: Mapping[str, Any]) -> Change:
        # Inductor would otherwise draw other dropout masks than eager.
        settings = {**settings, "fallback_random": True, "strict": False}
        try:
            model = prepare(steps.sharing_parameters(example), settings)
            results = _run(model, example, backward, steps.in_16_bits(model))
        except Exception as error:
            raise CannotCompileError(error) from error
        return _change(results, reference)

    progress("running the model in its own precision")
    with torch.compiler.set_stance("force_eager"):
        model = steps.sharing_parameters(example)
        reference = _run(model, example, backward, contextlib.nullcontext())
    progress("compiling and running it in bf16")
    bf16 = compiled({**options, **steps.ALL_EXCLUDED})
    progress("compiling and running it in FP8")
    with capture() as reports:
        fp8 = compiled(options)
    # The stacked expert weights of one MoE layer share their module's FQN.
    converted = {(x.name, x.weight_shape) for found in reports for x in found.sites if x.converted}
    return EndToEnd(fp8, bf16, reference.loss, len(converted))


def _run(model: nn.Module, example: Example, backward: steps.Backward, autocast: Any) -> _Results:
    leaves = steps.leaves(example)
    steps.zero_grads(leaves)
    # The model may mutate its inputs.
    args, kwargs = tree_map_only(Tensor, lambda x: x if x.requires_grad else x.clone(), example[1:])
    torch.manual_seed(0)
    with autocast:
        output = model(*args, **kwargs)
    loss, logits = steps.loss_of(output), _logits(model, output)
    outputs = [x for x in tensors_in(output) if x.is_floating_point()]
    outputs = [logits] if logits is not None else [x for x in outputs if x is not loss] or outputs
    kept = [x.detach().clone() for x in outputs]  # CUDA graphs reuse their memory
    value = None if loss is None else loss.sum().item()
    backward(output)
    gradients = [leaf.grad for leaf in leaves]
    steps.zero_grads(leaves)
    return _Results(kept, None if logits is None else kept[0], value, gradients)


def _logits(model: nn.Module, output: Any) -> Tensor | None:
    """Return the output named ``logits``, or else one as wide as a linear named like an LM head."""
    widths = {
        module.out_features
        for module, name in names.module_fqns(model).items()
        if isinstance(module, nn.Linear) and roles.is_head(roles.by_name(name))
    }
    found = [steps.named(output, "logits")]
    found += [x for x in tensors_in(output) if x.dim() and x.shape[-1] in widths]
    return next((x for x in found if x is not None and x.dim() and x.shape[-1] > 1), None)


def _change(actual: _Results, reference: _Results) -> Change:
    error = loss = kl = top1 = cosine = None
    pairs = list(zip(actual.outputs, reference.outputs, strict=True))
    if pairs and all(a.shape == b.shape for a, b in pairs):
        # A logit that is masked with -inf in both is no error.
        noise = [torch.where(a == b, 0, a.float() - b.float()) for a, b in pairs]
        signal = [b.nan_to_num(math.nan, 0, 0) for _, b in pairs]
        error = math.sqrt(_ratio(_dot(noise, noise), _dot(signal, signal)))
    if actual.loss is not None and reference.loss is not None:
        loss = actual.loss - reference.loss
    if actual.logits is not None and reference.logits is not None and error is not None:
        kl = _kl(actual.logits, reference.logits)
        top1 = (actual.logits.argmax(-1) != reference.logits.argmax(-1)).float().mean().item()
    ours, theirs = actual.gradients, reference.gradients
    if squared := _dot(theirs, theirs):
        cosine = _ratio(_dot(ours, theirs), math.sqrt(_dot(ours, ours) * squared))
    return Change(error, loss, kl, top1, cosine)


def _ratio(a: float, b: float) -> float:
    return a / b if b else a and math.inf


def _dot(left: Sequence[Tensor | None], right: Sequence[Tensor | None]) -> float:
    pairs = [(a, b) for a, b in zip(left, right, strict=True) if a is not None and b is not None]
    return sum((a.to_dense().double() * b.to_dense()).sum().item() for a, b in pairs)


def _kl(actual: Tensor, reference: Tensor) -> float:
    total = 0.0
    chunks = (x.reshape(-1, x.shape[-1]).split(_KL_CHUNK_ROWS) for x in (actual, reference))
    for ours, theirs in zip(*chunks, strict=True):
        q, p = ours.double().log_softmax(-1), theirs.double().log_softmax(-1)
        total += torch.where(p.isneginf(), 0, p.exp() * (p - q)).sum().item()
    return total / max(actual.shape[:-1].numel(), 1)
