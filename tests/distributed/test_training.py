"""A small Llama under stock plans follows the loss of the same run on one rank."""

import contextlib
import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.attention import SDPBackend, sdpa_kernel

import fp8inductor
from bench.common import parallel
from bench.common.models import ByteLlama
from tests.distributed import ranks
from tests.helpers import converted, fp8, logged_sites

STEPS, CONTEXT = 20, 32


def _losses(device, replicas, tp, per_block):
    model = ByteLlama(2, 64, 128, 4, CONTEXT).to(device)
    text = torch.tensor(list(Path(contextlib.__file__).read_bytes()), device=device)
    batches = text[: STEPS * 8 * (CONTEXT + 1)].view(STEPS, 8, -1)
    mesh = init_device_mesh(device, (replicas, tp), mesh_dim_names=("dp", "tp"))
    if tp > 1:
        parallel.apply_tp(model, mesh["tp"])
    if per_block:
        for number, block in enumerate(model.layers):
            model.layers[number] = fp8(checkpoint_wrapper(block), fp8_all_gather=True)
    if replicas > 1:
        parallel.apply_fsdp(model, mesh["dp"])
        fp8inductor.enable_fp8_all_gather(model)
    compiled = model if per_block else fp8(model, head="backward")
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3, foreach=False), []
    # On a CPU, torch 2.13 cannot checkpoint fused attention under TP, with any backend.
    unfused = per_block and device == "cpu"
    attention = sdpa_kernel(SDPBackend.MATH) if unfused else contextlib.nullcontext()
    with logged_sites() as sites, attention:
        for batch in batches.chunk(replicas, 1)[mesh.get_local_rank("dp")]:
            logits = compiled(batch[:, :-1])
            with loss_parallel():
                loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(ranks.whole(loss).item())
    return torch.tensor(losses), len(converted(sites))


@functools.cache
def _losses_on_one_rank(device):
    return ranks.run(_losses, 1, 1, 1, True, device=device)[0][0]


@pytest.mark.parametrize(
    ("replicas", "per_block"),
    [(1, False), (2, True)],
    ids=["tp", "fsdp-x-tp-per-block"],
)
@pytest.mark.slow
@pytest.mark.interpreted
def test_the_loss_follows_one_rank(device, replicas, per_block):
    expected = _losses_on_one_rank(device)
    results = ranks.run(_losses, replicas * 2, replicas, 2, per_block, device=device)
    assert results[0][1] == (7 if per_block else 15)  # sites converted
    assert expected[-1] < 0.7 * expected[0]
    actual = torch.stack([losses for losses, _ in results]).mean(0)
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0)


@pytest.mark.slow
def test_the_example():
    example = Path(__file__).parents[2] / "examples" / "fsdp_tp.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=4"]
    run = subprocess.run([*command, example], capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    losses = [float(line.split()[-1]) for line in run.stdout.splitlines() if " loss " in line]
    assert losses[-1] < 0.8 * losses[0]
