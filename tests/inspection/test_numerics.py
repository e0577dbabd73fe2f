"""`fp8inductor numerics`."""

import json
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from bench.common.models import ByteLlama
from fp8inductor.compat import monkeypatches
from fp8inductor.core.recipes import RECIPES, GemmRole
from fp8inductor.inspection import numerics, rounding
from fp8inductor.inspection.explain import Example
from tests.helpers import RECIPE_NAMES, Lambda, error, fp8, step


def analyse(model, *inputs, **options):
    return numerics.analyse(Example(model, inputs, {}), options, lambda step: None)


def _in_weight(model, size):
    model.layers[1].up_proj.weight.data[3, 5] = size / 16


def _in_input(model, size):
    def plant(module, args):
        return (args[0] * torch.ones(64).index_fill(0, torch.tensor(5), size),)

    model.layers[1].up_proj.weight.data[:, 5] /= size
    model.layers[1].up_proj.register_forward_pre_hook(plant)


@pytest.mark.parametrize("size", [3e3, 1e6])
@pytest.mark.parametrize("plant", [_in_weight, _in_input])
def test_a_planted_outlier_comes_first(plant, size):
    model = ByteLlama(2, 64, 128, 2, 16)
    plant(model, size)
    found = analyse(model, torch.randint(256, (4, 16)))
    assert found.sites[0].name == "layers.1.up_proj"
    assert found.exclude[:1] == (["layers.1.up_proj"] if size == 1e6 else [])
    assert found.first_non_finite is None


@pytest.mark.parametrize("recipe", RECIPE_NAMES)
def test_the_errors_are_those_of_the_backend(recipe):
    model, x = nn.Sequential(nn.Linear(64, 48, bias=False)), torch.randn(1024, 64)
    x[:, 7] *= 1e5
    exact, grad = step(model, x)
    with monkeypatches.stop_before_codegen(lambda *_: None):
        actual, _ = step(fp8(model, recipe=recipe), x, grad)
    weighted = Lambda(lambda s, x: (s.inner(x) * grad).sum(), inner=model)
    (site,) = analyse(weighted, x.requires_grad_()).sites
    results = site.errors[recipe].results
    assert len(results) == len(RECIPES[recipe].roles)
    for name, key in [("output",) * 2, ("grad_input", "input"), ("grad_weight", "0.weight")]:
        if name in results:
            sqnr = -20 * math.log10(error(actual[key], exact[key]))
            assert results[name] == pytest.approx(sqnr, abs=0.01)


def test_a_heads_forward_is_not_measured_where_it_stays_in_high_precision():
    model = Lambda(lambda s, x: s.lm_head(x), lm_head=nn.Linear(64, 48))
    (site,) = analyse(model, torch.randn(8, 64, requires_grad=True), head="backward").sites
    assert set(site.errors["rowwise"].results) == {"grad_input", "grad_weight"}


def test_underflow_and_saturation_are_counted():
    x = torch.ones(4, 8)
    x[0] = torch.tensor([448e6, 1, 1, 1, 0, 0, 0, 0])
    operands = {"input": x, "weight": torch.ones(2, 8)}
    errors = rounding.measure(operands, GemmRole.FORWARD, RECIPES.values())
    rowwise, tensorwise = (errors[name].casts["input"] for name in ("rowwise", "tensorwise"))
    assert (rowwise.underflow, tensorwise.underflow) == (3 / 28, 27 / 28)
    assert tensorwise.saturation == 1 / 32
    assert tensorwise.sqnr > 100
    assert tensorwise.worst_sqnr == 0


FAULTS = {
    "nan from aten.log in the forward of middle": torch.log,
    "inf from aten.div.Tensor in the forward of middle": lambda x: x / 0,
    "inf from aten.div.Tensor in the backward of middle": lambda x: (x * 0).sqrt(),
    "None": lambda x: x.masked_fill(torch.eye(8, 64).bool(), -math.inf).softmax(-1),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_first_non_finite_value_is_named(fault):
    middle = Lambda(lambda s, x: FAULTS[fault](x))
    members = {"a": nn.Linear(64, 64), "middle": middle, "b": nn.Linear(64, 64)}
    found = analyse(Lambda(lambda s, x: s.b(s.middle(s.a(x))), **members), torch.randn(8, 64))
    assert str(found.first_non_finite) == fault
    assert found.exclude == []


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_have_their_gradients_measured(reentrant):
    model = Lambda(lambda s, x: checkpoint(s.a, x, use_reentrant=reentrant), a=nn.Linear(64, 64))
    (site,) = analyse(model, torch.randn(8, 64, requires_grad=True)).sites
    assert (site.name, set(site.errors["rowwise"].casts)) == ("a", set(rounding.OPERANDS))


def test_the_command_prints_a_table_or_strict_json(cli):
    source = """
        def build():
            model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
            model[1].weight.data[0, 0] = 1e5
            model[2].bias.data[0] = torch.nan
            return model, (torch.randn(32, 64),)
    """
    document = json.loads(cli("numerics model.py:build --json", source).out, parse_constant=int)
    assert document["sites"][0]["name"] == document["exclude"][0] == "1"
    assert document["sites"][0]["recipes"]["tensorwise"]["weight"]["underflow"] > 0.99
    assert set(document["recipes"]) == set(RECIPES)
    text = cli("numerics model.py:build").out
    assert "first non-finite value: nan in parameter 2.bias" in text
    assert f"exclude={json.dumps(document['exclude'])}" in text


@pytest.mark.slow
def test_pretrained_gpt2(cli):
    import transformers

    try:
        transformers.AutoConfig.from_pretrained("openai-community/gpt2")
    except OSError:
        pytest.skip("needs GPT-2 from the Hugging Face hub")
    result = cli("numerics openai-community/gpt2 --seq-len 32 --json")
    assert result.status == 0, result.err
    document = json.loads(result.out)
    *blocks, head = document["sites"]
    assert len(blocks) == 48
    assert all(25 < site["recipes"]["rowwise"]["gradient"]["sqnr"] < 40 for site in blocks)
    # Most of a softmax's gradient is far below its largest entry: the reason to leave heads alone.
    assert (head["name"], head["converted"]) == ("lm_head", False)
    assert head["recipes"]["rowwise"]["gradient"]["underflow"] > 0.5
    assert document["first_non_finite"] is None


def test_experts_are_measured_as_the_backend_rounds_them():
    def forward(self, x, ends):
        return torch._grouped_mm(x, self.experts.mT, ends)

    model = Lambda(forward, experts=nn.Parameter(torch.randn(3, 48, 64, dtype=torch.bfloat16)))
    x, ends = torch.randn(96, 64, dtype=torch.bfloat16), torch.tensor([16, 16, 96]).int()
    with monkeypatches.stop_before_codegen(lambda *_: None):
        actual = fp8(model)(x, ends)
    (site,) = analyse(model, x.requires_grad_(), ends, policy="always").sites
    results = site.errors["rowwise"].results
    assert results["output"] == pytest.approx(-20 * math.log10(error(actual, model(x, ends))), 0.01)
    assert len(results) == 3 and all(25 < sqnr < 32 for sqnr in results.values())
