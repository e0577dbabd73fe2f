"""Loss, gradients and logits are the model's own, in each of transformers' families."""

from unittest import mock

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fp8inductor.runtime.masks import feature, spans
from tests.masks.batches import compare, is_fast, is_flat, packed, padded, step, twins, unmasked
from tests.masks.families import TINY, build
from tests.models import SIZES

pytestmark = pytest.mark.usefixtures("uncompiled")

TEXT = SIZES | {"num_key_value_heads": 2, "pad_token_id": 0, "initializer_range": 0.1}
IMAGE = 95


def _kinds(plain, model):
    """What ran for padding that is ignored, on each side; for padding that counts; and packed."""
    batches = padded(), padded(side="left", labels="answer"), padded(labels="all")
    said = [compare(plain, model, x) for x in (*batches, padded(side="left"), packed([5, 9], [14]))]
    return " ".join("flat" if is_flat(x) else "fast" if is_fast(x) else "own" for x in said)


@pytest.mark.parametrize(
    "family",
    [
        *("qwen2", "phi3", "gpt2", "olmo2"),
        *("mistral", "gemma3_text"),  # windows
        *("mixtral", "qwen3_moe"),  # router losses
        "deepseek_v3",  # values narrower than keys
        "gpt_oss",  # sinks
    ],
)
def test_padding_is_skipped(family):
    assert _kinds(*twins(build(family))) == "flat flat fast fast fast"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_next", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}),
        ("falcon_h1", {"use_cache": False}),
    ],
)
def test_a_hybrid_keeps_its_padding(family, settings):
    assert _kinds(*twins(build(family, **settings))) == "fast fast fast fast fast"


def test_a_soft_cap_is_applied_as_the_model_applies_it():
    """Older transformers runs Gemma 2 under SDPA, without its cap."""
    models = twins(build("gemma2", attn_logit_softcapping=0.05))
    assert is_flat(compare(*models, padded())) and is_fast(compare(*models, packed([5, 9], [14])))


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss"])
def test_windowed_and_full_layers_share_one_wait_for_the_device(family):
    _, model = twins(build(family, layer_types=["sliding_attention", "full_attention"] * 2))
    step(model, padded())
    with mock.patch.object(spans, "read_all", wraps=spans.read_all) as reads:
        step(model, padded((9, 14)))
    assert [len(call.args[0]) for call in reads.call_args_list] == [2]


def test_an_encoder():
    models = twins(transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)).eval())
    assert is_flat(compare(*models, padded()))
    assert "no labels" in compare(*models, padded(labels=None))


def test_an_encoder_and_a_decoder():
    sizes = {"encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    config = transformers.BartConfig(vocab_size=96, d_model=64, use_cache=False, **sizes)
    models = twins(transformers.BartForConditionalGeneration(config).eval())
    target = padded((9, 4, 7))
    target = {"labels": target["labels"], "decoder_attention_mask": target["attention_mask"]}
    said = compare(*models, padded() | target)
    assert "attention ran on" in said and not is_flat(said)


def _with_images(count):
    batch = padded((20, 11, 7))
    batch["input_ids"][:, 1 : 1 + count] = IMAGE
    return batch, (batch["input_ids"] == IMAGE).int()


def test_images_with_positions_in_three_dimensions():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "patch_size": 2, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLConfig(
        text_config=TEXT | {"head_dim": 16, "rope_parameters": rope},
        vision_config=vision,
        image_token_id=IMAGE,
    )
    batch, kinds = _with_images(4)
    batch |= {"mm_token_type_ids": kinds, "image_grid_thw": torch.tensor(3 * [[1, 4, 4]])}
    batch["pixel_values"] = torch.randn(3 * 16, 3 * 2 * 2 * 2)
    assert is_flat(compare(*twins(transformers.Qwen3VLForConditionalGeneration(config)), batch))


def test_images_that_attend_both_ways_keep_the_models_attention():
    vision = {k: SIZES[k] for k in SIZES if k != "vocab_size"} | {"image_size": 8, "patch_size": 2}
    config = transformers.Gemma3Config(
        text_config=TEXT | {"head_dim": 16, "sliding_window": TINY["sliding_window"]},
        vision_config=vision,
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
    )
    models = twins(transformers.Gemma3ForConditionalGeneration(config))
    batch, kinds = _with_images(4)
    batch |= {"token_type_ids": kinds, "pixel_values": torch.randn(3, 3, 8, 8)}
    assert "not made of documents" in compare(*models, batch)
    assert is_flat(compare(*models, padded() | {"token_type_ids": 0 * kinds}))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_no_family_gets_another_result(family, monkeypatch):
    try:
        with torch.device("meta"):
            assert sum(x.numel() for x in build(family).parameters()) < 2e7
        plain, model = twins(build(family))
        for batch in (padded(), packed([5, 9], [14])):
            assert torch.equal(step(plain, batch)[1], step(plain, batch)[1])
    except Exception as error:
        pytest.skip(f"it has no tiny form that runs repeatably: {error!r:.80}")
    _kinds(plain, model)
    monkeypatch.setattr(feature, "_FEW_SHAPES", 0)
    for batch in (unmasked(3, 11), packed([5, 9], [14])):
        compare(plain, model, batch)
