"""`fp8inductor bench`."""

import json

import pytest
import torch

from fp8inductor.cli import bench_output
from fp8inductor.core.options import Options
from fp8inductor.inspection import measure
from fp8inductor.reporting import tables
from tests.models import llama

MLP = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(64, 128), nn.Linear(128, 64)

        def forward(self, x):
            return self.down(self.up(x).relu()).square().mean()

    def build():
        return Model(), (torch.randn(2, 16, 64),)
"""


def _runs(result):
    assert result.status == 0, result.err
    return {run["name"]: run for run in json.loads(result.out)["runs"]}


def test_each_set_of_options_is_a_run(cli, no_inductor):
    result = cli("bench model.py:build --json --policy always --compare exclude=up", MLP)
    runs = _runs(result)
    sites = {name: run["fp8_sites"] for name, run in runs.items()}
    assert sites == {"bf16": 0, "fp8": 2, "fp8+exclude=up": 1}
    for run in runs.values():
        assert run["tokens_per_second"] == pytest.approx(32 / run["seconds"])
        assert run["speedup"] == pytest.approx(runs["bf16"]["seconds"] / run["seconds"])
    assert "timing, round 5 of 5" in result.err
    is_noted = bench_output.CPU_NOTE in json.loads(result.out)["notes"]
    assert is_noted != torch.cuda.is_available()


def test_a_hugging_face_model_needs_only_its_config(cli, tmp_path, no_inductor):
    llama().config.save_pretrained(tmp_path / "llama")
    flags = "--json --policy always --head all --batch-size 2 --seq-len 16"
    runs = _runs(cli(f"bench llama --layers 1 {flags}"))
    assert [run["fp8_sites"] for run in runs.values()] == [0, 7 + 1]
    assert "--layers 3 is over its 2 layers" in cli("bench llama --layers 3").err


@pytest.mark.parametrize(
    ("flag", "hidden", "skipped"),
    [
        ("--padding 25%", "with 25% padding, 62% of", "the blocks ran on 24 of 32 tokens"),
        ("--documents 16", "with 32 documents, 6% of", "attention ran on 6% of"),
    ],
)
def test_a_masks_gain_is_told_apart_from_fp8s(cli, tmp_path, no_inductor, flag, hidden, skipped):
    llama().config.save_pretrained(tmp_path / "llama")
    flags = f"llama --json --policy always --batch-size 2 --seq-len 16 {flag}"
    result = cli(f"bench {flags}")
    sites = {name: run["fp8_sites"] for name, run in _runs(result).items()}
    assert sites == {"bf16": 0, "fp8": 14, "bf16+fast_attention": 0}
    assert any(skipped in note for note in json.loads(result.out)["notes"])
    assert any(hidden in note for note in json.loads(cli(f"explain {flags}").out)["notes"])
    assert "over the 8 tokens" in cli("bench llama --seq-len 8 --documents 9").err


@pytest.mark.parametrize("fails_at", [0, 3], ids=["compiling", "timing"])
def test_running_out_of_memory_is_a_row(cli, no_inductor, fails_at):
    source = (
        MLP.replace("def build", "def mlp")
        + f"""
    calls = {{}}

    @torch.compiler.disable
    def allocate(module, args):
        calls[module] = calls.get(module, 0) + 1
        if list(calls).index(module) == 0 and calls[module] > {fails_at}:
            raise torch.OutOfMemoryError("CUDA out of memory")

    def build():
        model, inputs = mlp()
        model.register_forward_pre_hook(allocate)
        return model, inputs
    """
    )
    result = cli("bench model.py:build --policy always", source)
    assert result.status == 0, result.err
    _, bf16, fp8, *_ = result.out.splitlines()
    assert bf16.split()[:4] == ["bf16", "out", "of", "memory"]
    assert fp8.split()[2:4] == ["ms", "-"]
    assert "try: less memory" in result.out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--compare recipe=", "is not like recipe=tensorwise+head=all"),
        ("--compare recipe=row", "Did you mean 'rowwise'?"),
        ("--compare fast-accum=maybe", "must be True or False"),
        ("--layers 1", "--layers is for Hugging Face models"),
        ("--checkpointing", "checkpoint it in your own function"),
    ],
)
def test_mistakes_are_named(cli, flags, cause):
    result = cli(f"bench model.py:build {flags}", MLP)
    assert result.status == 2 and cause in result.err


def _timings(ms, sites=1, options=None, **parts):
    by_part = dict.fromkeys(measure.PARTS, 0) | parts
    row = {"ms": ms, "kernel_ms": sum(parts.values()), "ms_by_part": by_part, "peak_gib": 1}
    row |= {"first_step_s": 1, "converted": dict.fromkeys(range(sites), True)}
    return bench_output.Timings(
        "H100", 8, {"bf16": row, "fp8": row}, options or Options(), True, []
    )


@pytest.mark.parametrize(
    ("found", "advice"),
    [
        (_timings(100, fp8_gemms=98), []),
        (_timings(100), ["KINETO_LOG_LEVEL"]),
        (_timings(100, 1, Options(cuda_graphs="never"), fp8_gemms=60), ["CUDA graphs"]),
        (_timings(100, fp8_gemms=60), ["a larger batch"]),
        (_timings(100, fp8_gemms=70, casts=30), ["a larger batch", "--compare cache_weights"]),
        (_timings(100, fp8_gemms=90, casts=10), ["--compare cache_weights"]),
        (_timings(100, 1, Options(cache_weights=True), fp8_gemms=90, casts=10), []),
        (_timings(100, fp8_gemms=70, other_gemms=30), ["--compare head="]),
        (_timings(100, 1, Options(head="all"), fp8_gemms=70, other_gemms=30), []),
        (_timings(100, 0, other_gemms=100), ["a larger batch"]),
    ],
)
def test_the_advice_follows_the_profile(found, advice):
    lines = [
        x for x in tables.as_text(bench_output.parts(found)).splitlines() if x.startswith("try: ")
    ]
    assert len(lines) == len(advice)
    assert all(x.startswith(f"try: {start}") for x, start in zip(lines, advice, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])
def test_the_profile_tells_fp8_gemms_from_the_others(cli, recipe):
    source = MLP.replace("64", "2048").replace("128", "4096").replace("16", "2048")
    runs = _runs(cli(f"bench model.py:build --json --policy always --recipe {recipe}", source))
    bf16, fp8 = (runs[name]["profile_seconds"] for name in ("bf16", "fp8"))
    assert bf16["fp8_gemms"] == bf16["casts"] == fp8["other_gemms"] == 0
    assert min(bf16["other_gemms"], fp8["fp8_gemms"], fp8["casts"], runs["fp8"]["peak_bytes"]) > 0
