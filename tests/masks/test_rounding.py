"""Sizes are rounded up so that they repeat, and results stay the model's own."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8inductor import backend
from fp8inductor.runtime.masks import feature, interface, padding
from tests.helpers import error
from tests.masks.batches import compare, packed, padded, step, twins, unmasked
from tests.masks.families import build
from tests.models import SIZES, checkpointed, llama


@pytest.fixture
def varied(monkeypatch):
    monkeypatch.setattr(feature, "_FEW_SHAPES", 0)


def test_lengths_are_rounded_up_once_they_keep_changing(uncompiled):
    models = twins(llama(use_cache=True))
    said = [compare(*models, unmasked(2, length)) for length in (*range(5, 14), 5, 64)]
    assert said[:8] == [""] * 8 and said[-1] == ""
    assert said[8:10] == [f"a length of {x} was rounded up to 64" for x in (13, 5)]
    batch = unmasked(2, 7)
    expected, actual = (model(**batch).past_key_values.layers[1].keys for model in models)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt2", "deepseek_v3"])
@pytest.mark.parametrize("size", [1, 3])
def test_a_causal_model_is_lengthened(uncompiled, varied, family, size):
    assert "was rounded up" in compare(*twins(build(family)), unmasked(size, 11))


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)), "later tokens"),
        (lambda: llama(is_causal=False), "later tokens"),
        (lambda: build("lfm2", layer_types=["conv", "full_attention"] * 2), "not rounded up"),
    ],
)
def test_a_model_that_could_see_the_copies_is_not(uncompiled, varied, model, why):
    assert why in compare(*twins(model().eval()), unmasked(2, 11))


def test_never_skipping_padding_keeps_lengths_too(uncompiled, varied):
    assert compare(*twins(llama(), skip_padding="never"), unmasked(2, 11)) == ""


class _Storing(nn.Module):
    def __init__(self, mlp, store):
        super().__init__()
        self.mlp, self.store = mlp, store

    def forward(self, x):
        self.store(self, y := self.mlp(x))
        return y


@pytest.mark.parametrize("where", ["module", "elsewhere"])
@pytest.mark.parametrize("batch", [unmasked(2, 11), padded((11, 4))], ids=["whole", "padded"])
def test_a_block_that_stores_a_tensor_keeps_its_tokens(uncompiled, varied, where, batch):
    plain, kept = llama(), {}

    def store(module, y):
        (vars(module) if where == "module" else kept)["y"] = y

    for layer in plain.model.layers:
        layer.mlp = _Storing(layer.mlp, store)
    assert "stores a tensor by token" in compare(*twins(plain), batch)


class _Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = build("mistral", use_cache=False)

    def forward(self, first, second, attention_mask):
        self.lm(first, attention_mask)
        return self.lm(second).logits


@pytest.mark.parametrize("length", [14, 24])
def test_two_passes_in_one_call_keep_their_own_tokens(uncompiled, varied, length):
    plain, model = twins(_Pair(), skip_padding="always")
    first = padded((14, 6))
    inputs = first["input_ids"], unmasked(2, length)["input_ids"], first["attention_mask"]
    torch.testing.assert_close(model(*inputs), plain(*inputs))


@pytest.mark.parametrize("whole", [False, True])
def test_a_reentrant_checkpoint_recomputes_at_forwards_length(uncompiled, varied, whole):
    """Or dropout would draw another mask."""
    _, model = twins(llama() if whole else checkpointed(llama(), use_reentrant=True))
    x, original = torch.randn(2, 11, SIZES["hidden_size"]), F.scaled_dot_product_attention

    def run(x):
        return model(inputs_embeds=x).logits

    with mock.patch.object(F, "scaled_dot_product_attention", wraps=original) as spy:
        x.requires_grad_()
        (checkpoint(run, x, use_reentrant=True) if whole else run(x)).sum().backward()
    lengths = [call.args[0].shape[2] for call in spy.call_args_list if len(call.args[0]) == 2]
    assert lengths == lengths[:1] * 2 * SIZES["num_hidden_layers"]


def test_batches_of_like_size_make_the_same_call(uncompiled, varied):
    models, calls = twins(llama()), []

    def attend(q, k, v, sinks, offsets, launches, *rest, original=interface.varlen_attention):
        if len(q) > 16:  # or it is a probe
            calls.append((q.shape, offsets.shape, *launches.tolist()))
        return original(q, k, v, sinks, offsets, launches, *rest)

    with mock.patch.object(interface, "varlen_attention", attend):
        for batch in (padded((90, 41, 3)), padded((60, 61, 62, 63)), packed([100, 70, 30])):
            compare(*models, batch)
    assert len(set(calls)) == 1 and calls[0][0][0] == 256


def test_rounding_up_compiles_nothing_more(no_inductor):
    plain, model = twins(llama())
    for length in range(17, 20):
        step(model, unmasked(2, length))
    graphs = backend.runs.graphs
    said = [compare(plain, model, unmasked(2, x)) for x in range(20, 28)]
    assert "rounded up" in said[-1] and backend.runs.graphs == graphs


def test_the_copies_in_a_flat_batch_change_no_rounding(no_inductor, monkeypatch):
    _, model = twins(llama(num_hidden_layers=2), policy="always")
    batch = padded((20, 11, 3))
    rounded = step(model, batch)[1]
    monkeypatch.setattr(padding, "_TILE", 1)
    assert error(rounded, step(model, batch)[1]) < 1e-3
