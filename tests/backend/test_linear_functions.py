"""An ``autograd.Function`` runs in FP8 only if its forward and backward are a plain linear's."""

import collections
import copy
import importlib.util
import os
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8inductor
from tests.helpers import Lambda, assert_close, error, fp8, our_warnings
from tests.models import in_fp8

pytestmark = pytest.mark.interpreted


def rows(x):
    return x.reshape(-1, x.shape[-1])


def add_in_place(x, w, b):
    y = x.matmul(w.t())
    if b is not None:
        y += b
    return y


def gradients(x, w, g):
    return g.matmul(w), rows(g).t().matmul(rows(x)), g.sum(list(range(g.dim() - 1)))


def function(forward=add_in_place, backward=gradients):
    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(x, w, b):
            return forward(x, w, b)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs[:2])
            ctx.autocast = torch.is_autocast_enabled("cpu")

        @staticmethod
        def backward(ctx, grad):
            with torch.autocast("cpu", enabled=ctx.autocast):
                grad_x, grad_w, grad_b = backward(*ctx.saved_tensors, grad)
            return grad_x, grad_w, grad_b if ctx.needs_input_grad[2] else None

    return lambda x, w, b=None: Linear.apply(x, w, b)


def layer(linear, bias=True):
    def forward(s, x):
        return linear(x, s.proj.weight, s.proj.bias)

    return Lambda(forward, proj=nn.Linear(64, 64, bias=bias))


def assert_all_gemms_in_fp8(model, compiled, x):
    found = assert_close(model, x, compiled=compiled)
    assert min(found["input"], found["proj.weight"]) > 0.01, found


PLAIN = {
    "in-place bias": (add_in_place, gradients),
    "addmm": (
        lambda x, w, b: torch.addmm(b, rows(x), w.t()).view(*x.shape[:-1], -1),
        lambda x, w, g: (g @ w, (rows(x).mT @ rows(g)).t().to(w.dtype), rows(g).sum(dim=0)),
    ),
    "in by out": (
        lambda x, w, b: x @ w + b,
        lambda x, w, g: (F.linear(g, w), rows(x).transpose(0, 1).mm(rows(g)), g.sum((0, 1))),
    ),
}


@pytest.mark.parametrize("form", PLAIN)
def test_a_plain_linear_runs_in_fp8(form):
    model = layer(function(*PLAIN[form]))
    assert_all_gemms_in_fp8(model, fp8(model, strict=True), torch.randn(2, 24, 64))


def test_under_a_checkpoint_autocast_and_dynamic_shapes():
    linear = function()
    model = layer(lambda *inputs: checkpoint(linear, *inputs, use_reentrant=False), bias=False)
    with torch.autocast("cpu"):
        compiled = fp8(model, dynamic=True, strict=True)
        assert_all_gemms_in_fp8(model, compiled, torch.randn(3, 24, 64))


def changed(at, change):
    def backward(x, w, g):
        return tuple(change(y, x, w, g) if i == at else y for i, y in enumerate(gradients(x, w, g)))

    return add_in_place, backward


OTHER = {
    "reversed gradient": changed(0, lambda y, *_: -y),
    "untransposed weight": changed(0, lambda y, x, w, g: g @ w.t()),
    "straight through": changed(0, lambda y, x, w, g: g),
    "transposed gradient": changed(1, lambda y, *_: y.t()),
    "scrambled rows": changed(1, lambda y, x, w, g: g.reshape(64, -1) @ rows(x)),
    "no weight gradient": changed(1, lambda *_: None),
    "sum of columns": changed(2, lambda y, x, w, g: rows(g).sum(1)),
    "scaled forward": (lambda x, w, b: torch.addmm(b, rows(x), w.t(), alpha=2), gradients),
}


@pytest.mark.parametrize("form", OTHER)
def test_any_other_function_is_kept_and_reported(no_inductor, form):
    model = layer(function(*OTHER[form]))
    twin, x, grad = copy.deepcopy(model), torch.randn(64, 64), torch.randn(64, 64)
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    twin(inputs[0]).backward(grad)
    with our_warnings() as said:
        fp8(model)(inputs[1]).backward(grad)
    (message,) = said
    assert "proj will not run in FP8: matmuls inside an autograd.Function" in message
    expected, actual = (
        [y.grad for y in (x, *m.parameters())] for x, m in zip(inputs, (twin, model), strict=True)
    )
    torch.testing.assert_close(actual, expected)


class _Parameters(collections.OrderedDict):
    """Dynamo addresses the items of such a dict by their position."""

    def __getitem__(self, key):
        return super().__getitem__(key)


def zero3_like(monkeypatch):
    """ZeRO-3 patches ``F.linear``, swaps `_parameters`, and breaks the graph around each module."""
    monkeypatch.setattr(F, "linear", function())
    layers = {name: nn.Linear(64, 64) for name in ("up", "down", "skipped", "lm_head")}
    model = nn.Sequential(collections.OrderedDict(layers))
    for module in layers.values():
        module._parameters = _Parameters(module._parameters)
        module.register_forward_pre_hook(torch.compiler.disable(lambda *_: None))
    return Lambda(lambda s, x: s.net(x), net=model)


@pytest.mark.parametrize(
    "route", [fp8, lambda model, **options: fp8inductor.prepare(model, options)]
)
def test_linears_as_zero3_leaves_them(monkeypatch, no_inductor, route):
    model = route(zero3_like(monkeypatch), exclude=["net.skipped"], strict=True)
    assert in_fp8(model, torch.randn(32, 64)) == {"net.up", "net.down"}


@pytest.mark.parametrize("options", [{}, {"exclude": ["proj"]}], ids=["converted", "excluded"])
def test_a_weight_can_be_freed_and_gathered_again_before_backward(options):
    model, x = layer(function()), torch.randn(32, 64, requires_grad=True)
    weight, values = model.proj.weight, model.proj.weight.detach().clone()
    y = fp8(model, **options)(x)
    storage = weakref.ref(weight.untyped_storage())
    weight.data = torch.empty(0)
    assert storage() is None
    weight.data = values
    y.backward(grad := torch.randn_like(y))
    assert error(x.grad, grad @ values) < 0.05


@pytest.mark.slow
def test_deepspeed_itself():
    if importlib.util.find_spec("deepspeed") is None:
        pytest.skip("needs DeepSpeed")
    # It patches torch for good, so it gets a process of its own.
    command = [sys.executable, "-m", "tests.backend.zero3_step"]
    subprocess.run(command, env=os.environ | {"DS_ACCELERATOR": "cpu"}, check=True)
