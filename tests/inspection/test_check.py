"""`fp8inductor check` passes on a sound machine, and names the cause on a broken one."""

import re
import subprocess
import sys

import pytest
import torch

from fp8inductor.cli.check import cluster, command, compare, machine
from fp8inductor.core import devices
from fp8inductor.core.recipes import RECIPES
from fp8inductor.kernels import reference
from tests.distributed import ranks

ONE_CASE = """
import sys
from fp8inductor.cli.check import command, machine
from fp8inductor.cli.main import main
machine._CASES = machine._CASES[1:2]
command.RECIPES = {"rowwise": command.RECIPES["rowwise"]}
command._GATHER_RECIPES = ["rowwise"]
"""


@pytest.fixture
def one_case(monkeypatch):
    monkeypatch.setattr(machine, "_CASES", machine._CASES[1:2])
    monkeypatch.setattr(command, "RECIPES", {"rowwise": RECIPES["rowwise"]})
    monkeypatch.setattr(command, "_GATHER_RECIPES", ["rowwise"])
    monkeypatch.setattr(machine, "experts", lambda *_: "left to another test")


def python(*args):
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, timeout=900)


@pytest.mark.slow
def test_every_recipe_passes(cli):
    status, out, _ = cli("check")
    assert status == 0
    assert re.search(r"experts +rowwise +(ok|skipped)", out)
    for recipe in RECIPES:
        assert re.search(rf"accuracy +{recipe} +(ok|skipped)", out)


def test_the_environment_cannot_turn_it_off(cli, one_case, monkeypatch):
    monkeypatch.setenv("FP8INDUCTOR_EXCLUDE", "*")
    status, out, _ = cli("check")
    assert status == 0
    assert re.search(r"accuracy +rowwise +ok +within \d", out)
    assert f"torch {torch.__version__.partition('+')[0]}" in out


@pytest.mark.parametrize("fault", ["last row", "raises"])
def test_a_broken_kernel_fails_with_its_recipe_and_cause(cli, one_case, monkeypatch, fault):
    sound = reference.run

    def broken(*args):
        if fault == "raises":
            raise RuntimeError("an illegal memory access")
        outputs = sound(*args)
        for output in outputs:
            if output.dtype.itemsize == 1 and len(output) > 332:
                output.view(torch.uint8)[332] = 0  # the last of 3 x 111 tokens
        return outputs

    monkeypatch.setattr(reference, "run", broken)
    monkeypatch.setattr(command, "_device", lambda: torch.device("cpu"))
    status, out, err = cli("check")
    assert status == 1
    assert re.search(r"accuracy +rowwise +FAILED", out)
    cause = "an illegal memory access" if fault == "raises" else "the output is off by"
    assert re.search(f"check failed: accuracy, rowwise: .*{cause}", err)


@pytest.mark.interpreted
def test_grouped_gemms_are_checked(device, monkeypatch):
    if why := devices.why_not(torch.device(device), None, RECIPES["rowwise"], grouped=True):
        pytest.skip(why)
    assert command._outcome(machine.experts, "rowwise", torch.device(device))[0] == "ok"
    sound = compare.step

    def with_a_lost_token(model, run, x, grad):
        found = sound(model, run, x, grad)
        found["gradient of input"][300] *= run is model  # the one token of its expert
        return found

    monkeypatch.setattr(compare, "step", with_a_lost_token)
    assert command._outcome(machine.experts, "rowwise", torch.device(device))[0] == "FAILED"


def test_results_that_never_saw_fp8_fail():
    exact = {"output": torch.randn(64, 64)}
    with pytest.raises(compare.MismatchError, match="none of FP8's rounding"):
        compare.worst_error({"output": exact["output"].bfloat16()}, exact, "bf16")


def test_a_hang_ends_in_a_time_out():
    hang = "import time\nmachine.accuracy = lambda *_: time.sleep(600)\n"
    done = python("-c", ONE_CASE + hang + "sys.exit(main(['check', '--timeout', '1']))")
    assert done.returncode == 1
    assert re.search(r"checking accuracy, rowwise.*Timeout", done.stderr, re.DOTALL)


def test_the_speed_stands_beside_its_prediction(device, monkeypatch):
    monkeypatch.setattr(machine, "_LARGE", (64, 128, 256))
    assert re.fullmatch(
        r"[\d.]+ ms, [\d.]+x bf16's speed; predicted [\d.]+x on \w+",
        machine.speed("rowwise", torch.device(device)),
    )


def with_a_shuffled_gradient(device):
    problem = cluster._problem

    def shuffled(device):
        model, x, grad, expected = problem(device)
        return model, x, grad.flip(0), expected

    cluster._problem = shuffled
    return [
        command._outcome(trial, "rowwise", torch.device(device))
        for trial in (cluster.tensor_parallel, cluster.data_parallel)
    ]


@pytest.mark.slow
def test_a_wrong_gradient_fails_on_ranks():
    for outcomes in ranks.run(with_a_shuffled_gradient, 2):
        assert [result for result, _ in outcomes] == ["FAILED"] * 2
        assert all("gradient of input is off by" in detail for _, detail in outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_under_torchrun_it_checks_the_cluster(tmp_path, size):
    if 0 < torch.cuda.device_count() < size:
        pytest.skip("torchrun needs a GPU for each rank: tests/distributed/test_check.py does not")
    script = tmp_path / "check.py"
    script.write_text(ONE_CASE + "sys.exit(main(['check']))")
    done = python(
        "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={size}", str(script)
    )
    assert done.returncode == 0, done.stderr
    for name in cluster.CHECKS:
        assert len(re.findall(f"{name} +rowwise +ok", done.stdout)) == 1
    assert f"{size} passed" in done.stdout
