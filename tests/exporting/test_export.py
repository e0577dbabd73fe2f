"""Layouts, wrappers and refusals, and the helpers that the other tests of `export` share."""

import copy
import json

import accelerate
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

import fp8inductor
from fp8inductor.core.diagnostics import Fp8DidNotRunError
from fp8inductor.kernels import reference
from tests.models import SIZES, linears, llama, tokens

E4M3 = torch.float8_e4m3fn
WIDE = {"hidden_size": 128, "intermediate_size": 256}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "num_key_value_heads": 4}
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def build(family, auto=AutoModelForCausalLM, **settings):
    config = transformers.AutoConfig.for_model(family, **SIZES | {"pad_token_id": 0} | settings)
    return auto.from_config(config).eval()


def with_uneven_rows(model):
    """Random rows are so alike that they would pass with each other's scales."""
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.data *= 2 ** (-4 * torch.rand(*parameter.shape[:-1], 1))
            parameter.data[..., :128, :128] /= 4
    return model


def tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def in_fp8(folder):
    return {key.removesuffix(".weight") for key, x in tensors(folder).items() if x.dtype == E4M3}


def config(folder):
    return json.loads((folder / "config.json").read_text())


def ignored(folder):
    settings = config(folder)["quantization_config"]
    return set(settings["ignore" if "ignore" in settings else "ignored_layers"])


def contents(folder):
    return {k: (x.dtype, x.shape, x.view(torch.uint8).tolist()) for k, x in tensors(folder).items()}


def exported(model, folder, options=None):
    fp8inductor.export(model, folder, options)
    return contents(folder)


def error(got, expected):
    return (
        (got.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-9)
    ).item()


@torch.no_grad()
def assert_loads(model, folder, auto=AutoModelForCausalLM):
    loaded, report = auto.from_pretrained(folder, output_loading_info=True, dtype=model.dtype)
    assert not any(report.values())
    x = tokens()
    assert 0 < error(loaded(x).logits, model.eval()(x).logits) < 0.1
    weights = loaded.state_dict()  # the first call has dequantised them
    assert max(error(weights[key], x) for key, x in model.state_dict().items()) < 0.04


def assert_refused(model, folder, message, options=None):
    with pytest.raises(ValueError, match=message):
        fp8inductor.export(model, folder, options)
    assert not list(folder.parent.iterdir())


class Layer(nn.Module):
    def __init__(self, *sizes):
        super().__init__()
        self.proj = nn.Linear(*sizes)

    def forward(self, x):
        return self.proj(x)


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("recipe", "sizes", "autocast"),
    [("rowwise", (72, 40), True), ("tensorwise", (72, 40), False), ("blockwise", (256, 40), False)],
)
def test_the_bytes_are_those_that_the_forward_casts(recipe, sizes, autocast, out, monkeypatch):
    model, made, run = with_uneven_rows(Layer(*sizes)), [], reference.run
    fp8inductor.prepare(model, {"recipe": recipe})
    with torch.autocast("cpu", enabled=autocast), monkeypatch.context() as patch:
        patch.setattr(reference, "run", lambda *args: made.append(run(*args)) or made[-1])
        model(torch.randn(3, sizes[0]))
    fp8inductor.export(model, out, {"recipe": recipe})
    saved, made = tensors(out), [x for results in made for x in results]
    assert saved["proj.weight"].dtype == E4M3 and saved["proj.weight"].shape == sizes[::-1]
    data = [x[:40, : sizes[0]].view(torch.uint8) for x in made if x.dtype == E4M3]
    assert any(torch.equal(x, saved["proj.weight"].view(torch.uint8)) for x in data)
    scale = saved["proj.weight_scale_inv" if recipe == "blockwise" else "proj.weight_scale"]
    assert scale.shape == ((1, 2) if recipe == "blockwise" else (40, 1))
    scales = [x[:40] if x.dim() else x.expand_as(scale) for x in made if x.dtype == torch.float32]
    assert any(torch.equal(x, scale) for x in scales)
    assert torch.equal(saved["proj.bias"], model.proj.bias)


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "rowwise_with_gw_hp", "blockwise"])
def test_transformers_loads_each_recipe(recipe, out):
    model = with_uneven_rows(llama(**WIDE, tie_word_embeddings=True)).bfloat16()
    before = copy.deepcopy(model)
    fp8inductor.export(model, out, {"recipe": recipe, "exclude": ["*.0.mlp.down_proj"]})
    kept = ["lm_head", "model.layers.0.mlp.down_proj"]
    assert in_fp8(out) == linears(model) - set(kept)
    kept.insert(0, "layers.0.mlp.down_proj")  # its name under AutoModel
    lists = ["modules_to_not_convert", "ignored_layers"] if recipe == "blockwise" else ["ignore"]
    assert all(config(out)["quantization_config"][name] == kept for name in lists)
    assert "lm_head.weight" not in tensors(out) and (out / "generation_config.json").exists()
    assert_loads(model, out)
    assert model.config.to_dict() == before.config.to_dict()
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("tied", [False, True])
def test_the_option_head_leaves_a_served_head_in_high_precision(tied, out):
    model = build("gemma2", tie_word_embeddings=tied, head_dim=16, num_key_value_heads=4)
    fp8inductor.export(model, out, {"head": "all", "strict": True})
    assert in_fp8(out) == linears(model) - {"lm_head"} and "lm_head" in ignored(out)
    assert config(out)["tie_word_embeddings"] == tied == ("lm_head.weight" not in tensors(out))
    assert_loads(model, out)


