"""Exports of the families whose layers servers and transformers treat in a way of their own."""

import re

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

import fp8inductor
from fp8inductor.core.diagnostics import Fp8DidNotRunError
from tests.exporting.test_export import (
    BLOCKS,
    EXPERTS,
    WIDE,
    assert_loads,
    assert_refused,
    build,
    config,
    error,
    ignored,
    in_fp8,
    tensors,
    with_uneven_rows,
)
from tests.models import SIZES, linears, llama, tokens

TEXT = SIZES | {"num_key_value_heads": 4, "head_dim": 32, "pad_token_id": 0, "use_cache": False}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
}
QWEN_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 64, "num_position_embeddings": 4, "patch_size": 2}
MULTIMODAL = {
    "qwen3_vl": (TEXT, QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": (TEXT | DELTA_NET, QWEN_VISION),
    "llava": (TEXT, SIZES | {"image_size": 8, "patch_size": 4}),
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def multimodal(family):
    text, vision = MULTIMODAL[family]
    settings = transformers.AutoConfig.for_model(
        family, text_config={**text}, vision_config={**vision}
    )
    return AutoModelForImageTextToText.from_config(settings).eval()


def is_ignored(name, folder):
    patterns = [x[3:] if x.startswith("re:") else re.escape(x) for x in ignored(folder)]
    return any(re.fullmatch(pattern, name) for pattern in patterns)


@pytest.mark.parametrize("family", MULTIMODAL)
def test_towers_and_projectors_stay_in_high_precision(family, out):
    model = multimodal(family)
    fp8inductor.export(model, out, {"strict": True})
    language = {x for x in linears(model, "language_model") if x[-9:-1] != "in_proj_" or "z" in x}
    assert len(in_fp8(out)) == len(language) and all("language_model" in x for x in in_fp8(out))
    tower = "vision_tower" if family == "llava" else "visual"
    assert is_ignored(f"{tower}.as_a_server_names_it.qkv_proj", out)
    assert config(out)["dtype"] == config(out)["text_config"]["dtype"] == "bfloat16"
    assert_loads(model, out, AutoModelForImageTextToText)


def test_an_included_tower_is_cast(out):
    model = multimodal("llava")
    fp8inductor.export(model, out, {"include": ["*.vision_tower.*"], "exclude": ["*.0.mlp.down*"]})
    cast = {name for name in in_fp8(out) if "vision_tower" in name}
    assert len(cast) == len(linears(model, "vision_tower"))
    assert not any(is_ignored(name, out) for name in cast)
    assert_loads(model, out, AutoModelForImageTextToText)


@torch.no_grad()
def test_a_multimodal_export_loads_under_the_text_classes(out):
    model, x = multimodal("qwen3_5"), tokens()
    fp8inductor.export(model, out, {"exclude": ["*.1.mlp.down_proj"]})
    causal = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    assert error(causal(x).logits, model(x).logits) < 0.1
    base = AutoModel.from_pretrained(out, dtype=torch.float32)
    assert error(base(x).last_hidden_state, model.model(x).last_hidden_state) < 0.1


def test_a_base_models_export_loads_with_a_head(out):
    model = llama(tie_word_embeddings=True)
    fp8inductor.export(model.model, out, {"exclude": ["*.0.mlp.down_proj"]})
    assert_loads(model, out)


def test_linears_outside_the_layers_stay_in_high_precision(out):
    model = build("bert", AutoModel)
    fp8inductor.export(model, out)
    assert in_fp8(out) == linears(model) - {"pooler.dense"}


def test_half_of_a_delta_nets_pair_is_refused(out):
    model, message = multimodal("qwen3_5"), "in_proj_qkv in FP8 and .*in_proj_z in high precision"
    assert_refused(model, out, message, {"exclude": ["*.in_proj_z"]})
    assert_refused(model, out, "in_proj_a in FP8 and .*in_proj_b", {"include": ["*.in_proj_a"]})


def test_layers_that_blocks_do_not_divide_stay_in_high_precision(out):
    heads = {"linear_num_value_heads": 32, "linear_value_head_dim": 4, "num_key_value_heads": 2}
    model = build("qwen3_5_text", **TEXT | WIDE | DELTA_NET | heads)
    with pytest.warns(UserWarning, match="high precision") as caught:
        fp8inductor.export(model, out, BLOCKS)
    assert re.search("in_proj_a.*whole blocks of 128 by 128", str(caught[0].message))
    # k and v have 64 rows, and q stays with them.
    kept = {x for x in linears(model) if re.search(r"in_proj_[ab]$|\.[qkv]_proj|lm_head", x)}
    assert in_fp8(out) == linears(model) - kept and kept <= ignored(out)
    assert_loads(model, out)


def test_a_small_layer_keeps_those_fused_with_it_in_high_precision(out):
    model = llama(num_key_value_heads=1)
    with pytest.warns(UserWarning, match="q_proj is exported in high precision.*fused"):
        fp8inductor.export(model, out)
    assert in_fp8(out) == linears(model, "mlp") | linears(model, "o_proj")
    assert_loads(model, out)


def test_experts_that_were_loaded_as_stacks_are_split(tmp_path, out):
    model = with_uneven_rows(build("qwen3_moe", **EXPERTS, moe_intermediate_size=32))
    model.config.save_pretrained(tmp_path / "source")
    save_file(model.state_dict(), tmp_path / "source" / "model.safetensors")
    fp8inductor.export(AutoModelForCausalLM.from_pretrained(tmp_path / "source"), out)
    assert tensors(out)["model.layers.1.mlp.experts.2.up_proj.weight_scale"].shape == (32, 1)
    assert_loads(model, out)


@pytest.mark.parametrize("family", ["gpt_oss", "granitemoe"])
def test_experts_that_loaders_read_only_as_stacks_stay_in_high_precision(family, out):
    model = build(family, **EXPERTS)
    with pytest.raises(Fp8DidNotRunError):
        fp8inductor.export(model, out, {"strict": True})
    with pytest.warns(UserWarning, match="is exported in high precision.*another shape"):
        fp8inductor.export(model, out)
    assert in_fp8(out) == linears(model, "self_attn")
    assert any(re.fullmatch(r"model.layers.1.\w+.experts.0.up_proj", x) for x in ignored(out))
    assert_loads(model, out)


@pytest.mark.parametrize("exclude", [[], ["*.experts"]])
@torch.no_grad()
def test_llama_4_gets_a_linear_for_each_expert(exclude, out):
    model, x = build("llama4_text", **EXPERTS, head_dim=16, intermediate_size=48), tokens()
    experts = model.model.layers[1].feed_forward.experts
    experts.gate_up_proj.normal_(0, 0.02).mul_(2 ** (-4 * torch.rand(96)))
    with pytest.warns(UserWarning, match="q_proj.*SGLang permutes"):
        fp8inductor.export(model, out, {"exclude": exclude})
    assert ("model.layers.1.feed_forward.experts.2.up_proj" in in_fp8(out)) != bool(exclude)
    loaded, report = AutoModelForCausalLM.from_pretrained(
        out, output_loading_info=True, dtype=torch.float32
    )
    assert not any(report.values()) and error(loaded(x).logits, model(x).logits) < 0.1
    mlp = loaded.model.layers[1].feed_forward.experts[2]
    gate_up = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
    assert error(gate_up.T, experts.gate_up_proj[2]) < 0.04
    assert error(mlp.down_proj.weight.T, experts.down_proj[2]) < 0.04


def test_conv1d_gets_one_scale_and_keeps_its_shape(out):
    model = build("gpt2", bos_token_id=0, eos_token_id=0)
    if Version(transformers.__version__) < Version("5.21"):
        return assert_refused(model, out, "would load a Conv1D without its scale")
    fp8inductor.export(model, out)
    assert in_fp8(out) == linears(model) - {"lm_head"}
    saved, name = tensors(out), "transformer.h.0.attn.c_attn.weight"
    assert saved[f"{name}_scale"].shape == (1,)
    assert error(saved[name].float() * saved[f"{name}_scale"], model.get_parameter(name)) < 0.04
    scheme = config(out)["quantization_config"]["config_groups"]["group_0"]
    assert scheme["weights"]["strategy"] == "tensor"
    assert_loads(model, out)


def test_a_router_is_known_by_its_one_output_for_each_expert(out):
    experts = nn.ModuleList(nn.Linear(32, 48) for _ in range(32))
    layers = {"gating": nn.Linear(32, 32), "shared": nn.Linear(32, 48), "experts": experts}
    fp8inductor.export(nn.ModuleDict(layers), out)
    assert in_fp8(out) == {"shared", *(f"experts.{index}" for index in range(32))}
