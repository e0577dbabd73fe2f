"""A fixed run of the random programs, and proof that it finds the faults that it is meant to."""

import contextlib
import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fp8inductor.compat import hooks, monkeypatches, saved_tensors
from fp8inductor.passes.ir import graphs, snapshots
from tests.differential import jobs, programs
from tests.differential.check import check
from tests.differential.steps import STEPS


def test_random_programs_agree_with_eager_and_reach_every_pass():
    """In a process of its own, because tensor parallelism joins a process group."""
    count = 2 * len(STEPS)
    command = [sys.executable, "-m", "tests.differential.run", "--programs", str(count)]
    command += ["--codegen-every", "25", "--workers", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "never matched: none" in done.stdout
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= 0.9 * count, done.stdout


FAULTS = {
    "equal gradients in one buffer": (graphs, "is_returned", lambda _: False, "sum_of_linears"),
    "recomputing from a changed buffer": (snapshots, "take", lambda _: 0, "memory_bank"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_it_finds_a_fault_whose_fix_is_taken_out(monkeypatch, fault):
    *without_fix, step = FAULTS[fault]
    monkeypatch.setattr(*without_fix)
    sources = (
        program.source
        for program in map(programs.generate, itertools.count())
        if step in dict(program.steps) and not any("_parallel" in x for x, _ in program.steps)
    )
    failing = (x for x in itertools.islice(sources, 20) if check(x, codegen=False)[0] == "failed")
    source = next(failing)
    monkeypatch.undo()
    assert check(source, codegen=False).status == "passed"


@pytest.mark.parametrize("seed", range(len(jobs.ACTIONS)))
def test_random_jobs_under_prepare_agree_with_eager(seed):
    outcome = check(jobs.generate(seed).source, codegen=False)
    assert outcome.status == "passed", outcome.fault


JOB_FAULTS = {
    "module_hook": [
        (hooks, "guard_module_hooks", lambda: None),
        (monkeypatches, "configure_dynamo_for_blocks", lambda _: contextlib.nullcontext()),
    ],
    "logits_are_edited": [(saved_tensors, "_snapshot", lambda *_: None)],
}


@pytest.mark.parametrize("action", JOB_FAULTS)
def test_it_finds_a_fault_of_prepare_whose_fix_is_taken_out(monkeypatch, action):
    for without_fix in JOB_FAULTS[action]:
        monkeypatch.setattr(*without_fix)
    # The plain model's loss takes a copy of the logits, which no edit reaches.
    settings = jobs.Settings(llama=action == "logits_are_edited")
    sources = (jobs.Job(settings, ((action, seed),)).source for seed in range(10))
    source = next(x for x in sources if check(x, codegen=False).status == "failed")
    monkeypatch.undo()
    assert check(source, codegen=False).status == "passed"
