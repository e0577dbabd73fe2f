"""Whole programs: caches and TORCH_LOGS across processes, installation, and the training run."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench import train
from tests.helpers import logged_sites

ROOT = Path(__file__).parents[2]

SCRIPT = """
import json, sys, torch
from torch._dynamo.utils import counters
device, options = sys.argv[1], json.loads(sys.argv[2])
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(2))).to(device)
x = torch.randn(32, 64, device=device)
y = torch.compile(model, backend="fp8" if options else "inductor", options=options or None)(x)
y.backward(x)
print(json.dumps({
    "error": ((y - model(x)).norm() / y.norm()).item(),
    "grad": model[0].weight.grad.norm().item(),
    "hits": [counters["aot_autograd"]["autograd_cache_hit"],
             counters["inductor"]["fxgraph_cache_hit"]],
    "package": getattr(sys.modules.get("fp8inductor"), "__file__", None),
}))
"""


def _python(*args, cwd, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done


def _compile(options, cwd, device="cpu", **variables):
    done = _python("-c", SCRIPT, device, json.dumps(options), cwd=cwd, **variables)
    return json.loads(done.stdout), done.stderr


@pytest.mark.slow
def test_one_cache_folder_serves_inductor_and_every_recipe(device, tmp_path):
    folder = tmp_path / "cache"  # in the working directory, its folders would shadow modules

    def run(options, **variables):
        cache = {"TORCHINDUCTOR_CACHE_DIR": folder, "TORCH_LOGS": "fp8inductor"}
        return _compile(options, tmp_path, device, **cache, **variables)

    a, b = ({"recipe": recipe, "policy": "always"} for recipe in ("rowwise", "tensorwise"))
    plain, first, other = (run(options)[0] for options in ({}, a, b))
    assert plain["error"] < 1e-4 < 0.01 < min(first["error"], other["error"])
    assert len({plain["grad"], first["grad"], other["grad"]}) == 3
    assert first["hits"] == other["hits"] == [0, 0]

    for autograd_cache in (1, 0):
        again, log = run(a, TORCHINDUCTOR_AUTOGRAD_CACHE=autograd_cache)
        assert (again["error"], again["grad"]) == (first["error"], first["grad"])
        assert "site=1 converted=yes recipe=rowwise shape=32x64x64" in log
        assert "converted 2 of 2 sites" in log
        if autograd_cache:
            assert again["hits"][0] == 1
    assert run(a, TORCHINDUCTOR_AUTOGRAD_CACHE=0)[0]["hits"] == [0, 2]
    _, log = _compile(
        a, tmp_path, device, TORCHINDUCTOR_CACHE_DIR=folder, TORCH_LOGS="+fp8inductor"
    )
    assert "rewrite_gemms: 5 matches" in log  # although the cache is warm


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_package_runs_outside_the_checkout(origin, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info")
    )
    if origin == "wheel":
        _python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        requirement = f"git+{source.as_uri()}"
    _python("-m", "pip", "install", "--no-deps", "--target", site, requirement, cwd=tmp_path)
    assert {path.name for path in site.iterdir() if not path.suffix} == {"bin", "fp8inductor"}
    for file in ("passes/pipeline.py", "cli/page.html", "cli/sample.txt"):
        assert (site / "fp8inductor" / file).is_file()
    usage = _python(site / "bin/fp8inductor", "--help", cwd=tmp_path, PYTHONPATH=site).stdout
    assert "numerics" in usage

    result, log = _compile({"recipe": "rowwise"}, tmp_path, PYTHONPATH=site)
    assert Path(result["package"]).is_relative_to(site)
    assert 0.01 < result["error"] < 0.08
    assert "site=" not in log


@pytest.mark.interpreted
def test_the_training_run_learns_in_both_precisions(monkeypatch, capsys):
    monkeypatch.setattr(
        sys, "argv", ["train", f"{ROOT}/passes/rewrite/siblings.py", "--steps", "40"]
    )
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with logged_sites():  # which puts back the level of the logger
        train.main()
    printed = capsys.readouterr().out
    losses = dict(re.findall(r"^(bf16|FP8) +([\d.]+)", printed, re.MULTILINE))
    bf16, fp8 = float(losses["bf16"]), float(losses["FP8"])
    assert bf16 != fp8 == pytest.approx(bf16, rel=0.03)
    assert fp8 < 3.5  # an untrained model is at ln(256) = 5.5
    assert re.search(r"layers\.\*\.up_proj +x2 +FP8", printed)
    assert re.search(r"lm_head +x1 +bf16", printed)


@pytest.mark.parametrize(("content", "message"), [(None, "cannot read"), ("short", "has 5 bytes")])
def test_the_training_run_rejects_a_bad_text(tmp_path, content, message):
    if content:
        (tmp_path / "text").write_text(content)
    command = [sys.executable, "-m", "bench.train", tmp_path / "text"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2
    assert message in done.stderr
