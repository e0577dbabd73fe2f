"""A Hugging Face Llama under `prepare`, parallelised as its users do it, against one rank."""

import contextlib
import inspect

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig, tensor_parallel

import fp8inductor
from fp8inductor import backend
from fp8inductor.planning import cost
from tests.distributed import ranks
from tests.helpers import error, our_warnings
from tests.masks.batches import is_flat, on, padded
from tests.models import linears, llama

OPTIONS = {"policy": "always", "strict": True}
STEPS, MICRO_BATCHES, REPLICAS, LAYERS = 2, 2, 2, 2


def _load(folder, device, **settings):
    model = transformers.LlamaForCausalLM.from_pretrained(folder, **settings)
    return model.to(device).train()


def _shard(model, mesh):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def tp(folder, device):
    model = _load(folder, device, distributed_config=DistributedConfig(tp_size=2))
    return fp8inductor.prepare(model, OPTIONS), None


def fsdp(folder, device):
    model = _shard(_load(folder, device), init_device_mesh(device, (2,)))
    return fp8inductor.prepare(model, OPTIONS | {"fp8_all_gather": True}), dist.get_rank()


def fsdp_and_tp(folder, device):
    if "tp_plan" in inspect.signature(tensor_parallel.apply_tensor_parallelism).parameters:
        config = DistributedConfig(tp_size=2, fsdp_size=2)
        model = _load(folder, device, distributed_config=config)
    else:  # transformers 5.17 does not combine the two itself
        mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
        model = tensor_parallel.apply_tensor_parallelism(_load(folder, device), mesh["tp"])
        _shard(model, mesh["dp"])
    return fp8inductor.prepare(model, OPTIONS | {"fp8_all_gather": True}), dist.get_rank() // 2


def ddp(folder, device):
    model = DistributedDataParallel(_load(folder, device), gradient_as_bucket_view=True)
    return fp8inductor.prepare(model, OPTIONS), dist.get_rank()


SLOW_CASES = [(ddp, 2), (fsdp, 2), (fsdp_and_tp, 4)]


def _train(model, replica, batches):
    """The last step's gradients. A replica takes its own part of each batch, and None takes all."""
    inner = getattr(model, "module", model)
    for micro_batches in batches:
        model.zero_grad(set_to_none=False)
        for number, batch in enumerate(micro_batches, 1):
            tokens = batch.flatten(0, 1) if replica is None else batch[replica]
            defers = model is not inner and number < MICRO_BATCHES
            with model.no_sync() if defers else contextlib.nullcontext():
                model(tokens, labels=tokens).loss.backward()
        with torch.no_grad():  # the same update everywhere, and one that a stale copy would miss
            for weight in model.parameters():
                weight.mul_(1.5)
    return {name: ranks.whole(weight.grad) for name, weight in inner.named_parameters()}


def _compare(device, parallelize, folder):
    cost.should_fuse_accumulation = lambda *_: True  # these GEMMs are too small for that
    batches = torch.randint(96, (STEPS, MICRO_BATCHES, REPLICAS, 2, 32)).to(device)
    exact = _train(_load(folder, device).double(), None, batches)
    alone = _train(fp8inductor.prepare(_load(folder, device), OPTIONS), None, batches)
    with our_warnings() as said, fp8inductor.capture() as reports:
        model, replica = parallelize(folder, device)
        before = backend.runs.count
        actual = _train(model, replica, batches)
    sites = [site for report in reports for site in report.sites if site.converted]
    return {
        "errors": {k: (error(actual[k], exact[k]), error(alone[k], exact[k])) for k in exact},
        "graph calls": backend.runs.count - before,
        "sites": {site.name.removeprefix("module.") for site in sites},
        "gathered": all("gathered in FP8" in site.reason for site in sites),
        "warnings": said,
    }


@pytest.mark.parametrize(
    ("parallelize", "size"),
    [(tp, 2), *(pytest.param(*x, marks=pytest.mark.slow) for x in SLOW_CASES)],
)
@pytest.mark.interpreted
def test_gradients_are_as_accurate_as_on_one_rank(device, tmp_path, parallelize, size):
    model = llama(hidden_size=128, intermediate_size=272)
    model.save_pretrained(tmp_path)
    for found in ranks.run(_compare, size, parallelize, tmp_path, device=device):
        errors = found.pop("errors")
        assert all(0.005 < ours < 1.3 * alone for ours, alone in errors.values()), errors
        assert found == {
            "graph calls": STEPS * MICRO_BATCHES * LAYERS,
            "sites": linears(model, "layers"),
            "gathered": parallelize in (fsdp, fsdp_and_tp),
            "warnings": [],
        }


def _with_masks(device, parallelize, folder):
    """One replica has padding and the other none, so ranks run different graphs."""
    torch.manual_seed(0)
    steps = [[padded(x), padded(y)] for x, y in [[(20, 9), (14, 14)], [(8, 8), (11, 30)]]]

    def gradients(model, replica):
        for parts in steps:
            for batch in parts if replica is None else [parts[replica]]:
                with torch.autocast(device, torch.bfloat16):
                    loss = model(**on(device, batch)).loss
                (loss / (REPLICAS if replica is None else 1)).backward()
        return torch.cat([ranks.whole(x.grad).flatten() for x in model.parameters()])

    exact = gradients(_load(folder, device), None)
    with our_warnings() as said, fp8inductor.capture() as reports:
        actual = gradients(*parallelize(folder, device))
    return error(actual, exact), said, [note for report in reports for note in report.notes]


@pytest.mark.slow
@pytest.mark.parametrize(("parallelize", "size"), [(tp, 2), *SLOW_CASES])
@pytest.mark.interpreted
def test_padded_batches(device, tmp_path, parallelize, size):
    llama(hidden_size=128, intermediate_size=272).save_pretrained(tmp_path)
    for found, said, notes in ranks.run(_with_masks, size, parallelize, tmp_path, device=device):
        assert 0.005 < found < 0.12 and not said
        assert any("attention ran on" in note for note in notes), notes
        assert any(map(is_flat, notes)) == (parallelize in (ddp, fsdp)), notes


def _monitored(device, parallelize, folder):
    batches = torch.randint(96, (STEPS, MICRO_BATCHES, REPLICAS, 2, 32)).to(device)
    plain = _train(*parallelize(folder, device), batches)
    OPTIONS["monitor_every"] = 3
    with our_warnings() as said:
        model, replica = parallelize(folder, device)
        torch.testing.assert_close(_train(model, replica, batches), plain, rtol=0, atol=0)
    return said, fp8inductor.stats(model)


@pytest.mark.slow
@pytest.mark.parametrize(("parallelize", "size"), [(tp, 2), *SLOW_CASES])
@pytest.mark.interpreted
def test_the_monitor_samples_every_site_and_changes_no_gradient(
    device, tmp_path, parallelize, size
):
    model = llama(hidden_size=128, intermediate_size=272)
    model.save_pretrained(tmp_path)
    for said, found in ranks.run(_monitored, size, parallelize, tmp_path, device=device):
        assert not said and 0.95 < found["fp8/coverage"] < 1 and 22 < found["fp8/worst_sqnr"] < 33
        assert {f"fp8/sqnr/{name}" for name in linears(model, "layers")} < found.keys()
