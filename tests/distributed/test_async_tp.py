"""Async TP's fused kernels, turned on as docs/distributed.md says."""

import copy
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from tests.distributed import ranks, test_tp
from tests.helpers import error, fp8, our_warnings, step

GATHER, SCATTER = "fused_all_gather_scaled_matmul", "fused_scaled_matmul_reduce_scatter"


def _fused_ops(function):
    """The function's result, and how many events the profiler records of each fused op."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function()
    names = (event.name.removeprefix("symm_mem::") for event in profile.events())
    return result, Counter(name for name in names if name in (GATHER, SCATTER))


def _step(device, recipe):
    from torch.distributed._symmetric_memory import enable_symm_mem_for_group

    mesh = init_device_mesh(device, (dist.get_world_size(),))
    enable_symm_mem_for_group(mesh.get_group().group_name)
    model = test_tp.build().to(device, torch.bfloat16)
    x, grad = torch.randn(2, 2, 64, 64).to(device, torch.bfloat16)
    exact, _ = step(copy.deepcopy(model).double(), x.double(), grad)
    alone, _ = step(fp8(copy.deepcopy(model), recipe=recipe), x, grad)
    x, grad = (distribute_tensor(t, mesh, [Shard(1)], src_data_rank=None) for t in (x, grad))
    compiled = fp8(
        test_tp.shard(model, mesh), recipe=recipe, fp8_all_gather=True, _micro_pipeline_tp=True
    )
    with our_warnings() as said:
        step(compiled, x, grad)
    _, forward = _fused_ops(lambda: compiled(x.detach().requires_grad_()))
    (actual, _), both = _fused_ops(lambda: step(compiled, x, grad))
    errors = {
        name: (error(ranks.whole(actual[name]), exact[name]), error(alone[name], exact[name]))
        for name in exact
    }
    return errors, forward, both - forward, said


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("recipe", "in_backward"), [("rowwise", {GATHER, SCATTER}), ("tensorwise", {GATHER})]
)
def test_fused_kernels_are_as_accurate_as_one_rank(recipe, in_backward):
    """Under `tensorwise` the input's gradient is a sum of two GEMMs, which is not fused."""
    for errors, forward, backward, said in ranks.run(_step, 2, recipe, device="cuda"):
        assert all(0.01 < fused < 1.5 * alone for fused, alone in errors.values()), errors
        assert (set(forward), set(backward), said) == ({GATHER, SCATTER}, in_backward, [])
