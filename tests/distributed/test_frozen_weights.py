"""`fp8_frozen_weights` on several ranks, against one."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fp8inductor
from tests.distributed import ranks
from tests.helpers import error
from tests.storage import jobs

pytestmark = pytest.mark.interpreted


def _model(device, seed=0):
    torch.manual_seed(seed)
    return jobs.with_lora(jobs.base()).to(device, torch.bfloat16)


def _gradients(model, device):
    model.zero_grad()
    model(**jobs.batch(device)).loss.backward()
    return torch.cat([ranks.whole(x.grad).flatten() for x in model.parameters() if x.requires_grad])


def _shard(model):
    for layer in model.base_model.model.model.layers:
        fully_shard(layer)
    return fully_shard(model)


def _train(device, kind, folder):
    options = {"fp8_frozen_weights": True, "fp8_all_gather": kind == "gathered", "strict": True}
    options["policy"] = "always"  # shards that are gathered in 16 bits are too small for `auto`
    alone = fp8inductor.prepare(_model(device), fp8_frozen_weights=True, policy="always")
    if kind == "ddp":  # its broadcast gives the other ranks their weights
        model = fp8inductor.prepare(_model(device, dist.get_rank()), options)
        model = DistributedDataParallel(model)
    elif kind == "sharded first":
        model = fp8inductor.prepare(_shard(_model(device)), options)
    else:
        model = _shard(fp8inductor.prepare(_model(device), options))
    actual = _gradients(model, device)
    state = model.state_dict()
    pairs = zip(state.values(), alone.state_dict().values(), strict=True)
    is_same = all([torch.equal(ranks.whole(x), y) for x, y in pairs])  # noqa: C419
    dcp.save(state, checkpoint_id=folder)
    dcp.load(state, checkpoint_id=folder)
    model.load_state_dict(state)
    is_same &= torch.equal(_gradients(model, device), actual)
    exact = _gradients(_model(device), device)
    off = error(actual, exact) / error(_gradients(alone, device), exact)
    return off, len(jobs.stored(model)), is_same


@pytest.mark.parametrize(
    "kind",
    [
        "prepared first",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("ddp", "sharded first", "gathered")),
    ],
)
def test_ranks_hold_fp8_and_agree_with_one(device, kind, tmp_path):
    for off, stored, is_same in ranks.run(_train, 2, kind, tmp_path, device=device):
        assert off < 1.2 and stored == 14 and is_same


def _fine_tune_whole(device):
    torch.manual_seed(0)
    model = fp8inductor.prepare(jobs.base().requires_grad_(False), fp8_frozen_weights=True)
    model = DistributedDataParallel(model.requires_grad_().to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(2):
        ids = torch.full((1, 16), 5 + step + dist.get_rank(), device=device)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    return len(jobs.stored(model)), torch.cat(
        [x.detach().flatten().clone() for x in model.parameters()]
    ).cpu()


@pytest.mark.slow
def test_ddp_averages_the_gradients_of_weights_that_were_stored_in_fp8(device):
    (stored, first), (_, second) = ranks.run(_fine_tune_whole, 2, device=device)
    assert stored == 0 and torch.equal(first, second)
