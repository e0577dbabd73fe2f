"""A head whose logits feed only a cross-entropy becomes one op, which works in chunks."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8inductor
from fp8inductor.compat.dispatch import FakeTensorMode
from fp8inductor.kernels.gemm import scaled
from fp8inductor.loss import head
from fp8inductor.planning import fused_loss
from tests.helpers import RECIPE_NAMES, Lambda, error, fp8, fusing_small_losses, peak_bytes

WIDTH, CLASSES = 32, 101
CLASS_WEIGHT = torch.linspace(0.2, 3, CLASSES)
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _small():
    with fusing_small_losses():
        yield


def plain(m, x, y, **settings):
    return F.cross_entropy(m.lm_head(x).float().flatten(0, 1), y.flatten(), **settings)


def everything(m, x, y):
    """A soft cap, a shift, a z-loss ahead of the loss, and metrics."""
    logits = (2 * torch.tanh(m.lm_head(x) / 2.0)).float()[..., :-1, :].contiguous()
    logits, y = logits.view(-1, logits.size(-1)), y[:, 1:].flatten()
    z_loss = logits.logsumexp(-1).square().mean()
    loss = F.cross_entropy(logits, y, CLASS_WEIGHT.to(x.device), label_smoothing=0.1)
    entropy = torch.special.entr(logits.softmax(-1)).sum(-1)
    is_odd = logits.argmax(-1).unsqueeze_(-1) % 2
    return loss + 0.1 * z_loss + entropy.mean() + (is_odd * logits.logsumexp(-1, True)).mean()


def adapted(m, x, y):
    logits = m.lm_head(x) + m.lora_B(m.lora_A(x)) * 4
    return F.cross_entropy(logits.flatten(0, 1), y.flatten())


def tied(m, x, y):
    x = x + F.embedding(y.relu(), m.lm_head.weight)
    return F.cross_entropy((x @ m.lm_head.weight.T).transpose(1, 2), y)


LOSSES = {
    "mean": plain,
    "everything": everything,
    "none": lambda m, x, y: plain(m, x, y, reduction="none") * x[..., 0].detach().flatten(),
    "adapted": adapted,
    "tied": tied,
    "sum": lambda m, x, y: plain(m, x, y, reduction="sum") / 7,
    "smoothed": lambda m, x, y: plain(m, x, y, label_smoothing=0.2),
    "weighted": lambda m, x, y: plain(m, x, y, weight=CLASS_WEIGHT.to(x.device)),
    "ignoring a class": lambda m, x, y: plain(m, x, y.relu(), ignore_index=0),
    "scaled": lambda m, x, y: F.cross_entropy(m.lm_head(x).mul(3).permute(0, 2, 1), y),
}


def build(loss, device="cpu", classes=CLASSES, bias=True):
    members = {"lm_head": nn.Linear(WIDTH, classes, bias)}
    if loss is adapted:
        members |= {"lora_A": nn.Linear(WIDTH, 4, False), "lora_B": nn.Linear(4, classes, False)}
        members["lm_head"].requires_grad_(False)
    return Lambda(loss, **members).to(device)


def batch(device="cpu", length=50, ignored=0.4):
    y = torch.randint(96, (2, length)).masked_fill(torch.rand(2, length) < ignored, -100)
    return torch.randn(2, length, WIDTH, device=device), y.to(device)


def results(model, x, y, scale=1.0):
    x = x.detach().requires_grad_()
    loss = model(x, y)
    leaves = [x, *(weight for weight in model.parameters() if weight.requires_grad)]
    gradients = torch.autograd.grad(loss.sum() * scale, leaves, allow_unused=True)
    return [loss, *(g for g in gradients if g is not None)]


def compare(model, x, y, compiled=None, **options):
    """Return the head's report, and the errors of the loss and of each gradient."""
    with fp8inductor.capture() as reports:
        actual = results(fp8(model, **options) if compiled is None else compiled, x, y)
    expected = results(model, x, y)
    assert [(a.dtype, a.shape) for a in actual] == [(e.dtype, e.shape) for e in expected]
    sites = [x for report in reports for x in report.sites if x.name.startswith("lm_head")]
    return sites and sites[0], list(map(error, actual, expected))


