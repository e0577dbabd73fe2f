"""The blocks of a prepared model share their graphs while they fill a key-value cache."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.utils import counters

import fp8inductor
from tests.models import SIZES, llama

pytestmark = pytest.mark.usefixtures("no_inductor")


def gpt2(**settings):
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES | settings))


def graphs_to_generate(plain, lengths):
    torch.compiler.reset()
    before = counters["stats"]["unique_graphs"]
    model = fp8inductor.prepare(copy.deepcopy(plain.eval()), {"strict": True})
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    for length in lengths:
        prompt = torch.randint(3, 96, (2, length))
        actual, expected = (m.generate(prompt, use_cache=True, **settings) for m in (model, plain))
        torch.testing.assert_close(actual.logits, expected.logits)
        assert "update" not in vars(actual.past_key_values)
    return counters["stats"]["unique_graphs"] - before


@pytest.mark.parametrize("build", [llama, pytest.param(gpt2, marks=pytest.mark.slow)])
def test_the_number_of_graphs_does_not_grow_with_depth(build):
    shallow, deep = (graphs_to_generate(build(num_hidden_layers=n), [5, 9]) for n in (2, 5))
    assert 0 < deep == shallow


@pytest.mark.slow
def test_a_block_that_computes_with_its_index_gets_its_own_graphs():
    assert graphs_to_generate(gpt2(scale_attn_by_inverse_layer_idx=True), [5]) > 3


class Looped(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.layer_idx, self.linear = index, nn.Linear(64, 64)

    def forward(self, x, cache):
        cache.update(self.linear(x), x, self.layer_idx)
        cache.update(-x, x, self.layer_idx + 2)


def test_a_block_may_update_another_layer_of_the_cache():
    blocks, x = nn.ModuleList([Looped(0), Looped(1)]), torch.randn(1, 1, 3, 64)
    cache = transformers.DynamicCache(config=transformers.LlamaConfig(num_hidden_layers=4))
    with torch.no_grad():
        for block in fp8inductor.prepare(blocks):
            block(x, cache)
        expected = [blocks[0].linear.forward(x), blocks[1].linear.forward(x), -x, -x]
    torch.testing.assert_close([layer.keys for layer in cache.layers], expected)
