import os
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
from accelerate.state import AcceleratorState

import fp8inductor
from tests.helpers import our_warnings

EXAMPLES = Path(__file__).parents[2] / "examples" / "trainers"


@pytest.mark.parametrize("name", ["trainer", "accelerate", "lightning", "lora"])
@pytest.mark.interpreted
def test_it_learns_with_every_block_linear_in_fp8(name, monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("toy.STEPS", 10)
    monkeypatch.chdir(tmp_path)
    AcceleratorState._reset_state(reset_partial_state=True)
    with mock.patch.dict(os.environ), fp8inductor.capture() as reports, our_warnings() as said:
        runpy.run_path(f"{EXAMPLES}/with_{name}.py")
    sites = {site.name: site.recipe for site in reports[0].sites if site.converted}
    assert len(sites) == 14 and all("_proj" in site for site in sites)
    assert set(sites.values()) == {"tensorwise" if name == "accelerate" else "rowwise"}
    assert said == []
    losses = [float(x) for x in re.findall(r"\bloss\W+([\d.]+)", capsys.readouterr().out)]
    assert losses[-1] < 0.97 * losses[0]
