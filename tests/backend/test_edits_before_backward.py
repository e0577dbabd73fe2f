"""Inputs that change between forward and backward, where eager has saved a copy of them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.helpers import Lambda, error, fp8

pytestmark = pytest.mark.interpreted(but="cpu-fused AdamW-siblings")


def _siblings(s, x):
    return s.c(F.silu(s.a(x)) * s.b(x))


def _experts(s, x):
    ends = torch.tensor([8, 32], device=x.device, dtype=torch.int32)
    return F.grouped_mm(x.bfloat16(), s.stack.bfloat16().mT, offs=ends)


FORWARDS = {
    "siblings": _siblings,
    "padded bias": lambda s, x: F.linear(F.gelu(s.narrow(x)), s.c.weight[:, :50]),
    "experts": _experts,
    "checkpointed": lambda s, x: checkpoint(_siblings, s, x, use_reentrant=False),
}


def _model(forward, device):
    layers = {name: nn.Linear(64, 64) for name in "abc"}
    model = Lambda(forward, **layers, narrow=nn.Linear(64, 50), stack=torch.randn(2, 64, 64) / 8)
    return model.to(device)


def _adamw(model, x):
    for parameter in model.parameters():
        parameter.grad = parameter.detach().sign()
    torch.optim.AdamW(model.parameters(), lr=0.2, fused=True).step()
    model.zero_grad()


def _through_data(model, x):
    for tensor in (x, *model.parameters()):
        tensor.data.neg_()


def _counted(model, x):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.neg_()


EDITS = {"fused AdamW": _adamw, "data": _through_data, "no_grad": _counted}


def _gradients(model, call, edit, x, grad, autocast):
    x = x.clone().requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        y = call(x)
    edit(model, x)
    y.backward(grad.to(y.dtype))
    return [x.grad, *(p.grad for p in model.parameters() if p.grad is not None)]


def _assert_as_in_eager(model, edit, device, autocast=True, **options):
    plain, (x, grad) = copy.deepcopy(model), torch.randn(2, 32, 64, device=device)
    expected = _gradients(plain, plain, edit, x, grad, autocast)
    actual = _gradients(model, fp8(model, **options), edit, x, grad, autocast)
    errors = [error(*pair) for pair in zip(actual, expected, strict=True)]
    assert 0.01 < max(errors) < 0.12, errors


@pytest.mark.parametrize(
    ("edit", "forward"),
    [
        *((edit, "siblings") for edit in EDITS),
        *(("data", forward) for forward in FORWARDS if forward != "siblings"),
    ],
)
def test_under_autocast(device, edit, forward):
    _assert_as_in_eager(_model(FORWARDS[forward], device), EDITS[edit], device)


@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise"])
def test_other_recipes(device, recipe):
    _assert_as_in_eager(_model(_siblings, device), _through_data, device, recipe=recipe)


COMPUTED = {
    "masked weight": lambda s, x: F.linear(x, s.a.weight * (s.b.weight.detach() > 0)),
    "copied weight": lambda s, x: x @ s.a.weight.t().contiguous(),
    "scaled input": lambda s, x: F.linear(x * 2, s.a.weight + 0.01),
}


@pytest.mark.parametrize("forward", COMPUTED)
def test_computed_operands_without_autocast(device, forward):
    _assert_as_in_eager(_model(COMPUTED[forward], device), _through_data, device, autocast=False)


@pytest.mark.parametrize(("dtype", "copies"), [(torch.float32, 1), (torch.bfloat16, 0)])
def test_a_weights_copy_takes_one_byte_and_only_where_eager_has_one(dtype, copies):
    layers = {name: nn.Linear(256, 256, bias=False) for name in "abc"}
    model, saved = Lambda(_siblings, **layers).to(dtype), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with hooks, torch.autocast("cpu", torch.bfloat16):
        fp8(model)(torch.randn(4, 256, dtype=dtype, requires_grad=True))
    own = {x.data_ptr() for x in model.parameters()}
    size = sum(x.nbytes for x in saved if x.data_ptr() not in own)
    assert copies * 3 * 256**2 < size < (copies * 3 + 0.5) * 256**2
