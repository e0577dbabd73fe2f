"""TORCH_LOGS, TORCH_TRACE and the CI job that reads the log."""

import json
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from fp8inductor.cli import sharding
from fp8inductor.passes import pipeline
from tests.helpers import logged_sites

ROOT = Path(__file__).parents[2]
PASSES = [graph_pass.name for graph_pass in pipeline.PASSES]

SCRIPT = """
import logging, torch
from fp8inductor.compat import monkeypatches
logging.basicConfig()
model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Linear(32, 8))
with monkeypatches.stop_before_codegen(lambda *_: None):
    torch.compile(model, backend="fp8")(torch.randn(16, 64))
"""


def test_the_log_and_the_trace_hold_the_sites_and_every_pass(tmp_path):
    variables = {"TORCH_LOGS": "+fp8inductor", "TORCH_TRACE": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("site=0") == 1
    (trace,) = (path.read_text() for path in tmp_path.glob("*.log"))
    for text in (done.stderr, trace):
        assert re.search(
            r"site=0 converted=yes recipe=rowwise shape=16x64x32 source=\S+ placement=- speedup=- "
            r"reason=the weight is at least 32 by 32\n",
            text,
        )
        assert "converted 1 of 2 sites in this graph, 84.2% of its matmul FLOPs" in text
        assert re.search(r"rewrite_gemms: 2 matches\n(.*\n)+.*= aten._scaled_mm\(", text)
        assert all(re.search(rf"\b{name}: \d+ matches", text) for name in PASSES)
    report = re.search(r'"fp8inductor_report", "encoding": "json".*\n((\t.*\n)+)', trace)[1]
    assert [site["converted"] for site in json.loads(report)["sites"]] == [True, False]


def _compile():
    torch.compiler.reset()
    torch.compile(nn.Sequential(nn.Linear(64, 64)), backend="fp8")(torch.randn(8, 64))


@pytest.mark.parametrize("rank", [0, 1])
def test_only_rank_0_logs(no_inductor, rank):
    with sharding.fake_process_group(rank, 2), logged_sites() as sites:
        _compile()
    assert list(sites) == ([] if rank else ["0"])


def test_a_verbose_root_logger_does_not_turn_the_log_on(no_inductor, caplog):
    with caplog.at_level(logging.INFO):
        _compile()
        assert "site=" not in caplog.text
        with caplog.at_level(logging.INFO, "fp8inductor"):
            _compile()
        assert "site=" in caplog.text


@pytest.mark.slow
def test_the_documented_ci_job_fails_when_a_layer_drops_out():
    job = ROOT / "examples/ci/check"
    assert job.read_text() in (ROOT / "docs/inspecting.md").read_text()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = {"PATH": path, "FP8INDUCTOR_EXCLUDE": "2.up"}
    done = subprocess.run(job, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 1
    changes = [line for line in done.stdout.splitlines() if line[0] in "<>"]
    assert changes == ["< site=2.up converted=yes", "> site=2.up converted=no"], done.stdout
