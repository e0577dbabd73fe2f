"""Mixture-of-experts layers, whose GEMMs are grouped."""

import collections
import copy
import importlib
import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.utils.checkpoint import checkpoint

import fp8inductor
from fp8inductor import ops
from fp8inductor.passes import runner
from tests.helpers import Lambda, assert_close, error, fp8, step
from tests.interpreter import inductor_launches_triton
from tests.models import SIZES, tokens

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


def _gated(s, x):
    """Each token goes to two experts: the first 24 to 0 and 1, and the rest to 1 and 2."""
    ids = torch.stack([s.first, s.first + 1], 1).flatten()
    gate, up = FORMS[s.form](s, x[ids.argsort(stable=True) // 2]).chunk(2, -1)
    return F.silu(gate) * up


@interpreted(but="cpu-out-by-in")
@pytest.mark.parametrize("form", ["out-by-in", "in-by-out", "weight-first"])
def test_one_experts_values_change_no_others_result(device, form):
    model = experts([24, 40, 16], device, shape=(64, 64))
    model.function, model.form = _gated, form
    model.register_buffer("first", (torch.arange(40, device=device) >= 24).long())
    model.w.data.normal_(std=0.125)
    compiled, x = fp8(model), torch.randn(40, 64).to(model.w)
    before, grad = step(compiled, x)
    assert error(before["w"][0], step(model, x, grad)[0]["w"][0]) < 0.1
    for factor in (1e6, torch.nan):
        changed = [x.clone(), grad.clone()]
        changed[0][24:] *= factor
        changed[1][24:] *= factor
        model.w.data[2] *= factor
        after, _ = step(compiled, *changed)
        assert torch.equal(after["output"][:24], before["output"][:24])
        assert torch.equal(after["w"][0], before["w"][0])
    only_weights, _ = step(compiled, x, grad)
    assert torch.equal(only_weights["input"][:24], before["input"][:24])


@interpreted
def test_a_small_channel_of_one_expert_keeps_its_gradient(device):
    model = Lambda(lambda s, x: torch.bmm(x, s.w.mT), w=torch.randn(2, 48, 64)).to(device)
    x, grad = torch.randn(2, 32, 64, device=device), torch.randn(2, 32, 48, device=device)
    x[0, :, 5] *= 1e-6
    grad[0] *= 1e-6
    actual, expected = (step(each, x, grad)[0]["w"] for each in (fp8(model), model))
    assert max(error(actual[0], expected[0]), error(actual[0, :, 5], expected[0, :, 5])) < 0.06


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


def test_generated_kernels_take_a_call_that_brings_no_tokens():
    model = experts([3, 20], "cpu")
    chosen = Lambda(lambda s, x: s.inner(x[x[:, 0].isfinite()]), inner=model)
    compiled = fp8(chosen)
    with (
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
        inductor_launches_triton() as launched,
    ):
        assert step(compiled, torch.randn(23, 64).bfloat16())[0]["inner.w"].any()
        model.ends.zero_()
        launched.clear()
        results, _ = step(compiled, torch.full((23, 64), torch.nan).bfloat16())
    assert launched
    assert results["output"].shape == (0, 48)
    assert not results["inner.w"].any()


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
        ((128, 768, 2048), 2**22, True),
        ((8, 14336, 4096), 2**14, True),
    ],
)
def test_auto_takes_only_experts_with_many_tokens(stack, rows, converted):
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


@interpreted
@pytest.mark.parametrize("family", ["mixtral", "qwen3"])
def test_fp32_experts_convert_under_autocast(device, family):
    plain, x = _moe(family).to(device), tokens().to(device)
    # Without attention's rounding, the first layer routes its tokens as the plain model does.
    options = {"policy": "always", "strict": True, "exclude": ["*.self_attn.*"]}
    model = fp8inductor.prepare(copy.deepcopy(plain), options)
    with fp8inductor.capture() as reports, torch.autocast(device, torch.bfloat16):
        losses = [each(x, labels=x).loss for each in (model, plain)]
    assert [site.converted for site in reports[0].sites if "experts" in site.name] == [True] * 4
    torch.autograd.backward(losses)
    for (name, actual), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
        if ".0.mlp.experts" in name:
            assert actual.grad.dtype == torch.float32
            assert 0.01 < error(actual.grad, expected.grad) < 0.15, name


def _loop(self, x):
    return torch.ops.transformers.grouped_mm_fallback(x, self.w.mT, offs=self.ends.long())


