"""When the model's own attention runs, or padding is computed. Results are then the model's own."""

import copy
import functools
import gc
import logging
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

import fp8inductor
from tests.helpers import error
from tests.masks.batches import compare, is_fast, is_flat, packed, padded, step, twins
from tests.masks.families import build
from tests.models import checkpointed, llama

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.mark.parametrize(
    ("batch", "why"),
    [
        (lambda: padded(labels="all"), "a label counts a padded position"),
        (lambda: padded(side="left"), "a label counts a padded position"),
        (lambda: padded(labels=None), "no labels"),
        (lambda: padded(labels=None, side="left"), "no labels"),
        (lambda: padded() | {"output_hidden_states": True}, "the blocks' outputs"),
    ],
)
def test_padding_that_may_count_is_computed_as_the_model_does(batch, why):
    said = compare(*twins(llama()), batch())
    assert is_fast(said) and why in said


def test_labels_that_are_shifted_already_count_as_they_are():
    batch = padded(side="left")
    assert is_flat(compare(*twins(llama()), batch | {"shift_labels": batch["labels"]}))


def test_the_options():
    plain, batch = llama(), padded(labels=None)
    assert "'never'" in compare(*twins(plain, exclude=["*"], skip_padding="never"), padded())
    assert not compare(*twins(plain, exclude=["*"], fast_attention=False), padded())
    _, model = twins(plain, exclude=["*"], skip_padding="always")
    actual, expected = (
        x(batch["input_ids"], batch["attention_mask"]).logits for x in (model, plain)
    )
    is_real = batch["attention_mask"].bool()
    assert error(actual[is_real], expected[is_real]) < 1e-5 and not actual[~is_real].any()


def _with_custom_mask():
    visible = torch.ones(3, 1, 20, 20, dtype=torch.bool).tril()
    return padded() | {"attention_mask": visible}


@pytest.mark.parametrize(
    ("settings", "batch", "why"),
    [
        ({}, _with_custom_mask, "custom mask"),
        ({"attn_implementation": "eager"}, padded, "you chose eager"),
        ({"attention_dropout": 1e-9}, padded, "dropout"),
        ({"head_dim": 264}, padded, "wider than 256"),
        ({}, lambda: padded() | {"output_attentions": True}, "asks for its weights"),
        ({}, lambda: padded() | {"attention_mask": (torch.arange(60) % 4 < 3).view(3, 20)}, "gaps"),
        ({}, lambda: padded((0, 0), length=8, labels="all"), "not made of documents"),
        ({}, lambda: packed(140 * [1, 2]), "too many and too short"),
    ],
)
def test_the_models_own_attention_runs(settings, batch, why):
    said = compare(*twins(llama(**settings)), batch())
    assert why in said and "attention ran on" not in said


def test_a_custom_mask_is_not_kept():
    _, model = twins(llama())
    batch = _with_custom_mask()
    model(**batch)
    mask = weakref.ref(batch.pop("attention_mask").untyped_storage())
    gc.collect()
    assert mask() is None


def test_an_attention_function_that_was_replaced_is_kept(monkeypatch):
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    sdpa = functions["sdpa"]

    def sharper(module, query, *args, **kwargs):
        return sdpa(module, 2 * query, *args, **kwargs)

    monkeypatch.setitem(functions._local_mapping, "sdpa", sharper)
    assert "more than its arguments" in compare(*twins(llama()), padded())


def test_generation_and_a_cache_that_the_model_makes():
    plain, model = twins(llama(use_cache=True, pad_token_id=0).eval())
    batch = padded(side="left", labels="answer")
    prompts = {k: batch[k] for k in ("input_ids", "attention_mask")}
    assert torch.equal(*(x.generate(**prompts, max_new_tokens=3) for x in (model, plain)))

    assert is_flat(compare(plain, model, batch))
    more = torch.full((3, 1), 9), nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
    logits = [x(*more, None, x(**batch).to_tuple()[2]).logits for x in (model, plain)]
    assert error(*logits) < 1e-5


