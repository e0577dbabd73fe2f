"""Grad-weight GEMMs that write fp32, or add to ``.grad``, and all who must not notice."""

import pytest
import torch
import torch.nn.functional as F

from fp8inductor.compat import autograd
from fp8inductor.planning import cost
from tests.helpers import Lambda, error, fp8

pytestmark = pytest.mark.interpreted(but="cpu-float32-linear")


@pytest.fixture
def added(monkeypatch, uncached):
    """Fills with the gradients to which a GEMM has added."""
    totals, new = [], autograd.Zeros.__new__
    monkeypatch.setattr(cost, "should_fuse_accumulation", lambda *_: True)
    monkeypatch.setattr(
        autograd.Zeros, "__new__", lambda cls, like: totals.append(like) or new(cls, like)
    )
    return totals


def _linear(s, x):
    return F.linear(x, s.weight)


def _experts(s, x):
    ends = torch.arange(len(s.weight), device=x.device, dtype=torch.int32) * 24
    return F.grouped_mm(x.bfloat16(), s.weight.bfloat16().mT, offs=ends)


LAYERS = {"linear": (_linear, (96, 64)), "experts": (_experts, (3, 96, 64))}


def _job(device="cpu", dtype=torch.bfloat16, kind="linear"):
    """A weight, a function that gives its loss, and the gradient of one pass."""
    forward, shape = LAYERS[kind]
    layer = Lambda(forward, weight=torch.randn(shape)).to(device, dtype)
    compiled = fp8(layer)
    x = torch.randn(48, 64, device=device, dtype=dtype, requires_grad=True)
    grad = torch.randn(48, 96, device=device)

    def loss():
        with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.float32):
            return (compiled(x) * grad).sum()

    loss().backward()
    return layer.weight, loss, layer.weight.grad.clone()


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_later_micro_batches_add_to_the_same_grad(device, dtype, kind, added):
    weight, loss, one = _job(device, getattr(torch, dtype), kind)
    total, seen = weight.grad, []
    weight.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.clone()))
    for _ in range(2):
        loss().backward()
    assert len(added) == 2 and weight.grad is total and type(total) is torch.Tensor
    assert error(seen[0], 2 * one) < 0.004 and error(seen[1], 3 * one) < 0.006
    assert torch.equal(one, one.bfloat16().to(one.dtype)) == (dtype == "bfloat16")


@pytest.mark.parametrize("kind", LAYERS)
def test_hooks_on_the_gradient_see_that_of_their_own_pass(kind, added):
    weight, loss, one = _job(kind=kind)
    seen = []
    with weight.register_hook(seen.append):
        loss().backward()
    node = torch.autograd.graph.get_gradient_edge(weight).node
    with node.register_prehook(lambda grads: seen.append(grads[0])):
        loss().backward()
    assert not added and [torch.equal(x, one) for x in seen] == [True, True]
    assert error(weight.grad, 3 * one) < 0.006


@pytest.mark.parametrize("kind", LAYERS)
def test_a_hook_after_the_accumulator_sees_the_gradient(kind, added):
    weight, loss, one = _job(kind=kind)
    node, seen = torch.autograd.graph.get_gradient_edge(weight).node, []
    with node.register_hook(lambda _, grads: seen.append(grads[0])):
        loss().backward()
    assert not added and torch.equal(seen[0], one)
    loss().backward()
    assert len(added) == 1 and error(weight.grad, 3 * one) < 0.006


@pytest.mark.parametrize("kind", LAYERS)
def test_a_hook_on_the_graphs_node_can_replace_the_gradient(kind, added):
    weight, loss, one = _job(kind=kind)
    node = (total := loss()).grad_fn
    while "CompiledFunction" not in node.name():
        node = node.next_functions[0][0]
    node.register_hook(lambda grads, _: tuple(x if x is None else 4 * x for x in grads))
    total.backward()
    assert error(weight.grad, 5 * one) < 0.006


def test_anomaly_mode_sees_a_gradient_that_is_not_finite(added):
    layer = Lambda(_linear, weight=torch.randn(96, 64))
    compiled, x = fp8(layer), torch.randn(48, 64)
    compiled(x).sum().backward()
    with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match="returned nan"):
        compiled(x * torch.nan).sum().backward()


def test_a_hook_that_cannot_be_detected_gets_an_error_and_no_zeros(added, monkeypatch):
    weight, loss, _ = _job()
    monkeypatch.setattr(autograd, "_has_hooks", lambda _: False)  # as if it were written in C++
    node = torch.autograd.graph.get_gradient_edge(weight).node
    node.register_hook(lambda _, grads: print(grads[0].norm()))
    with pytest.raises(RuntimeError, match=r"already added to \.grad"):
        loss().backward()


def test_each_gradient_goes_to_its_own_weight(added):
    """Among frozen and unused inputs, sizes, and a weight that is no leaf."""

    def forward(s, n, x, computed):
        x = F.linear(F.linear(F.linear(x, s.frozen), s.a) * n, computed)
        return F.linear(F.linear(x, s.b).tanh(), s.c) + s.unused.detach().sum()

    weights = {name: torch.randn(64, 64) / 8 for name in ("frozen", "a", "b", "unused", "c", "d")}
    layer, x = Lambda(forward, **weights), torch.randn(48, 64)
    layer.frozen.requires_grad_(False)
    compiled, totals = fp8(layer, dynamic=True), []
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            compiled(3, x, layer.d * 2).sum().backward()
        totals.append([getattr(layer, name).grad.clone() for name in "abcd"])
    assert len(added) == 3
    assert all(error(second, 2 * first) < 0.004 for first, second in zip(*totals, strict=True))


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
