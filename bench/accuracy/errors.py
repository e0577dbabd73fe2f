"""A block's output and gradient errors against fp32, as ratios to those of torchao's rowwise.

python -m bench.accuracy --out accuracy.json
"""

import argparse
import copy
import json
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fp8inductor.inspection import measure

from ..blocks import contenders
from ..common import processes
from ..common.models import BLOCKS, TINY_BLOCKS

Errors = dict[str, dict[str, float]]
"""By kind of data, then by tensor."""

REFERENCE = "torchao-rowwise"
_BLOCKS = {name: x for name, x in (BLOCKS | TINY_BLOCKS).items() if name.startswith("llama")}
_OUTLIERS = {
    "random": (False, False),
    "outliers in input": (True, False),
    "outliers in gradient": (False, True),
    "outliers in both": (True, True),
}


class Job(NamedTuple):
    contender: str
    block: str
    batch: int


def _data(shape: tuple[int, ...], outliers: bool) -> Tensor:
    x = torch.randn(shape, device=measure.device())
    if outliers:
        x[..., ::37] *= 50
        x[..., ::29, :] *= 30
    return x.bfloat16()


def _results(model: nn.Module, x: Tensor, grad: Tensor) -> dict[str, Tensor]:
    leaves = {"input": x.detach().requires_grad_()}
    leaves |= {name.removeprefix("_orig_mod."): leaf for name, leaf in model.named_parameters()}
    output = model(leaves["input"])
    grads = torch.autograd.grad(output, list(leaves.values()), grad)
    return {"output": output.detach(), **dict(zip(leaves, grads, strict=True))}


def run_contender(job: Job) -> Errors:
    """Relative errors in the 2-norm. Seeds give every contender the same model and data."""
    torch.manual_seed(0)
    with torch.device(measure.device()):
        model = _BLOCKS[job.block].build().bfloat16()
    compiled, in_fp32 = contenders.compile_as(job.contender, model), copy.deepcopy(model).float()
    shape = (job.batch, *_BLOCKS[job.block].input_shape[1:])
    errors = {}
    for kind, outliers in _OUTLIERS.items():
        torch.manual_seed(1)
        x, grad = (_data(shape, has_outliers) for has_outliers in outliers)
        actual, exact = _results(compiled, x, grad), _results(in_fp32, x.float(), grad.float())
        errors[kind] = {
            name: ((actual[name].float() - tensor).norm() / tensor.norm()).item()
            for name, tensor in exact.items()
        }
    return errors


def ratios(errors: Errors, reference: Errors) -> Errors:
    return {
        kind: {name: error / reference[kind][name] for name, error in tensors.items()}
        for kind, tensors in errors.items()
    }


def print_table(contender: str, found: Errors) -> None:
    print(f"\n{contender:<32}", *(f"{kind:>21}" for kind in found))
    for name in found["random"]:
        print(f"{name:<32}", *(f"{tensors[name]:>21.3f}" for tensors in found.values()))
    worst = (torch.tensor([*tensors.values()]).max() for tensors in found.values())  # keeps a NaN
    print(f"{'worst':<32}", *(f"{ratio:>21.3f}" for ratio in worst))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--block", choices=_BLOCKS, default="llama-8b")
    parser.add_argument("--batch", type=int, default=1, help="of sequences of the block's length")
    parser.add_argument(
        "--contenders", nargs="+", type=contenders.check, default=["rowwise+always"]
    )
    parser.add_argument("--cache", type=Path, help="keep the compilers' cache here")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    names = dict.fromkeys([REFERENCE, *args.contenders])
    jobs = [Job(name, args.block, args.batch) for name in names]
    found: dict[str, Errors] = {}
    report = processes.machine() | {"block": args.block, "batch": args.batch}
    report |= {"against_fp32": found, "ratios": {}, "errors": {}}
    for job, errors, problem in processes.run(
        run_contender, jobs, gib=lambda job: 8 * job.batch, cache=args.cache
    ):
        if problem:
            report["errors"][job.contender] = problem
        else:
            found[job.contender] = errors
        if REFERENCE in found:
            others = (name for name in args.contenders if name in found)
            report["ratios"] = {name: ratios(found[name], found[REFERENCE]) for name in others}
        args.out.write_text(json.dumps(report))
    for contender, table in report["ratios"].items():
        print_table(contender, table)
    processes.exit_if_any(report["errors"])
