"""The logic of `bench.jobs`. The slow tests run it at a tiny size."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fp8inductor
from bench.common import processes
from bench.jobs import estimates, sft
from bench.jobs import run as jobs
from bench.jobs import steps as job_steps
from bench.jobs import timing as job_timing
from bench.jobs.families import build_model
from bench.jobs.specs import JOBS, OPTIONAL_JOBS, SFT_JOBS
from bench.jobs.timing import Job
from fp8inductor.inspection import measure
from fp8inductor.storage.freezing import is_in_fp8


@pytest.fixture
def forking(monkeypatch):
    """Runs one job at a time, in processes that inherit the test's patches."""
    monkeypatch.setattr(processes, "_probe", lambda: ("fork", "cpu", 0))


@pytest.mark.parametrize(
    ("job", "billions"), [("small", 1.236), ("full", 8.030), ("moe", 30.532 / 8)]
)
def test_models_have_their_published_sizes(job, billions, monkeypatch):
    monkeypatch.setattr(measure, "device", lambda: "meta")
    size = sum(parameter.numel() for parameter in build_model(JOBS[job]).parameters())
    assert size / 1e9 == pytest.approx(billions, abs=1e-3)


@pytest.mark.parametrize(
    "name",
    ["fp16", "bf16+strict", "fp8+strcit", "fp8+recipe", "whole-torchao", "whole-bf16+strict"],
)
def test_misspelt_contenders_are_refused(name):
    with pytest.raises(ValueError):
        job_steps.check(name)


def test_a_job_adds_the_contenders_that_its_set_up_calls_for():
    args = jobs._parser().parse_args(["--jobs", "long", "fsdp", "window", "--out", "unused"])
    long, fsdp, window = jobs._jobs(args)
    assert window.contenders == [*long.contenders, "bf16-flex"]
    assert fsdp.contenders == [*long.contenders, "fp8+fp8_all_gather"]


def test_a_job_can_have_its_own_contenders():
    args = jobs._parser().parse_args(["--jobs", "vit", "small=whole-fp8+head=all", "--out", "x"])
    vit, small = jobs._jobs(args)
    assert (vit.contenders, small.contenders) == (args.contenders, ["whole-fp8+head=all"])


def test_a_job_can_be_resized():
    (job,) = jobs._jobs(jobs._parser().parse_args(["--jobs", "short:1x256", "--out", "x"]))
    assert (job.name, job.spec.micro_batches) == ("short:1x256", 4 * [(1, 256)])
    with pytest.raises(ValueError, match="written as 2x768"):
        jobs._jobs(jobs._parser().parse_args(["--jobs", "short:256", "--out", "x"]))


def test_changing_lengths_leave_each_step_its_tokens():
    spec = OPTIONAL_JOBS["short-ragged"]
    lengths = torch.tensor(job_steps._shapes(spec)).prod(1)
    assert len(lengths.unique()) > 20 and (lengths.view(-1, 4).sum(1) == spec.tokens).all()


@pytest.mark.parametrize("job", ["prompts", "lora", "padded", "packed"])
def test_contenders_share_parameters_and_compute_the_models_own_loss(job):
    shared = job_steps.Shared((JOBS | OPTIONAL_JOBS)[job].tiny())
    assert {parameter.dtype for parameter in shared.model.parameters()} == {torch.bfloat16}
    expected = [shared.model(**batch).loss.item() / 2 for batch in shared.batches]
    for name, tolerance in (("bf16", 1e-5), ("torchao", 1e-2)):
        contender = shared.contender(name)
        own, common = ({x.data_ptr() for x in y.model.parameters()} for y in (contender, shared))
        assert own == common
        assert contender.optimizer is shared.optimizer
        assert contender.torchao_linears == (21 if name == "torchao" else 0)
        with torch.compiler.set_stance("force_eager"):
            assert [x.item() for x in contender.losses()] == pytest.approx(expected, rel=tolerance)


def test_transformer_engine_is_refused_for_a_job_that_its_layer_cannot_run():
    with pytest.raises(ValueError, match="te-delayed needs a plain bf16 Llama"):
        jobs._jobs(jobs._parser().parse_args(["--jobs", "lora=te-delayed", "--out", "x"]))


@pytest.mark.gpu
def test_transformer_engine_computes_the_same_logits():
    pytest.importorskip("transformer_engine.pytorch")
    shared = job_steps.Shared(JOBS["small"].tiny())
    contender, ids = shared.contender("te-current"), shared.batches[0]["input_ids"]
    with torch.no_grad():
        expected = shared.model(ids).logits.float()
        logits = contender.model.head(contender.model.backbone(ids).last_hidden_state)
    assert 0.005 < (logits - expected).norm() / expected.norm() < 0.1


class _Unreliable:
    def __init__(self, spec):
        self.unused_bytes = lambda contender: 0
        self.allocate_optimizer_state, self.model, self.batches = lambda: None, None, []

    def contender(self, name):
        def step():
            steps.append(torch.ones(1))
            if name == "crashes":
                os._exit(3)
            if name == "runs-out" and len(steps) > 1:
                raise torch.OutOfMemoryError("no room")

        steps = []
        return SimpleNamespace(step=step, losses=list, fp8_sites=lambda: 7 * (name == "fp8"))


