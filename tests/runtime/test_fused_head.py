"""Under `prepare`, a transformers model's head is fused with its loss, and its logits are lazy."""

import copy
import gc
import io
import logging
import weakref

import peft
import pytest
import torch
import transformers
from accelerate.utils import convert_outputs_to_fp32
from torch.utils.checkpoint import checkpoint

import fp8inductor
from fp8inductor.runtime import lazy_logits
from fp8inductor.runtime.lazy_logits import LazyLogits
from tests.helpers import error, fusing_small_losses, our_warnings, peak_bytes
from tests.masks.batches import is_flat, padded
from tests.models import SIZES, llama

slow = pytest.mark.slow
interpreted = pytest.mark.interpreted


@pytest.fixture(autouse=True)
def _small():
    with fusing_small_losses():
        yield


@pytest.fixture
def computed(monkeypatch):
    """Gains an entry whenever lazy logits are materialized."""
    readers, materialize = [], lazy_logits.Deferred.materialize

    def record(deferred, reader):
        readers.append(reader)
        materialize(deferred, reader)

    monkeypatch.setattr(lazy_logits.Deferred, "materialize", record)
    return readers


def gemma():
    sizes = SIZES | {"head_dim": 16, "num_key_value_heads": 4, "use_cache": False}
    config = transformers.Gemma2Config(**sizes, final_logit_softcapping=0.5)
    return transformers.Gemma2ForCausalLM(config)


def with_lora(*targets, **settings):
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **settings)
    return peft.get_peft_model(llama(), config)


MODELS = {
    "llama": llama,
    "soft-capped and tied": gemma,
    "adapted head": lambda: with_lora("lm_head", "up_proj"),
    "frozen head": lambda: with_lora("up_proj"),
    "saved head": lambda: with_lora("up_proj", modules_to_save=["lm_head"]),
    "scaled": lambda: transformers.GraniteForCausalLM(
        transformers.GraniteConfig(**SIZES, logits_scaling=0.25, use_cache=False)
    ),
}


def both(build=llama, device="cpu", **options):
    plain = build().to(device)
    options = {"exclude": ["*.layers.*"], "policy": "always"} | options
    return fp8inductor.prepare(copy.deepcopy(plain), options), plain


def batch(device="cpu", length=40):
    x = torch.randint(3, 96, (2, length), device=device)
    return {"input_ids": x, "labels": x.masked_fill(x < 40, -100)}


def gradient_error(model, plain):
    pairs = zip(model.parameters(), plain.parameters(), strict=True)
    return max(error(a.grad, b.grad) for a, b in pairs if b.grad is not None)


def head_of(report):
    return next(x for x in report.sites if "lm_head" in x.name)


@pytest.mark.parametrize(
    "name", [*list(MODELS)[1:3], *(pytest.param(x, marks=slow) for x in ("llama", *[*MODELS][3:]))]
)
def test_a_step_never_computes_the_logits(device, no_inductor, computed, name):
    models, inputs, losses = both(MODELS[name], device), batch(device), []
    with fp8inductor.capture() as reports:
        for model in models:
            losses.append(model(**inputs, num_items_in_batch=7).loss)
            (losses[-1] / 3).backward()
    assert head_of(reports[0]).reason.endswith("; fused with its loss") and not computed
    assert error(*losses) < 1e-6 and gradient_error(*models) < 1e-4


def test_a_padded_batch_skips_padding_in_blocks_and_head(no_inductor, computed):
    models, inputs = both(), padded((40, 21, 9), labels="answer")
    with fp8inductor.capture() as reports:
        for model in models:
            model(**inputs).loss.backward()
    assert head_of(reports[0]).reason.endswith("; fused with its loss") and not computed
    assert is_flat(reports[0].notes[-1]) and gradient_error(*models) < 1e-4


