"""The benchmarks' own logic. The slow tests run each script at a tiny size."""

import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from bench.blocks import chart, contenders, head, sweep, te, workloads
from bench.blocks import run as blocks
from bench.blocks.workloads import Workload
from bench.common import processes
from bench.common.models import DENSE, LlamaBlock
from fp8inductor.core.formats import ALL, Format
from fp8inductor.inspection import measure
from fp8inductor.kernels import casts, indexing, writer
from fp8inductor.kernels.gemm import edges, groups, hopper, portable
from fp8inductor.kernels.tiling import Tiling
from tests.helpers import fusing_small_losses


@pytest.fixture
def forking(monkeypatch):
    """Starts jobs at once, on a machine with 10 GiB."""
    monkeypatch.setattr(processes, "_probe", lambda: ("fork", "cpu", 10))


def _stages(job):
    spans = []
    for stage in range(2):
        if stage == 1 and job == "raises":
            raise ValueError("no good")
        if stage == 1 and job == "dies":
            os._exit(3)
        start = time.monotonic()
        time.sleep(60 if job == "hangs" else 0.2 if job == "slow" else 0.05)
        spans.append((start, time.monotonic()))
        yield spans


def _last(jobs, **settings):
    return {x.job: x for x in processes.run(_stages, jobs, **{"at_once": 8, **settings})}


def test_a_timed_stage_overlaps_no_other(forking):
    spans = [outcome.result for outcome in _last(["a", "slow", "b"]).values()]
    compiled = max(first[1] for first, _ in spans)
    moments = [compiled, *(moment for span in sorted(x[1] for x in spans) for moment in span)]
    assert len(moments) == 7 and moments == sorted(moments)


def test_a_job_waits_for_memory(forking):
    found = _last(["a", "b"], gib=lambda job: 6)
    assert found["a"].result[-1][1] <= found["b"].result[0][0]


def test_failures_lose_no_results(forking):
    found = _last(["raises", "dies", "hangs", "fine"], patience=2)
    assert {job: (len(x.result or ()), x.error) for job, x in found.items()} == {
        "raises": (1, "ValueError: no good"),
        "dies": (1, "its process ended with code 3"),
        "hangs": (0, "it took too long"),
        "fine": (2, None),
    }


@pytest.mark.interpreted
def test_a_name_sets_options_and_skips_passes():
    ran = set()
    compiled = contenders.compile_as("tensorwise+always-share_casts", torch.nn.Linear(2, 2))
    with contenders.runner.observe_passes(lambda name, *_: ran.add(name)):
        found = measure.first_step(lambda: compiled(torch.ones(2)))[1]
    assert {"share_casts", "rewrite_gemms"} & ran == {"rewrite_gemms"}
    assert sum(found.values()) == 1
    with pytest.raises(ValueError, match="outline_casts cannot be left out"):
        contenders.check("rowwise-outline_casts")


@pytest.mark.parametrize("name", ["rowise", "rowwise+target", "rowwise-nothing", "bf16+always"])
def test_misspelt_contenders_are_refused(name):
    with pytest.raises(ValueError, match="no such"):
        contenders.check(name)


@pytest.mark.parametrize("block", DENSE)
def test_ragged_tokens_round_up_to_an_odd_multiple_of_16(block):
    batch, sequence, _ = Workload(f"{block}:ragged").shape
    assert batch * sequence % 16 and -(-batch * sequence // 16) % 2


def test_a_name_sets_the_size_and_the_ranks():
    workload = Workload("llama-70b:tp8:8x2048")
    workload.check()
    assert (workload.shape, workload.ranks) == (Workload("llama-70b", 8, 8).shape, 8)
    with pytest.raises(ValueError, match="no such variant: 0x5, tp"):
        Workload("llama-8b:0x5:tp").check()


def test_transformer_engine_is_refused_where_it_cannot_run(monkeypatch):
    with pytest.raises(ValueError, match="te-delayed needs a Llama block"):
        Workload("vit-l").check_contender("te-delayed")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match="TransformerEngine, which is not installed: pip install"):
        Workload("llama-8b").check_contender("te-delayed")


@pytest.mark.gpu
@pytest.mark.parametrize("name", te.RECIPES)
def test_transformer_engine_computes_the_same_block(name):
    pytest.importorskip("transformer_engine.pytorch")
    torch.manual_seed(0)
    with torch.device("cuda"):
        block = LlamaBlock(1024, 2048, 8, 2, 256).bfloat16()
        x = torch.randn(2, 256, 1024, dtype=torch.bfloat16)
    with torch.no_grad():
        block.q_proj.weight *= 4  # sharper attention, so that a wrong rope shows
        layer, expected = te.Layer(name, block), block(x) - x
        layer(x)  # delayed scaling has no scales before this
        assert 0.01 < (layer(x) - x - expected).norm() / expected.norm() < 0.2


@pytest.mark.parametrize(
    ("ms", "mallocs", "calls"), [(10, False, 6), (500, False, 4), (500, True, 6)]
)
def test_only_long_steps_go_without_a_warm_up(ms, mallocs, calls, monkeypatch):
    seen = []
    monkeypatch.setattr(measure, "elapsed_ms", lambda step, repeats: step() or ms)
    monkeypatch.setattr(measure, "_device_allocations", lambda: mallocs * len(seen))
    assert measure.interleaved_ms({"a": lambda: seen.append(1)}, 3, 1) == {"a": ms}
    assert len(seen) == calls


@pytest.fixture
def compiles(monkeypatch):
    """The recipe and Inductor's patches of each graph that reaches the backend."""

    def compiler(options, patches, without):
        seen.append((options.recipe, patches))
        return lambda module, inputs: module

    seen = []
    monkeypatch.setattr(contenders, "Compiler", compiler)
    return seen


