"""Any mask is either refused or computed exactly, forward and backward."""

import random

import numpy as np
import pytest
import torch

from fp8inductor.kernels import attention
from fp8inductor.runtime.masks import op, spans
from tests import interpreter
from tests.graph.test_h100 import spills
from tests.helpers import error


def _mask(rng, length):
    """A batch with padding, documents and a window, as transformers would combine them."""
    at = torch.arange(length)
    distance = at[:, None] - at
    window = rng.choice([length, rng.randint(1, length)])
    near = (distance.abs() < window) & ((distance >= 0) | (rng.random() < 0.3))
    kind, rows = rng.choice(["left", "right", "packed", "both"]), []
    for _ in range(rng.randint(1, 4)):
        first, end = sorted(rng.randint(0, length) for _ in range(2))
        first, end = (0 if kind == "right" else first), (length if kind == "left" else end)
        document = (torch.rand(length) < 0.2).cumsum(0)
        own = document[:, None] == document if kind == "packed" else (first <= at) & (at < end)
        rows.append(near & own)
    return torch.stack(rows), kind, bool((near & (distance < 0)).any())


def _dense(mask, q, k, v, sinks, cap):
    q, k, v = (x.double().unflatten(0, mask.shape[:2]).transpose(1, 2) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * 0.3
    scores = (cap * (scores / cap).tanh() if cap else scores).masked_fill(
        ~mask[:, None], -torch.inf
    )
    extra = scores.new_full((1,), -1e4) if sinks is None else sinks.double()[:, None, None]
    weights = torch.cat([scores, extra.expand(*scores.shape[:-1], 1)], -1).softmax(-1)
    return (weights[..., :-1] @ v).transpose(1, 2).flatten(0, 1)


@pytest.mark.parametrize("cap", [None, 1.5])
def test_random_masks(device, cap):
    rng, planned = random.Random(0), 0
    dtype, limit, longest = (
        (torch.float32, 1e-5, 14) if device == "cpu" else (torch.half, 4e-3, 400)
    )
    for _ in range(150):
        length = rng.randint(1, longest)
        mask, kind, is_bidirectional = _mask(rng, length)
        found = spans.plan(spans.read(mask.to(device)), length)
        if found is None:
            assert (is_bidirectional and kind != "packed") or not mask.any()
            continue
        planned += 1
        shapes = [(mask.shape[0] * length, heads, 16) for heads in (4, 2, 2)]
        qkv = [torch.randn(x, device=device, dtype=dtype, requires_grad=True) for x in shapes]
        sinks = torch.randn(4, device=device, requires_grad=True) if rng.random() < 0.5 else None
        leaves, grad = [*qkv, *filter(torch.is_tensor, [sinks])], torch.randn_like(qkv[0])
        actual, _ = op.varlen_attention(*qkv, sinks, found[0].to(device), found[1], 0.3, cap)
        expected = _dense(mask.to(device), *qkv, sinks, cap)
        assert error(actual, expected) < limit
        grads = (torch.autograd.grad(x, leaves, grad.to(x)) for x in (actual, expected))
        assert error(*(torch.cat([y.flatten() for y in x]) for x in grads)) < limit
    assert planned > 120


def test_a_mask_of_another_kind_is_refused():
    causal = torch.ones(1, 12, 12, dtype=torch.bool).tril()
    with_gap, with_prefix, with_image = causal.clone(), causal.clone(), causal.clone()
    with_gap[0, 9, 4], with_prefix[0, :5, :5], with_image[0, 4:8, 4:8] = False, True, True
    biased = causal.float().log() - torch.eye(12)
    assert all(spans.read(x) is None for x in (with_gap, biased, causal.float()))
    assert all(spans.plan(spans.read(x), 12) is None for x in (with_prefix, with_image))


def test_a_large_mask_is_read_in_chunks(monkeypatch):
    mask, *_ = _mask(random.Random(3), 30)
    whole = spans.read(mask)
    monkeypatch.setattr(spans, "_CHUNK", 200)
    additive = torch.where(mask, 0, torch.finfo(torch.bfloat16).min).bfloat16()
    assert all(map(np.array_equal, spans.read(additive), whole))


def test_the_op_is_well_formed(device):
    mask = torch.ones(1, 9, 9, dtype=torch.bool).tril()
    offsets, launches = spans.plan(spans.read(mask), 9)
    shapes = (9, 4, 8), (9, 2, 8), (9, 2, 8), (4,)
    tensors = (torch.randn(x, device=device).bfloat16().requires_grad_() for x in shapes)
    torch.library.opcheck(op.varlen_attention, (*tensors, offsets.to(device), launches, 0.3, None))


def test_flash_attention_is_called_as_its_schema_says():
    mask = torch.ones(2, 9, 9, dtype=torch.bool).tril() & (torch.arange(9) < 6)
    offsets, launches = spans.plan(spans.read(mask), 9)
    q, k, v = (torch.empty(18, heads, 8, device="meta").half() for heads in (4, 2, 2))
    rest = offsets.to("meta"), launches, 0.3
    out, lse = attention.forward(attention.Flash, q, k, v, None, *rest)
    grads = attention.backward(attention.Flash, out, q, k, v, out, lse, *rest)
    assert [x.shape for x in (out, lse, *grads)] == [q.shape, (4, 18), q.shape, k.shape, v.shape]


class _WithoutWindows(attention.Reference):
    def forward(self, qkv, offsets, at, scale):
        return super().forward(qkv, offsets, at._replace(left=-1), scale)


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [(attention.Reference(), ""), (_WithoutWindows(), "differs"), (attention.Flash, "failed")],
)
def test_a_kernel_that_fails_or_is_wrong_is_noticed(monkeypatch, kernel, fault):
    monkeypatch.setattr(op, "Flash", kernel)
    found = op.kernel_fault.__wrapped__(torch.device("cpu"), torch.bfloat16, 4, 2, 16, False)
    assert fault in found and bool(found) == bool(fault)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 80, 128, 192, 256])
@pytest.mark.parametrize("has_cap", [False, True])
def test_this_gpus_kernel_is_accepted(width, has_cap):
    assert not op.kernel_fault(torch.device("cuda"), torch.bfloat16, 8, 2, width, has_cap)


@pytest.mark.slow
def test_the_capped_kernel_is_accepted_in_tritons_interpreter():
    with interpreter.launching():
        assert not op.kernel_fault.__wrapped__(torch.device("cpu"), torch.float32, 2, 1, 24, True)


@pytest.mark.slow
@pytest.mark.parametrize("width", [64, 128, 256])
def test_the_capped_kernel_fits_the_smallest_card(width):
    with interpreter.compiling() as compiled:
        op.kernel_fault.__wrapped__(torch.device("cpu"), torch.bfloat16, 8, 2, width, True)
    assert len({x.hash for x in compiled}) == 3
    assert all(x.metadata.shared <= 99 * 1024 and spills(x) <= 1 for x in compiled)
