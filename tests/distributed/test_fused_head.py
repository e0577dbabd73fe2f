"""A head that is fused with its loss, under FSDP2, DDP and `loss_parallel`."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fp8inductor
from tests.backend import test_fused_loss as alone
from tests.distributed import ranks
from tests.helpers import Lambda, error, fp8, fusing_small_losses
from tests.models import llama
from tests.runtime.test_fused_head import batch

pytestmark = [pytest.mark.slow, pytest.mark.interpreted]


def _shard(model, device, tail=None, **root):
    mesh = init_device_mesh(device, (2,))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    if tail is not None:  # as accelerate shards it
        fully_shard([model.model.norm, model.lm_head], mesh=mesh, reshard_after_forward=tail)
    return fully_shard(model, mesh=mesh, **root)


WRAPPERS = {
    "root": (_shard, True),
    "resharded root": (lambda *x: _shard(*x, reshard_after_forward=True), True),
    "tail": (lambda *x: _shard(*x, tail=False), True),
    "resharded tail": (lambda *x: _shard(*x, tail=True), False),
    "ddp": (lambda model, _: DistributedDataParallel(model), True),
    "ddp, unused": (lambda x, _: DistributedDataParallel(x, find_unused_parameters=True), False),
}


def _train(device, name):
    """Rank 1 has no labels in the second step, and rank 0 alone reads logits in the third."""
    plain, errors, is_lazy = llama().to(device), [], []
    models = [WRAPPERS[name][0](x, device) for x in (copy.deepcopy(plain), plain)]
    fp8inductor.prepare(models[0], exclude=["*"])
    torch.manual_seed(dist.get_rank())
    for step in range(4):
        inputs, logits = batch(device), []
        if (step, dist.get_rank()) == (1, 1):
            inputs["labels"].fill_(-100)
        for model in models:
            model.zero_grad()
            with fusing_small_losses():
                output = model(**inputs, num_items_in_batch=7)
            is_lazy.append(type(output.logits) is not torch.Tensor)
            if (step, dist.get_rank()) == (2, 0):
                output.logits.register_hook(lambda x: x if x is None else x * 3)
            output.loss.backward()
            torch.optim.SGD(model.parameters(), 0.01).step()
            logits.append(output.logits)
        pairs = zip(*(model.parameters() for model in models), strict=True)
        errors += [error(ranks.whole(a.grad), ranks.whole(b.grad)) for a, b in pairs]
        errors.append(error(*logits))
    return max(errors), is_lazy[2]


@pytest.mark.parametrize("name", WRAPPERS)
def test_under_prepare(device, name):
    for worst, is_lazy in ranks.run(_train, 2, name, device=device):
        assert worst < 1e-3 and is_lazy == WRAPPERS[name][1]


def _compiled_whole(device, name):
    layers = {"up": nn.Linear(32, 32), "lm_head": nn.Linear(32, 2**14)}
    plain = Lambda(lambda m, x, y: alone.plain(m, m.up(x), y), **layers).to(device)
    model, mesh = copy.deepcopy(plain), init_device_mesh(device, (2,))
    head, inputs = model.lm_head, alone.batch(device)
    if name == "loss_parallel":
        style = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
        parallelize_module(model, mesh, {"lm_head": style})
    elif name == "fsdp":
        fully_shard(model, mesh=mesh)
    else:  # the head fills a bucket, and so gets a graph of its own
        model = DistributedDataParallel(model)
    with fusing_small_losses(), fp8inductor.capture() as reports, loss_parallel():
        fp8(model, exclude=["*up"])(*inputs).backward()
    plain(*inputs).backward()
    off = error(ranks.whole(head.weight.grad), plain.lm_head.weight.grad)
    return off, reports[0].sites[-1].reason


@pytest.mark.parametrize("name", ["fsdp", "ddp", "loss_parallel"])
def test_without_prepare(device, name):
    note = "; not fused with" if name == "loss_parallel" else "; fused with"
    for off, reason in ranks.run(_compiled_whole, 2, name, device=device):
        assert off < 1e-4 and note in reason
