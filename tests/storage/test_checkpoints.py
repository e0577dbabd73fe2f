"""Checkpoints in FP8, loaded by transformers and then prepared."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fp8inductor
from fp8inductor.cli.main import main
from tests.helpers import error, our_warnings
from tests.launch.test_run import run
from tests.storage import jobs

pytestmark = pytest.mark.interpreted

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}


def _with_one_scale(folder):
    """As llm-compressor writes it: one scale for a weight, and a static one for its input."""
    file, config = folder / "model.safetensors", json.loads((folder / "config.json").read_text())
    scheme = config["quantization_config"]["config_groups"]["group_0"]
    for use in ("weights", "input_activations"):
        scheme[use] |= {"strategy": "tensor", "dynamic": False}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {key: x.clone() for key, x in load_file(file).items()}
    for key in [key for key in tensors if key.endswith("weight_scale")]:
        tensors[key] = tensors[key][0].clone()
        tensors[key.replace("weight_scale", "input_scale")] = torch.ones(1)
    save_file(tensors, file, {"format": "pt"})


def _write_experts(folder):
    """As Qwen publishes them: each expert's matrices apart, with a scale for each 128x128 block."""
    model, file = jobs.experts(hidden_size=128), folder / "model.safetensors"
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    model.save_pretrained(folder)
    tensors = {key: x.clone() for key, x in load_file(file).items()}
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        scale = tensors[key].abs().max().float().view(1, 1) / 448
        tensors |= {key: (tensors[key] / scale).to(torch.float8_e4m3fn), f"{key}_scale_inv": scale}
    save_file(tensors, file, {"format": "pt"})


def write(kind, folder):
    if kind == "experts":
        return _write_experts(folder)
    recipe = {"rows": "rowwise", "tensor": "tensorwise", "blocks": "blockwise"}[kind]
    fp8inductor.export(jobs.base(**WIDE), folder, {"recipe": recipe})
    if kind == "tensor":
        _with_one_scale(folder)


def load(folder, dequantize=False, **settings):
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config["dequantize"] = dequantize
    with jobs.as_on_a_gpu():
        return transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, **settings)


def loaded_and_dequantized(kind, folder):
    if kind != "torchao":
        write(kind, folder)
        return load(folder), load(folder, dequantize=True)
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    model, plain = jobs.base(**WIDE), jobs.base(**WIDE)
    quantize_(model.model, Float8WeightOnlyConfig())
    plain.load_state_dict(
        {k: x.dequantize() if hasattr(x, "qdata") else x for k, x in model.state_dict().items()}
    )
    return model, plain


@pytest.mark.parametrize(
    "kind",
    [
        "rows",
        "experts",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("blocks", "tensor", "torchao")),
    ],
)
def test_lora_trains_on_the_checkpoints_bytes(kind, tmp_path):
    model, plain = (jobs.with_lora(x, ["v_proj"]) for x in loaded_and_dequantized(kind, tmp_path))
    model.enable_input_require_grads()
    fp8 = [getattr(x, "qdata", x) for x in model.parameters()]
    addresses = {x.data_ptr() for x in fp8 if x.dtype == torch.float8_e4m3fn and x.dim() == 2}
    explained = fp8inductor.explain(model, kwargs=jobs.batch())
    with our_warnings() as messages:
        fp8inductor.prepare(model, strict=True)
        with fp8inductor.capture() as reports:
            actual = jobs.gradients(model)
    assert not messages
    assert list(model.state_dict()) == list(plain.state_dict())
    assert [type(x) for x in model.modules() if "peft" not in type(x).__module__] == [
        type(x) for x in plain.modules() if "peft" not in type(x).__module__
    ]
    assert 0.01 < error(actual, jobs.gradients(plain)) < 0.2
    with jobs.multiplied_addresses() as found:
        model(**jobs.batch())
    assert len(addresses) == (8 if kind == "experts" else 14) and addresses <= found

    def converted(sites):
        return {(x.name, x.recipe, x.reason) for x in sites if x.converted}

    assert converted(explained.sites) == converted(x for each in reports for x in each.sites)
    again = {name for name, _, reason in converted(explained.sites) if "cast again" in reason}
    assert len(again) == (2 if kind == "experts" else 0)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["rows", "tensor", "blocks", "experts"])