def is_fused(site):
    return "; fused with its loss" in site.reason


@pytest.mark.parametrize(
    "name", [*list(LOSSES)[:4], *(pytest.param(x, marks=slow) for x in list(LOSSES)[4:])]
)
@pytest.mark.interpreted
def test_the_loss_and_its_gradients_are_eagers(device, name):
    site, errors = compare(build(LOSSES[name], device), *batch(device), exclude=["lora*"])
    assert is_fused(site) and not site.converted and max(errors) < 1e-5


@pytest.mark.parametrize(
    ("recipe", "which", "classes"),
    [
        ("rowwise", "backward", 128),
        *(pytest.param(x, "all", n, marks=slow) for x in RECIPE_NAMES for n in (101, 128)),
    ],
)
@pytest.mark.interpreted
def test_it_follows_the_option_head(device, monkeypatch, recipe, which, classes):
    def as_cuda_needs(a, b, scale_a, scale_b, *rest, multiply=scaled.scaled_reference):
        assert a.is_contiguous() and b.t().is_contiguous() and not (len(b) % 16 or b.size(1) % 16)
        assert (scale_a.shape, scale_b.shape) in [((), ()), ((len(a), 1), (1, b.size(1)))]
        return multiply(a, b, scale_a, scale_b, *rest)

    monkeypatch.setattr(scaled, "scaled_reference", as_cuda_needs)
    model = build(plain, device, classes, bias=False)
    site, (loss, hidden, weight) = compare(model, *batch(device), head=which, recipe=recipe)
    assert is_fused(site) and site.converted and (1e-6 < loss < 0.01) == (which == "all")
    assert 0.01 < hidden < 0.08 and weight < 0.08
    assert (weight > 0.01) == (recipe != "rowwise_with_gw_hp")


@pytest.mark.parametrize("length", [50, pytest.param(800, marks=slow)])
@pytest.mark.interpreted
def test_in_bf16_it_is_about_as_accurate_as_eager(device, length):
    """The weight's gradient is a sum over 4 chunks in bf16, or over 50 in fp32."""
    model, (x, y) = build(plain, device).bfloat16(), batch(device, length, ignored=0)
    exact = results(copy.deepcopy(model).float(), x.bfloat16().float(), y)
    fused, eager = (results(m, x.bfloat16(), y) for m in (fp8(model), model))
    for actual, usual, expected in list(zip(fused, eager, exact, strict=True))[1:]:
        assert actual.dtype == usual.dtype and error(actual, expected) < 2 * error(usual, expected)


@pytest.mark.parametrize("name", ["mean", pytest.param("weighted", marks=slow)])
@pytest.mark.interpreted
def test_under_a_grad_scaler_fp16_drops_no_small_gradient(device, name):
    model, (x, y) = build(LOSSES[name], device), batch(device)
    model.lm_head.bias.data[-1] = -14  # its probability is under fp16's smallest number
    expected = results(model, x, y, 2.0**20)
    with torch.autocast(device, torch.float16):
        actual = results(fp8(model), x, y, 2.0**20)
    assert max(map(error, actual, expected)) < 0.01
    assert error(actual[2][-1], expected[2][-1]) < 0.02


@pytest.mark.interpreted
def test_ignored_labels_are_not_computed(device, monkeypatch):
    rows, forward = [], head._Head.forward
    monkeypatch.setattr(head._Head, "forward", lambda h, x: rows.append(len(x)) or forward(h, x))
    model, (x, y) = build(plain, device), batch(device, 64, ignored=0)
    compiled = fp8(model)
    for kept, expected in [(64, [32] * 4), (20, [32, 16]), (0, [32])]:
        y[:, kept:], rows[:] = -100, []
        loss, *gradients = results(compiled, x, y)
        assert rows == expected
        # The mean of no labels is NaN, and has no gradient.
        torch.testing.assert_close([loss, *gradients], results(model, x, y), equal_nan=True)
    if device == "cpu":
        for label in (-1, CLASSES):
            with pytest.raises(RuntimeError, match="a label is negative or beyond"):
                results(compiled, x, y.masked_fill(y < 0, label))