def test_an_included_head_is_cast_unless_it_is_tied(tmp_path, out):
    model, options = llama(), {"include": ["lm_head"]}
    with pytest.warns(UserWarning, match="lm_head is exported in FP8"):
        fp8inductor.export(model, out, options)
    assert in_fp8(out) == linears(model) and "lm_head" not in ignored(out)
    assert_loads(model, out)
    with pytest.warns(UserWarning, match="lm_head is exported in high precision.*tied"):
        tied = exported(llama(tie_word_embeddings=True), tmp_path / "tied", options)
    assert "lm_head.weight" not in tied and config(tmp_path / "tied")["tie_word_embeddings"]


def test_a_plain_models_head_follows_the_option(out):
    model = nn.ModuleDict({"body": nn.Linear(32, 32), "head": nn.Linear(32, 32)})
    fp8inductor.export(model, out, {"head": "all"})
    assert in_fp8(out) == {"body", "head"}


def test_the_configs_dtype_is_the_one_that_the_model_computes_in(tmp_path):
    def dtype(model, name):
        fp8inductor.export(model, tmp_path / name)
        return config(tmp_path / name)["dtype"]

    model = llama()
    assert dtype(model, "masters") == "bfloat16"
    assert torch.equal(tensors(tmp_path / "masters")["model.norm.weight"], model.model.norm.weight)
    with torch.autocast("cpu", torch.float16):
        assert dtype(model, "autocast") == "float16"
    model.half().model.embed_tokens.float()
    assert dtype(model, "mixed") == "float16"


def test_the_configs_dtype_follows_accelerate(out):
    try:
        accelerator = accelerate.Accelerator(mixed_precision="fp16", cpu=True)
        accelerator.native_amp = True  # as it is on a GPU
        fp8inductor.export(accelerator.prepare(llama()), out)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert config(out)["dtype"] == "float16"


def test_a_head_that_is_no_longer_tied_is_written(out):
    model = llama(tie_word_embeddings=True)
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    fp8inductor.export(model, out, {"head": "backward"})
    assert "lm_head" not in in_fp8(out) and not config(out)["tie_word_embeddings"]
    assert_loads(model, out)


def test_experts_are_split_and_routers_stay(out):
    model = with_uneven_rows(build("mixtral", **EXPERTS))
    options = {"recipe": "tensorwise", "policy": "always", "exclude": ["*.0.mlp.experts"]}
    fp8inductor.export(model, out, options)
    moe = "model.layers.{}.block_sparse_moe".format
    experts = {f"{moe(1)}.experts.{e}.w{w}" for e in range(3) for w in (1, 2, 3)}
    assert in_fp8(out) == linears(model, "self_attn") | experts
    assert len(tensors(out)[f"{moe(1)}.experts.2.w3.weight_scale"].unique()) > 1  # by row
    kept = ignored(out)
    assert {f"{moe(1)}.gate", "model.layers.1.mlp.gate", f"{moe(0)}.experts.0.up_proj"} <= kept
    assert not any(name.startswith(f"{moe(1)}.experts") for name in kept)
    assert_loads(model, out)


def test_an_included_router_stays_with_a_warning(out):
    model, options = build("mixtral", **EXPERTS), {"include": ["*.gate"]}
    with pytest.raises(Fp8DidNotRunError, match="no router"):
        fp8inductor.export(model, out, options | {"strict": True})
    with pytest.warns(UserWarning, match=r"layers.\*.mlp.gate is exported in high precision"):
        fp8inductor.export(model, out, options)
    assert not any(name.endswith("gate") for name in in_fp8(out))


def test_weights_that_the_checkpoint_joins(out):
    auto = transformers.AutoModelForMaskedLM
    model = with_uneven_rows(build("nomic_bert", auto, **WIDE))
    assert_refused(model, out, "k_proj in high precision.*one tensor", {"exclude": ["*.k_proj"]})
    assert_refused(model, out, "q_proj.*scales of their blocks", {"recipe": "blockwise"})
    fp8inductor.export(model, out, {"recipe": "tensorwise"})
    scales = [x for key, x in tensors(out).items() if key.endswith("Wqkv.weight_scale")]
    assert [len(x.unique()) for x in scales] == [3, 3]
    assert_loads(model, out, auto)


def test_wrappers_change_nothing(tmp_path):
    model, options = llama(), {"exclude": ["*.0.self_attn.o_proj"]}
    expected = exported(model, tmp_path / "plain", options)
    assert exported(torch.compile(model), tmp_path / "compiled", options) == expected
    assert exported(fp8inductor.prepare(model, options), tmp_path / "prepared") == expected
    model.model.layers[0] = torch.compile(model.model.layers[0])
    assert exported(model, tmp_path / "block", options) == expected


