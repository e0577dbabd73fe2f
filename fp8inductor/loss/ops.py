"""The fused ops that stand for a head and its loss in a graph. `head.py` lists their operands.

`summed_loss` computes the gradients during the forward pass, so it takes three GEMMs and its
backward only scales them. `token_losses` cannot, because each token may get a gradient of its own.
Its backward computes the logits again, which is a fourth GEMM.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import head
from .settings import Settings
from .softmax import result_dtype


def _fake_gradients(operands: Sequence[Tensor], text: str, needs: Sequence[bool]) -> list[Tensor]:
    settings = Settings.decode(text)
    needed = (x for x, is_needed in zip(operands, needs, strict=True) if is_needed)
    return [x.new_empty(x.shape, dtype=head.gradient_dtype(settings, x)) for x in needed]


def _by_operand(gradients: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(gradients)
    return [next(remaining) if is_needed else None for is_needed in needs]


@torch.library.custom_op("fp8inductor::summed_loss", mutates_args=())
def summed_loss(
    operands: list[Tensor],
    labels: Tensor,
    class_weight: Tensor | None,
    settings: str,
    needs_grad: list[bool],
) -> list[Tensor]:
    """Return the sum of the tokens' losses, and then the gradients that are needed."""
    decoded = Settings.decode(settings)
    given = {"loss": labels.new_full(labels.shape, decoded.gain, dtype=torch.float32)}
    results, gradients = head.run(decoded, operands, labels, class_weight, given, needs_grad)
    return [results["loss"].sum(), *gradients]


@summed_loss.register_fake
def _(operands: list[Tensor], labels: Tensor, _: Any, *rest: Any) -> list[Tensor]:
    return [labels.new_empty((), dtype=torch.float32), *_fake_gradients(operands, *rest)]


def _save_gradients(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    _, labels, _, settings, ctx.needs_grad = inputs
    ctx.settings = Settings.decode(settings)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward((labels != ctx.settings.ignore_index).any(), *output[1:])


def _scale_gradients(ctx: Any, given: list[Any]) -> tuple[Any, ...]:
    if given[0] is None:
        return [None] * len(ctx.needs_grad), None, None, None, None
    has_labels, *gradients = ctx.saved_tensors
    # A mean over no labels has an infinite gradient, which in eager reaches no token.
    scale = torch.where(has_labels, given[0] / ctx.settings.gain, 0)
    scaled = [x.float() * scale for x in gradients]
    return _by_operand(scaled, ctx.needs_grad), None, None, None, None


summed_loss.register_autograd(_scale_gradients, setup_context=_save_gradients)


@torch.library.custom_op("fp8inductor::token_losses", mutates_args=())
def token_losses(
    operands: list[Tensor], labels: Tensor, class_weight: Tensor | None, settings: str
) -> list[Tensor]:
    """Return each token's loss, and then its `Settings.extras`."""
    needs = [False] * len(operands)
    results, _ = head.run(Settings.decode(settings), operands, labels, class_weight, {}, needs)
    return list(results.values())


@token_losses.register_fake
def _(operands: list[Tensor], labels: Tensor, _: Any, settings: str) -> list[Tensor]:
    names = ("loss", *Settings.decode(settings).extras)
    return [labels.new_empty(labels.shape, dtype=result_dtype(x)) for x in names]


@torch.library.custom_op("fp8inductor::token_losses_backward", mutates_args=())
def _token_losses_backward(
    operands: list[Tensor],
    labels: Tensor,
    class_weight: Tensor | None,
    given: list[Tensor],
    settings: str,
    needs_grad: list[bool],
) -> list[Tensor]:
    decoded = Settings.decode(settings)
    names = [x for x in ("loss", *decoded.extras) if x != "argmax"]
    by_name = dict(zip(names, given, strict=True))
    return head.run(decoded, operands, labels, class_weight, by_name, needs_grad)[1]


@_token_losses_backward.register_fake
def _(operands: list[Tensor], *rest: Any) -> list[Tensor]:
    return _fake_gradients(operands, *rest[-2:])


def _save_operands(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    operands, labels, class_weight, ctx.settings = inputs
    ctx.needs_grad = [x.requires_grad for x in operands]
    ctx.is_differentiable = [x.is_floating_point() for x in output]
    ctx.save_for_backward(labels, class_weight, *operands)


def _recompute_gradients(ctx: Any, given: list[Tensor]) -> tuple[Any, ...]:
    labels, class_weight, *operands = ctx.saved_tensors
    given = [x for x, has_one in zip(given, ctx.is_differentiable, strict=True) if has_one]
    inputs = (operands, labels, class_weight, given, ctx.settings, ctx.needs_grad)
    return _by_operand(_token_losses_backward(*inputs), ctx.needs_grad), None, None, None


token_losses.register_autograd(_recompute_gradients, setup_context=_save_operands)
