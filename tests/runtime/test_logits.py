"""What a program does with logits and labels under `prepare` has the same effect as in eager."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

import fp8inductor
from fp8inductor.compat import saved_tensors
from tests.distributed import ranks
from tests.helpers import error, our_warnings
from tests.models import SIZES, llama, tokens
from tests.runtime.test_plain_losses import Gpt, prepared, viewed

pytestmark = pytest.mark.interpreted(but="cpu-slice-backward")

EDITS = {
    "data": lambda logits: logits.data.div_(0.1),
    "detach": lambda logits: logits.detach().div_(0.1),
    "slice": lambda logits: logits[:, 3:].div_(0.1),
}


def both_llamas(device, head="high"):
    plain = llama().to(device, torch.bfloat16)
    options = {"exclude": ["*.layers.*"], "head": head, "policy": "always"}
    return fp8inductor.prepare(copy.deepcopy(plain), options), plain


def gradient_error(model, plain):
    return error(model.lm_head.weight.grad, plain.lm_head.weight.grad)


@pytest.mark.parametrize("head", ["high", "backward"])
@pytest.mark.parametrize("edit", EDITS)
def test_logits_may_be_edited_before_the_backward_pass(device, edit, head):
    models, x, logits = both_llamas(device, head), tokens().to(device), []
    for model in models:
        output = model(x, labels=x)
        EDITS[edit](output.logits)
        output.loss.backward()
        logits.append(output.logits)
    assert gradient_error(*models) < 0.08 and error(*logits) < 0.03


@pytest.mark.parametrize("context", ["saved tensor hooks", "side stream"])
def test_edits_where_the_logits_cannot_be_copied_lazily(device, context):
    if context == "side stream" and device == "cpu":
        pytest.skip("a CPU has no streams")
    models, x = both_llamas(device), tokens().to(device)
    with contextlib.ExitStack() as stack:
        if context == "side stream":
            torch.cuda.synchronize()
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
        else:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*[torch.detach] * 2))
        for model in models:
            output = model(x, labels=x)
            output.logits.data.div_(0.1)
            output.loss.backward()
        assert gradient_error(*models) < 0.03


def test_an_edit_between_two_backward_passes(device):
    models, x = both_llamas(device), tokens().to(device)
    for model in models:
        output = model(x, labels=x)
        output.loss.backward(retain_graph=True)
        output.logits.data.div_(0.1)
        output.loss.backward()
    assert gradient_error(*models) < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize("head", ["high", "backward"])
def test_logits_that_are_only_read_are_never_copied(head, monkeypatch):
    plain = llama(vocab_size=2**15).to("cuda", torch.bfloat16)
    model = fp8inductor.prepare(plain, {"head": head, "policy": "always"})
    x = torch.randint(96, (2, 1024), device="cuda")

    def peak():
        output = model(x, labels=x)
        output.logits.float(), output.logits.argmax(-1)
        torch.cuda.reset_peak_memory_stats()
        output.loss.backward()
        return torch.cuda.max_memory_allocated() / output.logits.nbytes

    with_snapshot = min(peak() for _ in range(3))
    monkeypatch.setattr(saved_tensors, "_snapshot", lambda *_: None)
    assert with_snapshot < peak() + 0.1


class Widening(Gpt):
    def forward(self, ids):
        logits = super().forward(ids)[0].float()
        return logits, viewed(logits, ids)


def test_widened_logits_get_the_losss_gradient(device):
    plain, x, found = Widening(lambda *_: None).to(device, torch.bfloat16), tokens().to(device), []
    for model in (prepared(plain), plain):
        logits, loss = model(x)
        logits.register_hook(lambda gradient: 3 * gradient)
        logits.retain_grad()
        loss.backward()
        logits_again, loss = model(x)
        found.append(
            (logits.grad, model.lm_head.weight.grad, *torch.autograd.grad(loss, logits_again))
        )
    assert max(map(error, *found)) < 0.03


@pytest.mark.parametrize("watch", ["retain_grad", "hook"])
def test_the_option_head_stops_going_around_logits_that_are_watched(watch):
    (model, _), x, seen = both_llamas("cpu", "backward"), tokens(), []
    for expected_warnings in (1, 0):
        loss, logits = model(x, labels=x).values()
        logits.retain_grad() if watch == "retain_grad" else logits.register_hook(seen.append)
        with our_warnings() as said:
            loss.backward()
        assert len(said) == expected_warnings
    assert (logits.grad if watch == "retain_grad" else seen[0]).any()


@pytest.mark.parametrize("head", ["high", "backward"])
def test_a_negative_label_is_an_error(head):
    (model, _), x = both_llamas("cpu", head), tokens()
    labels = x.clone()
    labels[:, 0], labels[0, 3] = -1, -100  # the first label of a row is never used
    model(x, labels=labels)
    labels[1, 5] = -1
    with pytest.raises(RuntimeError, match="a label is negative"):
        model(x, labels=labels)


def _with_a_negative_label(device):
    (model, _), x = both_llamas(device), tokens().to(device)
    model(x, labels=x).loss.item()
    with pytest.raises(RuntimeError, match="device-side assert"):
        model(x, labels=-x).loss.item()


@pytest.mark.gpu
def test_on_a_gpu_a_negative_label_is_an_assertion():
    ranks.run(_with_a_negative_label, 1, device="cuda")


def test_a_plain_model_may_ignore_a_negative_label_or_give_probabilities():
    def loss(logits, y):
        logits, y = logits.flatten(0, 1), y.flatten()
        soft = F.cross_entropy(logits, F.one_hot(y, logits.size(1)).float())
        return soft + F.cross_entropy(logits, target=y.masked_fill(y < 40, -1), ignore_index=-1)

    plain, x = Gpt(loss), tokens()
    assert error(prepared(plain)(x)[1], plain(x)[1]) < 1e-4


def test_router_logits_may_be_asked_for_after_a_first_call(no_inductor):
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=4, num_local_experts=4)
    plain, x, found = transformers.MixtralForCausalLM(config), tokens(), []
    for model in (fp8inductor.prepare(copy.deepcopy(plain), {"exclude": ["*"]}), plain):
        model(x, labels=x)
        model.config.output_router_logits = True
        output = model(x, labels=x)
        found.append((output.loss, output.aux_loss, output.router_logits))
    torch.testing.assert_close(*found)