def test_lora_must_be_merged(out):
    settings = peft.LoraConfig(r=32, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama(), settings)
    assert_refused(model, out, r"layers.\*.self_attn.q_proj: the adapters are not merged")
    model.merge_adapter()
    merged = exported(model, out)
    assert config(out)["architectures"] == ["LlamaForCausalLM"]
    plain = model.unload()
    assert exported(plain, out.with_name("unloaded")) == merged
    assert_loads(plain, out)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"trainable_token_indices": [3, 5]},
        {"modules_to_save": ["lm_head", "norm"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_peft_wrappers_export_the_weights_in_use(settings, tied, out):
    lora = peft.LoraConfig(target_modules=["q_proj"], **settings)
    model = peft.get_peft_model(llama(tie_word_embeddings=tied), lora)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.02 * torch.randn_like(parameter)
    model.merge_adapter()
    fp8inductor.export(model, out)
    assert "model.embed_tokens.weight" in tensors(out)
    model.unmerge_adapter()
    assert_loads(model.merge_and_unload(), out)


def test_a_subclass_is_exported_as_the_class_that_servers_know(out):
    class Logged(transformers.LlamaForCausalLM):
        def __init__(self, config, log):
            super().__init__(config)

    fp8inductor.export(Logged(llama().config, []), out)
    assert config(out)["architectures"] == ["LlamaForCausalLM"]


def test_a_constructors_switch_is_no_mismatch(out):
    model = transformers.BertModel(transformers.BertConfig(**SIZES), add_pooling_layer=False)
    fp8inductor.export(model, out)
    assert in_fp8(out) == linears(model)


def changed(change):
    model = llama()
    change(model, model.model.layers[1].mlp.down_proj)
    return model


BLOCKS = {"recipe": "blockwise"}
REFUSED = {
    r"h.\*.attn.c_attn.*no blocks into a Conv1D": (lambda: build("gpt2", hidden_size=128), BLOCKS),
    "mlp.experts: experts train with a scale for each row": (
        lambda: build("mixtral", **EXPERTS),
        BLOCKS,
    ),
    "no weight would be in FP8.*whole blocks": (llama, BLOCKS),
    "lm_head: servers read no output head": (llama, BLOCKS | {"include": ["lm_head"]}),
    "v_proj in FP8 and .*k_proj in high precision": (llama, {"exclude": ["*.k_proj"]}),
    "gate_proj in FP8 and model.layers.0.mlp.up_proj": (llama, {"exclude": ["*.0.mlp.up_proj"]}),
    "no weight would be in FP8": (llama, {"exclude": ["*"]}),
    "unknown option 'recipy'": (llama, {"recipy": "rowwise"}),
    "already quantised": (lambda: llama(quantization_config={"quant_method": "fp8"}), {}),
    "down_proj.weight: it is already quantised": (lambda: changed(lambda _, x: x.to(E4M3)), {}),
    "down_proj.weight: .*meta": (lambda: changed(lambda _, x: x.to("meta")), {}),
    "down_proj: the weight is computed": (
        lambda: changed(lambda _, x: nn.utils.parametrizations.weight_norm(x)),
        {},
    ),
    f"{DOWN}: it holds an infinity": (
        lambda: changed(lambda _, x: x.weight.data[3, 5].fill_(torch.inf)),
        {},
    ),
    "model.norm.weight: .*NaN": (
        lambda: changed(lambda x, _: x.model.norm.weight.data[0].fill_(torch.nan)),
        {},
    ),
    "lacks model.norm.weight": (lambda: changed(lambda x, _: delattr(x.model, "norm")), {}),
    "down_proj.bias: the LlamaForCausalLM .* has no such tensor": (
        lambda: changed(lambda _, x: setattr(x, "bias", nn.Parameter(torch.ones(64)))),
        {},
    ),
    r"lm_head.weight: its shape is \[8, 64\], and \[96, 64\]": (
        lambda: changed(lambda x, _: setattr(x, "lm_head", nn.Linear(64, 8, bias=False))),
        {},
    ),
    "embed_tokens.token_adapter.*not merged": (
        lambda: peft.get_peft_model(
            llama(), peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[3])
        ),
        {},
    ),
    "learned prompts": (
        lambda: peft.get_peft_model(
            llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        ),
        {},
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message, out):
    make, options = REFUSED[message]
    assert_refused(make(), out, message, options)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (llama, {"exclude": ["down_proj"]}, "'down_proj' matches no layer"),
        (lambda: nn.ModuleDict({"policy": llama()}), {}, "that of its module 'policy'"),
        (lambda: nn.TransformerEncoderLayer(32, 2, 32), {}, "out_proj is exported in high"),
    ],
)
def test_warnings(make, options, message, out):
    with pytest.warns(UserWarning, match=message):
        fp8inductor.export(make(), out, options)
