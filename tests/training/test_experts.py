"""Mixture-of-experts layers, whose GEMMs are grouped."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.utils.checkpoint import checkpoint

import fp8inductor
from tests.helpers import Lambda, error, fp8, our_warnings, step
from tests.trainers.models import SIZES, tokens

interpreted = pytest.mark.interpreted

FORMS = {
    "out-by-in": lambda s, x: torch._grouped_mm(x, s.w.mT, s.ends),
    "in-by-out": lambda s, x: F.grouped_mm(x, s.w.mT.contiguous(), offs=s.ends),
    "weight-first": lambda s, x: torch._grouped_mm(s.w, x.t(), offs=s.ends).t(),
    "checkpointed": lambda s, x: checkpoint(FORMS["out-by-in"], s, x, use_reentrant=False),
}


def experts(sizes, device, form="out-by-in", shape=(48, 64)):
    scales = torch.logspace(-1, 1, len(sizes))[:, None, None]
    model = Lambda(FORMS[form], w=torch.randn(len(sizes), *shape) * scales)
    model.register_buffer("ends", torch.tensor(sizes, dtype=torch.int32).cumsum(0).int())
    return model.to(device, torch.bfloat16)


def check(model, compiled, rows, in_fp8=("output", "input", "w")):
    """The rows after the last group are NaN."""
    ends = model.ends.tolist()
    x, grad = (torch.randn(rows, width).to(model.w) for width in model.w.shape[:0:-1])
    x[ends[-1] :] = grad[ends[-1] :] = torch.nan
    actual, _ = step(compiled, x, grad)
    for expert, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        a, g, w = x[start:end].float(), grad[start:end].float(), model.w[expert].float()
        if start == end:
            assert not actual["w"][expert].any()
            continue
        found = {
            "output": error(actual["output"][start:end], a @ w.t()),
            "input": error(actual["input"][start:end], g @ w),
            "w": error(actual["w"][expert], g.t() @ a),
        }
        assert max(found.values()) < 0.06, found
        assert {name for name in found if found[name] > 0.01} == set(in_fp8), found


def test_empty_and_unaligned_groups_with_a_tail(device):
    model = experts([0, 5, 44, 15], device)
    check(model, fp8(model), 80)


@interpreted
@pytest.mark.parametrize("form", ["in-by-out", "weight-first", "checkpointed"])
def test_forms(device, form):
    model = experts([16, 0, 8, 40], device, form, shape=(40, 72))
    check(model, fp8(model), 64)


@interpreted
def test_a_result_that_is_split_along_its_tokens_still_ignores_the_tail():
    inner = experts([5, 0, 35], "cpu")
    model = Lambda(
        lambda s, x: torch._grouped_mm(s.w, x.t(), inner.ends).split([16, 32], 1), w=inner.w
    )
    grad = torch.randn(48, 48).bfloat16()
    grad[:, 40:] = torch.nan
    parts = fp8(model)(torch.randn(48, 64).bfloat16())
    assert torch.autograd.grad(parts, model.w, grad.split([16, 32], 1))[0].isfinite().all()


@interpreted
def test_one_graph_serves_any_groups_and_token_count(device):
    model = experts([1, 1, 297, 1], device)
    compiled = fp8(model, dynamic=True)
    check(model, compiled, 300)
    with torch.compiler.set_stance("fail_on_recompile"):
        for ends, rows in (([16, 32, 48, 64], 64), ([0, 0, 0, 33], 41), ([0, 0, 0, 0], 20)):
            model.ends.copy_(torch.tensor(ends))
            check(model, compiled, rows)


@interpreted
def test_a_data_dependent_token_count(device):
    model = experts([3, 20], device)
    chosen = Lambda(lambda s, x: s.inner(x[x[:, 0].isfinite()]), inner=model)
    x = torch.randn(30, 64).to(model.w)
    x[23:] = torch.nan
    expected, grad = step(chosen, x)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        actual, _ = step(fp8(chosen), x, grad)
    assert all(0.01 < error(actual[name], expected[name]) < 0.06 for name in actual)


@interpreted
@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise", "rowwise_with_gw_hp"])
def test_the_report_says_what_other_recipes_do(device, recipe):
    model, keeps = experts([16, 32], device), recipe == "rowwise_with_gw_hp"
    with fp8inductor.capture() as reports:
        check(model, fp8(model, recipe=recipe), 48, ["output", "input", "w"][: 3 - keeps])
    (site,) = reports[0].sites
    assert site.recipe == (recipe if keeps else "rowwise")
    assert ("grouped GEMMs are rowwise" in site.reason) != keeps


@pytest.mark.parametrize(
    ("stack", "rows", "converted"),
    [
        ((128, 768, 2048), 8 * 8192, False),
        ((128, 768, 2048), 2**22, False),
        ((8, 14336, 4096), 2**14, True),
    ],
)
def test_auto_takes_only_wide_experts_with_many_tokens(stack, rows, converted):
    with torch.device("meta"):
        model = experts([1] * stack[0], "meta", shape=stack[1:])
        x = torch.empty(rows, stack[2], dtype=torch.bfloat16, requires_grad=True)
    (site,) = fp8inductor.explain(model, x, options={"target": "h100"}).sites
    assert (site.converted, site.speedup > 1) == (converted, converted)


def _moe(family):
    sizes = SIZES | {"num_key_value_heads": 2, "num_experts_per_tok": 2, "use_cache": False}
    if family == "mixtral":
        return hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, num_local_experts=4))
    config = hf.Qwen3MoeConfig(**sizes, num_experts=4, moe_intermediate_size=48, head_dim=16)
    return hf.Qwen3MoeForCausalLM(config)


@interpreted
@pytest.mark.parametrize("family", ["mixtral", "qwen3"])
def test_hugging_face_models_train(device, family):
    plain, x = _moe(family).to(device, torch.bfloat16), tokens().to(device)
    model = fp8inductor.prepare(copy.deepcopy(plain), {"policy": "always", "strict": True})
    with fp8inductor.capture() as reports:
        first = model(x, labels=x).loss
    left = {site.name.partition(".mlp.")[2] for site in reports[0].sites if not site.converted}
    assert left == {"gate"}  # the routers
    assert sum("experts" in site.name for site in reports[0].sites) == 4
    assert first.item() == pytest.approx(plain(x, labels=x).loss.item(), rel=0.01)
    optimizer = torch.optim.AdamW([p for n, p in model.named_parameters() if "experts" in n], 1e-2)
    for _ in range(10):
        model(x, labels=x).loss.backward()
        optimizer.step()
        model.zero_grad()
    assert model(x, labels=x).loss < 0.9 * first


def test_hugging_faces_fallback_for_fp32_experts_is_not_silent(no_inductor):
    with our_warnings() as said:
        fp8inductor.prepare(_moe("mixtral"), {"policy": "always"})(tokens())
    assert "experts are bf16" in said[0]
