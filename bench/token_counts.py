"""Checks that a block is as fast, over compiled bf16, at random token counts as at its usual one.

python -m bench.token_counts --out token_counts.json
"""

import argparse
import json
import random
from pathlib import Path

from . import blocks, contenders, processes
from .blocks import Job, Results
from .workloads import MODELS, Workload

_RANGES = {"llama-8b": (4000, 12000), "llama-tiny": (48, 140)}
_TOLERANCE = 0.04


def shapes(block: str, count: int, seed: int) -> list[tuple[int, int]]:
    """The usual batch and sequence, and then `count` others.

    Attention's share of a step grows with the sequence. So a count is split into the batch that
    keeps the sequence nearest the usual one, and loses the few tokens that are left over.
    """
    batch, sequence, _ = MODELS[block].input_shape
    found, draw = {(batch, sequence): None}, random.Random(seed)
    while len(found) <= count:
        tokens = draw.randint(*_RANGES[block])
        batch = round(tokens / sequence)
        found[batch, tokens // batch] = None
    return list(found)


def compare(results: dict[str, Results], contender: str) -> dict[str, float]:
    """Each workload's speed over bf16, as a change from that of the first."""
    speeds = {name: blocks.speeds(rows)[contender] for name, rows in results.items()}
    usual = next(iter(speeds.values()))
    return {name: speed / usual - 1 for name, speed in speeds.items()}


def _print_table(results: dict[str, Results], contender: str, changes: dict[str, float]) -> None:
    print(f"\n{'':<20}{'tokens':>8}{'bf16 ms':>9}{'attention':>11}{'speed':>8}{'change':>8}")
    for name, rows in results.items():
        batch, sequence, _ = Workload(name).shape
        bf16, speed = rows["bf16"], blocks.speeds(rows)[contender]
        print(
            f"{name:<20}{batch * sequence:>8}{bf16['ms']:>9.2f}"
            f"{bf16['attention_ms'] / bf16['ms']:>11.1%}{speed:>7.3f}x{changes[name]:>+8.1%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--block", choices=list(_RANGES), default="llama-8b")
    parser.add_argument("--contender", type=contenders.check, default="rowwise")
    parser.add_argument("--counts", type=int, choices=range(1, 31), default=10, metavar="1..30")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cache", type=Path, help="keep the compile cache here")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    report = processes.machine() | {"seed": args.seed}
    if report["card"] == "cpu" and args.block != "llama-tiny":
        parser.error("this benchmark needs a CUDA GPU, except with --block llama-tiny")

    names = [f"{args.block}:{b}x{s}" for b, s in shapes(args.block, args.counts, args.seed)]
    jobs = [Job(Workload(x), ["bf16", args.contender], args.rounds, cached=True) for x in names]
    blocks.run_jobs(jobs, report, args.out, processes.CORES, args.cache)
    results = report["blocks"]
    rows = {f"{x} {name}": row for x in results for name, row in results[x].items()}
    failed = {name: row["error"] for name, row in rows.items() if "error" in row}
    processes.exit_if_any(report["errors"] | failed)

    report["changes"] = changes = compare(results, args.contender)
    args.out.write_text(json.dumps(report))
    _print_table(results, args.contender, changes)
    if misses := [name for name, change in changes.items() if abs(change) > _TOLERANCE]:
        raise SystemExit(f"not within {_TOLERANCE:.0%} of {names[0]}: {', '.join(misses)}")
    print(f"All {args.counts} are within {_TOLERANCE:.0%} of {names[0]}.")


if __name__ == "__main__":
    main()