@pytest.mark.parametrize("head", ["backward", pytest.param("all", marks=slow)])
@interpreted
def test_it_follows_the_option_head(device, computed, head):
    (model, plain), inputs = both(device=device, head=head, strict=True), batch(device)
    with fp8inductor.capture() as reports, our_warnings() as said:
        for each in (model, plain):
            each(**inputs).loss.backward()
    site, (report,) = head_of(reports[0]), reports
    assert site.name == "lm_head" and site.converted and not (said or computed or report.unreached)
    assert 0.01 < gradient_error(model, plain) < 0.1
    assert fp8inductor.stats(model)["fp8/coverage"] == pytest.approx(report.coverage)


def _hook(output):
    output.logits.register_hook(lambda gradient: gradient * -2)


def _retain(output):
    output.logits.retain_grad()
    output.loss.backward(retain_graph=True)
    return output.logits.grad


def _edit(output):
    output.logits.data.div_(0.1)
    return output.logits


def _edit_with_gradients(output):
    output.logits[:, 3:] *= 3
    output.loss += output.logits.square().mean()


class _Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x if x.abs().max() and x.data_ptr() else None)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def _own_function(output):
    output.loss += _Reversal.apply(output.logits).square().mean() + output.logits.sin().mean()
    _hook(output)
    return torch.tensor(output.logits.tolist())


def _z_loss(output):
    output.loss += output.logits.bfloat16().logsumexp(-1).square().mean()


