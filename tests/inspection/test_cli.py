"""`fp8inductor explain`, how models are named, and what mistakes get."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest

from fp8inductor.cli.arguments import BACKEND_OPTIONS
from fp8inductor.core.options import Options

MLP = """
    def build():
        print("building")
        layers = [nn.Linear(64, 130), nn.GELU(), nn.Linear(130, 64)]
        return nn.Sequential(*layers), (torch.randn(8, 64),)
"""


def sites_of(result):
    assert result.status == 0, result.err
    return {site["name"]: site for site in json.loads(result.out)["sites"]}


def test_every_option_is_a_flag():
    assert set(BACKEND_OPTIONS) == {field.name for field in dataclasses.fields(Options)}


@pytest.mark.parametrize("model", ["model.py:build", "model:build"])
def test_json_is_alone_on_stdout(cli, model):
    result = cli(f"explain {model} --json --recipe tensorwise --exclude 2", MLP)
    assert [site["recipe"] for site in sites_of(result).values()] == ["tensorwise", None]
    assert "building" in result.err


def test_min_coverage_and_strict_set_the_exit_status(cli):
    assert cli("explain model.py:build --exclude 0 --min-coverage 60%", MLP).status == 0
    result = cli("explain model.py:build --exclude 0 --min-coverage 0.61")
    assert result.status == 1
    assert "excluded by '0'" in result.out
    assert "60.00% is below --min-coverage 61.00%" in result.err
    result = cli("explain model.py:build --target h100 --strict")
    assert result.status == 1
    assert "converted nothing" in result.err


def test_a_model_needs_neither_memory_nor_its_gpu(cli):
    source = """
        def build():
            model = nn.Sequential(nn.Linear(2**20, 2**20)).to("cuda", torch.bfloat16).cuda()
            return model, (torch.ones(2**20, 2**20, device="cuda").bfloat16(),)
    """
    site = sites_of(cli("explain model.py:build --json --target h100", source))["0"]
    assert site["converted"]
    assert site["reason"] == f"predicted {site['speedup']:.2f}x on h100"


def test_a_function_that_needs_values_is_run_for_real(cli):
    source = """
        def build():
            return nn.Sequential(nn.Linear(64, torch.tensor(48).item())), (torch.randn(8, 64),)
    """
    assert sites_of(cli("explain model.py:build --json", source))["0"]["shape"] == [8, 64, 48]


def test_tp_shows_the_shards_of_one_rank(cli):
    sites = sites_of(cli("explain model.py:build --json --tp 4 --rank 3", MLP)).values()
    assert [(site["placement"], site["weight_shape"], site["shape"]) for site in sites] == [
        ("Shard(0)", [31, 64], [8, 64, 130]),
        ("Shard(1)", [64, 31], [8, 130, 64]),
    ]


def test_a_function_may_shard_the_model_itself(cli):
    source = """
        import torch.distributed as dist
        from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

        def build():
            mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
            model = nn.Sequential(nn.Linear(96, 64), nn.Linear(64, 64))
            return parallelize_module(model, mesh, {"0": RowwiseParallel()}), (torch.randn(8, 32),)
    """
    sites = sites_of(cli("explain model.py:build --json --tp 3", source))
    assert [site["placement"] for site in sites.values()] == ["Shard(1)", None]


BROKEN = """
    number = 3
    def build(): return nn.Linear(8, 8), (torch.randn(8, 8),)
    def alone(): return nn.Linear(8, 8)
    def untupled(): return nn.Linear(8, 8), torch.randn(8, 8)
    def extra(): return nn.Linear(8, 8), (1, 2)
    def sized(width): pass
    def relu(): return nn.ReLU(), (torch.randn(8),)
    def meta(): return nn.Linear(8, 8, device="meta"), (torch.randn(8, 8),)
