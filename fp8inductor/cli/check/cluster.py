"""Check TP and FSDP2 with FP8 all-gathers against an unsharded reference.

Every rank builds the same model and batch from one seed, and computes the reference itself.
"""

from collections import Counter
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ...distributed.all_gather import enable_fp8_all_gather
from ...inspection import measure
from ...passes import runner
from ...reporting.capture import capture
from . import compare

_TOKENS, _WIDTH, _HIDDEN = 111, 200, 136  # tokens and hidden width are per rank
_WEIGHT_SHAPES = {"cuda": (4096, 14336), "cpu": (512, 1024)}


def _mesh(device: torch.device) -> DeviceMesh:
    return init_device_mesh(device.type, (dist.get_world_size(),))


def _problem(device: torch.device) -> tuple[nn.Module, Tensor, Tensor, dict[str, Tensor]]:
    """Return a model, this rank's input and grad_output, and the reference results."""
    rank, size = dist.get_rank(), dist.get_world_size()
    model = compare.mlp(_WIDTH, _HIDDEN * size, bias=False).to(device, torch.bfloat16)
    x, grad = torch.randn(2, size, _TOKENS, _WIDTH).to(device, torch.bfloat16)
    expected = compare.fp32_reference(model, x, grad)
    own = {name: expected[name][rank] for name in ("output", "gradient of input")}
    return model, x[rank], grad[rank], expected | own


def tensor_parallel(recipe: str, device: torch.device) -> str:
    model, x, grad, expected = _problem(device)
    plan = {
        "0": ColwiseParallel(input_layouts=Shard(0)),
        "2": RowwiseParallel(output_layouts=Shard(0)),
    }
    parallelize_module(model, _mesh(device), plan)
    options = compare.options(recipe) | {"fp8_all_gather": True}
    compiled = torch.compile(model, backend="fp8", fullgraph=True, options=options)
    matches = Counter[str]()
    with runner.observe_passes(lambda name, count, _: matches.update({name: count or 0})):
        actual = compare.step(model, compiled, x, grad)
    if dist.get_world_size() > 1 and not matches["gather_in_fp8"]:  # a lone rank gathers nothing
        raise compare.MismatchError("nothing was gathered in FP8")
    return f"within {compare.worst_error(actual, expected, 'against one rank'):.1%} of one rank"


def _shard(model: nn.Module, recipe: str | None, device: torch.device) -> FSDPModule:
    policy = MixedPrecisionPolicy(torch.bfloat16)
    sharded = fully_shard(model, mesh=_mesh(device), mp_policy=policy, reshard_after_forward=True)
    if recipe:
        enable_fp8_all_gather(model, compare.options(recipe))
    return sharded


def data_parallel(recipe: str, device: torch.device) -> str:
    model, x, grad, expected = _problem(device)
    for name, _ in model.named_parameters():  # FSDP2 takes the mean of the ranks' gradients
        expected[f"gradient of {name}"] /= dist.get_world_size()
    _shard(model, recipe, device)
    compiled = torch.compile(model, backend="fp8", options=compare.options(recipe))
    with capture() as reports:
        actual = compare.step(model, compiled, x, grad)
    # The gathered weights alone would show FP8's rounding.
    if not any(report.coverage for report in reports):
        raise compare.MismatchError("no matmul ran in FP8")
    return f"within {compare.worst_error(actual, expected, 'against one rank'):.1%} of one rank"


def gather_speed(recipe: str, device: torch.device) -> str:
    """Time FSDP2's unshard of an fp32 weight: the cast, any amax all-reduce, and the copies."""
    shape = _WEIGHT_SHAPES[device.type]

    def gather(model: FSDPModule) -> None:
        model.unshard()
        model.reshard()

    steps = {
        name: partial(gather, _shard(nn.Linear(*shape, bias=False, device=device), how, device))
        for name, how in (("bf16", None), ("fp8", recipe))
    }
    ms = measure.interleaved_ms(steps, rounds=5, repeats=5)
    return f"{ms['fp8']:.2f} ms for {shape[0]}x{shape[1]}; bf16 takes {ms['bf16']:.2f} ms"


CHECKS = {"TP": tensor_parallel, "FSDP2": data_parallel, "gather speed": gather_speed}


def join(_: str, device: torch.device) -> str:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    dist.all_reduce(torch.ones(1, device=device))
    measure.synchronize()
    return f"{dist.get_world_size()} ranks on {dist.get_backend()}"


def leave(_: str, device: torch.device) -> str:
    """Count the ranks that passed every check, as only those get here, and destroy the group."""
    passed = torch.ones(1, device=device)
    dist.all_reduce(passed)
    count = int(passed)
    dist.destroy_process_group()
    return f"{count} passed"