@interpreted(but="cpu-dtype0-shape0")
@pytest.mark.parametrize(("dtype", "shape"), [(torch.float32, (48, 64)), (torch.float16, (37, 45))])
def test_hugging_faces_loop_takes_any_shape_and_keeps_its_zeros(device, dtype, shape):
    importlib.import_module("transformers.integrations.moe")
    model = experts([0, 5, 44, 15], device, shape=shape).to(dtype)
    model.function = _loop
    compiled = fp8(model, dynamic=True, strict=True)
    check(model, compiled, 80)
    actual, _ = step(compiled, torch.randn(70, shape[1]).to(model.w))
    assert actual["output"].dtype == dtype
    assert not actual["output"][64:].any()
    assert not actual["input"][64:].any()


@interpreted
def test_the_loop_takes_a_sliced_stack_and_a_transposed_gradient():
    def forward(s, x):
        return torch.ops.transformers.grouped_mm_fallback(x, s.w[..., :48], ends).T.contiguous()

    importlib.import_module("transformers.integrations.moe")
    ends = torch.tensor([4, 9], dtype=torch.int32)
    model = Lambda(forward, w=torch.randn(2, 64, 50)).bfloat16()
    assert_close(model, torch.randn(9, 64).bfloat16())


@pytest.mark.parametrize(("rows", "converted"), [(8 * 8192, True), (8, False)])
def test_auto_weighs_the_loop_as_the_fp32_that_it_is(rows, converted):
    importlib.import_module("transformers.integrations.moe")
    with torch.device("meta"):
        model = experts([1] * 128, "meta", shape=(768, 2048)).float()
        x = torch.empty(rows, 2048, requires_grad=True)
    model.function = _loop
    (site,) = fp8inductor.explain(model, x, options={"target": "h100"}).sites
    assert (site.converted, site.speedup < 1) == (converted, True)


BATCHES = {
    "bmm": lambda s, x: torch.bmm(x, s.w.mT),
    "in-by-out": lambda s, x: torch.bmm(x, s.w.mT.contiguous()),
    "weight-first": lambda s, x: torch.bmm(s.w, x.mT).mT,
    "biased": lambda s, x: torch.baddbmm(s.w[:, None, :, 0], x, s.w.mT),
    "einsum": lambda s, x: torch.einsum("etk,enk->etn", x, s.w),
    "broadcast": lambda s, x: (torch.stack([x, x.flip(1)]) @ s.w.mT).sum(0),
}


def _gemms(model, x, **options):
    """The FP8 GEMMs of a checked step, by op."""
    found = collections.Counter()

    def count(name, _, graph):
        if name == "rewrite_gemms":
            found.update(node.target for node in graph.nodes if node.target in ops.FP8_GEMMS)

    with runner.observe_passes(count):
        assert_close(model, x, **options)
    return found


@interpreted(but="cpu-bmm")
@pytest.mark.parametrize("form", BATCHES)
def test_a_batch_against_a_stack_is_one_grouped_gemm(device, uncached, form):
    model = Lambda(BATCHES[form], w=torch.randn(5, 43, 72)).to(device)
    assert _gemms(model, torch.randn(5, 21, 72).to(device)) == {ops.grouped_scaled_mm: 3}


@interpreted
def test_a_batch_of_any_length_takes_one_graph(device):
    model = Lambda(BATCHES["bmm"], w=torch.randn(5, 48, 64)).to(device, torch.bfloat16)
    compiled = fp8(model, dynamic=True)
    assert_close(model, torch.randn(5, 21, 64).to(model.w), compiled=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(model, torch.randn(5, 130, 64).to(model.w), compiled=compiled)


@interpreted
def test_a_batch_keeps_its_recipe_and_fp8_where_there_is_no_grouped_gemm(uncached):
    model = Lambda(BATCHES["bmm"], w=torch.randn(3, 48, 64))
    assert _gemms(model, torch.randn(3, 21, 64), recipe="tensorwise") == {
        torch.ops.aten._scaled_mm.default: 9
    }


@interpreted
def test_a_dynamic_token_count_saves_no_more_than_a_static_one():
    def forward(s, x):
        x = F.pad(x, (0, 0, 0, 8))
        return torch._grouped_mm(F.silu(torch._grouped_mm(x, s.w.mT, s.ends)), s.w, s.ends)

    model, saved = experts([30, 34], "cpu"), {False: [], True: []}
    model.function = forward
    for dynamic, found in saved.items():
        torch.compiler.reset()
        x = torch.randn(72, 64).bfloat16().requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(found.append, lambda x: x):
            fp8(model, dynamic=dynamic)(x)
    static, dynamic = (sum(x.nbytes for x in found) for found in saved.values())
    assert dynamic <= static
