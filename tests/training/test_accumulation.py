"""Grad-weight GEMMs that write fp32, or add to ``.grad``, and all who must not notice."""

import pytest
import torch
from torch import nn

from fp8inductor.compat import autograd
from fp8inductor.planning import cost
from tests.helpers import Lambda, error, fp8

pytestmark = pytest.mark.interpreted(but="cpu-float32")


@pytest.fixture
def added(monkeypatch, uncached):
    """Fills with the gradients to which a GEMM has added."""
    totals, new = [], autograd.Zeros.__new__
    monkeypatch.setattr(cost, "accumulating_pays", lambda *_: True)
    monkeypatch.setattr(
        autograd.Zeros, "__new__", lambda cls, like: totals.append(like) or new(cls, like)
    )
    return totals


def _job(device="cpu", dtype=torch.bfloat16):
    """A layer, a function that gives its loss, and the gradient of one pass."""
    layer = nn.Linear(64, 96, bias=False).to(device, dtype)
    compiled = fp8(Lambda(lambda m, x: m.layer(x), layer=layer))
    x = torch.randn(48, 64, device=device, dtype=dtype, requires_grad=True)
    grad = torch.randn(48, 96, device=device)

    def loss():
        with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.float32):
            return (compiled(x) * grad).sum()

    loss().backward()
    return layer.weight, loss, layer.weight.grad.clone()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_later_micro_batches_add_to_the_same_grad(device, dtype, added):
    weight, loss, one = _job(device, getattr(torch, dtype))
    total, seen = weight.grad, []
    weight.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.clone()))
    for _ in range(2):
        loss().backward()
    assert len(added) == 2 and weight.grad is total and type(total) is torch.Tensor
    assert error(seen[0], 2 * one) < 0.004 and error(seen[1], 3 * one) < 0.006
    assert torch.equal(one, one.bfloat16().to(one.dtype)) == (dtype == "bfloat16")


def test_hooks_on_the_gradient_see_that_of_their_own_pass(added):
    weight, loss, one = _job()
    seen = []
    with weight.register_hook(seen.append):
        loss().backward()
    node = torch.autograd.graph.get_gradient_edge(weight).node
    with node.register_prehook(lambda grads: seen.append(grads[0])):
        loss().backward()
    assert not added and [torch.equal(x, one) for x in seen] == [True, True]
    assert error(weight.grad, 3 * one) < 0.006


def test_a_pass_that_does_not_accumulate_leaves_grad_alone(added):
    weight, loss, one = _job()
    assert torch.equal(torch.autograd.grad(loss(), weight)[0], one)
    other = torch.ones((), requires_grad=True)
    (loss() * other).backward(inputs=[other])
    assert not added and torch.equal(weight.grad, one)


def test_a_weight_with_other_uses_gets_all_their_gradients(added):
    weight, loss, one = _job()
    (loss() + weight.float().sum() + loss()).backward()
    assert len(added) == 2 and type(weight.grad) is torch.Tensor
    assert error(weight.grad, 3 * one + 1) < 0.006
