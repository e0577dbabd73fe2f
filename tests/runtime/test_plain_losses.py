"""`prepare` compiles the cross-entropy that a plain model computes from its head's logits."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8inductor
from fp8inductor.compat import inductor
from fp8inductor.passes import runner
from fp8inductor.passes.ir import graphs
from fp8inductor.passes.ir.nodes import Gemm
from tests.helpers import Lambda, error, our_warnings
from tests.models import tokens

CLASSES = 96


class Gpt(nn.Module):
    def __init__(self, loss, head="lm_head"):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, 64)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(2))
        self.norm, self.loss, self.head_name = nn.LayerNorm(64), loss, head
        self.add_module(head, nn.Linear(64, CLASSES, bias=False))

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = x + block(x)
        logits = getattr(self, self.head_name)(self.norm(x))
        return logits, self.loss(logits, ids)


def viewed(logits, y):
    return F.cross_entropy(logits.view(-1, logits.size(-1)), y.view(-1), ignore_index=5)


def shifted(logits, y):
    logits = logits.float()[..., :-1, :].contiguous()
    return nn.CrossEntropyLoss(label_smoothing=0.1)(logits.flatten(0, 1), y[:, 1:].flatten())


def capped(logits, y):
    return F.cross_entropy((2 * torch.tanh(logits.to(torch.float32) / 2.0)).transpose(1, 2), y)


def edited(logits, y):
    logits = logits.float()
    logits[..., :40] *= 3
    return viewed(logits, y)


def edited_unseen(logits, y):
    wide = logits.float()
    logits.data.mul_(3)
    return viewed(wide, y)


def hooked(logits, y):
    logits = logits.float()
    logits.register_hook(lambda gradient: 3 * gradient)
    return viewed(logits, y)


class _Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view(x.shape)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def in_a_function(logits, y):
    return viewed(_Reversal.apply(logits.float()), y)


def in_a_checkpoint(logits, y):
    return checkpoint(shifted, logits, y, use_reentrant=False)


def in_a_mode(logits, y):
    with torch.device("cpu"):
        return shifted(logits, y)


def compiled_by_the_user(logits, y):
    return torch.compile(shifted, backend="eager", fullgraph=True)(logits, y)


def prepared(plain, **options):
    exclude = ["blocks.*", "out"] if plain.head_name == "out" else ["blocks.*"]
    return fp8inductor.prepare(copy.deepcopy(plain), {"exclude": exclude} | options)


def compare(model, plain, x, tolerance):
    (logits, loss), expected = model(x), plain(x)
    assert type(logits) is torch.Tensor and error(logits, expected[0]) < 0.005
    assert error(loss, expected[1]) < 0.01
    torch.autograd.backward([loss, expected[1]])
    for actual, wanted in zip(model.parameters(), plain.parameters(), strict=True):
        assert error(actual.grad, wanted.grad) < tolerance
    assert torch._C._len_torch_function_stack() == 0


@pytest.mark.parametrize(
    ("loss", "head", "autocast"),
    [(viewed, "lm_head", True), (shifted, "out", False), (capped, "lm_head", False)],
)
@pytest.mark.interpreted
def test_backward_needs_no_fp32_logits(device, loss, head, autocast):
    plain = Gpt(loss, head).to(device, torch.float32 if autocast else torch.bfloat16)
    model, x = prepared(plain), tokens().to(device)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        compare(model, plain, x, 0.03)
        _, result = model(x)
    wide = {t.dtype for t in result.grad_fn.saved_tensors if t.numel() >= 30 * CLASSES}
    assert wide == {torch.bfloat16}


@pytest.mark.parametrize("head", ["high", "backward"])
@pytest.mark.parametrize(
    "loss",
    [
        edited,
        edited_unseen,
        hooked,
        in_a_function,
        in_a_checkpoint,
        in_a_mode,
        compiled_by_the_user,
    ],
)
def test_whatever_else_happens_to_the_logits_counts(no_inductor, loss, head):
    plain = Gpt(loss).bfloat16()
    compare(prepared(plain, head=head), plain, tokens(), 0.01)


def test_logits_that_are_not_widened_stay_in_the_losss_graph(no_inductor):
    logits, loss = prepared(Gpt(viewed))(tokens())
    assert torch.autograd.grad(loss, logits)[0].any()


def test_blocks_after_the_last_linear_are_recomputed_by_their_own_graph(monkeypatch):
    seen = []
    monkeypatch.setattr(inductor, "run", lambda gm, *_: seen.append(gm) or gm.forward)

    def encode(m, x):
        x = m.projection(x)
        for block in m.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    model = Lambda(encode, projection=nn.Linear(8, 64), blocks=Gpt(None).blocks)
    fp8inductor.prepare(model, {"exclude": ["*"]})(torch.randn(4, 8)).sum().backward()
    assert len(seen) == 1


def test_a_callers_loss_and_an_error_leave_nothing_behind(monkeypatch):
    seen = []
    monkeypatch.setattr(inductor, "run", lambda gm, *_: seen.append(gm.code) or gm.forward)
    model, x = prepared(Gpt(lambda logits, y: None)), tokens()
    viewed(model(x)[0], x)
    assert seen and not any("cross_entropy" in code for code in seen)
    model.loss = lambda logits, y: 1 / 0
    with pytest.raises(ZeroDivisionError):
        model(x)
    assert torch._C._len_torch_function_stack() == 0


@pytest.mark.parametrize("loss", [shifted, capped])
@pytest.mark.interpreted
def test_a_tied_heads_backward_joins_the_losss_graph(device, loss):
    seen = []

    def count(name, matches, graph):
        if name == "label_gemms":
            has_loss = bool(graphs.find(graph, torch.ops.aten.gather.default))
            seen.append((has_loss, sum(map(Gemm.matches, graph.nodes))))

    plain = Gpt(loss).to(device)
    plain.embedding.weight = plain.lm_head.weight
    model = prepared(plain, head="backward", policy="always")
    with runner.observe_passes(count), our_warnings() as said:
        compare(model, plain, tokens().to(device), 0.1)
    assert seen == [(False, 3), (True, 2)] and not said
    assert error(model.norm.weight.grad, plain.norm.weight.grad) > 0.005