def _save(output):
    torch.save(output.logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def _squares(x):
    return (x[:, 1:] * x[:, 1:]).mean() + (x * x).mean()


def _torchscript(output):
    output.loss += torch.jit.script(_squares)(output.logits)


READS = {
    "hook": _hook,
    "TorchScript": _torchscript,
    "edit": _edit,
    "z-loss": _z_loss,
    "autograd.grad": lambda x: torch.autograd.grad(x.loss, x.logits, retain_graph=True)[0],
    "retain_grad": _retain,
    "edit with gradients": _edit_with_gradients,
    "own function": _own_function,
    "save": _save,
    "torch.tensor": lambda x: torch.tensor(x.logits),
    "as_tensor": lambda x: torch.as_tensor(x.logits, dtype=torch.float64),
    "numpy": lambda x: torch.from_numpy(x.logits.numpy(force=True)),
    "in a list": lambda x: torch.cat(tensors=[x.logits, x.logits]),
    "compiled": lambda x: torch.compile(lambda y: y.softmax(-1), backend="eager")(x.logits),
}


@pytest.mark.parametrize(
    "read", [*list(READS)[:3], *(pytest.param(x, marks=slow) for x in list(READS)[3:])]
)
def test_whoever_reads_the_logits_gets_eagers_values_and_gradients(no_inductor, caplog, read):
    models, inputs = both(gemma), batch()
    for kind in (LazyLogits, torch.Tensor):  # the second step expects the read
        found = []
        for model in models:
            model.zero_grad()
            output = model(**inputs)
            assert model is models[1] or type(output.logits) is kind
            with caplog.at_level(logging.INFO, "fp8inductor"):
                found.append(READS[read](output))
            output.loss.backward()
            assert type(output.logits) is torch.Tensor or read == "own function"
        assert found[0] is None or error(*found) < 1e-5
        assert gradient_error(*models) < 1e-3
    assert "lm_head is not fused with its loss, as its logits are read before" in caplog.text


def test_logits_may_be_read_after_the_optimizers_step(device, no_inductor):
    """Through accelerate's wrapper, and in autocast. Such a read leaves the head fused."""
    models, inputs, found = both(device=device), batch(device), []
    for model in models:
        model.forward = convert_outputs_to_fp32(
            torch.autocast(device, torch.bfloat16)(model.forward)
        )
        output = model(**inputs)
        output.loss.backward()
        torch.optim.SGD(model.parameters(), 10, fused=True).step()
        found.append(output.logits)
    assert [type(x) for x in found] == [LazyLogits, torch.Tensor]
    assert found[0].dtype == torch.float32 and error(*found) < 0.01
    assert type(models[0](**inputs).logits) is LazyLogits


class _InspectingForCausalLM(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        penalty = _Reversal.apply(logits).square().mean()
        return self.loss_function(logits, labels, self.config.vocab_size) + penalty


def test_a_function_may_read_the_logits_ahead_of_the_loss(no_inductor, computed):
    models, inputs = both(lambda: _InspectingForCausalLM(llama().config)), batch()
    for model in models:
        model(**inputs).backward()
    assert computed and gradient_error(*models) < 1e-4


def test_the_input_of_a_frozen_head_may_be_edited(no_inductor):
    models, inputs = both(MODELS["frozen head"]), batch()
    for model in models:
        output = model(**inputs, output_hidden_states=True)
        (output.loss + output.hidden_states[-1].mul_(3).mean()).backward()
    assert gradient_error(*models) < 1e-4


def test_the_profiler_records_shapes(no_inductor):
    (model, _), inputs = both(), batch()
    model(**inputs).loss.backward()
    with torch.profiler.profile(record_shapes=True) as profile:
        model(**inputs).loss.backward()
    shapes = [x.input_shapes for x in profile.events() if x.name == "aten::mm"]
    assert shapes and all(len(a) == len(b) == 2 and a[1] == b[0] for a, b, *_ in shapes)


@pytest.mark.gpu
def test_a_cuda_graph_computes_the_logits_in_each_replay():
    (model, plain), inputs, graph = both(device="cuda"), batch("cuda"), torch.cuda.CUDAGraph()
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"]).tril(30)
    with torch.cuda.stream(torch.cuda.Stream()):
        model(**inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        output = model(**inputs)
    for _ in range(2):
        inputs["input_ids"].random_(3, 96)
        graph.replay()
        assert error(output.logits, plain(**inputs).logits) < 1e-3


def test_what_stays_as_it_was(no_inductor, computed):
    (model, plain), inputs = both(), batch()
    assert type(model(inputs["input_ids"]).logits) is torch.Tensor
    with torch.no_grad():
        assert type(model(**inputs).logits) is torch.Tensor
    checkpoint(lambda: model(**inputs).loss, use_reentrant=False).backward()
    plain(**inputs).loss.backward()
    assert gradient_error(model, plain) < 1e-4
    model.lm_head.register_forward_hook(lambda *_: None)
    torch.compiler.reset()
    with fp8inductor.capture() as reports:
        assert type(model(**inputs).logits) is torch.Tensor
    assert reports[0].notes[0].startswith("lm_head is not fused with its loss, as it has a hook")
    assert not computed and "forward" not in vars(model.lm_head)


@slow
def test_a_users_own_loss_reads_the_logits(no_inductor):
    models, inputs = both(), batch()
    for model in models:
        model.loss_function = lambda logits, **_: logits.square().mean()
        model(**inputs).loss.backward()
    assert gradient_error(*models) < 1e-4


def test_logits_outlast_their_weight_and_a_loss_keeps_nothing_alive(no_inductor):
    (model, plain), inputs = both(), batch()
    output = model(**inputs)
    model.lm_head.weight.data.neg_()
    assert error(output.logits, plain(**inputs).logits) < 1e-5
    model, _ = both()
    output = model(**inputs)
    loss, deferred = output.loss, weakref.ref(output.logits.deferred)
    loss.backward()
    gc.disable()
    try:
        del output
        assert deferred() is None
    finally:
        gc.enable()


@slow
def test_a_read_in_a_full_graph_is_an_error(no_inductor):
    (model, _), inputs = both(), batch()
    compiled = torch.compile(lambda x: (x * x).mean(), backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match=r"Pass `logits.clone\(\)`"):
        compiled(model(**inputs).logits)
    compiled(model(**inputs).logits.clone()).backward()
    assert model.lm_head.weight.grad.isfinite().all()


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build of torch for CUDA")
def test_a_read_by_address_is_an_error(no_inductor):
    alias = torch.empty(0)
    alias.data = both()[0](**batch()).logits
    with pytest.raises(RuntimeError, match=r"Pass `logits.clone\(\)`"):
        alias.sum()


@slow
@interpreted
def test_every_offloaded_tensor_comes_back_and_the_model_is_freed():
    (model, _), packed, unpacked = both(gemma), [], []
    pack, unpack = (
        lambda x, seen=seen: seen.append(None) or x.detach() for seen in (packed, unpacked)
    )
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        loss = model(**batch()).loss
    loss.backward()
    assert len(packed) == len(unpacked)
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


@slow
def test_a_step_takes_less_memory_than_its_logits(device):
    model, _ = both(lambda: llama(vocab_size=2**14), device)
    inputs = batch(device, 512)
    with fusing_small_losses(rows=64):
        model(**inputs).loss.backward()
        peak = peak_bytes(lambda: model(**inputs).loss.backward(), device)
    assert peak < 0.4 * inputs["labels"].numel() * 2**14 * 4


@slow
@interpreted
def test_the_trainer_does_not_read_the_logits(computed, tmp_path):
    models, data = both(), [{k: x[0] for k, x in batch().items()} for _ in range(8)]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "bf16": True}
    args = transformers.TrainingArguments(
        tmp_path, num_train_epochs=1, use_cpu=True, save_strategy="no", report_to=[], **settings
    )
    with fp8inductor.capture() as reports:
        losses = [transformers.Trainer(m, args, train_dataset=data).train()[1] for m in models]
    assert head_of(reports[0]).reason.endswith("; fused with its loss") and not computed
    assert losses[0] == pytest.approx(losses[1], 1e-3)


@pytest.mark.parametrize("build", [gemma, pytest.param(MODELS["frozen head"], marks=slow)])
@interpreted
def test_trls_fused_head_follows_the_option_head(device, build):
    utils = pytest.importorskip("trl.trainer.utils")
    if not hasattr(utils, "add_fused_lm_head"):
        pytest.skip("this TRL has no fused head")
    models, inputs = both(build, device, head="backward", strict=True), batch(device, 80)
    original, outputs = utils._ChunkedLogProbFunction, []
    with torch.no_grad():  # so that some tokens are predicted
        inputs["labels"][:, 1::2] = models[1](**inputs).logits.argmax(-1)[:, ::2]
    with fp8inductor.capture() as reports:
        for model in models:
            base = model.get_base_model() if isinstance(model, peft.PeftModel) else model
            utils.add_fused_lm_head(base, 0.7, outputs=("log_probs", "entropy", "is_top1"))
            outputs.append(output := model(**inputs, fused_lm_head=True))
            (output.loss + output.entropy.mean()).backward()
    site = head_of(reports[0])
    assert site.converted and site.reason.endswith("; fused with its loss")
    for field in ("loss", "log_probs", "entropy", "is_top1"):
        torch.testing.assert_close(*(x[field] for x in outputs))
    assert outputs[0].is_top1.any() and 0.01 < gradient_error(*models) < 0.1
    assert utils._ChunkedLogProbFunction is original


@slow
@interpreted
def test_trls_sft_logs_the_same_entropy_and_accuracy(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from examples.trainers import toy

    models, logs = both(lambda: llama(vocab_size=300), head="backward", strict=True), []
    data = datasets.Dataset.from_dict({"input_ids": torch.randint(3, 9, (12, 50)).tolist()})
    settings = {"per_device_train_batch_size": 2, "learning_rate": 0.01, "logging_steps": 1}
    settings |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": "none"}
    for model in models:
        config = trl.SFTConfig(tmp_path, max_steps=3, gradient_checkpointing=False, **settings)
        trainer = trl.SFTTrainer(
            model, config, train_dataset=data, processing_class=toy.tokenizer()
        )
        trainer.train()
        logs.append(trainer.state.log_history[:3])
    assert fp8inductor.stats(models[0])["fp8/coverage"] > 0.1
    for actual, expected in zip(*logs, strict=True):
        for key in ("loss", "entropy", "mean_token_accuracy"):
            assert actual[key] == pytest.approx(expected[key], abs=0.03)
    assert logs[0][-1]["mean_token_accuracy"] > 0.05
