"""Unmodified models from transformers train with every block linear in FP8, and not the head."""

import copy

import pytest
import torch
import transformers as hf

import fp8inductor
from tests.helpers import error, fp8, our_warnings
from tests.models import SIZES, in_fp8, linears, llama, tokens

GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 16, "use_cache": False}
GPT2 = {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 96, "use_cache": False}
T5 = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4, "vocab_size": 96}

# Each with what the names of its blocks contain.
FAMILIES = {
    "llama": (llama, "layers."),
    "qwen": (lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**GROUPED)), "layers."),
    "gemma": (lambda: hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**GROUPED)), "layers."),
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2)), ".h."),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES)), "layer."),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(**T5, decoder_start_token_id=0, use_cache=False)
        ),
        "block.",
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=32, patch_size=8)),
        "layer",
    ),
}


def build(family, device="cpu"):
    make, blocks = FAMILIES[family]
    model = make().to(device).eval()  # without dropout
    if family == "vit":
        batch = {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([0, 1, 1, 1])}
    else:
        batch = dict.fromkeys(("input_ids", "labels"), tokens())
    return model, {name: x.to(device) for name, x in batch.items()}, linears(model, blocks)


def gradient(model, batch):
    model.zero_grad()
    model(**batch).loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.interpreted
def test_training_after_prepare(device, family):
    plain, batch, expected = build(family, device)
    model = fp8inductor.prepare(copy.deepcopy(plain), {"policy": "always"})
    with our_warnings() as said:
        assert in_fp8(model, **batch) == expected
    assert len(said) == (family == "bert")  # its head starts with an ordinary linear
    assert 0.001 < error(gradient(model, batch), gradient(plain, batch)) < 0.3

    optimizer, first = torch.optim.AdamW(model.parameters(), 2e-3), model(**batch).loss
    for _ in range(10):
        gradient(model, batch)
        optimizer.step()
    assert model(**batch).loss < 0.8 * first


@pytest.mark.parametrize("family", FAMILIES)
def test_the_plan_for_a_whole_model(no_inductor, family):
    model, batch, expected = build(family)
    others = {"cls.predictions.transform.dense"} if family == "bert" else set()
    assert in_fp8(fp8(model.train()), **batch) == expected | others
