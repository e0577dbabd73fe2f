"""`cache_weights` under DDP, TP and FSDP2, on real ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fp8inductor
from fp8inductor.cache import memory
from tests.distributed import ranks
from tests.distributed.test_data_parallel import mlp, sharded
from tests.helpers import our_warnings


def _tensor_parallel(model):
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    return parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


def _in_buckets(model):
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1
    return DistributedDataParallel(model, bucket_cap_mb=1e-4)


WRAPPERS = {"ddp": _in_buckets, "tp": _tensor_parallel, "fsdp": lambda x: sharded(x, "cpu")}


def _train(device, kind):
    original, x, runs = mlp(), torch.randn(32, 64), []
    for cache_weights in (False, True):
        model = WRAPPERS[kind](copy.deepcopy(original))
        fp8inductor.prepare(model, {"policy": "always", "cache_weights": cache_weights})
        optimizer, outputs = torch.optim.AdamW(model.parameters(), 0.1, fused=True), []
        with our_warnings() as messages:
            for change in (optimizer.step, None, optimizer.step, None):
                outputs.append(model(x))
                outputs[-1].square().sum().backward()
                held = memory.of(x.device).held
                with torch.no_grad():
                    change() if change else next(model.parameters()).mul_(2)
        runs.append(torch.stack(outputs).detach())
    return torch.equal(*runs), held, messages


@pytest.mark.interpreted
@pytest.mark.parametrize(
    "kind", ["tp", *(pytest.param(x, marks=pytest.mark.slow) for x in ("ddp", "fsdp"))]
)
def test_the_numbers_are_those_without_it(kind):
    for is_equal, held, messages in ranks.run(_train, 2, kind):
        assert is_equal
        assert held // (64 * 128) == {"ddp": 4, "tp": 2, "fsdp": 0}[kind]
        assert ["weights that FSDP gathers" in x for x in messages] == [True] * (kind == "fsdp")


def _write_to_shards(device, folder):
    model = _tensor_parallel(mlp())
    fp8inductor.prepare(model, {"policy": "always", "cache_weights": True})
    x = torch.randn(32, 64)
    with torch.no_grad():
        first = model(x)
        dcp.save(model.state_dict(), checkpoint_id=folder)
        model(x)
        model.down.weight.to_local().mul_(2)
        edited = model(x)
        dcp.load(model.state_dict(), checkpoint_id=folder)
        return [torch.equal(y, first) for y in (edited, model(x))]


@pytest.mark.interpreted
def test_writes_to_a_shard_are_seen(tmp_path):
    assert ranks.run(_write_to_shards, 2, tmp_path) == 2 * [[False, True]]
