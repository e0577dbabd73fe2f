import pytest
import torch

import fp8inductor
from fp8inductor.runtime import final_norm
from tests.helpers import error
from tests.models import llama


@pytest.fixture
def norm(device, monkeypatch):
    monkeypatch.setattr(final_norm, "_MIN_ELEMENTS", 1024)
    model = fp8inductor.prepare(llama().to(device, torch.bfloat16))
    torch.nn.init.normal_(model.model.norm.weight)
    yield model.model.norm
    fp8inductor.unprepare(model)


def _input(norm, tokens):
    return torch.randn(2, tokens, len(norm.weight)).to(norm.weight).requires_grad_()


def _is_compiled(y):
    return "Compiled" in y.grad_fn.name()


def test_it_gives_eagers_numbers(norm):
    x = _input(norm, 32)
    actual, expected = norm(x), norm.forward(x)
    assert _is_compiled(actual) and error(actual, expected) < 0.005
    with torch.no_grad():
        assert torch.equal(norm(x), actual)
    gradient = torch.randn_like(actual)
    for _ in range(2):  # a graph may be kept
        ours, eagers = (
            torch.autograd.grad(y, (x, norm.weight), gradient, retain_graph=True)
            for y in (actual, expected)
        )
        assert max(map(error, ours, eagers)) < 0.01


def test_a_small_input_and_a_hooked_norm_run_in_eager(norm):
    assert not _is_compiled(norm(_input(norm, 1)))
    norm.register_forward_hook(lambda _, args, y: y * 0)
    assert not norm(_input(norm, 32)).any()


def test_its_input_may_be_edited_afterwards(norm):
    leaf, gradients = _input(norm, 32), []
    for function in (norm, norm.forward):
        x = leaf * 1
        x += function(x)
        gradients += torch.autograd.grad(x.square().sum(), leaf)
    assert error(*gradients) < 0.01
