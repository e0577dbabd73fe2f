"""The option `fp8_frozen_weights`."""

import copy
import weakref

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import fp8inductor
from fp8inductor.storage.tensor import FrozenWeight
from tests import models
from tests.helpers import error, our_warnings
from tests.storage import jobs

pytestmark = pytest.mark.interpreted


def prepare(model, **options):
    return fp8inductor.prepare(model, fp8_frozen_weights=True, strict=True, **options)


@pytest.mark.parametrize(
    "recipe",
    ["tensorwise", *(pytest.param(x, marks=pytest.mark.slow) for x in ("rowwise", "blockwise"))],
)
@pytest.mark.interpreted(but="cpu-rowwise")
def test_a_step_is_that_of_weights_cast_in_each_step(device, recipe):
    model = jobs.with_lora(jobs.base())
    eager, twin = copy.deepcopy(model).to(device), copy.deepcopy(model).to(device)
    exclude = ["*.lora_?.*"]
    fp8inductor.prepare(twin, recipe=recipe, policy="always", exclude=exclude)
    with our_warnings() as messages:
        prepare(model, recipe=recipe).to(device)
        actual = jobs.gradients(model)
    assert not messages
    assert len(jobs.stored(model)) == 14
    exact = jobs.gradients(eager)
    assert 0.01 < error(actual, exact) < 1.3 * error(jobs.gradients(twin), exact)
    assert fp8inductor.stats(model)["fp8/coverage"] > 0.6
    model.to(device)  # as a second Trainer would
    assert error(jobs.gradients(model), actual) < 1e-6  # a GPU's fp32 sums may change their order


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_the_gemms_take_the_stored_bytes_and_backward_saves_no_copy(recipe):
    model = prepare(jobs.with_lora(jobs.base()), recipe=recipe)
    weights = jobs.stored(model).values()
    assert jobs.saved_bytes(model, weights) == 0
    with jobs.multiplied_addresses() as found:
        jobs.saved_bytes(model, weights)
    assert found == {x._data.data_ptr() for x in weights}


def test_a_weight_that_is_excluded_later_is_still_not_saved_in_16_bits():
    model = prepare(jobs.with_lora(jobs.base()))
    fp8inductor.prepare(model, exclude=["*"])
    assert jobs.saved_bytes(model, jobs.stored(model).values()) == 0


def test_only_what_runs_in_fp8_is_cast_and_its_memory_is_freed(no_inductor):
    model = jobs.with_lora(jobs.base(), "all-linear", rank=32)
    optimizer = torch.optim.SGD(model.parameters())
    before = {n: weakref.ref(x.untyped_storage()) for n, x in model.named_parameters()}
    with model.disable_adapter():
        prepare(model, exclude=["*.k_proj"])(**jobs.batch())
    names = {n for n in before if n.endswith("base_layer.weight") and "k_proj" not in n}
    assert jobs.stored(model).keys() == names == {n for n, x in before.items() if x() is None}
    assert [*map(id, optimizer.param_groups[0]["params"])] == [*map(id, model.parameters())]


def test_adapters_may_be_added_after_prepare():
    model = jobs.with_lora(prepare(jobs.base()))
    assert not jobs.stored(model)
    assert jobs.gradients(model).isfinite().all()
    assert len(jobs.stored(model)) == 14


def test_a_model_with_nothing_frozen_gets_a_warning(no_inductor):
    with our_warnings() as messages:
        prepare(jobs.base())(**jobs.batch())
    assert ["no weight that runs in FP8 is frozen" in x for x in messages] == [True]


@pytest.mark.parametrize("family", ["gpt2", "experts"])
def test_transposed_and_stacked_weights(family):
    if family == "gpt2":
        sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 96, "use_cache": False}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).bfloat16().eval()
    else:
        model = jobs.experts()
    model = jobs.with_lora(model, ["c_attn", "q_proj"])
    eager = copy.deepcopy(model)
    weights = jobs.stored(prepare(model))
    assert len(weights) == {"gpt2": 8, "experts": 12}[family]
    assert 0.01 < error(jobs.gradients(model), jobs.gradients(eager)) < 0.15
    with jobs.multiplied_addresses() as found:
        model(**jobs.batch())
    assert found == {x._data.data_ptr() for x in weights.values()}


