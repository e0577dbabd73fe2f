"""Long sums of one sign, which fast accumulation truncates."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fp8inductor.core.formats import FAST_ACCUM_MAX_K
from fp8inductor.passes import runner
from fp8inductor.passes.ir.nodes import GroupedMm
from tests.helpers import Lambda, error, fp8
from tools.tracing import trace


def _experts(s, x):
    ends = torch.tensor([100, len(x)], device=x.device, dtype=torch.int32)
    return F.grouped_mm(x, s.w.expand(2, -1, -1).contiguous().mT, offs=ends)


FORMS = {"linear": lambda s, x: F.linear(x, s.w), "experts": _experts}


@pytest.mark.gpu
@pytest.mark.parametrize("k", [1024, FAST_ACCUM_MAX_K, 2048, 14336, 28672])
@pytest.mark.parametrize(
    ("form", "recipe"), [("linear", "rowwise"), ("linear", "tensorwise"), ("experts", "rowwise")]
)
def test_positive_operands_lose_under_three_percent(form, recipe, k):
    model = Lambda(FORMS[form], w=torch.empty(256, k)).to("cuda", torch.bfloat16)
    compiled = fp8(model, recipe=recipe, strict=True)
    for draw in (torch.rand_like, lambda x: torch.rand_like(x) + 1, lambda x: x.normal_().abs()):
        model.w.data, x = draw(model.w.data), draw(torch.empty_like(model.w))
        assert error(compiled(x), x.double() @ model.w.double().t()) < 0.03


@pytest.mark.parametrize(
    ("k", "asked", "is_fast"),
    [(1280, None, True), (1296, None, False), (14336, True, True), (64, False, False)],
)
def test_fast_accumulation_is_for_short_sums_unless_asked_for(k, asked, is_fast):
    traced = trace(lambda: nn.Linear(k, 64), (32, k), policy="always", fast_accum=asked)
    assert traced.listings["rewrite_gemms"][0].count("fast_accum") == is_fast


@pytest.mark.parametrize(
    ("asked", "expected"),
    [(None, ["chunked"] * 3), (True, ["fast", "chunked", "chunked"]), (False, ["promoted"] * 3)],
)
def test_experts_accumulate_in_chunks_by_default(asked, expected):
    found = []

    def note(name, _, graph):
        if name == "rewrite_grouped_gemms":
            found.extend(gemm.accumulation for gemm in GroupedMm.all(graph))

    with runner.observe_passes(note):
        build = lambda: Lambda(_experts, w=torch.empty(64, 64))  # noqa: E731
        trace(build, (128, 64), policy="always", fast_accum=asked)
    assert found == expected