def test_a_failure_is_one_row_and_loses_no_other(forking, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(job_timing, "Shared", _Unreliable)
    monkeypatch.setattr(job_timing.measure, "allocated", lambda: 0)
    monkeypatch.setattr(job_timing, "_compile", lambda spec, name: {"layers.1.up": name == "fp8"})
    job = Job("long", JOBS["long"], ["crashes", "bf16", "runs-out", "fp8"], 1)
    rows = {name: row for _, new in jobs.run_jobs([job], tmp_path) for name, row in new.items()}
    assert rows["crashes"] == {"error": "its process ended with code 3"}
    assert rows["runs-out"] == {"error": "OutOfMemoryError: no room"}
    assert rows["fp8"]["speed"] == rows["bf16"]["ms"] / rows["fp8"]["ms"]
    assert (rows["bf16"]["fp8_sites"], rows["fp8"]["fp8_sites"]) == (0, 7)
    jobs.print_table("long", rows)
    assert "no room" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.interpreted
@pytest.mark.parametrize("job", JOBS)
def test_two_layers_compile_every_graph_of_the_job(job, forking, tmp_path):
    ours = "fp8+policy=always" + ("+fp8_all_gather" if job == "fsdp" else "")
    names = ["bf16", "torchao", ours]
    _, rows = next(jobs.run_jobs([Job(job, JOBS[job].tiny(), names, 1)], tmp_path))
    assert [row.get("error") or row["late_compiles"] for row in rows.values()] == [0, 0, 0]
    assert 0 == rows["bf16"]["fp8_sites"] < rows["torchao"]["fp8_sites"] <= rows[ours]["fp8_sites"]


@pytest.mark.slow
@pytest.mark.interpreted
@pytest.mark.parametrize("job", ["padded", "packed", "window", "sinks"])
def test_a_job_with_a_mask_compiles_nothing_late(job, forking, tmp_path):
    names = ["bf16", "fp8+policy=always", "fp8+policy=always+fast_attention=false"]
    _, rows = next(jobs.run_jobs([Job(job, OPTIONAL_JOBS[job].tiny(), names, 1)], tmp_path))
    assert [row.get("error") or row["late_compiles"] for row in rows.values()] == [0, 0, 0]


@pytest.mark.slow
@pytest.mark.interpreted
def test_the_70b_is_built_in_fp8_and_trains(forking, tmp_path):
    spec = OPTIONAL_JOBS["70b"].tiny()
    assert sum(map(is_in_fp8, job_steps.Shared(spec).contender("fp8").model.parameters())) == 21
    _, rows = next(jobs.run_jobs([Job("70b", spec, ["fp8"], 1)], tmp_path))
    assert (rows["fp8"].get("error") or rows["fp8"]["fp8_sites"]) == 21


@pytest.mark.slow
@pytest.mark.interpreted
@pytest.mark.parametrize("job", SFT_JOBS)
def test_trls_default_job_skips_its_padding(job, tmp_path):
    pytest.importorskip("trl")
    losses = []
    for name in ("eager", "fp8+policy=always"):
        trainer = sft.build_trainer(sft.Run(job, SFT_JOBS[job].tiny(), name), str(tmp_path))
        with fp8inductor.capture() as reports:
            losses.append(trainer.train().training_loss)
    assert any("the blocks ran on" in note for note in reports[0].notes)
    assert losses[1] == pytest.approx(losses[0], rel=0.01)


@pytest.mark.slow
@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("name", "package", "sites"),
    [("vit", "timm", 12), ("bert", "torch", 18), ("flux", "diffusers", 54)],
)
def test_other_kinds_of_model_compile_nothing_late(name, package, sites, forking, tmp_path):
    pytest.importorskip(package)
    job = Job(name, OPTIONAL_JOBS[name].tiny(), ["bf16", "torchao", "fp8+policy=always"], 1)
    _, rows = next(jobs.run_jobs([job], tmp_path))
    found = [row.get("error") or (row["late_compiles"], row["fp8_sites"]) for row in rows.values()]
    assert found[:2] == [(0, 0), (0, sites)] and found[2][0] == 0 and found[2][1] >= sites


@pytest.mark.slow
@pytest.mark.interpreted
def test_a_whole_model_is_traced_ahead_of_timing(forking, tmp_path):
    job = Job("small", JOBS["small"].tiny(), ["whole-bf16", "whole-fp8+policy=always"], 1)
    _, rows = next(jobs.run_jobs([job], tmp_path))
    found = [row.get("error") or (row["late_compiles"], row["fp8_sites"]) for row in rows.values()]
    assert found == [(0, 0), (0, 21)] and rows["whole-bf16"]["speed"] == 1


@pytest.mark.slow
def test_the_script_times_a_job_from_the_cache_that_it_filled(tmp_path):
    out = tmp_path / "jobs.json"
    command = "bench.jobs --tiny --rounds 1 --jobs long --contenders bf16 fp8+policy=always"
    arguments = [sys.executable, "-m", *command.split(), "--out", out]
    printed = subprocess.check_output(arguments, cwd=Path(__file__).parents[2], text=True)
    bf16, ours = json.loads(out.read_text())["jobs"]["long"].values()
    assert "with 0 cache misses" in printed
    assert bf16["speed"] == 1 and ours["tokens_per_s"] > 0 and ours["fp8_sites"] == 21


@pytest.mark.parametrize(("job", "speedup", "ms"), [("long", 1.283, 422), ("lora", 1.319, 562)])
def test_the_estimate_is_near_what_an_h100_measured(job, speedup, ms):
    found = estimates.of_job(JOBS[job])
    assert (found.speedup, 1000 * found.bf16_seconds) == pytest.approx((speedup, ms), rel=0.07)
