"""The figures and the verdict with which `fp8inductor numerics` opens."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8inductor
from fp8inductor.cli import commands, numerics_output
from fp8inductor.inspection import end_to_end, numerics
from fp8inductor.inspection.end_to_end import Change, EndToEnd
from fp8inductor.inspection.explain import Example
from tests.helpers import Lambda, error

STACK = """
    def build():
        return nn.Sequential(*(nn.Linear(64, 64) for _ in range(12))), (torch.randn(32, 64),)
"""


def _classifier():
    def forward(self, x, labels):
        logits = self.lm_head(F.dropout(self.body(x.mul_(2)), 0.5))
        return F.cross_entropy(logits.float(), labels), logits

    return Lambda(forward, body=nn.Linear(64, 64), lm_head=nn.Linear(64, 32)).bfloat16()


def test_the_figures_are_those_of_a_run_by_hand():
    model, x, labels = _classifier(), torch.randn(48, 64).bfloat16(), torch.randint(32, (48,))

    def run(call):
        torch.manual_seed(0)
        loss, logits = call(x.clone(), labels)
        gradients = torch.autograd.grad(loss, model.parameters())
        return loss.item(), logits.detach().double(), torch.cat([g.flatten() for g in gradients])

    found = end_to_end.compare(Example(model, (x, labels), {}), {}, fp8inductor.prepare, print)
    loss, logits, gradient = run(model)
    ours = run(torch.compile(model, backend="fp8", options={"fallback_random": True}))
    kl = F.kl_div(ours[1].log_softmax(-1), logits.softmax(-1), reduction="batchmean")
    expected = Change(
        output_error=error(ours[1], logits),
        loss_change=ours[0] - loss,
        kl=kl.item(),
        top1_changed=(ours[1].argmax(-1) != logits.argmax(-1)).float().mean().item(),
        gradient_cosine=F.cosine_similarity(ours[2].double(), gradient.double(), dim=0).item(),
    )
    assert tuple(found.fp8) == pytest.approx(tuple(expected), rel=1e-4)
    assert (found.loss, found.fp8_sites) == (loss, 1)
    assert found.bf16.output_error < 0.01 < found.fp8.output_error < 0.1


def test_two_weights_of_one_module_are_two_sites(no_inductor):
    weights = {"up": torch.randn(128, 64), "down": torch.randn(64, 128)}
    mlp = Lambda(lambda s, x: F.linear(F.linear(x, s.up), s.down), **weights)
    example = Example(nn.Sequential(mlp), (torch.randn(8, 64),), {})
    assert end_to_end.compare(example, {}, fp8inductor.prepare, print).fp8_sites == 2


def test_the_ten_worst_sites_follow_the_verdict(cli, no_inductor):
    text = cli("numerics model.py:build", STACK).out
    assert text.index("12 sites in FP8") < text.index("verdict: ") < text.index("and 2 more")
    assert "more, which" not in cli("numerics model.py:build --all").out
    document = json.loads(cli("numerics model.py:build --json").out)
    assert len(document["sites"]) == 12
    assert document["end_to_end"]["output_error"] > 0
    assert document["end_to_end"]["kl"] is None


def test_a_model_that_does_not_compile_still_has_its_sites_ranked(cli, monkeypatch):
    def prepare(model, options):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(commands, "prepare", prepare)
    document = json.loads(cli("numerics model.py:build --json", STACK).out)
    assert (document["end_to_end"], len(document["sites"])) == (None, 12)
    assert "is not compared (no C++ compiler)" in cli("numerics model.py:build").out


_SMALL = Change(0.01, 0.0, 0.001, 0.0, 0.9999)


@pytest.mark.parametrize(
    ("fp8", "bf16", "sites", "words"),
    [
        (_SMALL, _SMALL, 1, "stays close"),
        (_SMALL, _SMALL, 0, "Nothing ran in FP8"),
        (_SMALL._replace(kl=0.05), _SMALL, 1, "noticeably"),
        (_SMALL._replace(gradient_cosine=0.5), _SMALL, 1, "a lot"),
        (_SMALL._replace(kl=0.05), _SMALL._replace(kl=0.04), 1, "But bf16 alone"),
        (_SMALL._replace(kl=float("nan")), _SMALL, 1, "FP8 makes the results non-finite"),
        (_SMALL, _SMALL._replace(kl=float("nan")), 1, "even without FP8"),
    ],
)
def test_the_verdict_follows_the_worst_figure(fp8, bf16, sites, words):
    found = numerics.Numerics("rowwise", [], None, [], [])
    assert words in numerics_output.verdict(EndToEnd(fp8, bf16, 1.0, sites), found)
