"""The runner, the pipeline's order, and `verify`."""

import dataclasses

import pytest
import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8inductor.core.recipes import RECIPES
from fp8inductor.passes import pipeline, runner
from fp8inductor.passes.ir.verify import verify
from tests.graph.by_hand import CONTEXT, fake_mode, gemm_on


def test_each_pass_comes_after_those_that_it_needs():
    names = [graph_pass.name for graph_pass in pipeline.PASSES]
    for at, graph_pass in enumerate(pipeline.PASSES):
        assert set(graph_pass.needs) <= set(names[:at]), graph_pass.name


def test_all_that_a_pass_can_read_is_in_the_cache_key():
    def keys(without=(), **changes):
        patches = runner.install({}, dataclasses.replace(CONTEXT, **changes), without)
        return [stage.uuid() for stage in patches.values()]

    site = CONTEXT.sites["0"]
    variants = [
        keys(),
        keys(without=["fuse_norms"]),
        keys(symmetric_groups=("0",)),
        keys(options=dataclasses.replace(CONTEXT.options, fast_accum=False)),
        keys(targets=CONTEXT.of(CONTEXT.options, [torch.device("cpu")], {}).targets),
        keys(sites={"0": site._replace(fp8_collectives=True)}),
        keys(sites={"0": site._replace(recipe=RECIPES["tensorwise"])}),
    ]
    assert keys() == variants[0]
    for of_one_stage in zip(*variants, strict=True):
        assert len(set(of_one_stage)) == len(variants)


FAULTS = {
    "lacks a fake value": lambda gemm, other: gemm.scale_a.meta.pop("val"),
    "several devices": lambda gemm, other: setattr(gemm, "scale_a", other.scale_a),
    "needs one scale": lambda gemm, other: setattr(gemm, "scale_b", gemm.scale_a),
    "needs an amax": lambda gemm, other: setattr(gemm.casts[0], "transpose", True),
    "does not say which": lambda gemm, other: setattr(gemm.casts[0], "role", None),
    "is checkpointed": lambda gemm, other: gemm.node.meta.update(
        recompute=CheckpointPolicy.MUST_RECOMPUTE
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_verify_names_the_pass_and_the_fault(message):
    graph = fx.Graph()
    with fake_mode():
        other, gemm = gemm_on(graph, "cuda:1"), gemm_on(graph, "cuda:0")
    verify(graph, ["rewrite_gemms"])
    with pytest.raises(AssertionError, match="is not a kernel yet"):
        verify(graph, ["outline_casts"])
    FAULTS[message](gemm, other)
    with pytest.raises(AssertionError, match=f"after rewrite_gemms, .*{message}"):
        verify(graph, ["rewrite_gemms"])