"""
MISTAKES = {
    "": "required: COMMAND",
    "explain missing.py:build": "cannot read missing.py",
    "explain missing.py": "no such file: missing.py",
    "explain ./missing": "no such file or folder",
    "explain missing.module:build": "no module named 'missing.module'",
    "explain .": "no config.json",
    "explain model.py": "names no function",
    "explain model.py:biuld": "no function 'biuld'. Did you mean 'build'?",
    "explain model.py:number": "not a function",
    "explain model.py:sized": "must take no arguments",
    "explain model.py:alone": "must return (model, tuple of example inputs), not Linear",
    "explain model.py:untupled": "not (Linear, Tensor)",
    "explain model.py:extra": "do not fit the model's forward",
    "explain model.py:build --recipy rowwise": "unrecognized arguments: --recipy",
    "explain model.py:build --recipe rowise": "Did you mean 'rowwise'?",
    "explain model.py:build --min-coverage 90": "such as 0.9 or 90%",
    "explain model.py:build --tp 0": "from 1 up",
    "explain model.py:build --rank 1": "--rank needs --tp",
    "explain model.py:build --tp 2 --rank 2": "0 to 1",
    "explain model.py:relu --tp 2": "no nn.Linear to shard",
    "explain model.py:build --seq-len 8": "is for Hugging Face models",
    "dump model.py:build": "required: --out",
    "dump model.py:build --out model.py/out": "cannot write to model.py/out",
    "dump model.py:build --out out --mode lite": "graph passes",
    "numerics model.py:meta": "real weights",
}


@pytest.mark.parametrize("command", MISTAKES)
def test_a_mistake_gets_one_line_and_status_2(cli, command):
    result = cli(command, BROKEN)
    assert (result.status, result.out) == (2, "")
    (line,) = result.err.splitlines()
    assert MISTAKES[command] in line


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("import a_missing_dependency", ModuleNotFoundError),
        ("def build(): open('missing')", FileNotFoundError),
        (
            """
            class Model(nn.Module):
                def forward(self, x): raise ValueError("mine")
            def build(): return Model(), (1,)
            """,
            ValueError,
        ),
    ],
)
def test_an_error_in_the_users_code_keeps_its_traceback(cli, source, error):
    with pytest.raises(error) as caught:
        cli("explain model:build", source)
    assert caught.traceback[-1].path.name == "model.py"


LLAMA_70B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's figure for peak memory")
@pytest.mark.slow
def test_llama_70b_on_eight_ranks_needs_under_2_gb(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    script = (
        "import sys; from fp8inductor.cli.main import main; main(sys.argv[1:]);"
        "print(*(line for line in open('/proc/self/status') if 'VmHWM' in line))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "explain", tmp_path, "--target", "h100", "--tp", "8"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines() if line.startswith("model.layers")]
    assert len(rows) == 7
    down = "model.layers.[0-79].mlp.down_proj 80 rowwise 8192x28672x8192 Shard(1) 8192x3584"
    assert rows[-1][:6] == down.split()
    assert "linears that never reached the backend: 0" in done.stdout
    assert int(done.stdout.split()[-2]) * 1024 < 2e9


def test_options_from_a_trainers_config(cli, tmp_path):
    (tmp_path / "a.yaml").write_text("mixed_precision: fp8\nfp8_config: {margin: 1}")
    result = cli("explain model.py:build --json --config a.yaml --exclude 2", MLP)
    assert [site["recipe"] for site in sites_of(result).values()] == ["tensorwise", None]
    assert "a.yaml, line 2: margin has no equivalent" in result.err
    result = cli("explain model.py:build --json --config a.yaml --recipe rowwise")
    assert sites_of(result)["0"]["recipe"] == "rowwise"

    (tmp_path / "a.yaml").write_text("a: 1\nb: ]")
    for file, problem in (("a.yaml", "a.yaml, line 2"), ("b.yaml", "cannot read b.yaml")):
        result = cli(f"explain model.py:build --config {file}")
        assert result.status == 2
        assert problem in result.err and result.err.count("\n") == 1
