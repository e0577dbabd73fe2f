"""The logic of `bench.convergence` and `bench.jobs.capacity`, and both at a tiny size."""

import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from bench.common import processes
from bench.convergence import arms as convergence_arms
from bench.convergence import data as convergence_data
from bench.convergence import run as convergence
from bench.convergence.arms import TINY, Llama, Setup
from bench.convergence.summary import draw, estimate, summarize
from bench.convergence.training import Folder, split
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
    assert estimate(values)[:2] == pytest.approx((2, margin), rel=1e-3)


def _runs(**arms):
    return {
        arm.replace("_", "-"): {
            str(seed): {"held_out": [x - 1, x + 1], "held_out_own": [x, x]}
            for seed, x in enumerate(losses)
        }
        for arm, losses in arms.items()
    }


def test_gaps_are_paired_and_priced_in_steps():
    runs = _runs(bf16=[2, 4, 9], bf16_short=[2.2, 4.2, 9.1], default=[2.02, 4.04])
    ms = {"plain": {"bf16": 30, "default": 20}}
    row = summarize(Setup(branch_steps=100), runs, ms)["default"]
    assert row["gap_percent"][:2] == pytest.approx((1, 0))
    assert row["extra_steps"].by_seed == pytest.approx([2, 4])
    assert row["plain_speed_at_equal_loss"].mean == pytest.approx(1.5 * 0.97)


def test_a_gap_has_no_price_if_more_steps_do_not_help():
    runs = _runs(bf16=[2], bf16_short=[1.9], default=[2.02])
    row = summarize(Setup(), runs, {"plain": {"bf16": 30, "default": 20}})["default"]
    assert set(row) == {"loss", "gap_percent", "own_gap_percent"}


def test_the_plot_is_small_and_names_each_arm():
    arms = {arm: [2.01, 3.02, 4.01] for arm in convergence_arms.FP8_ARMS}
    svg = draw(summarize(Setup(), _runs(bf16=[2, 3, 4], **arms), {}))
    assert set(arms) <= {x.text for x in ElementTree.fromstring(svg).findall(".//{*}text")}
    assert svg.count("\n") < 300


def test_seeds_share_the_held_out_text_and_never_repeat_a_token():
    one, other = (split(torch.arange(TINY.tokens), TINY, seed) for seed in (0, 1))
    assert torch.equal(one[0], other[0]) and not torch.equal(one[2], other[2])
    assert torch.cat(one)[..., 1:].flatten().sort().values.tolist() == [*range(1, TINY.tokens)]


def test_copies_of_a_file_do_not_count_as_text(tmp_path):
    for i in range(50):
        (tmp_path / f"{i}.py").write_text("import this\n")
    with pytest.raises(ValueError, match="not repeating it takes 20"):
        convergence_data.tokenize([tmp_path], 300, 20)


def test_an_arm_that_is_not_converted_is_refused(no_inductor, monkeypatch):
    monkeypatch.setitem(convergence_arms._OPTIONS, "default", {"exclude": ["*up_proj"]})
    with pytest.raises(RuntimeError, match="has 12 linears in FP8, and should have 14"):
        convergence_arms.compiled("default", Llama(TINY), TINY)


def test_branches_of_a_lost_trunk_are_trained_again(tmp_path):
    experiment = convergence.Experiment(TINY, Folder(tmp_path))
    experiment.report["runs"] = _runs(bf16=[1, 1, 1], default=[1])
    experiment.folder.trunk(1).touch()
    jobs = dict(experiment.jobs(["bf16", "default"], 3))
    assert jobs == {"trunk": [2], "bf16": [2], "default": [1, 2]}


def test_the_experiment_resumes_and_pairs_its_runs(
    script, no_inductor, monkeypatch, tmp_path, capfd
):
    """Nothing is compiled, so an FP8 arm must repeat bf16's run exactly."""
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda _, x, *a, **k: x)
    folder = Folder(tmp_path)
    command = f"--stages train --arms default --source {_SOURCE} --out {tmp_path}"
    script(convergence, f"{command} --seeds 1")
    first = json.loads(folder.report.read_text())
    capfd.readouterr()
    script(convergence, f"{command} --seeds 2")
    printed, report = capfd.readouterr().out, json.loads(folder.report.read_text())
    assert "seed 1 default" in printed and "seed 0" not in printed
    runs = report["runs"]
    assert all(runs[arm]["0"] == first["runs"][arm]["0"] for arm in runs)
    assert runs["default"]["1"]["curve"] == runs["bf16"]["1"]["curve"] != runs["bf16"]["0"]["curve"]
    assert report["summary"]["bf16-short"]["gap_percent"]["mean"] > 0

    with pytest.raises(SystemExit):
        script(convergence, f"{command} --branch-steps 6")
    assert "was made with branch_steps=5, not 6" in capfd.readouterr().err
    folder.tokens.unlink()
    with pytest.raises(SystemExit):
        script(convergence, f"{command} --source {_SOURCE.parents[1] / 'tests'}")
    assert "was made with another text" in capfd.readouterr().err


def test_a_run_from_scratch_warms_up_in_its_branch():
    setup = Setup(learning_rate=8, warm_up_steps=2, trunk_steps=0, branch_steps=4)
    assert (setup.rates(None), setup.rates("default")) == ([], [4, 6, 4, 2])
    setup = setup._replace(trunk_steps=3)
    assert (setup.rates(None), setup.rates("default")) == ([4, 8, 8], [8, 6, 4, 2])


@pytest.mark.slow
@pytest.mark.interpreted
def test_every_arm_trains_in_its_own_precision_and_is_timed(script, tmp_path):
    script(convergence, f"--seeds 1 --trunk-steps 0 --source {_SOURCE} --out {tmp_path}")
    assert "head-backward" in (tmp_path / "curves.svg").read_text()
    summary = json.loads(Folder(tmp_path).report.read_text())["summary"]
    rows = [summary[arm] for arm in convergence_arms.FP8_ARMS]
    assert len({row["gap_percent"]["mean"] for row in rows} - {0}) == len(rows)
    assert all(row["plain_speed_at_equal_loss"]["mean"] > 0 for row in rows)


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
