"""The public interface, which every later release must keep, and the rule on torch's internals."""

import dataclasses
import inspect
import json
import logging
import re

import pytest
import torch

import fp8inductor
from fp8inductor.cli import arguments
from fp8inductor.core import options
from fp8inductor.reporting.records import GraphBreak, Unreached
from tests.helpers import fp8

SIGNATURES = {
    "Report": "sites, graph_breaks=(), unreached=(), notes=()",
    "StatsCallback": "",
    "capture": "",
    "enable": "options=None",
    "enable_fp8_all_gather": "model, options=None",
    "explain": "model, *inputs, kwargs=None, options=None",
    "export": "model, folder, options=None",
    "load_options": "path",
    "prepare": "model, options=None, **keywords",
    "stats": "model",
    "unprepare": "model",
}


def test_the_public_names():
    def signature(name):
        parameters = inspect.signature(getattr(fp8inductor, name)).parameters.values()
        return ", ".join(str(x.replace(annotation=x.empty)) for x in parameters)

    assert {name: signature(name) for name in fp8inductor.__all__} == SIGNATURES


OPTIONS = {
    "recipe": ["rowwise", "tensorwise", "rowwise_with_gw_hp", "blockwise", "mxfp8"],
    "policy": ["auto", "always"],
    "include": [(), ("a",)],
    "exclude": [(), ("a",)],
    "fast_accum": [None, True, False],
    "target": [None, "h100", "h200", "b200", "l40s", "rtx4090", "rtx5090"],
    "fp8_all_gather": [False, True],
    "strict": [False, True],
    "mode": ["default", "reduce-overhead", "max-autotune"],
    "head": ["high", "backward", "all"],
    "cache_weights": [False, True],
    "fp8_activations": [False, True],
    "monitor_every": [0, 100],
    "fp8_frozen_weights": [False, True],
    "fast_attention": [True, False],
    "skip_padding": ["auto", "always", "never"],
    "cuda_graphs": ["auto", "always", "never"],
}
"""The default first."""


def test_the_options_and_their_variables(monkeypatch):
    assert dataclasses.asdict(options.parse({})[0]) == {k: v[0] for k, v in OPTIONS.items()}
    for name, (_, *values) in OPTIONS.items():
        for value in values:
            assert getattr(options.parse({name: value})[0], name) == value
            text = ",".join(value) if isinstance(value, tuple) else str(value)
            monkeypatch.setenv(f"FP8INDUCTOR_{name.upper()}", text)
            assert getattr(options.parse({})[0], name) == value


FLAGS = {
    "explain": (
        "--batch-size --config --exclude --fast-accum --fp8-all-gather "
        "--head --help --include --json --min-coverage --mode --no-fast-accum "
        "--no-fp8-all-gather --no-strict --policy --rank --recipe --seq-len --strict "
        "--target --tp --checkpointing --inference --lora --prepare --padding --documents "
        "--cache-weights --no-cache-weights "
        "--fp8-activations --no-fp8-activations --monitor-every "
        "--fp8-frozen-weights --no-fp8-frozen-weights "
        "--fast-attention --no-fast-attention --skip-padding --cuda-graphs"
    ),
    "bench": (
        "--batch-size --checkpointing --compare --config --exclude --fast-accum "
        "--fp8-all-gather --head --help --include --inference --json --layers --lora --mode "
        "--no-fast-accum --no-fp8-all-gather --no-strict --policy --recipe --padding --documents "
        "--seq-len --strict --target --cache-weights --no-cache-weights "
        "--fp8-activations --no-fp8-activations --monitor-every "
        "--fp8-frozen-weights --no-fp8-frozen-weights "
        "--fast-attention --no-fast-attention --skip-padding --cuda-graphs"
    ),
    "dump": (
        "--batch-size --config --exclude --fast-accum --fp8-all-gather "
        "--head --help --include --mode --no-fast-accum --no-fp8-all-gather "
        "--no-strict --out --policy --rank --recipe --seq-len --strict --target --tp "
        "--cache-weights --no-cache-weights "
        "--fp8-activations --no-fp8-activations --monitor-every "
        "--fp8-frozen-weights --no-fp8-frozen-weights "
        "--fast-attention --no-fast-attention --skip-padding --cuda-graphs"
    ),
    "numerics": (
        "--batch-size --config --exclude --fast-accum --fp8-all-gather "
        "--head --help --include --json --mode --no-fast-accum "
        "--no-fp8-all-gather --no-strict --policy --recipe --seq-len --strict --target "
        "--text --all --cache-weights --no-cache-weights "
        "--fp8-activations --no-fp8-activations --monitor-every "
        "--fp8-frozen-weights --no-fp8-frozen-weights "
        "--fast-attention --no-fast-attention --skip-padding --cuda-graphs"
    ),
    "run": (
        "--config --exclude --fast-accum --fp8-all-gather --head --help --include --mode "
        "--no-fast-accum --no-fp8-all-gather --no-strict --policy --recipe --strict --target "
        "--cache-weights --no-cache-weights --fp8-activations --no-fp8-activations --monitor-every "
        "--fp8-frozen-weights --no-fp8-frozen-weights "
        "--fast-attention --no-fast-attention --skip-padding --cuda-graphs"
    ),
    "check": "--help --timeout",
    "export": (
        "--config --exclude --head --help --include --no-strict --out --policy --recipe --strict"
    ),
}


@pytest.mark.parametrize("command", FLAGS)
def test_the_flags(command, capsys):
    with pytest.raises(SystemExit):
        arguments.parse([command, "--help"])
    assert set(re.findall(r"--[a-z0-9-]+", capsys.readouterr().out)) == set(FLAGS[command].split())


def test_the_log_lines_and_the_reports_fields(no_inductor, caplog):
    model = torch.nn.Sequential(torch.nn.Linear(64, 32))
    with caplog.at_level(logging.INFO, "fp8inductor"), fp8inductor.capture() as reports:
        fp8(model)(torch.randn(16, 64))
    site, total = (record.message for record in caplog.records if record.name == "fp8inductor")
    assert re.sub(r"source=\S+", "source=FILE", site) == (
        "site=0 converted=yes recipe=rowwise shape=16x64x32 source=FILE placement=- speedup=- "
        "reason=policy is 'always'"
    )
    assert total == "converted 1 of 1 sites in this graph, 100.0% of its matmul FLOPs"
    report = json.loads(reports[0].to_json())
    assert " ".join(report) == "format_version coverage sites graph_breaks unreached notes"
    assert report["format_version"] == 1
    assert " ".join(report["sites"][0]) == (
        "name converted reason source flops fp8_flops recipe speedup shape weight_shape placement"
    )
    fields = [x.name for kind in (GraphBreak, Unreached) for x in dataclasses.fields(kind)]
    assert fields == ["reason", "source", "name", "flops"]


def test_the_import_contract_tells_private_modules_from_private_functions():
    contracts = pytest.importorskip("tools.contracts", reason="needs import-linter")
    source = "from torch.utils import _pytree, data\ntorch._dynamo.reset()\ntorch._scaled_mm(a, b)"
    assert contracts.private_uses(source) == [(1, "torch.utils._pytree"), (2, "torch._dynamo")]