@pytest.mark.parametrize("safe", [False, True])
def test_merging_rounds_nothing_away(safe, tmp_path, no_inductor):
    model = prepare(jobs.with_lora(jobs.base()))
    plain = fp8inductor.unprepare(copy.deepcopy(model))
    assert not any(isinstance(x, FrozenWeight) for x in plain.parameters())
    merged, expected = (x.merge_and_unload(safe_merge=safe) for x in (model, plain))
    merged(**jobs.batch())
    for each in (merged, expected):
        each.resize_token_embeddings(90)  # the runtime starts over
    merged(input_ids=torch.ones(1, 4, dtype=torch.long))
    merged.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(saved, dict(expected.state_dict()), rtol=0, atol=0)


def test_saving_an_adapter_expands_no_weight(tmp_path, monkeypatch):
    model = jobs.with_lora(jobs.base())
    keys = list(model.state_dict())
    prepare(model)
    monkeypatch.setattr(FrozenWeight, "dequantize", None)
    model.save_pretrained(tmp_path)
    assert list(model.state_dict()) == keys
    loaded = peft.PeftModel.from_pretrained(jobs.base(), tmp_path)
    torch.testing.assert_close(*map(peft.get_peft_model_state_dict, (loaded, model)))


def test_export_writes_the_stored_bytes(tmp_path):
    model = prepare(jobs.base().requires_grad_(False))
    fp8inductor.export(model, tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    weights = jobs.stored(model)
    assert len(weights) == 14
    for name, x in weights.items():
        assert torch.equal(saved[name].view(torch.uint8), x._data.view(torch.uint8))
        assert torch.equal(saved[f"{name}_scale"], x._scale)


@pytest.mark.slow
def test_generation_under_inference_mode():
    model = jobs.with_lora(prepare(jobs.base(use_cache=True)))
    prompt = jobs.batch()["input_ids"]
    with torch.inference_mode():
        settings = {"output_logits": True, "return_dict_in_generate": True}
        logits = model.generate(prompt, max_new_tokens=2, **settings).logits[0]
    assert len(jobs.stored(model)) == 14
    assert error(logits, fp8inductor.unprepare(model)(prompt).logits[:, -1]) < 0.15


def test_unfreezing_trains_the_weight():
    model = prepare(jobs.with_lora(jobs.base()))
    jobs.gradients(model)
    plain = fp8inductor.unprepare(copy.deepcopy(model))
    for each in (model, plain):
        each.requires_grad_()
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        jobs.gradients(each)
        optimizer.step()
    assert not jobs.stored(model)
    assert error(jobs.gradients(model), jobs.gradients(plain)) < 0.4


@pytest.mark.slow
def test_the_trainer_resumes_a_partly_frozen_model(tmp_path):
    def train(**resume):
        torch.manual_seed(0)
        model = jobs.base()
        model.model.layers[0].requires_grad_(False)
        data = [{"input_ids": x, "labels": x} for x in jobs.batch()["input_ids"]]
        settings = {"max_steps": 2, "save_steps": 1, "use_cpu": True, "report_to": []}
        args = transformers.TrainingArguments(tmp_path, learning_rate=1e-2, **settings)
        transformers.Trainer(prepare(model), args, train_dataset=data).train(**resume)
        assert len(jobs.stored(model)) == 7
        return {name: x.clone() for name, x in model.state_dict().items()}

    whole = train()
    resumed = train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.slow
def test_explain_plans_it_on_a_copy():
    model = jobs.with_lora(jobs.base())
    options = {"fp8_frozen_weights": True, "target": "h100"}
    report = fp8inductor.explain(model, kwargs=jobs.batch(), options=options)
    assert {x.reason for x in report.sites if x.converted} == {"its weight is stored in FP8"}
    assert sum(x.converted for x in report.sites) == 14 and not jobs.stored(model)
    assert not report.unreached
    assert fp8inductor.explain(prepare(model), kwargs=jobs.batch(), options=options) == report


class PackedLinear(nn.Linear):
    """Stands in for bitsandbytes' Linear4bit."""

    def __init__(self, linear):
        super().__init__(linear.in_features, linear.out_features, bias=False)
        self.weight = nn.Parameter((linear.weight * 20).round().to(torch.int8), requires_grad=False)
        self.weight.quant_state = None

    @torch.compiler.disable
    def forward(self, x):
        return x @ self.weight.to(x.dtype).T / 20


def test_a_quantized_base_gets_one_warning(no_inductor):
    model = jobs.base()
    for name in models.linears(model, "layers"):
        model.set_submodule(name, PackedLinear(model.get_submodule(name)))
    with pytest.raises(RuntimeError, match="4 bits"):
        fp8inductor.prepare(model, strict=True)
    with our_warnings() as messages:
        jobs.gradients(fp8inductor.prepare(jobs.with_lora(model)))
    assert ["4 bits" in x for x in messages] == [True]
