"""Weights that are hard to see: behind FSDP1, pruning, opaque calls, fused losses and adapters."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._dynamo.decorators import leaf_function
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.utils import prune

import fp8inductor
from fp8inductor.compat import distributed
from tests.helpers import Lambda, converted, error, fp8, logged_sites, our_warnings


def planned(model, *inputs, fullgraph=True, **options):
    """The sites and our warnings."""
    torch.compiler.reset()
    options = {"policy": "always", **options}
    with logged_sites() as sites, our_warnings() as messages:
        compiled = torch.compile(model, backend="fp8", fullgraph=fullgraph, options=options)
        compiled(*inputs or [torch.randn(32, 64)])
    return sites, messages


# Weights that are not of the type nn.Parameter


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)
        self.own = Lambda(lambda s, x: x @ s.w, w=torch.randn(64, 64) / 8)
        self.experts = Lambda(lambda s, x: x.view(2, -1, 64) @ s.w, w=torch.randn(2, 64, 64) / 8)

    def forward(self, x):
        return self.experts(self.own(self.linear(x))).flatten(0, 1)


def stack_of_blocks():
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    return Lambda(forward, layers=nn.ModuleList(Block() for _ in range(3)))


@pytest.fixture
def fsdp1():
    def wrap(model, use_orig_params=True):
        return FullyShardedDataParallel(
            model,
            use_orig_params=use_orig_params,
            device_id=torch.device("cpu"),
            auto_wrap_policy=ModuleWrapPolicy([Block]),
        )

    distributed.join_fake_process_group(0, 2)
    yield wrap
    dist.destroy_process_group()


def names_in_fp8(model):
    with fp8inductor.capture() as reports:
        model(torch.randn(32, 64, requires_grad=True))
    return {site.name for site in reports[0].sites if site.converted}


@pytest.mark.parametrize("excluded", [0, 1])
@pytest.mark.parametrize("prepare_first", [True, False])
def test_fsdp1_keeps_the_plan_of_a_prepared_model(no_inductor, fsdp1, prepare_first, excluded):
    options = {"policy": "always", "exclude": [f"layers.{excluded}.*"]}
    with our_warnings() as messages:
        if prepare_first:
            model = fsdp1(fp8inductor.prepare(stack_of_blocks(), options))
        else:
            model = fp8inductor.prepare(fsdp1(stack_of_blocks()), options)
        names = names_in_fp8(model)
    assert names == {
        f"layers.{layer}.{name}"
        for layer in {0, 1, 2} - {excluded}
        for name in ("linear", "own", "experts")
    }
    assert not messages


def test_fsdp1_under_plain_compile(no_inductor, fsdp1):
    sites, _ = planned(fsdp1(stack_of_blocks()), fullgraph=False, exclude="*.own")
    assert converted(sites) == {"linear", "experts"}
    assert sites["own"] == (False, "excluded by '*.own'")


def test_fsdp1_without_the_original_parameters_is_reported(no_inductor, fsdp1):
    def activation(x):
        return x.sin()

    model = Lambda(lambda s, x: activation(s.block(x)), block=Block())
    _, (message,) = planned(fsdp1(model, use_orig_params=False), fullgraph=False)
    assert "use_orig_params=True" in message


@pytest.mark.parametrize(("width", "warns"), [(64, True), (8, False)])
def test_prepare_warns_of_a_flat_linear_outside_the_blocks(no_inductor, fsdp1, width, warns):
    stack = stack_of_blocks()
    model = Lambda(lambda s, x: s.last(s.stack(x)), stack=stack, last=fsdp1(nn.Linear(64, width)))
    with our_warnings() as messages:
        fp8inductor.prepare(model)(torch.randn(32, 64))
    assert ["last never reaches the backend" in x for x in messages] == [True] * warns


def test_prepare_warns_of_an_included_flat_weight_outside_the_blocks(no_inductor, fsdp1):
    last = fsdp1(Block().own)
    model = Lambda(lambda s, x: s.last(s.stack(x)), stack=stack_of_blocks(), last=last)
    with our_warnings() as messages:
        fp8inductor.prepare(model, {"include": ["last"]})
    (message,) = messages
    assert "last is included, but it is neither a linear nor in a repeated block" in message


DERIVED = {
    "pruned": lambda layer: prune.random_unstructured(layer, "weight", 0.5),
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("form", DERIVED)
def test_a_weight_that_a_hook_computes(no_inductor, form):
    def block():
        return Lambda(lambda s, x: x @ s.a.weight, a=DERIVED[form](nn.Linear(64, 64)))

    layers = nn.ModuleList([block(), block()])
    model = Lambda(lambda s, x: s.layers[1](s.layers[0](x)), layers=layers)
    fp8inductor.prepare(model, {"exclude": ["layers.0.*"]})
    with logged_sites() as sites:
        layers[0](torch.randn(32, 64))
        assert sites == {"a": (False, "excluded by 'layers.0.*'")}
        layers[1](torch.randn(32, 64))
        assert converted(sites) == {"a"}


def test_tensors_set_as_attributes(no_inductor):
    def forward(self, x):
        return x @ self.leaf, x @ (self.w * self.mask), x @ self.mask, x @ self.memory

    model = Lambda(forward, w=torch.randn(64, 64))
    model.leaf, model.mask = torch.randn(64, 64, requires_grad=True), torch.ones(64, 64)
    model.memory = torch.randn(64, 64) @ model.w
    sites, _ = planned(model)
    assert [is_converted for is_converted, _ in sites.values()] == [True, True, False, False]


# Calls that dynamo keeps whole


def _product(x, w):
    return F.linear(x.relu(), w * 2)


def _no_product(x, w):
    return (x @ x.t()) @ x + w.sum(0) + (w @ w)[0]


def _function_of(body):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            return body(x, w)

        @staticmethod
        def backward(ctx, grad):
            return None, None

    return torch.compiler.allow_in_graph(Function).apply


def _leaf_of(body):
    leaf = leaf_function(lambda x, w: (body(x, w),))
    leaf.register_fake(lambda x, w: (torch.empty_like(x),))
    return lambda x, w: leaf(x, w)[0]


@torch.library.custom_op("fp8inductor_test::product", mutates_args=())
def _custom_product(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w


@torch.library.custom_op("fp8inductor_test::plus", mutates_args=())
def _custom_plus(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x + w


_custom_product.register_fake(lambda x, w: torch.empty_like(x))
_custom_plus.register_fake(lambda x, w: torch.empty_like(x))

TRACEABLE = {
    "allow_in_graph": lambda body: torch.compiler.allow_in_graph(lambda x, w: body(x, w)),
    "nonstrict_trace": lambda body: torch._dynamo.nonstrict_trace(lambda x, w: body(x, w)),
    "autograd.Function": _function_of,
}
OPAQUE = TRACEABLE | {
    "leaf function": _leaf_of,
    "custom op": lambda _: _custom_product,
    "under allow_in_graph": lambda _: TRACEABLE["allow_in_graph"](_custom_product),
}


def _calling(function, shape=(64, 64)):
    return Lambda(lambda s, x: function(x, s.w), w=torch.randn(shape))


@pytest.mark.parametrize("kind", OPAQUE)
def test_a_matmul_in_an_opaque_call_is_reported(no_inductor, kind):
    model = _calling(OPAQUE[kind](_product))
    sites, (message,) = planned(model)
    assert "w will not run in FP8" in message
    assert kind in sites["w"][1]
    assert not planned(model, exclude="w", strict=True)[1]
    with pytest.raises(Exception, match="strict=True"):
        planned(model, strict=True)


@pytest.mark.parametrize("kind", TRACEABLE)
def test_an_opaque_call_without_a_weights_matmul_is_not_reported(no_inductor, kind):
    assert planned(_calling(TRACEABLE[kind](_no_product)), strict=True) == ({}, [])


@pytest.mark.parametrize("shape", [(64,), (32, 64)])
def test_a_pointwise_custom_op_is_not_reported(no_inductor, shape):
    assert planned(_calling(_custom_plus, shape), strict=True) == ({}, [])


def test_a_flat_weight_in_an_opaque_call_is_reported_and_its_scale_is_not(no_inductor):
    call = torch.compiler.allow_in_graph(lambda x, w, scale: x @ (w.view(64, 48) * scale))
    weights = {"w": torch.randn(64 * 48), "scale": torch.randn(48)}
    sites, (message,) = planned(Lambda(lambda s, x: call(x, s.w, s.scale), **weights))
    assert list(sites) == ["w"] and "w will not run in FP8" in message


def test_a_module_class_under_allow_in_graph(no_inductor):
    @torch.compiler.allow_in_graph
    class Allowed(Block):
        pass

    sites, _ = planned(nn.Sequential(Allowed()), strict=True)
    assert converted(sites) == {"0.linear", "0.own", "0.experts"}


# Heads that are fused with their loss


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, labels):
        logits = x @ w.t()
        ctx.save_for_backward(logits.softmax(-1) - F.one_hot(labels, 64), x, w)
        return F.cross_entropy(logits, labels)

    @staticmethod
    def backward(ctx, grad):
        residual, x, w = ctx.saved_tensors
        return grad * residual @ w, grad * residual.t() @ x, None


@torch.library.custom_op("fp8inductor_test::loss", mutates_args=())
def _custom_loss(x: torch.Tensor, w: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(x @ w.t(), labels)


_custom_loss.register_fake(lambda x, w, labels: x.new_empty(()))

FUSED = {"function": _FusedLoss.apply, "custom op": _custom_loss}
if hasattr(F, "linear_cross_entropy"):
    _CHUNKED = nn.LinearCrossEntropyOptions(allow_retain_graph=True)
    FUSED["torch"] = lambda *args: F.linear_cross_entropy(*args, options=_CHUNKED)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("form", FUSED)
def test_a_head_in_a_fused_loss_is_reported_only_if_included(no_inductor, form, tied):
    def forward(self, ids):
        return self.loss(self.body(self.embed(ids)), self.proj.weight, ids)

    layers = {name: nn.Linear(64, 64) for name in ("body", "proj")}
    loss = Lambda(lambda _, *args: FUSED[form](*args))
    model, ids = Lambda(forward, embed=nn.Embedding(64, 64), loss=loss, **layers), torch.arange(32)
    if tied:
        model.proj.weight = model.embed.weight
    sites, messages = planned(model, ids, strict=True)
    assert (converted(sites), messages) == ({"body"}, [])
    with pytest.raises(Exception, match="will not run in FP8"):
        planned(model, ids, strict=True, include="proj")


def test_a_layer_ahead_of_a_fused_head_is_still_reported(no_inductor):
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, body, head, labels):
            return F.cross_entropy((x @ body).relu() @ head, labels)

        @staticmethod
        def backward(ctx, grad):
            return None, None, None, None

    weights = {name: torch.randn(64, 64) for name in "ab"}
    model = Lambda(lambda s, x: Both.apply(x, s.a, s.b, x.argmax(-1)), **weights)
    _, (message,) = planned(model)
    assert "a will not run in FP8" in message


def test_a_function_that_only_computes_a_weight_is_not_reported(no_inductor):
    class LowRank(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a @ b

        @staticmethod
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            return grad @ b.t(), a.t() @ grad

    weights = {name: torch.randn(64, 64) for name in "ab"}
    sites, messages = planned(Lambda(lambda s, x: x @ LowRank.apply(s.a, s.b), **weights))
    assert (len(converted(sites)), messages) == (1, [])


# PEFT


def _adapted(config):
    def block():
        return Lambda(lambda s, x: s.proj(x), proj=nn.Linear(64, 64))

    layers = nn.ModuleList([block(), block()])
    model = Lambda(lambda s, x: s.layers[1](s.layers[0](x)), layers=layers)
    return peft.get_peft_model(model, config)


def _dora(**settings):
    return peft.LoraConfig(r=4, target_modules=["proj"], use_dora=True, **settings)


@pytest.mark.interpreted
@pytest.mark.parametrize(("route", "policy"), [("prepare", "auto"), ("compile", "always")])
def test_dora(route, policy):
    model = _adapted(_dora())
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.05)
    eager, options = copy.deepcopy(model), {"policy": policy, "strict": True}
    compiled = fp8inductor.prepare(model, options) if route == "prepare" else fp8(model, **options)
    x, grad = torch.randn(2, 32, 64)
    with logged_sites() as sites:
        actual, expected = compiled(x), eager(x)
    assert any(name.endswith("proj.base_layer") for name in converted(sites))
    assert 0.01 < error(actual, expected) < 0.08
    torch.autograd.backward([actual, expected], [grad, grad])
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        assert not theirs.requires_grad or error(ours.grad, theirs.grad) < 0.15


def test_dora_with_dropout_multiplies_by_the_base_weight_under_its_name(no_inductor):
    sites, _ = planned(_adapted(_dora(lora_dropout=0.1)), policy="auto", exclude="*.0.proj")
    assert converted(sites) == {"base_model.model.layers.1.proj.base_layer"}


# What "auto" says when it converts nothing


def test_size_is_not_blamed_for_an_excluded_linear(no_inductor):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8))
    _, (message,) = planned(model, policy="auto", exclude="0")
    assert "converted nothing" in message
    assert "excluded by '0'" in message


@pytest.mark.parametrize("route", ["compile", "prepare"])
def test_a_short_batch_does_not_end_a_strict_run(no_inductor, route):
    def build():
        model = nn.Sequential(*(nn.Sequential(nn.Linear(4096, 4096), nn.ReLU()) for _ in range(2)))
        options = {"policy": "auto", "target": "h100", "strict": True}
        return fp8inductor.prepare(model, options) if route == "prepare" else fp8(model, **options)

    def batch(tokens):
        return torch.empty(tokens, 4096, requires_grad=True)

    with FakeTensorMode(allow_non_fake_inputs=True):
        model = build()
        with logged_sites() as sites:
            model(batch(65536))
            assert converted(sites)
            with pytest.warns(UserWarning, match="too few tokens"):
                model(batch(300))
            assert not converted(sites)
        with pytest.raises(Exception, match="converted nothing"):
            build()(batch(1))
