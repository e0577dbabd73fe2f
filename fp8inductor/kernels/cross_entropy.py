"""A Triton kernel that finds each row's cross-entropy, and overwrites its logits with their
gradient. `loss/softmax.py` has its reference.

A block takes one row, so its later passes find much of that row in the L2 cache.
"""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

_MAX_BLOCK, _PER_WARP = 8192, 1024


@triton.jit
def _softmax_input(x, scale, cap, CAPPED: tl.constexpr):  # type: ignore[no-untyped-def]
    """Also return its derivative by the logits."""
    z = x.to(tl.float32) * scale
    slope = scale
    if CAPPED:
        squashed = libdevice.tanh(z)
        z = squashed * cap
        slope = scale * cap * (1 - squashed * squashed)
    return z, slope


@triton.jit
def _entropy_terms(log_probs):  # type: ignore[no-untyped-def]
    return tl.where(log_probs == -float("inf"), 0.0, -tl.exp(log_probs) * log_probs)


@triton.jit
def cross_entropy_rows(  # type: ignore[no-untyped-def]
    logits,
    labels,
    class_weight,
    weight_sum,
    loss,
    logsumexp,
    entropy,
    argmax,
    grad_loss,
    grad_logsumexp,
    grad_entropy,
    scale,
    cap,
    ignore_index,
    WIDTH: tl.constexpr,
    CLASSES: tl.constexpr,
    CAPPED: tl.constexpr,
    SMOOTHING: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    lanes = tl.arange(0, BLOCK)
    label = tl.load(labels + row)
    counts = label != ignore_index
    label = tl.minimum(tl.maximum(label, 0), CLASSES - 1).to(tl.int32)
    label_weight = 1.0 - SMOOTHING
    if class_weight is not None:
        label_weight = tl.load(class_weight + label) * (1.0 - SMOOTHING)

    top = -float("inf")
    total = 0.0
    best = 0
    for start in range(0, CLASSES, BLOCK):
        at = start + lanes
        x = tl.load(logits + at, at < WIDTH, 0.0)
        z = tl.where(at < CLASSES, _softmax_input(x, scale, cap, CAPPED)[0], -float("inf"))
        highest = tl.max(z)
        if argmax is not None:
            best = tl.where(highest > top, tl.min(tl.where(z == highest, at, CLASSES)), best)
        highest = tl.maximum(top, highest)
        shift = tl.where(highest == -float("inf"), 0.0, highest)
        total = total * tl.exp(top - shift) + tl.sum(tl.exp(z - shift))
        top = highest
    log_sum = tl.log(total)
    picked = _softmax_input(tl.load(logits + label), scale, cap, CAPPED)[0]
    result = (top - picked + log_sum) * label_weight

    spread = 0.0
    if SMOOTHING > 0 or entropy is not None:
        surprise = 0.0
        for start in range(0, CLASSES, BLOCK):
            at = start + lanes
            x = tl.load(logits + at, at < WIDTH, 0.0)
            log_probs = _softmax_input(x, scale, cap, CAPPED)[0] - top - log_sum
            spread += tl.sum(tl.where(at < CLASSES, _entropy_terms(log_probs), 0.0))
            if class_weight is not None:
                log_probs *= tl.load(class_weight + at, at < CLASSES, 0.0)
            surprise -= tl.sum(tl.where(at < CLASSES, log_probs, 0.0))
        if SMOOTHING > 0:
            result += surprise * (SMOOTHING / CLASSES)
    tl.store(loss + row, tl.where(counts, result, 0.0))
    if logsumexp is not None:
        tl.store(logsumexp + row, top + log_sum)
    if entropy is not None:
        tl.store(entropy + row, spread)
    if argmax is not None:
        tl.store(argmax + row, best)

    if grad_loss is not None:
        given = tl.where(counts, tl.load(grad_loss + row), 0.0)
        tl.debug_barrier()  # every thread has read the label's logit
        for done in range(0, WIDTH, BLOCK):
            at = (WIDTH - 1) // BLOCK * BLOCK - done + lanes  # the end was read last
            x = tl.load(logits + at, at < WIDTH, 0.0)
            z, slope = _softmax_input(x, scale, cap, CAPPED)
            log_probs = z - top - log_sum
            probs = tl.exp(log_probs)
            gradient = tl.where(at == label, probs - 1, probs) * (given * label_weight)
            if SMOOTHING > 0:
                if class_weight is None:
                    smoothed = probs * CLASSES - 1
                else:
                    own = tl.load(class_weight + at, at < CLASSES, 0.0)
                    smoothed = probs * tl.load(weight_sum) - own
                gradient += smoothed * (given * (SMOOTHING / CLASSES))
            if grad_logsumexp is not None:
                gradient += probs * tl.load(grad_logsumexp + row)
            if grad_entropy is not None:
                centered = _entropy_terms(log_probs) - probs * spread
                gradient += centered * tl.load(grad_entropy + row)
            tl.store(logits + at, tl.where(at < CLASSES, gradient * slope, 0.0), at < WIDTH)


def run_(
    logits: Tensor,
    labels: Tensor,
    class_weight: Tensor | None,
    found: Mapping[str, Tensor],
    given: Mapping[str, Tensor],
    *,
    classes: int,
    scale: float,
    cap: float | None,
    ignore_index: int,
    smoothing: float,
) -> None:
    """Fill `found`. The logits are overwritten only if gradients of its results are `given`."""
    rows, width = logits.shape
    block = min(max(triton.next_power_of_2(width), _PER_WARP), _MAX_BLOCK)
    weight_sum = class_weight.sum() if class_weight is not None and smoothing else None
    with torch.cuda.device(logits.get_device()):
        cross_entropy_rows[(rows,)](
            *(logits, labels, class_weight, weight_sum),
            *map(found.get, ("loss", "logsumexp", "entropy", "argmax")),
            *map(given.get, ("loss", "logsumexp", "entropy")),
            *(float(scale), float(cap or 0), ignore_index),
            *(width, classes, cap is not None, float(smoothing), block),
            num_warps=block // _PER_WARP,
        )
