"""Replays under DDP and FSDP2 give the numbers of the same graphs without them."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fp8inductor
from fp8inductor.cuda_graphs import placement, recording, tally
from fp8inductor.cuda_graphs.replayer import Replayer
from fp8inductor.planning import cost
from tests.distributed import ranks
from tests.distributed.test_data_parallel import mlp


def _train(device, kind):
    placement._MIN_BYTES, recording._LARGE_BYTES = 0, 2048
    cost.should_fuse_accumulation = lambda *_: True
    runs = []
    for is_replayed in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(mlp(), mlp(), mlp()).to(device, torch.bfloat16)
        for module in (*model, model) if kind != "ddp" else ():
            fully_shard(module)
        options = {"policy": "always", "fp8_all_gather": kind == "fp8 gather"}
        fp8inductor.prepare(model, options, cuda_graphs="always")
        if kind == "ddp":
            model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer, kept = torch.optim.SGD(model.parameters(), 0.1), []
        torch.manual_seed(dist.get_rank())
        with mock.patch.object(Replayer, "_is_usual_call", lambda _, x=is_replayed: x):
            for _ in range(8):
                for x in torch.randn(2, 48, 64, device=device, dtype=torch.bfloat16):
                    model(x).float().square().mean().backward()
                kept += [ranks.whole(x.grad).cpu() for x in model.parameters()]
                optimizer.step()
                optimizer.zero_grad()
        runs.append(kept)
    assert all(x.isfinite().all() and x.any() for x in kept)
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    return tally.replays


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "fp8 gather"])
def test_replays_change_no_gradient(kind):
    """Gathered weights move, and a block is captured anew for each of their addresses."""
    assert min(ranks.run(_train, 2, kind, device="cuda")) > 10
