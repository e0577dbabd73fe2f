"""Prints `explain`'s estimate for each job of `bench.jobs`. It needs no GPU.

python -m bench.jobs.estimates
python -m bench.jobs.estimates small lora
"""

import argparse
import functools
from collections import Counter
from unittest import mock

import torch

import fp8inductor
from fp8inductor.core.devices import TARGETS
from fp8inductor.inspection import measure
from fp8inductor.inspection.estimate import Estimate
from fp8inductor.inspection.explain import Example, FakeRun

from .families import build_model
from .specs import JOBS, Spec

_ACCUMULATION_PASSES = 3


def of_job(spec: Spec, target: str = "h100") -> Estimate:
    """`explain` sees one micro-batch on one GPU. A job adds them up, and shards the optimiser."""
    options = {"target": target}
    with mock.patch.object(measure, "device", lambda: "meta"):
        model = build_model(spec)
    total: dict[str, float] = dict.fromkeys(Estimate._fields, 0)
    for shape, count in Counter(spec.micro_batches).items():
        ids = torch.zeros(shape, dtype=torch.long)
        with torch.autocast("cpu", torch.bfloat16, enabled=spec.dtype == torch.float32):
            run = FakeRun(Example(model, (ids,), {"labels": ids}), options)
            found = run.explain_prepared(functools.partial(fp8inductor.prepare, options=options))
        one = run.estimate(found.entries)
        total = {part: seconds + count * getattr(one, part) for part, seconds in total.items()}
    gradients = sum(x.nbytes for x in model.parameters() if x.requires_grad)
    accumulated = _ACCUMULATION_PASSES * gradients * (len(spec.micro_batches) - 1)
    total["pointwise"] += accumulated / TARGETS[target].bandwidth
    return Estimate(**total | {"optimizer": one.optimizer / spec.ranks})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--target", choices=TARGETS, default="h100")
    args = parser.parse_args()
    names = args.jobs or list(JOBS)
    if unknown := set(names) - set(JOBS):
        parser.error(f"no such job: {min(unknown)}")
    for name in names:
        found = of_job(JOBS[name], args.target)
        parts = " ".join(f"{part}={1000 * x:.1f}" for part, x in found._asdict().items())
        print(f"{name}: {found.speedup:.3f}x of {1000 * found.bf16_seconds:.1f} ms ({parts})")


if __name__ == "__main__":
    main()
