"""Compares random programs, compiled with the FP8 backend, with eager.

A failure is shrunk and printed. Saved to a file, it runs again with --file.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import time
from collections import Counter
from concurrent import futures
from pathlib import Path

import torch

from fp8inductor.passes import pipeline
from tests.differential import jobs, programs
from tests.differential.check import check

_NEED_NCCL = {"trace_fused_collectives"}
"""Inductor fuses a collective with a GEMM only if the ranks have symmetric memory."""


def _start_worker():
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1


def _try(seed, args):
    """The outcome, and the source of the simplest program that fails in the same way."""
    program = (jobs if args.prepare else programs).generate(seed)
    codegen = args.device == "cuda" or (args.codegen_every and seed % args.codegen_every == 0)
    outcome = check(program.source, args.device, codegen)
    deadline, simpler = time.monotonic() + args.shrink_seconds, program.simpler()
    while outcome.status == "failed" and time.monotonic() < deadline:
        if (candidate := next(simpler, None)) is None:
            break
        found = check(candidate.source, args.device, codegen)
        if found.status == "failed" and found.fault.kind[:5] == outcome.fault.kind[:5]:
            program, outcome, simpler = candidate, found, candidate.simpler()
    return seed, outcome, program.source


def _outcomes(args):
    seeds = itertools.islice(itertools.count(args.seed), args.programs)
    deadline = time.monotonic() + 60 * args.minutes
    seeds = itertools.takewhile(lambda _: time.monotonic() < deadline, seeds)
    context, running = multiprocessing.get_context("spawn"), set()
    with futures.ProcessPoolExecutor(args.workers, context, _start_worker) as pool:
        while True:
            for seed in itertools.islice(seeds, args.workers - len(running)):
                running.add(pool.submit(_try, seed, args))
            if not running:
                return
            done, running = futures.wait(running, return_when=futures.FIRST_COMPLETED)
            yield from (future.result() for future in done)


def _arguments():
    parser = argparse.ArgumentParser(prog="tools/differential", description=__doc__)
    add = parser.add_argument
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--programs", type=int, help="how many to run")
    length.add_argument("--minutes", type=float, default=float("inf"), help="how long to run")
    length.add_argument("--file", type=Path, help="run a program that a failure printed")
    add("--prepare", action="store_true", help="run whole training jobs under prepare")
    add("--seed", type=int, default=0, help="of the first program; the others count up")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--workers", type=int, default=min(os.cpu_count(), 16))
    add("--codegen-every", type=int, default=10, help="on a CPU, which seeds compile C++; 0: none")
    add("--shrink-seconds", type=float, default=60)
    add("--verbose", action="store_true", help="print a line for each program")
    return parser.parse_args()


def main():
    args = _arguments()
    if args.file:
        source = args.file.read_text()
        outcomes = [(args.file, check(source, args.device, args.codegen_every != 0), source)]
    else:
        outcomes = _outcomes(args)
    statuses, matched = Counter(), Counter()
    for seed, (status, fault, matches), source in outcomes:
        statuses[status] += 1
        matched.update(name for name, count in (matches or {}).items() if count)
        if status == "failed":
            print(f"\nseed {seed} failed: {fault.kind}\n{fault.detail}\n{source}", flush=True)
        elif fault or args.verbose:
            cause = f": {fault.kind}: {_last_line(fault.detail)}" if fault else ""
            print(f"seed {seed} {status}{cause}", flush=True)

    if not (args.file or args.prepare):
        _print_matches(matched)
    print(", ".join(f"{statuses[x]} {x}" for x in ("passed", "failed", "shared", "invalid")))
    return int(statuses["failed"] > 0)


def _print_matches(matched):
    passes = dict.fromkeys(["fused_loss", *(graph_pass.name for graph_pass in pipeline.PASSES)])
    print("\nprograms in which each pass matched:")
    print(*(f"  {name:<26}{matched[name]}" for name in passes), sep="\n")
    idle = [x for x in passes if not matched[x] and x not in _NEED_NCCL]
    print(f"never matched: {', '.join(idle) or 'none'}")


def _last_line(text):
    lines = [line for line in text.splitlines() if line.strip() and "TORCHDYNAMO" not in line]
    return lines[-1][:200] if lines else ""


if __name__ == "__main__":
    sys.exit(main())
