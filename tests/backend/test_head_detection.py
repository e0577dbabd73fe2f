"""Heads that their own name does not give away."""

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8inductor
from fp8inductor.core.diagnostics import Fp8DidNotRunError
from tests.helpers import Lambda, converted, fp8, logged_sites
from tests.models import llama, tokens

pytestmark = pytest.mark.usefixtures("no_inductor")


def sites_of(model, *inputs, **options):
    with logged_sites() as sites:
        fp8(model, **options)(*inputs)
    return sites


ON_THE_WAY = {
    "cast": lambda z, _: z.bfloat16(),
    "clamp": lambda z, _: z.clamp_max(30).nan_to_num(),
    "pad": lambda z, _: F.pad(z, (0, 1)).roll(1, 0),
    "split": lambda z, _: torch.cat(z.tensor_split(2)),
    "mask": lambda z, x: z + torch.where(x > 2, -1e9, 0.0),
}


@pytest.mark.parametrize("op", ON_THE_WAY)
def test_logits_are_followed_to_their_loss(op):
    def forward(s, x, labels):
        hidden = x + s.body(x)
        hidden = hidden + s.last(hidden)
        return F.cross_entropy(ON_THE_WAY[op](s.proj(hidden), x), labels)

    model = Lambda(forward, **{name: nn.Linear(64, 64) for name in ("body", "last", "proj")})
    assert converted(sites_of(model, torch.randn(32, 64), torch.arange(32))) == {"body", "last"}


def test_only_the_last_linear_of_a_head_gives_logits():
    head = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    model = Lambda(lambda s, x: s.classifier(x), classifier=head)
    assert converted(sites_of(model, torch.randn(32, 64))) == {"classifier.0"}


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"], "r": 32},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
)
def test_peft_does_not_hide_a_head(settings):
    model = peft.get_peft_model(llama(num_hidden_layers=1), peft.LoraConfig(**settings))
    heads = [x for name, x in sites_of(model, tokens()).items() if "lm_head" in name]
    assert heads and all(not is_fp8 and "output head" in reason for is_fp8, reason in heads)


def test_prepare_says_so_if_it_knows_no_head():
    model = llama()
    model.lm_head = Lambda(lambda s, x: x @ s.w, w=torch.randn(64, 64))
    with pytest.raises(Fp8DidNotRunError, match="knows no linear"):
        fp8inductor.prepare(model, {"head": "all", "strict": True})