@slow
@pytest.mark.interpreted
@pytest.mark.parametrize("name", ["mean", "everything"])
def test_dynamic_shapes_and_inference(device, name):
    model = build(LOSSES[name], device)
    compiled = fp8(model, dynamic=True)
    # None: the last graph serves. A shift narrows the sizes' ranges, and then no guard is added.
    for length, expects_fusion in [(50, True), (37, None), (9, False if name == "mean" else None)]:
        site, errors = compare(model, *batch(device, length), compiled)
        assert max(errors) < 1e-5 and (is_fused(site) if site else None) == expects_fusion
    with torch.no_grad():
        inputs = batch(device)
        assert error(compiled(*inputs), model(*inputs)) < 1e-5


def test_a_graph_for_few_tokens_is_not_kept_for_many(no_inductor):
    """The cost model's guard on the tokens comes first."""
    model = Lambda(plain, lm_head=nn.Linear(1024, 8192, False)).requires_grad_(False)
    options = {"head": "all", "target": "h100", "policy": "auto"}
    compiled, fused = fp8(model, dynamic=True, **options), []
    with (
        mock.patch.object(fused_loss, "min_tokens", lambda *_: 2**20),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        for length in (2**17, 2**20):
            with fp8inductor.capture() as reports:
                compiled(torch.empty(2, length, 1024), torch.empty(2, length, dtype=torch.int64))
            fused += [is_fused(x) for report in reports for x in report.sites if x.converted]
    assert fused == [False, True]


def _edited_input(m, x, y):
    x = x * 2
    logits = m.lm_head(x)
    x.data.zero_()
    return F.cross_entropy(logits.flatten(0, 1), y.flatten())


def _rectified_input(m, x, y):
    x = x * 2
    logits = F.linear(x, m.lm_head.weight.detach())
    F.relu(x, True)
    return F.cross_entropy(logits.flatten(0, 1), y.flatten())


def _edited_logits(m, x, y):
    logits = m.lm_head(x).flatten(0, 1)
    logits /= 3
    return F.cross_entropy(logits, y.flatten())


def _with(use):
    def loss(m, x, y):
        logits = m.lm_head(x).flatten(0, 1)
        return F.cross_entropy(logits, y.flatten()) + use(logits)

    return loss


OBSTACLES = {
    "its logits also feed mean": _with(torch.mean),
    "its logits also feed detach": _with(lambda x: x.detach().logsumexp(-1)),
    "its logits also feed getitem": _with(lambda x: x[:, :50].logsumexp(-1)),
    "its logits also feed logsumexp": _with(lambda x: x.logsumexp(0).mean()),
    "its logits also feed itruediv": _edited_logits,
    "its logits are also read at another point": _with(lambda x: (x * 2).logsumexp(-1)),
    "its logits leave the graph": lambda m, x, y: m.lm_head(x),
    "its labels are not class indices": lambda m, x, y: F.cross_entropy(
        m.lm_head(x).flatten(0, 1), F.one_hot(y.flatten().relu(), CLASSES).float()
    ),
    "it is inside a checkpoint": lambda *args: checkpoint(plain, *args, use_reentrant=False),
    "an operand changes": _edited_input,
    "an operand changes between": _rectified_input,
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_the_report_says_why_a_head_is_not_fused(no_inductor, reason):
    site, errors = compare(build(OBSTACLES[reason]), *batch())
    assert f"; not fused with its loss, as {reason}" in site.reason and errors[0] < 1e-6


def test_a_head_with_few_logits_is_not_fused(no_inductor):
    site, _ = compare(build(plain), *batch(length=15))
    assert "fused" not in site.reason


@slow
def test_it_never_holds_the_logits(device):
    """The gradient overwrites a chunk of logits. A CPU's reference has temporaries too."""
    model, (x, y) = build(plain, device, 8192, bias=False), batch(device, 1024)
    with fusing_small_losses(rows=128):
        compiled = fp8(model)
        results(compiled, x, y)
        peak = peak_bytes(lambda: results(compiled, x, y), device)
    chunk, weight = 256 * 8192 * 4, model.lm_head.weight.nbytes
    assert chunk < peak < chunk * (1 if device == "cuda" else 1.5) + weight + 4 * x.nbytes
