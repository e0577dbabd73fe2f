"""GPUs that are not at hand: their plans, their GEMMs' rules, and whether our kernels fit them."""

from pathlib import Path

import pytest
import torch

import fp8inductor
from bench.common.models import BLOCKS
from fp8inductor import ops
from fp8inductor.compat import symbolic
from fp8inductor.core import devices
from fp8inductor.core.choices import CHOICES
from fp8inductor.core.recipes import RECIPES
from fp8inductor.kernels import tiling
from fp8inductor.kernels.gemm import scaled
from fp8inductor.passes.ir import graphs
from tests.graph.test_h100 import MODELS, assert_legal_on_cuda, compile_for, gemms_in
from tests.helpers import our_warnings
from tools.tracing import trace

GPU = torch.device("cuda", 0)
OTHER_GENERATIONS = ["l40s", "b200", "rtx5090"]


@pytest.fixture
def plug_in(monkeypatch):
    def plug_in(name, capability, cuda="13.0", platform="linux"):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(devices, "_ON_WINDOWS", platform == "win32")

    return plug_in


def test_the_manual_shows_the_table_of_cards():
    assert tuple(devices.TARGETS) == CHOICES["target"]
    manual = (Path(__file__).parents[2] / "docs/usage.md").read_text(encoding="utf-8")
    for gpu in devices.TARGETS.values():
        offered = devices.Gemms.of(gpu.capability)
        cells = (
            f"`{gpu.name}`",
            "{}.{}".format(*gpu.capability),
            "measured" if gpu.is_measured else "estimated",
            "any dtype" if offered.rowwise_to_any_dtype else "bf16",
            *("yes" if has else "no" for has in (offered.blockwise, offered.mxfp8)),
        )
        assert f"| {' | '.join(cells)} |" in manual


@pytest.mark.parametrize(
    ("name", "capability", "planned_as", "is_listed"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), "h100", True),
        ("NVIDIA GH200 480GB", (9, 0), "h200", True),
        ("NVIDIA GeForce RTX 4090", (8, 9), "rtx4090", True),
        ("NVIDIA L4", (8, 9), "l40s", False),
        ("NVIDIA H20", (9, 0), "h100", False),
        ("NVIDIA B300", (10, 3), "b200", False),
        ("NVIDIA GeForce RTX 5070", (12, 0), "rtx5090", False),
    ],
)
def test_a_card_gets_its_own_rates_or_is_told(plug_in, name, capability, planned_as, is_listed):
    plug_in(name, capability)
    assert devices.planning_target(GPU, None).name == planned_as
    with our_warnings() as said:
        devices.warn_if_unlisted(GPU, "h100")
    assert not said
    with our_warnings() as said:
        devices.warn_if_unlisted(GPU, None)
    assert [name in text and planned_as in text for text in said] == [True] * (not is_listed)


@pytest.mark.parametrize(
    ("capability", "cuda", "platform", "recipes"),
    [
        ((9, 0), "12.9", "linux", set(RECIPES) - {"mxfp8"}),
        ((9, 0), "12.8", "linux", set(RECIPES) - {"blockwise", "mxfp8"}),
        ((10, 0), "12.8", "linux", set(RECIPES) - {"blockwise"}),
        ((12, 0), "13.0", "linux", set(RECIPES) - {"blockwise"}),
        ((9, 0), "13.0", "win32", set(RECIPES) - {"mxfp8"}),
        ((8, 9), "13.0", "win32", {"tensorwise"}),
        ((8, 6), "13.0", "linux", set()),
    ],
)
def test_a_gpu_runs_its_own_recipes_whatever_the_target(
    plug_in, capability, cuda, platform, recipes
):
    plug_in("any", capability, cuda, platform)
    assert {name for name, x in RECIPES.items() if not devices.why_not(GPU, "h100", x)} == recipes


def test_windows_is_named_as_the_cause(plug_in):
    plug_in("NVIDIA GeForce RTX 4090", (8, 9), platform="win32")
    assert "on Windows" in devices.why_not(GPU, None, RECIPES["rowwise"])


def test_a_faster_card_needs_more_tokens_to_gain():
    build, (_, _, width) = BLOCKS["llama-8b"]
    with torch.device("meta"):
        block, x = build().bfloat16(), torch.empty(1, 1024, width).bfloat16().requires_grad_()
    with our_warnings():
        slow, fast = (
            fp8inductor.explain(block, x, options={"target": target}).coverage
            for target in ("l40s", "b200")
        )
    assert fast < 0.1 < 0.9 < slow


@pytest.mark.parametrize(
    ("block", "recipe", "dtype"),
    [
        ("llama-8b", "rowwise", torch.bfloat16),
        pytest.param("vit-l", "tensorwise", torch.float16, marks=pytest.mark.slow),
        *(
            pytest.param(block, "rowwise", torch.bfloat16, marks=pytest.mark.slow)
            for block in ("llama-70b", "llama-1b", "dit")
        ),
    ],
)
@pytest.mark.parametrize("target", OTHER_GENERATIONS)
def test_a_block_fits_the_card(monkeypatch, target, block, recipe, dtype):
    gpu = devices.TARGETS[target]
    traced = trace(*BLOCKS[block], dtype=dtype, policy="always", target=target, recipe=recipe)
    for args in gemms_in(traced):
        assert_legal_on_cuda(*args)
        assert recipe == "tensorwise" or args[-1] == torch.bfloat16

    monkeypatch.setattr(tiling, "_shared_bytes", lambda device: gpu.shared_bytes)
    by_inputs = sorted(dict(traced.kernels()).items(), key=lambda kernel: len(kernel[1]))
    for program, inputs in by_inputs[-2:]:
        assert compile_for(gpu, program, inputs).metadata.shared <= gpu.shared_bytes


@pytest.mark.parametrize(
    ("model", "target", "dynamic"),
    [
        ("weight-first", "rtx5090", True),
        pytest.param("llama-8b", "b200", False, marks=pytest.mark.slow),
    ],
)
def test_mxfp8_fits_blackwell(model, target, dynamic):
    traced = trace(*MODELS[model], dynamic=dynamic, policy="always", target=target, recipe="mxfp8")
    gemms = [node for graph in traced.graphs for node in graphs.find(graph, ops.block_scaled_mm)]
    assert len(gemms) >= 3
    for gemm in gemms:
        tensors = (
            torch.empty([*map(symbolic.hint, x.shape)], dtype=x.dtype, device="meta")
            for x in map(graphs.val, gemm.args[:4])
        )
        a, b, scale_a, scale_b = scaled.block_operands(*tensors, *gemm.args[4:6])
        assert scale_a.dtype == scale_b.dtype == torch.float8_e8m0fnu
        assert_legal_on_cuda(a, b, scale_a, scale_b, None, gemm.args[6])
    with pytest.raises(RuntimeError, match="Invalid blockwise scaling"):
        assert_legal_on_cuda(a, b, scale_a[:-512], scale_b, None, torch.bfloat16)

    gpu = devices.TARGETS[target]
    program, inputs = max(traced.kernels(), key=lambda kernel: len(kernel[0].outputs))
    assert compile_for(gpu, program, inputs).metadata.shared <= gpu.shared_bytes
