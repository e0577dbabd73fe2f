"""`prepare` compiles a Hugging Face model's loss, and all else about it stays as it was."""

import copy

import peft
import pytest
import torch

import fp8inductor
from fp8inductor.compat import inductor
from tests.helpers import error
from tests.models import SIZES, llama, tokens

EXACT = {"exclude": ["*"]}


@pytest.fixture
def graphs(monkeypatch):
    """The code of each graph that reaches Inductor, which then runs eagerly."""
    seen = []
    monkeypatch.setattr(inductor, "run", lambda gm, *_: seen.append(gm.code) or gm.forward)
    return seen


def losses(graphs):
    return sum("cross_entropy" in code for code in graphs)


@pytest.mark.parametrize("count", [None, 7, torch.tensor(7)], ids=["mean", "int", "tensor"])
@pytest.mark.parametrize("adapted", [False, True])
def test_the_loss_is_compiled_and_the_outputs_are_the_same(graphs, adapted, count):
    plain, x = llama(), tokens()
    if adapted:
        plain = peft.get_peft_model(plain, peft.LoraConfig(r=4, task_type="CAUSAL_LM"))
    model, labels = fp8inductor.prepare(copy.deepcopy(plain), EXACT), x.masked_fill(x < 20, -100)
    expected, actual = (m(x, labels=labels, num_items_in_batch=count) for m in (plain, model))
    assert losses(graphs) == 1
    torch.testing.assert_close((actual.loss, actual.logits), (expected.loss, expected.logits))
    assert not any("_loss_function" in vars(module) for module in model.modules())


def test_a_users_own_loss_is_left_alone(graphs):
    model, x = fp8inductor.prepare(llama(), EXACT), tokens()
    model.loss_function = own = lambda logits, **_: logits.mean()
    output = model(x, labels=x)
    assert output.loss == output.logits.mean()
    assert model.loss_function is own and losses(graphs) == 0


@pytest.mark.interpreted
def test_no_fp32_logits_are_saved_and_the_gradient_is_the_same():
    plain, x, saved = llama(num_hidden_layers=2).bfloat16(), tokens(), []
    model = fp8inductor.prepare(copy.deepcopy(plain), EXACT)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = model(x, labels=x).loss
    logits = {t.dtype for t in saved if t.numel() == x.numel() * SIZES["vocab_size"]}
    assert logits == {torch.bfloat16}
    loss.backward()
    plain(x, labels=x).loss.backward()
    assert error(model.lm_head.weight.grad, plain.lm_head.weight.grad) < 0.03
