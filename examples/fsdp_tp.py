"""Trains a small language model with FSDP2 x TP, in FP8 and with FP8 on the wire.

    torchrun --standalone --nproc-per-node 4 examples/fsdp_tp.py

It uses a GPU per rank if there are that many, and otherwise the CPU. Only the two lines marked FP8
differ from a bf16 script.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import fp8inductor

TP, STEPS = 2, 30


class Mixer(nn.Module):
    """A gated MLP whose hidden units also see the token before."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(dim, 4 * dim, bias=False) for _ in range(2))
        self.down = nn.Linear(4 * dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        up = self.up(x)
        return self.down(F.silu(self.gate(x)) * (up + F.pad(up, (0, 0, 1, -1))))


class Block(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm, self.mixer = nn.RMSNorm(dim), Mixer(dim)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mixer(self.norm(x))


def main() -> None:
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if ranks % TP:
        raise SystemExit(f"Start this with torchrun, on a multiple of {TP} ranks")
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device, dim, batch, context = ("cuda", 4096, 8, 2048) if on_gpu else ("cpu", 64, 4, 64)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    mesh = init_device_mesh(device, (ranks // TP, TP), mesh_dim_names=("dp", "tp"))

    torch.manual_seed(0)
    blocks = [Block(dim) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(256, dim), *blocks, nn.Linear(dim, 256)).to(device)
    ends = {
        "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "3": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    plan = {
        "norm": SequenceParallel(),
        "mixer": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "mixer.gate": ColwiseParallel(),
        "mixer.up": ColwiseParallel(),
        "mixer.down": RowwiseParallel(output_layouts=Shard(1)),
    }
    parallelize_module(model, mesh["tp"], ends)
    for block in blocks:
        parallelize_module(block, mesh["tp"], plan)
        block.compile(backend="fp8", options={"fp8_all_gather": True})  # FP8
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    fp8inductor.enable_fp8_all_gather(model)  # FP8

    text = torch.tensor(list(Path(argparse.__file__).read_bytes()), device=device)
    windows = text.unfold(0, context + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), 0.6 / dim)
    torch.manual_seed(mesh.get_local_rank("dp"))
    for step in range(STEPS):
        tokens = windows[torch.randint(len(windows), (batch,))]
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step:2} loss {loss.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
