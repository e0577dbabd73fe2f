"""Masks in the blocks' FP8 graphs."""

import peft
import pytest
import torch
from torch._dynamo.utils import counters
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)

import fp8inductor
from fp8inductor import backend
from fp8inductor.runtime.masks import feature
from tests.helpers import error, our_warnings
from tests.masks.batches import compare, is_fast, is_flat, on, packed, padded, step, twins, unmasked
from tests.masks.families import build
from tests.models import checkpointed, linears, llama

FP8 = {"policy": "always", "strict": True}


def _in_fp8(plain, device, batches):
    """Returns the first call's report, having checked that masks add nothing to FP8's error."""
    plain = plain.to(device)
    _, model = twins(plain, **FP8)
    _, dense = twins(plain, **FP8, fast_attention=False)
    with our_warnings() as said, fp8inductor.capture() as reports:
        for batch in batches:
            exact = step(plain, on(device, batch))[1]
            with torch.autocast(device, torch.bfloat16):
                ours, theirs = (error(step(x, on(device, batch))[1], exact) for x in (model, dense))
            assert 0.01 < ours < 1.3 * theirs
    assert not said
    return reports[0]


@pytest.mark.interpreted
@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_oss", "qwen3_moe", "deepseek_v3"])
def test_a_family_in_fp8(device, family):
    batches = padded((40, 21, 9)), packed([15, 19, 6]), padded((40, 21, 9), labels="all")
    # Each token takes all experts, or rounding would flip a few of the routers' choices.
    plain = build(family, num_hidden_layers=2, num_experts_per_tok=4).train()
    report = _in_fp8(plain, device, batches)
    assert any(map(is_flat, report.notes))
    assert all("output_capturing" in x.source for x in report.graph_breaks)  # of router logits


@pytest.mark.interpreted
@pytest.mark.slow
def test_lora_with_checkpoints(device):
    lora = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    plain = peft.get_peft_model(checkpointed(llama()), lora)
    assert is_flat(_in_fp8(plain, device, [padded((40, 21, 9))]).notes[-1])


@pytest.mark.interpreted
@pytest.mark.slow
def test_a_lengthened_batch_in_fp8(device, monkeypatch):
    monkeypatch.setattr(feature, "_FEW_SHAPES", 0)
    report = _in_fp8(llama(num_hidden_layers=2), device, [unmasked(2, x) for x in (41, 23, 50)])
    assert "rounded up" in report.notes[-1]


@pytest.mark.parametrize("cache", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.interpreted
def test_any_padded_batch_takes_one_graph_for_all_blocks(device, cache):
    plain = llama(num_hidden_layers=3, num_key_value_heads=2, use_cache=cache).to(device)
    _, model = twins(plain, **FP8)
    runs = backend.runs.count
    with fp8inductor.capture() as reports:
        for lengths in [(20, 11, 3), (9, 31), (5, 6, 7, 8)]:
            batch = on(device, padded(lengths))
            with torch.autocast(device, torch.bfloat16):
                _, gradient = step(model, batch)
            assert 0.01 < error(gradient, step(plain, batch)[1]) < 0.15
    (report,) = reports
    assert {x.name: x.shape[0] for x in report.sites} == dict.fromkeys(linears(model, "layers"), 64)
    assert report.notes[-1] == "skip_padding: the blocks ran on 34 of 60 tokens"
    assert backend.runs.count - runs == 3 * 3


def test_any_mix_of_documents_takes_three_graphs(no_inductor):
    plain, model = twins(llama())
    mixes = [[5, 11]], [[16]], [[3, 4, 9]], [[9, 20]], [[40]], [[2, 3, 4, 5, 6, 7]], [[12]]
    counters.clear()
    for rows in mixes:
        model.model(**packed(*rows))
    assert counters["stats"]["unique_graphs"] <= 3
    assert is_fast(compare(plain, model, packed([6, 7])))


def test_a_graph_break_inside_a_checkpoint(no_inductor, monkeypatch):
    activation = type(llama().model.layers[0].mlp.act_fn)
    monkeypatch.setattr(activation, "forward", torch.compiler.disable(lambda _, x: x.sin()))
    assert is_flat(compare(*twins(checkpointed(llama())), padded()))


@pytest.mark.parametrize("wrapped", ["DecoderLayer", "Attention"])
def test_torchs_checkpoint_wrapper(no_inductor, wrapped):
    plain = llama()
    apply_activation_checkpointing(plain, check_fn=lambda x: type(x).__name__.endswith(wrapped))
    assert is_flat(compare(*twins(plain), padded()))


@pytest.mark.slow
@pytest.mark.interpreted
def test_the_monitor_and_cached_weights_change_nothing():
    plain, batch = llama(), padded()
    models = [
        twins(plain, **FP8, **x)[1] for x in ({}, {"monitor_every": 1, "cache_weights": True})
    ]
    with our_warnings() as said:
        assert torch.equal(*(step(x, batch)[1] for x in models))
    assert not said and 22 < fp8inductor.stats(models[1])["fp8/worst_sqnr"] < 34


@pytest.mark.gpu
def test_a_batch_waits_for_the_device_once_more_than_transformers_does():
    plain, batch = llama(num_hidden_layers=4).cuda().bfloat16(), on("cuda", padded())
    counts = []
    for model in (twins(plain, **FP8, fast_attention=x)[1] for x in (False, True)):
        step(model, batch)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchronizing") as caught:
                step(model, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        counts.append(len(caught))
    assert counts[1] <= counts[0] + 1