def test_stacked_blocks_share_one_graph_and_no_weights(compiles):
    gradients = workloads.build(Workload("llama-tiny:stacked"))("rowwise").step()
    weights = len(list(workloads.MODELS["llama-tiny"].build().parameters()))
    assert (len(compiles), len(gradients)) == (1, 1 + 4 * weights)


@pytest.mark.parametrize(("variant", "graphed"), [("", None), (":graphed", True)])
def test_the_graphed_variant_reaches_the_backend(variant, graphed, compiles):
    workloads.build(Workload(f"llama-tiny{variant}"))("rowwise").step()
    ((recipe, patches),) = compiles
    assert (recipe, patches.get("triton.cudagraphs")) == ("rowwise", graphed)


_SHAPE = (256, 256)
_PROGRAMS = [
    casts.amax(_SHAPE),
    casts.quantize(_SHAPE, Format(torch.float8_e4m3fn, (1, ALL)), transpose=False, pad_rows=False),
    casts.quantize(_SHAPE, Format(torch.float8_e4m3fn, (1, ALL)), transpose=True, pad_rows=False),
]


def _inputs(program):
    ranks = dict(value.attr for value in program.values if value.op == "load")
    return [torch.empty(indexing.shape_of(ranks[i])) for i in sorted(ranks)]


@pytest.mark.parametrize("program", _PROGRAMS)
def test_generated_casts_do_not_count_as_gemms(program):
    strides = [x.stride() for x in _inputs(program)]
    name = writer.Writer(program, strides, Tiling(128, 128, warps=8, stages=3)).name()
    assert measure.category(name) == "other"


def test_grouped_kernels_count_as_gemms_if_they_multiply_matrices():
    members = vars(edges) | vars(groups) | vars(hopper) | vars(portable)
    kernels = {name: x.arg_names for name, x in members.items() if name[:4] == "fp8_"}
    kinds = {(measure.category(name), "scale_a" in names) for name, names in kernels.items()}
    assert kinds == {("gemm", True), ("other", False)}


def test_other_libraries_kernels_are_told_apart():
    names = ["nvjet_tst_128x256", "triton_poi_fused_gemm", "cudnn_sdpa_gemm"]
    assert [*map(measure.category, names)] == ["gemm", "other", "attention"]


def test_auto_is_compared_with_the_better_contender():
    assert sweep.ratios({"bf16": 4, "always": 1, "auto": 2}) == {"over_bf16": 2, "over_best": 0.5}
    assert sweep.ratios({"bf16": 1, "always": 4, "auto": 2})["over_best"] == 0.5


@pytest.mark.slow
@pytest.mark.interpreted
def test_the_heads_contenders_compute_the_same_loss():
    names = ["bf16", "fp8", "fp8+head=all", *["trl"] * bool(importlib.util.find_spec("trl"))]
    with fusing_small_losses():
        rows = head.run_case(head.Case(96, 32, 128, 0.5), names, rounds=1)
    for row in rows.values():
        assert row["ms"] > 0 and row["loss"] == pytest.approx(rows["bf16"]["loss"], 0.01)


def test_bars_are_as_tall_as_their_speeds():
    svg = ElementTree.fromstring(chart.draw("title", {"block": {"one": 1.0, "two": 2.0}}))
    outlines = [x.get("d").split() for x in svg.findall(".//{*}path[@clip-path]")[:2]]
    one, two = (float(words[2]) - float(words[8]) for words in outlines)
    assert one > 0 and two == pytest.approx(2 * one)


def test_the_chart_is_repeatable_and_keeps_labels_as_plain_text():
    groups = {"$x^2$:ragged": {"_one": 1.0, "$two$": 2.0}, "other": {"$two$": 1.5}}
    svg = chart.draw("a & b", groups)
    texts = {text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")}
    assert {"a & b", "$x^2$", "ragged", "_one", "$two$", "2.00", "bf16"} <= texts
    assert svg == chart.draw("a & b", groups)


def _script(command, folder):
    out = folder / "report.json"
    arguments = [sys.executable, "-m", *command.split(), "--out", out]
    subprocess.run(arguments, check=True, cwd=Path(__file__).parents[2])
    return json.loads(out.read_text())


@pytest.mark.slow
def test_blocks_compiled_ahead_hit_the_cache(tmp_path):
    command = "bench.blocks --compile ahead --rounds 1 --blocks llama-tiny=rowwise+always"
    (row,) = _script(command, tmp_path)["blocks"]["llama-tiny"].values()
    assert row["cache_misses"] == 0 and "first_step_s" not in row
    assert row["ms"] > 0 and sum(row["converted"].values()) == 7


@pytest.mark.slow
@pytest.mark.interpreted
@pytest.mark.parametrize(("block", "sites"), [("dit-tiny", 7), ("llama-tiny:tp2:4x32", 7)])
def test_other_blocks_are_converted_and_timed(block, sites, forking, tmp_path):
    job = blocks.Job(Workload(block), ["bf16", "rowwise+always", "torchao-tensorwise"], rounds=1)
    report = {}
    blocks.run_jobs([job], report, tmp_path / "report.json", 1, None)
    rows = report["blocks"][block].values()
    assert [x.get("error") or sum(x["converted"].values()) for x in rows] == [0, sites, 0]
    assert all(row["ms"] > 0 for row in rows)


@pytest.mark.slow
def test_bf16_is_more_accurate_than_torchao(tmp_path):
    report = _script("bench.accuracy --block llama-tiny --contenders bf16", tmp_path)
    assert 0 < max(report["ratios"]["bf16"]["random"].values()) < 0.5