class _Mixer(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.linear = mix, nn.Linear(64, 64)
        self.register_buffer("table", torch.randn(2048, 64))

    def forward(self, x):
        return self.linear(self.mix(self, x))


MIXERS = {
    "shift": lambda _, x: x.roll(1, 1),
    "sum": lambda _, x: x.cumsum(1),
    "mean": lambda _, x: x - x.mean((0, 1)),
    "softmax": lambda _, x: x.softmax(1),
    "pad": lambda _, x: nn.functional.pad(x, (0, 0, 1, -1)),
    "position": lambda self, x: x + self.table[: x.shape[1]],
    "length": lambda _, x: x / x.shape[1],
    "linear attention": lambda _, x: x @ (x.mT @ x) / 64,
    "convolution": lambda self, x: torch.conv1d(
        x.mT, self.table[:64, None, :3], None, 1, 1, 1, 64
    ).mT,
}


@pytest.mark.parametrize("name", MIXERS)
def test_one_block_that_mixes_tokens_keeps_all_padded(name):
    plain = llama()
    plain.model.layers[1].mlp = _Mixer(MIXERS[name])
    said = compare(*twins(plain), padded())
    assert is_fast(said) and "because LlamaDecoderLayer" in said


def test_hooks_see_the_shapes_and_masks_that_they_know():
    plain, model = twins(llama())
    assert is_flat(compare(plain, model, padded()))
    seen, layer = [], model.model.layers[1]
    with layer.mlp.register_forward_hook(lambda _, args, out: seen.append(out.shape)):
        assert "a hook inside a block" in compare(plain, model, padded())

    def look(_, args, kwargs):
        seen.append(kwargs["attention_mask"].shape)

    with layer.self_attn.register_forward_pre_hook(look, with_kwargs=True):
        assert "may use the mask" in compare(plain, model, padded())
    assert seen == [(3, 20, 64), (3, 1, 20, 20)]
    assert is_flat(compare(plain, model, padded()))


class _Editing(transformers.LlamaModel):
    """Edits the hidden states between blocks, in place."""

    def forward(self, input_ids, attention_mask, **_):
        x, at = self.embed_tokens(input_ids), torch.arange(input_ids.shape[1])[None]
        mask = (at <= at.t()) & attention_mask.bool()[:, None, None]
        for layer in self.layers:
            x = layer(x, attention_mask=mask, position_embeddings=self.rotary_emb(x, at))
            x[:, :2] += 1
        return transformers.modeling_outputs.BaseModelOutputWithPast(self.norm(x))


def test_an_edit_between_blocks_is_not_lost():
    plain = llama()
    plain.model = _Editing(plain.config)
    assert is_flat(compare(*twins(plain, exclude=["*"], skip_padding="always"), padded()))


class _Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


def test_code_after_the_blocks_may_mix_tokens():
    models = twins(llama())
    for model in models:
        model.model.norm.register_forward_hook(lambda _, args, out: out + out.mean(1, True))
    assert "a hook on LlamaRMSNorm may carry" in compare(*models, padded())
    plain = llama()
    plain.model.norm = _Recurrent(64, 32, batch_first=True, bidirectional=True)
    assert "_Recurrent may carry" in compare(*twins(plain), padded())


class _Caching(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)
        self.caches = {"default": []}

    def forward(self, x):
        self.caches["default"].append(x.device.type)
        return super().forward(x)


def test_a_probe_leaves_the_model_as_it_was():
    plain = llama()
    plain.model.layers[0].mlp = _Caching()
    plain, model = twins(plain)
    assert is_flat(compare(plain, model, padded()))
    assert model.model.layers[0].mlp.caches == {"default": ["cpu"]}


def test_a_probe_gives_no_kernel_a_null_pointer():
    plain, pointers = llama(), []
    for layer in plain.model.layers:
        layer.mlp = _Mixer(lambda _, x: pointers.append(x.data_ptr()) or x)
    assert "_Mixer needs" in compare(*twins(plain), padded())
    assert pointers and all(pointers)


class _CheckpointedAround(GPT2Block):
    def __call__(self, *args, **kwargs):
        call = functools.partial(nn.Module.__call__, self, **kwargs)
        return checkpoint(call, *args, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_offloaded_checkpoint_recomputes_what_forward_ran(reentrant):
    plain = build("gpt2", attn_pdrop=0.0, resid_pdrop=0.5, embd_pdrop=0.0, use_cache=False).train()
    for block in plain.transformer.h:
        block.__class__, block.reentrant = _CheckpointedAround, reentrant
    batch, gradients = padded(), []
    for model in twins(plain):
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.clone):
            gradients.append(step(model, batch)[1])
    assert error(*gradients) < 1e-4


def test_threads_that_share_a_model():
    plain, model = twins(llama().eval())
    batches = 20 * [padded(), padded((20, 20))]
    with ThreadPoolExecutor(4) as pool:
        losses = list(pool.map(lambda x: model(**x).loss, batches))
    assert error(torch.stack(losses), torch.stack([plain(**x).loss for x in batches])) < 1e-5


def test_a_decoder_with_cross_attention_fills_its_own_cache():
    plain = build("gpt2", add_cross_attention=True)
    assert "EncoderDecoderCache" in compare(*twins(plain), padded())


def test_a_backbone_that_is_called_alone_keeps_its_padding():
    plain, model = twins(llama())
    batch = padded(labels=None)
    assert error(*(x.model(**batch).last_hidden_state for x in (model, plain))) < 1e-5


@pytest.mark.parametrize("reentrant", [False, True])
def test_some_blocks_are_checkpointed_and_nothing_is_kept(reentrant):
    plain, model = twins(checkpointed(llama(num_hidden_layers=4), use_reentrant=reentrant))
    model.model.layers[2].gradient_checkpointing = False
    assert is_flat(compare(plain, model, padded()))
    kept = []
    model = fp8inductor.prepare(model, exclude=["*"], skip_padding="always")
    model.model.norm.register_forward_pre_hook(lambda _, args: kept.append(weakref.ref(args[0])))
    model(**padded())
    gc.collect()
    assert kept[0]() is None


def test_two_forward_passes_before_one_backward():
    models, batches = twins(checkpointed(llama())), [padded(), padded((4, 20, 9)), packed([7, 9])]
    for model in models:
        sum(model(**x).loss for x in batches).backward()
    assert error(*(x.model.embed_tokens.weight.grad for x in models)) < 1e-5


def test_nothing_stays_on_the_model_after_an_error():
    plain, model = twins(llama())
    assert is_flat(compare(plain, model, padded()))
    model.model.layers[0].self_attn.attention_dropout = 0.5
    with pytest.raises(RuntimeError, match="Call prepare again"):
        model(**padded())
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert all(x.self_attn.config is each.config for x in each.model.layers)
    assert fp8inductor.prepare(model)(**padded()).loss.isfinite()


def test_the_log_says_each_thing_once(caplog):
    _, model = twins(llama())
    with caplog.at_level(logging.INFO, "fp8inductor"), torch.inference_mode():
        model(**padded())
        model(**padded((8, 20)))
    assert [x.message for x in caplog.records if x.name == "fp8inductor"] == [
        "fast_attention: attention ran on 24% of the mask's pairs of tokens",
        "skip_padding: the blocks ran on 34 of 60 tokens",
    ]


def test_a_batch_of_padding_alone():
    plain, model = twins(llama())
    batch = padded((0, 0), length=8)
    assert torch.equal(model(**batch).logits, plain(**batch).logits)
