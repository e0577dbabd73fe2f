"""A module that is compiled alone gets the decision that its place in the model calls for."""

import collections
import gc
import weakref

import accelerate
import peft
import pytest
import torch
from torch import nn

import fp8inductor
from tests.helpers import Lambda, converted, error, fp8, logged_sites
from tests.models import in_fp8, linears, llama, tokens


def sequence(**layers):
    return nn.Sequential(collections.OrderedDict(layers))


def linear():
    return nn.Linear(64, 64)


def compile_each_linear(model, **options):
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, fp8(child, **options))
    return model


def test_accelerates_regional_compilation(no_inductor):
    model = llama()
    with fp8inductor.enable({"exclude": ["model.layers.0.mlp.*"]}):
        regions = accelerate.utils.compile_regions(model, backend="inductor")
        with logged_sites() as sites:
            names = in_fp8(regions, tokens())
    assert sites["lm_head"] == (False, "output head: by its name")
    assert names == linears(model, "layers") - linears(model, "layers.0.mlp")


@pytest.mark.interpreted
def test_a_head_does_not_share_the_graph_of_a_plain_linear():
    model, lone, x = sequence(body=linear(), lm_head=linear()), linear(), torch.randn(32, 64)
    layers = [lone, model.lm_head, model.body]
    in_fp8 = [error(torch.compile(layer, backend="fp8")(x), layer(x)) > 0.01 for layer in layers]
    assert in_fp8 == [True, False, True]


def test_heads_routers_and_patterns(no_inductor):
    def forward(s, x):
        x = s.moe.experts(s.moe.gate(s.router(s.mlp(x))))
        return s.classifier(x) + s.tied(x) + s.output(x)

    model = Lambda(
        forward,
        embedding=nn.Embedding(64, 64),
        mlp=sequence(gate=linear(), output=linear(), skipped=linear()),
        router=sequence(layer=linear()),
        moe=sequence(gate=linear(), experts=linear()),
        classifier=sequence(dense=linear(), out_proj=linear()),
        tied=linear(),
        output=linear(),
    )
    model.tied.weight = model.embedding.weight
    wrapper = sequence(module=compile_each_linear(model, exclude=["mlp.skipped"]))
    expected = ["mlp.gate", "mlp.output", "moe.experts", "classifier.dense"]
    assert in_fp8(wrapper, torch.randn(32, 64)) == {f"module.{name}" for name in expected}


@pytest.mark.parametrize("options", [{"head": "all"}, {"include": ["lm_head"]}], ids=str)
def test_a_head_can_still_be_asked_for(no_inductor, options):
    model = compile_each_linear(sequence(lm_head=linear(), router=linear()), **options)
    assert in_fp8(model, torch.randn(32, 64)) == {"lm_head"}


def test_a_head_with_adapters(no_inductor):
    config = peft.LoraConfig(target_modules=["lm_head"], r=32)
    model = peft.get_peft_model(sequence(lm_head=linear()), config)
    with logged_sites() as sites:
        fp8(model.lm_head)(torch.randn(32, 64))
    assert len(sites) == 3 and not converted(sites)


def test_layers_with_one_decision_share_a_graph_that_keeps_none_alive(no_inductor):
    model = compile_each_linear(nn.Sequential(*(linear() for _ in range(12))), exclude=list("012"))
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert in_fp8(model, torch.randn(32, 64, requires_grad=True)) == set(map(str, range(3, 12)))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - before == 2
    last = weakref.ref(model[11]._orig_mod)
    del model
    gc.collect()
    assert last() is None
