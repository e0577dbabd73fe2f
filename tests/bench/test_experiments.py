"""The logic of `bench.convergence` and `bench.jobs.capacity`, and both at a tiny size."""

import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from bench.common import processes
from bench.common.intervals import estimate
from bench.convergence import data as convergence_data
from bench.convergence import run as convergence
from bench.convergence import summary, training
from bench.convergence.training import TINY, Setup, split
from bench.jobs import capacity

_SOURCE = Path(convergence.__file__).parent


@pytest.fixture
def script(monkeypatch):
    """Runs a script's `main`, whose processes inherit the test's patches."""
    monkeypatch.setattr(processes, "_probe", lambda: ("fork", "cpu", float("inf")))
    monkeypatch.setattr(processes.measure, "device", lambda: "cpu")

    def run(module, arguments):
        monkeypatch.setattr(sys, "argv", ["-", "--tiny", *arguments.split()])
        module.main()

    return run


@pytest.mark.parametrize(
    ("values", "margin"),
    [([1, 3], 12.706), ([1, 2, 3], 4.303 / 3**0.5), ([1, 3] * 5, 2.262 / 3)],
)
def test_intervals_agree_with_a_table_of_students_t(values, margin):
    assert estimate(values) == pytest.approx((2, margin), rel=1e-3)


def test_gaps_are_over_bf16_at_each_step_and_the_plot_names_each_arm():
    runs = {"bf16": {"held_out": {"5": 4, "10": 2}}, "default": {"held_out": {"5": 3, "10": 2.1}}}
    assert summary.gaps(runs, "default") == pytest.approx([-25, 5])
    assert set(runs) <= {x.text for x in ElementTree.fromstring(summary.draw(runs)).iter()}


def test_seeds_share_the_held_out_text_and_never_repeat_a_token():
    one, other = (split(torch.arange(TINY.tokens), TINY, seed) for seed in (0, 1))
    assert torch.equal(one[0], other[0]) and not torch.equal(one[1], other[1])
    assert torch.cat(one).flatten().sort().values.tolist() == [*range(TINY.tokens)]


def test_copies_of_a_file_do_not_count_as_text(tmp_path):
    for i in range(50):
        (tmp_path / f"{i}.py").write_text("import this\n")
    with pytest.raises(ValueError, match="not repeating it takes 20"):
        convergence_data.tokenize([tmp_path], 300, 20)


def test_an_arm_that_is_not_converted_is_refused(no_inductor, monkeypatch):
    monkeypatch.setattr(processes.measure, "device", lambda: "cpu")
    monkeypatch.setitem(training.FP8_ARMS, "default", {"exclude": ["*up_proj"]})
    with pytest.raises(RuntimeError, match="has 12 linears in FP8, and should have 14"):
        training.train(TINY, torch.zeros(TINY.tokens), "default")


def test_the_rate_warms_up_and_falls_to_zero():
    rates = [Setup(learning_rate=8, steps=40).rate(x) for x in (0, 1, 20, 30, 40)]
    assert rates == [4, 8, 8, 4, 0]


def test_the_experiment_resumes_and_pairs_its_runs(script, monkeypatch, tmp_path, capfd):
    """Nothing is compiled, so an FP8 arm must repeat bf16's run exactly."""
    monkeypatch.setattr(training, "_compiled", lambda arm, plain, ids: plain)
    command = f"--source {_SOURCE.parent} --out {tmp_path}"
    script(convergence, f"{command} --arms bf16")
    capfd.readouterr()
    script(convergence, f"{command} --arms bf16 default bf16-reseeded")
    printed = capfd.readouterr().out
    assert "default, step 6" in printed and "bf16, step" not in printed
    runs = json.loads((tmp_path / "convergence.json").read_text())["runs"]
    assert runs["default"] == runs["bf16"] != runs["bf16-reseeded"]

    with pytest.raises(SystemExit):
        script(convergence, f"{command} --steps 7")
    assert "was made with steps=6, not 7" in capfd.readouterr().err
    with pytest.raises(SystemExit):
        script(convergence, f"{command} --source {_SOURCE.parents[1] / 'tests'}")
    assert "was made with text=" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.interpreted
def test_every_arm_trains_in_its_own_precision(script, tmp_path):
    script(convergence, f"--source {_SOURCE.parent} --out {tmp_path}")
    assert "head-backward" in (tmp_path / "convergence.svg").read_text()
    runs = json.loads((tmp_path / "convergence.json").read_text())["runs"]
    assert len({summary.gaps(runs, arm)[-1] for arm in training.ARMS}) == len(training.ARMS)


@pytest.mark.parametrize(
    ("limit", "tried"), [(95, [90, 100]), (72, [90, 80, 70]), (115, [90, 100, 110, 120]), (20, [])]
)
def test_the_longest_length_is_one_that_ran(limit, tried):
    def peak_at(length):
        seen.append(length)
        return 50 + 10 * length if length <= limit else None

    seen = []
    found = capacity.search(peak_at, capacity.Lengths((10, 20), 10), room=1000)
    assert found["longest"] == limit // 10 * 10
    assert seen == [10, 20, *(tried or range(90, 20, -10))]


def test_only_a_lack_of_memory_counts_as_not_fitting(monkeypatch):
    def raising(error):
        raise error

    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    for text in ("CUDA out of memory.", "CUBLAS_STATUS_ALLOC_FAILED"):
        assert capacity._step_on_card(lambda text=text: raising(RuntimeError(text))) is None
    with pytest.raises(RuntimeError, match="illegal"):
        capacity._step_on_card(lambda: raising(RuntimeError("an illegal memory access")))


@pytest.mark.slow
@pytest.mark.interpreted
def test_fp8_fits_a_longer_sequence(script, tmp_path):
    out = tmp_path / "capacity.json"
    script(capacity, f"--job long --stages search --contenders bf16 fp8+policy=always --out {out}")
    bf16, ours = json.loads(out.read_text())["contenders"].values()
    assert ours["longest"] > bf16["longest"] and ours["fp8_sites"] == 21
