import math
import os
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState

import fp8inductor
from tests.helpers import our_warnings

EXAMPLES = Path(__file__).parents[2] / "examples" / "trainers"
pytestmark = pytest.mark.interpreted


@pytest.fixture
def train(device, monkeypatch, tmp_path, capsys):
    """Runs an example, and returns the recipe of each site in FP8, and the losses it printed."""
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the examples use a GPU if there is one")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("toy.STEPS", 10 if device == "cpu" else 20)
    monkeypatch.chdir(tmp_path)
    AcceleratorState._reset_state(reset_partial_state=True)

    def run(name):
        with mock.patch.dict(os.environ), fp8inductor.capture() as reports, our_warnings() as said:
            runpy.run_path(f"{EXAMPLES}/with_{name}.py")
        assert said == []
        sites = {site.name: site.recipe for site in reports[0].sites if site.converted}
        assert all("_proj" in site and "lora_" not in site for site in sites)
        # On a GPU the policy is `auto`, which may leave the smaller matmuls of attention.
        assert sum(".mlp." in site for site in sites) == 6
        assert device == "cuda" or len(sites) == 14
        losses = re.findall(r"\bloss\W+([\d.]+(?:e-\d+)?)", capsys.readouterr().out)
        return sites, [float(x) for x in losses]

    return run


@pytest.mark.parametrize(
    "name", ["trainer", "accelerate", "lightning", pytest.param("lora", marks=pytest.mark.slow)]
)
def test_it_learns_in_fp8(train, name):
    sites, losses = train(name)
    assert set(sites.values()) == {"tensorwise" if name == "accelerate" else "rowwise"}
    assert losses[-1] < 0.97 * losses[0]


@pytest.mark.slow
def test_trls_sft_learns_in_fp8(train):
    pytest.importorskip("trl")
    _, losses = train("sft")
    assert losses[-1] < 0.97 * losses[0]


@pytest.mark.slow
def test_trls_dpo_starts_at_log_2_and_learns(train):
    pytest.importorskip("trl")
    _, losses = train("dpo")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-3)
    assert losses[-1] < 0.9 * losses[0]