def test_lora_trains_on_a_checkpoint_that_was_loaded_onto_a_gpu(kind, tmp_path):
    write(kind, tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cuda")
    dequantized = load(tmp_path, dequantize=True)  # compressed-tensors keeps it on the CPU
    plain = type(dequantized)(dequantized.config).bfloat16()
    assert not plain.load_state_dict(dequantized.state_dict(), strict=False).missing_keys
    models = loaded, plain.cuda()
    model, plain = (jobs.with_lora(x, ["v_proj"]) for x in models)
    model.enable_input_require_grads()
    fp8inductor.prepare(model, strict=True)
    assert 0.01 < error(jobs.gradients(model), jobs.gradients(plain)) < 0.2
    assert len(jobs.stored(model)) >= 8


@pytest.mark.parametrize("kind", ["rows", "blocks", "experts"])
def test_a_full_fine_tune_gets_16_bit_weights(kind, tmp_path, no_inductor):
    model, plain = loaded_and_dequantized(kind, tmp_path / "fp8")
    held = dict(model.named_parameters())
    fp8inductor.prepare(model)
    assert error(jobs.gradients(model), jobs.gradients(plain)) < 0.05
    for name, x in model.named_parameters():
        assert x is held[name] and x.requires_grad and type(x) is torch.nn.Parameter
    model.save_pretrained(tmp_path / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_model_that_has_decompressed_itself_gets_its_bytes_back(tmp_path, no_inductor):
    write("rows", tmp_path)
    model, fresh = (load(tmp_path).requires_grad_(False) for _ in range(2))
    model(**jobs.batch())
    weights = [jobs.stored(fp8inductor.prepare(x.requires_grad_(False))) for x in (model, fresh)]
    assert len(weights[0]) == 14
    assert all(torch.equal(weights[0][name], x) for name, x in weights[1].items())
    assert torch.equal(model(**jobs.batch()).loss, fresh(**jobs.batch()).loss)


def test_an_evaluation_before_prepare_freezes_nothing(tmp_path):
    write("rows", tmp_path)
    model = load(tmp_path)
    model(**jobs.batch())
    assert all(x.requires_grad for x in fp8inductor.prepare(model).parameters())


@pytest.mark.parametrize("first", ["prepare", "adapters"])
def test_adapters_and_trained_copies_may_come_first_or_last(first, tmp_path, no_inductor):
    write("blocks", tmp_path)
    model = fp8inductor.prepare(load(tmp_path)) if first == "prepare" else load(tmp_path)
    settings = {"modules_to_save": ["down_proj"], "use_dora": first == "prepare"}
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], **settings))
    gradients = jobs.gradients(model if first == "prepare" else fp8inductor.prepare(model))
    assert gradients.isfinite().all() and len(jobs.stored(model)) == 14
    with our_warnings() as messages:
        fp8inductor.export(model.merge_and_unload(), tmp_path / "by row")
    assert any("a second time" in x for x in messages)


def test_part_of_a_loaded_model_is_refused_under_strict(tmp_path):
    write("blocks", tmp_path)
    with pytest.raises(RuntimeError, match="without the whole model"):
        fp8inductor.prepare(load(tmp_path).model, strict=True)


@pytest.mark.slow
def test_run_takes_it_over_before_the_script_can_resume(tmp_path):
    write("rows", tmp_path)
    load_it = f"transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})"
    source = f"import transformers\nprint(any('scale' in x for x in {load_it}.state_dict()))"
    assert run(tmp_path, source).stdout == "False\n"


def test_a_checkpoint_that_cannot_be_taken_over_is_left_whole_and_named(tmp_path):
    write("rows", tmp_path)
    model = load(tmp_path)
    last = model.model.layers[1].mlp.down_proj
    last.weight_scale.data = last.weight_scale.data.expand(-1, 2)
    keys = list(model.state_dict())
    with pytest.raises(RuntimeError, match=r"1\.mlp\.down_proj has scales of shape \[128, 2\]"):
        fp8inductor.prepare(model, strict=True)
    assert list(model.state_dict()) == keys and model.is_quantized


@pytest.mark.parametrize(("kind", "recipe"), [("rows", "rowwise"), ("blocks", "blockwise")])
def test_the_command_explains_a_folder(kind, recipe, tmp_path, capsys):
    write(kind, tmp_path)
    flags = ["--lora", "4", "--seq-len", "16", "--target", "h100", "--json"]
    assert main(["explain", str(tmp_path), *flags]) == 0, capsys.readouterr().err
    sites = [x for x in json.loads(capsys.readouterr().out)["sites"] if x["converted"]]
    assert [x["recipe"] for x in sites] == [recipe] * 14
