"""The option `head`: which of an output head's GEMMs run in FP8."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module

import fp8inductor
from fp8inductor.passes import runner
from fp8inductor.passes.ir import graphs
from fp8inductor.passes.ir.nodes import Gemm
from tests.distributed import ranks
from tests.helpers import RECIPE_NAMES, Lambda, error, errors, fp8, logged_sites, our_warnings
from tests.models import SIZES, llama, tokens
from tests.runtime.test_plain_losses import Gpt, viewed
from tools.tracing import trace

pytestmark = pytest.mark.interpreted


def with_loss(width=64, classes=200, count=48):
    def forward(self, x):
        return F.cross_entropy(self.proj(x).float(), self.labels)

    model = Lambda(forward, proj=nn.Linear(width, classes, bias=False))
    model.register_buffer("labels", torch.arange(count) * 7 % classes)
    return model


def site(compiled, *inputs, name="lm_head", **named):
    with fp8inductor.capture() as reports:
        compiled(*inputs, **named)
    (found,) = [x for report in reports for x in report.sites if x.name == name]
    return found


@pytest.mark.parametrize("recipe", RECIPE_NAMES)
def test_backward_leaves_the_logits_exact(device, recipe):
    model = Lambda(lambda s, x: s.lm_head(x), lm_head=nn.Linear(72, 201)).to(device)
    x = torch.randn(37, 72, device=device)
    found = errors(model, fp8(model, head="backward", recipe=recipe), x)
    assert found["output"] < 0.002 and 0.01 < found["input"] < 0.08
    assert (found["lm_head.weight"] > 0.01) == (recipe != "rowwise_with_gw_hp")


@pytest.mark.parametrize(
    ("options", "thirds"),
    [
        ({}, 0),
        ({"head": "backward"}, 2),
        ({"head": "all"}, 3),
        ({"head": "backward", "include": ["proj"]}, 3),
        ({"head": "all", "exclude": ["proj"]}, 0),
    ],
)
def test_the_report_counts_the_gemms_in_fp8(no_inductor, options, thirds):
    found = site(fp8(with_loss(), **options), torch.randn(48, 64, requires_grad=True), name="proj")
    assert (found.converted, 3 * found.fp8_flops) == (thirds > 0, thirds * found.flops)


def test_backward_converts_nothing_in_inference_and_says_nothing(no_inductor):
    with torch.no_grad(), our_warnings() as said:
        found = site(fp8(with_loss(), head="backward"), torch.randn(48, 64), name="proj")
    assert not found.converted and found.reason.startswith("output head") and not said


def test_a_router_is_no_head(no_inductor):
    router = Lambda(lambda s, x: s.classifier(x), classifier=nn.Linear(64, 32))
    model = Lambda(
        lambda s, x: s.router(x) + s.gate(x).topk(32)[0], router=router, gate=nn.Linear(64, 64)
    )
    with logged_sites() as sites:
        fp8(model, head="all")(torch.randn(16, 64))
    assert [converted for converted, _ in sites.values()] == [False, False]


@pytest.mark.parametrize("head", ["backward", "all"])
def test_auto_weighs_a_head_like_any_site(head):
    def converts(width, classes, count):
        with logged_sites() as sites:
            trace(
                lambda: with_loss(width, classes, count), (count, width), head=head, target="h100"
            )
        return sites["proj"][0]

    with pytest.warns(UserWarning, match="converted nothing"):
        assert converts(2048, 128256, 8192) and not converts(64, 200, 48)


def test_a_head_that_cannot_be_converted_gets_a_warning(no_inductor):
    with our_warnings() as said:
        fp8(with_loss().double(), head="backward")(torch.randn(48, 64).double())
    assert said == ["fp8inductor: proj will not run in FP8: float64 is not supported"]


def test_the_softmaxs_gradient_is_computed_inside_its_cast():
    traced = trace(lambda: with_loss(count=32), (32, 64), policy="always", head="backward")
    matrices = [x for program, inputs in traced.kernels() for x in inputs if x.shape == (32, 200)]
    logits, again = matrices  # once for the amaxes, and once for both layouts
    assert logits is again and logits.dtype == torch.bfloat16


def test_a_result_that_is_replaced_still_gets_its_gradients():
    class Replaced(torch.autograd.Function):
        forward = staticmethod(lambda ctx, computed, other: other.clone())
        backward = staticmethod(lambda ctx, gradient: (gradient, None))

    model = Lambda(lambda s, x: Replaced.apply(s.a(x), x.detach()), a=nn.Linear(64, 64))
    found = errors(model, fp8(model), torch.randn(32, 64))
    assert found["output"] == 0 and all(0.01 < found[x] < 0.05 for x in ("input", "a.weight"))


def gemma(**settings):
    sizes = SIZES | {"head_dim": 16, "num_key_value_heads": 4, "use_cache": False}
    return transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**sizes | settings))


def prepared(plain, head):
    options = {"head": head, "exclude": ["*.layers.*"], "policy": "always"}
    return fp8inductor.prepare(copy.deepcopy(plain), options)


MODELS = {
    "untied": llama,
    "tied": lambda: llama(tie_word_embeddings=True),
    "soft-capped": lambda: gemma(final_logit_softcapping=0.5),
}


@pytest.mark.parametrize(
    ("name", "head"), [("untied", "backward"), ("tied", "all"), ("soft-capped", "backward")]
)
def test_under_prepare(device, name, head):
    plain, x = MODELS[name]().to(device), tokens().to(device)
    model, labels = prepared(plain, head), x.masked_fill(x < 20, -100)
    with fp8inductor.capture() as reports, our_warnings() as said:
        actual = model(x, labels=labels, num_items_in_batch=7)
    expected = plain(x, labels=labels, num_items_in_batch=7)
    (found,) = [x for x in reports[0].sites if x.name == "lm_head"]
    assert found.flops == 6 * x.numel() * plain.lm_head.weight.numel() and not said
    assert (error(actual.logits, expected.logits) > 0.01) == (head == "all")
    assert error(actual.loss, expected.loss) < 0.002
    for output in (actual, expected):
        output.loss.backward()
    for part in ("lm_head", "model.norm"):
        grads = (m.get_submodule(part).weight.grad for m in (model, plain))
        assert 0.005 < error(*grads) < 0.1


@pytest.mark.parametrize("name", ["untied", "soft-capped"])
def test_under_prepare_the_loss_and_the_heads_backward_are_one_graph(name):
    seen = []

    def count(name, matches, graph):
        if name == "label_gemms":
            has_loss = bool(graphs.find(graph, torch.ops.aten.gather.default))
            seen.append((has_loss, sum(map(Gemm.matches, graph.nodes))))

    model, x = prepared(MODELS[name](), "backward"), tokens()
    with runner.observe_passes(count):
        model(x, labels=x)
    assert seen == [(False, 3), (True, 2)]


@pytest.mark.parametrize("case", ["own term", "hook"])
def test_under_prepare_the_logits_stay_a_tensor_like_any_other(case):
    plain, x = llama(), tokens()
    model = prepared(plain, "backward")
    for each in (model, plain):
        if case == "hook":
            each.lm_head.register_forward_hook(lambda _, __, logits: logits * 3)
        output = each(x, labels=x)
        (output.loss + (output.logits.square().mean() if case == "own term" else 0)).backward()
    assert 0.005 < error(model.lm_head.weight.grad, plain.lm_head.weight.grad) < 0.1


def test_under_prepare_a_forward_hook_keeps_the_logits_in_the_losss_graph():
    def gradient(model):
        output = model(tokens(), labels=tokens())
        return torch.autograd.grad(output.loss, output.logits)[0]

    fused, apart = (prepared(llama(), "backward") for _ in range(2))
    apart.lm_head.register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="not have been used"):
        gradient(fused)
    assert gradient(apart).any()


def test_under_prepare_a_head_that_dynamo_skips_gets_a_warning(no_inductor):
    model, x = prepared(llama(), "all"), tokens()
    model.lm_head.register_full_backward_hook(lambda *_: None)
    with our_warnings() as said:
        model(x, labels=x)
    assert len(said) == 1 and "lm_head never reaches the backend" in said[0]


def _with_loss_parallel(device):
    torch.manual_seed(0)
    plain, x = Gpt(viewed), tokens()
    style = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    mesh = init_device_mesh(device, (2,))
    model = parallelize_module(copy.deepcopy(plain), mesh, {"lm_head": style})
    fp8inductor.prepare(model, {"head": "backward", "exclude": ["blocks.*"], "strict": True})
    with loss_parallel():
        loss = model(x)[1]
        loss.backward()
    expected = plain(x)[1]
    expected.backward()
    gradient = ranks.whole(model.lm_head.weight.grad)
    return error(ranks.whole(loss), expected), error(gradient, plain.lm_head.weight.grad)


@pytest.mark.slow
def test_under_prepare_with_loss_parallel():
    for loss, gradient in ranks.run(_with_loss_parallel, 2):
        assert loss < 0.002 and 0.005 < gradient < 0.1


@pytest.mark.parametrize("options", [{"head": "all"}, {"include": ["lm_head"]}])
def test_what_a_heads_rows_have_in_common_does_not_reach_the_softmax(options):
    """GPT-2's embedding has such a column, which meets a feature in the hundreds."""
    model = Lambda(lambda s, x: s.lm_head(x).log_softmax(-1), lm_head=nn.Linear(64, 200, False))
    x = torch.randn(48, 64)
    model.lm_head.weight.data[:, 0], x[:, 0] = 0.1, 200
    with torch.no_grad():
        assert 1e-3 < (fp8(model, **options)(x) - model(x)).abs().mean() < 0.05
