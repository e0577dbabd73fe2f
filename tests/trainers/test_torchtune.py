"""torchtune 0.6's own Llama, TP plan, compile helpers and loss. Run by tools/test-trainers."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

import fp8inductor
from tests.distributed import ranks
from tests.helpers import error, our_warnings

pytest.importorskip("torchtune", reason="needs torchtune: run tools/test-trainers")

from torchtune import training
from torchtune.models.llama3 import base_llama_tp_plan, llama3
from torchtune.modules import TransformerSelfAttentionLayer
from torchtune.modules.loss import CEWithChunkedOutputLoss

VOCABULARY = 96


def _set_up(*, compiled, checkpointed=False, wait=True, kv_heads=2):
    """In the order of the full_finetune_distributed recipe, which compiles before it shards."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model = llama3(VOCABULARY, 2, num_heads=4, num_kv_heads=kv_heads, embed_dim=64, max_seq_len=32)
    loss = CEWithChunkedOutputLoss(num_output_chunks=4)
    model.set_num_output_chunks(loss.num_output_chunks)
    if compiled:
        training.compile_model(model, verbose=False)
        training.compile_loss(loss, verbose=False)
    mesh = init_device_mesh("cpu", (2,))
    parallelize_module(training.prepare_mha_for_tp(model, mesh), mesh, base_llama_tp_plan())
    if wait:  # see test_torch_cannot_compile_the_plan_as_it_is
        model.tok_embeddings.register_forward_hook(lambda module, args, output: output.clone())
    if checkpointed:
        training.set_activation_checkpointing(model, {TransformerSelfAttentionLayer})
    return model, loss


def _step(model, criterion, offloading=None):
    tokens, labels = torch.randint(
        VOCABULARY, (2, 2, 32), generator=torch.Generator().manual_seed(0)
    )
    labels[:, :5] = criterion.ignore_index
    model.zero_grad()
    with offloading or contextlib.nullcontext():
        logits = model(tokens)
    loss = criterion(logits, labels)
    loss.backward()
    results = {"loss": loss, **{name: p.grad for name, p in model.named_parameters()}}
    return {name: ranks.whole(x).detach().clone() for name, x in results.items()}


def _compare(device, recipe, checkpointed):
    expected = _step(*_set_up(compiled=False, checkpointed=checkpointed))
    os.environ |= {"TORCH_COMPILE_BACKEND": "fp8", "FP8INDUCTOR_RECIPE": recipe}
    with our_warnings() as said, fp8inductor.capture() as reports:
        model, loss = _set_up(compiled=True, checkpointed=checkpointed)
        actual = _step(model, loss)
    linears = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    sites = [site for report in reports for site in report.sites]
    return {
        "linears": {name.replace("._checkpoint_wrapped_module", "") for name in linears},
        "converted": {site.name: site.recipe for site in sites if site.converted},
        "errors": {name: error(actual[name], expected[name]) for name in expected},
        "said": said,
    }


@pytest.mark.parametrize(
    ("recipe", "checkpointed", "limit"), [("rowwise", False, 0.1), ("tensorwise", True, 0.14)]
)
@pytest.mark.interpreted
def test_a_training_step_under_tp(recipe, checkpointed, limit):
    for rank in ranks.run(_compare, 2, recipe, checkpointed):
        errors = rank["errors"]
        assert len(rank["converted"]) == 14
        assert rank["converted"] == dict.fromkeys(rank["linears"] - {"output"}, recipe)
        assert rank["said"] == []
        assert errors["loss"] < 1e-3
        assert max(errors.values()) < limit, errors
        assert min(value for name, value in errors.items() if "layers" in name) > 0.02, errors


def _without_waiting(device):
    os.environ["TORCH_COMPILE_BACKEND"] = "aot_eager"
    with pytest.raises(AttributeError, match="_local_tensor"):
        _step(*_set_up(compiled=True, wait=False))


def test_torch_cannot_compile_the_plan_as_it_is():
    """The embedding hands the first block a pending all-reduce, and backward then fails.

    No FP8 is involved. Once torch mends this, the hook can go, here and in the manual.
    """
    ranks.run(_without_waiting, 2)


@contextlib.contextmanager
def _cuda_stubbed():
    """Streams do nothing, no memory is pinned, and a move to "cuda" is a copy.

    Yields a list that fills with the dtype of each tensor that is brought back.
    """
    to, empty_like = torch.Tensor.to, torch.empty_like
    fetched = []

    def move(tensor, *args, **kwargs):
        if args != ("cuda",):
            return to(tensor, *args, **kwargs)
        fetched.append(tensor.dtype)
        return tensor.clone()

    def unpinned(tensor, *, pin_memory=False, **kwargs):
        return empty_like(tensor, **kwargs)

    streams = dict.fromkeys(["default_stream", "Stream", "stream"], mock.DEFAULT)
    with (
        mock.patch.multiple(torch.cuda, **streams),
        mock.patch.object(torch, "empty_like", unpinned),
        mock.patch.object(torch.Tensor, "to", move),
        mock.patch.object(torch.Tensor, "record_stream", lambda tensor, stream: None),
    ):
        yield fetched


def _offload(device, kv_heads):
    os.environ["TORCH_COMPILE_BACKEND"] = "fp8"
    model, loss = _set_up(compiled=True, kv_heads=kv_heads)
    expected = _step(model, loss)
    with _cuda_stubbed() as fetched:
        offloading = training.get_act_offloading_ctx_manager(model, True)
        offloading.min_tensor_size_bytes = 0  # so that the scales travel too
        steps = [_step(model, loss, offloading) for _ in range(2)]
    return expected, steps, fetched, len(offloading.tracker)


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_activation_offloading_changes_no_bit(kv_heads):
    for expected, steps, fetched, left_over in ranks.run(_offload, 2, kv_heads):
        assert fetched
        assert left_over == 0
        for actual in steps:
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
