"""torchtitan 0.3's own Trainer, Llama, TP plan and compile step. Run by tools/test-trainers."""

import contextlib
import os
import sys
import tempfile
from unittest import mock

import pytest
import torch
from torch import nn

import fp8inductor
from tests.distributed import ranks
from tests.helpers import error, our_warnings

pytest.importorskip("torchtitan", reason="needs torchtitan: run tools/test-trainers")

from torchtitan.config import CompileConfig
from torchtitan.distributed.compile import apply_compile
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.models.llama3.config_registry import llama3_debugmodel

BATCH, LENGTH = 2, 32


def _use_the_cpu():
    """torchtitan takes any machine for a CUDA one, and asks it for memory statistics."""
    cpu = mock.Mock(**{"memory_stats.return_value": {}, "get_device_name.return_value": "CPU"})
    cpu.device_count.return_value = cpu.get_device_properties.return_value.total_memory = 1
    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan.") and "device_type" in vars(module):
            module.device_type, module.device_module = "cpu", cpu
    os.environ["LOCAL_RANK"] = "0"


def _trainer(folder, spmd_backend, tp, *, backend, flex):
    """The debug model's config, cut to two blocks and without a tokenizer or a data set."""
    config = llama3_debugmodel()
    del config.model_spec.model.layers[2:]
    if not flex:  # FlexAttention has no backward on a CPU
        for layer in config.model_spec.model.layers:
            layer.attention.inner_attention = ScaledDotProductAttention.Config()
    config.dump_folder, config.debug.seed = folder, 0
    config.training.local_batch_size, config.training.seq_len = BATCH, LENGTH
    config.training.disable_cuda_graphs = True
    config.parallelism.tensor_parallel_degree, config.parallelism.spmd_backend = tp, spmd_backend
    if backend:
        config.compile.enable, config.compile.backend = True, backend
    with (
        mock.patch.object(type(config.tokenizer), "build"),
        mock.patch.object(type(config.dataloader), "build"),
    ):
        return config.build()


def _batch():
    tokens = torch.randint(2048, (BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(0))
    positions = torch.arange(LENGTH).repeat(BATCH, 1)
    return {"input": tokens[:, :-1].clone(), "positions": positions}, tokens[:, 1:].clone()


def _gradients(trainer):
    inputs, labels = _batch()
    count = torch.tensor(labels.numel())
    loss = trainer.forward_backward_step(
        input_dict=inputs, labels=labels, global_valid_tokens=count
    )
    grads = {name: p.grad for name, p in trainer.model_parts[0].named_parameters()}
    return {name: ranks.whole(x).detach().clone() for name, x in {"loss": loss, **grads}.items()}


def _logits(trainer):
    model = trainer.model_parts[0]
    tokens, _, named = trainer.post_dataloading_process(*_batch())
    with torch.no_grad(), trainer.train_context():
        return {"logits": ranks.whole(model.lm_head(model(tokens, **named)))}


def _run(device, in_fp8, spmd_backend, tp, flex):
    """One Trainer in each process, because DTensor's caches mix up the meshes of two."""
    _use_the_cpu()
    run = _logits if flex else _gradients
    with (
        tempfile.TemporaryDirectory() as folder,
        our_warnings() as said,
        fp8inductor.enable({"fp8_all_gather": True}) if in_fp8 else contextlib.nullcontext(),
    ):
        backend = "inductor" if in_fp8 else None
        trainer = _trainer(folder, spmd_backend, tp, backend=backend, flex=flex)
        with fp8inductor.capture() as reports:
            results = run(trainer)
        with ranks.recorded_collectives() as sent:
            run(trainer)
    modules = trainer.model_parts[0].named_modules()
    linears = {name for name, module in modules if isinstance(module, nn.Linear)}
    return {
        "results": results,
        "linears": {name.replace("._checkpoint_wrapped_module", "") for name in linears},
        "converted": {site.name for report in reports for site in report.sites if site.converted},
        "gathered": [dtype for name, dtype, _ in sent if name.startswith("all_gather")],
        "said": said,
    }


def _compare(spmd_backend, *, tp=2, flex=False):
    """Each result's error against the uncompiled bf16 run, and the dtypes that TP gathered."""
    plain, fp8 = (ranks.run(_run, 2, in_fp8, spmd_backend, tp, flex) for in_fp8 in (False, True))
    for rank in fp8:
        assert len(rank["converted"]) == 10
        assert rank["converted"] == rank["linears"] - {"lm_head"}
        (said,) = rank["said"]  # the option is for TP's gathers, and `enable` does not reach FSDP2
        assert "a graph's weights are gathered in high precision" in said
    actual, expected = fp8[0]["results"], plain[0]["results"]
    return {name: error(actual[name], expected[name]) for name in expected}, fp8[0]["gathered"]


@pytest.mark.parametrize(
    ("spmd_backend", "gathers_fp8"), [("spmd_types", False), ("partial_dtensor", True)]
)
@pytest.mark.interpreted
def test_a_training_step_under_tp(spmd_backend, gathers_fp8):
    errors, gathered = _compare(spmd_backend)
    assert errors["loss"] < 1e-3
    assert max(errors.values()) < 0.1, errors
    assert min(value for name, value in errors.items() if "layers" in name) > 0.02, errors
    # spmd_types, the default, computes on plain tensors. Only DTensors are gathered in FP8.
    assert ("unsigned char" in gathered) == gathers_fp8


def test_flex_attention_forward_under_tp():
    errors, _ = _compare("spmd_types", flex=True)
    assert 0.001 < errors["logits"] < 0.02


def test_it_refuses_the_backends_name():
    model = llama3_debugmodel().model_spec.model.build()
    config = CompileConfig(enable=True, backend="fp8")
    with pytest.raises(ValueError, match="FlexAttention but compile backend 'fp8'"):
        apply_compile(model, compile_config=config, parallel_dims=mock.Mock())
