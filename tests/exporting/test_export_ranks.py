"""Exports from several ranks, of sharded models and of replicas."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fp8inductor
from tests.distributed import ranks
from tests.exporting.test_export import config, contents, exported
from tests.models import llama, tokens


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.head = nn.Linear(33, 64), nn.Linear(64, 33), nn.Linear(33, 1)


def export_replicas(root):
    fp8inductor.export(nn.parallel.DistributedDataParallel(Mlp()), root / "ddp")
    assert dist.get_rank() or (root / "ddp" / "config.json").exists()
    fp8inductor.export(Mlp(), root / f"rank{dist.get_rank()}")
    if dist.get_rank():
        fp8inductor.export(Mlp(), root / "alone")
        fp8inductor.export(Mlp(), root / "late")
    dist.barrier()
    if not dist.get_rank():
        fp8inductor.export(Mlp(), root / "late")  # rank 1 has done it, so this is no error
    dist.barrier()
    if dist.get_rank():
        with pytest.raises(FileExistsError):
            fp8inductor.export(Mlp().bfloat16(), root / "rank0")


def on_two_ranks(device, root):
    mesh = init_device_mesh(device, (2,))
    fsdp = fully_shard(Mlp(), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    fp8inductor.export(fsdp, root / "fsdp")
    assert (root / "fsdp" / "config.json").exists()
    tp = parallelize_module(Mlp(), mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fp8inductor.export(tp, root / "tp")
    export_replicas(root)

    def failure(model, folder):
        with pytest.raises((ValueError, RuntimeError, OSError)) as caught:
            fp8inductor.export(model, root / folder)
        return str(caught.value)

    failures = [failure(tp, "tp")]
    if dist.get_rank():
        tp.up.weight.data.to_local()[0, 0] = torch.nan
    failures.append(failure(tp, "nan"))
    if dist.get_rank():
        del tp.head
    return [*failures, failure(tp, "pipeline")]


def test_sharded_and_replicated_models_on_two_ranks(tmp_path):
    results = ranks.run(on_two_ranks, 2, tmp_path, seconds=200)
    replicas = ["ddp", "rank0", "rank1", "alone", "late"]
    assert sorted(os.listdir(tmp_path)) == sorted([*replicas, "fsdp", "tp"])
    plain = exported(Mlp(), tmp_path / "plain")
    model = Mlp()
    for layer in (model.up, model.down):
        layer.weight.data = layer.weight.data.bfloat16()
    rounded = exported(model, tmp_path / "rounded")
    assert all(contents(tmp_path / name) == plain for name in ["tp", *replicas])
    assert contents(tmp_path / "fsdp") == rounded != plain
    for taken, nan, pipeline in results:
        assert "already holds" in taken and "up.weight: it holds" in nan
        assert "head.weight: only some ranks" in pipeline


def sharded_llama(device, root):
    """FSDP2 over TP, after a forward pass that leaves the outermost module gathered."""
    mesh = init_device_mesh(device, (2, 1), mesh_dim_names=("dp", "tp"))
    model = llama(tie_word_embeddings=True)
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
    fp8inductor.export(model, root / "plain")
    policy = MixedPrecisionPolicy(torch.float16)
    halved = fully_shard(llama(), mesh=mesh["dp"], mp_policy=policy)
    fp8inductor.export(halved, root / "halved")
    for layer in model.model.layers:
        parallelize_module(layer.mlp, mesh["tp"], plan | {"down_proj": RowwiseParallel()})
        fully_shard(layer, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    model(tokens())
    fp8inductor.export(model, root / "sharded")
    model(tokens()).logits.sum().backward()


@pytest.mark.slow
def test_a_sharded_llama_keeps_its_class_and_its_tie(tmp_path):
    ranks.run(sharded_llama, 2, tmp_path, seconds=200)
    assert contents(tmp_path / "sharded") == contents(tmp_path / "plain")
    assert config(tmp_path / "sharded") == config(tmp_path / "plain")
    assert config(tmp_path / "halved")["dtype"] == "float16"
