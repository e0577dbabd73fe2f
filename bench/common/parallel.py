"""Stock TP and FSDP2 plans for the models in `models`, with no thought of FP8.

Every rank must have built the same model.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from fp8inductor.compat import distributed

from .models import ByteLlama

_libraries: list[torch.library.Library] = []


def shard_block(block: nn.Module, mesh: DeviceMesh) -> nn.Module:
    """Shard a `LlamaBlock`, which then takes and returns this rank's part of the sequence."""
    plan: dict[str, Any] = {
        **dict.fromkeys(("attention_norm", "mlp_norm"), SequenceParallel()),
        **dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), ColwiseParallel()),
        **dict.fromkeys(("o_proj", "down_proj"), RowwiseParallel(output_layouts=Shard(1))),
    }
    gather = PrepareModuleOutput(
        output_layouts=Shard(1), desired_output_layouts=Replicate(), use_local_output=False
    )
    parallelize_module(block, mesh, plan, src_data_rank=None)
    return parallelize_module(block, mesh, dict.fromkeys(("attention_norm", "mlp_norm"), gather))


def apply_tp(model: ByteLlama, mesh: DeviceMesh) -> None:
    """Shard the model, and its logits by vocabulary for ``loss_parallel``."""
    plan: dict[str, Any] = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "norm": SequenceParallel(),
        "lm_head": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }
    parallelize_module(model, mesh, plan)
    for block in model.layers:
        shard_block(block, mesh)


def apply_fsdp(model: ByteLlama, mesh: DeviceMesh, **settings: Any) -> None:
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, **settings)


def override_collective(name: str, function: Any, device: str) -> None:
    """Replace a functional collective on one kind of device, for the rest of the process."""
    _libraries.append(torch.library.Library("_c10d_functional", "IMPL"))
    _libraries[-1].impl(name, function, device.upper())


@functools.cache
def fake_mesh(ranks: int, device: str) -> DeviceMesh:
    """Make this process one of `ranks`, whose collectives are local copies of real data."""
    distributed.join_fake_process_group(0, ranks)
    # The fake group's own reduce-scatter leaves its result uninitialised.
    override_collective("reduce_scatter_tensor", lambda x, _, n, __: x.chunk(n)[0].clone(), device)
    return init_device_mesh(device, (ranks,))


class _LocalReduceScatter(DefaultReduceScatter):
    """Reduce by copying: the fake group leaves gradients uninitialised, which gives NaN."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *_: Any, **__: Any) -> Any:
        output_tensor.copy_(input_tensor[: len(output_tensor)])


def shard_on_fake_group(modules: Sequence[Any], ranks: int, device: str) -> None:
    """FSDP2 with bf16 computation and fp32 reduction. The root is the last of `modules`."""
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in modules:
        fully_shard(module, mesh=fake_mesh(ranks, device), mp_policy=policy)
        module.set_custom_reduce_scatter(_LocalReduceScatter())
