"""Results that accumulate, buffers that change, and programs that are legal under Inductor."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8inductor import ops
from fp8inductor.core import devices
from fp8inductor.passes import runner
from fp8inductor.passes.ir import graphs
from fp8inductor.passes.ir.nodes import ScaledMm
from tests.helpers import Lambda, assert_close, error, errors, fp8, step
from tools.tracing import trace

scalings = pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])


def linears(names, bias=True):
    return {name: nn.Linear(64, 64, bias=bias) for name in names}


EQUAL_GRADIENTS = {
    "two biases": lambda s, x: s.a(x) + s.b(x.sin()),
    "a bias and a shift": lambda s, x: s.a(x) + s.b.bias,
}


@pytest.mark.parametrize("form", EQUAL_GRADIENTS)
@pytest.mark.interpreted(but="cpu-two biases")
def test_equal_gradients_accumulate_apart(device, form):
    model = Lambda(EQUAL_GRADIENTS[form], **linears("ab")).to(device)
    compiled, (x, grad) = fp8(model), torch.randn(2, 32, 64, device=device)
    for _ in range(3):
        compiled(x).backward(grad)
    for layer in (model.a, model.b):
        assert error(layer.bias.grad, 3 * grad.sum(0)) < 1e-5


@pytest.mark.interpreted
def test_equal_outputs_share_no_memory(device):
    def forward(s, x):
        h = s.b(x.flatten(0, 1))
        return s.a(x), s.a(x), h.view(x.shape), h.clone()

    model = Lambda(forward, **linears("ab")).to(device)
    outputs = fp8(model)(torch.randn(2, 16, 64, device=device))
    assert len({y.data_ptr() for y in outputs}) == 4


def _bank(s, x):
    y = F.linear(h := s.a(x), F.normalize(s.bank))
    s.bank.lerp_(h.detach(), 0.5)
    return y


def _bank_after_a_break(s, x):
    y = F.linear(h := s.a(x), F.normalize(s.bank))
    torch._dynamo.graph_break()
    s.bank.lerp_(h.detach(), 0.5)
    return y


def _memory_as_input(s, x):
    y = s.a(s.bank * 2) + x
    s.bank.add_(x.detach())
    return y


def _copied_bank(s, x):
    y = F.linear(s.a(x), s.bank.clone())
    s.bank.copy_(x.detach())
    return y


def _assigned_bank(s, x):
    y = F.linear(x, s.a.weight[:32] + s.bank)
    s.bank.data = -s.bank
    return y + s.a.bias[:32]


def _strided_bank(s, x):
    y = F.linear(x, s.a.weight + s.bank.as_strided((64, 64), (16, 1)), s.a.bias)
    s.bank.mul_(-1)
    return y


@pytest.mark.parametrize(
    "forward",
    [_bank, _bank_after_a_break, _memory_as_input, _copied_bank, _assigned_bank, _strided_bank],
)
@pytest.mark.interpreted(but="cpu-_bank")
def test_nothing_is_recomputed_from_a_buffer_that_has_changed(device, forward):
    model = Lambda(forward, **linears("a")).to(device)
    model.register_buffer("bank", torch.randn(32, 64, device=device))
    plain, x = copy.deepcopy(model), torch.randn(32, 64, device=device)
    expected, grad = step(plain, x)
    actual, _ = step(fp8(model), x, grad)
    assert 0.01 < max(error(actual[name], expected[name]) for name in expected) < 0.07
    assert error(model.bank, plain.bank) < 0.05


@pytest.mark.interpreted
def test_nothing_is_recomputed_from_an_input_that_has_changed(device):
    def forward(s, x):
        y = s.a(x * 2)
        x.add_(y)
        return y

    model = Lambda(forward, **linears("a")).to(device)
    compiled, x = fp8(model), torch.randn(32, 64, device=device)
    plain, converted = (Lambda(lambda s, x: s.f(x.clone()), f=f) for f in (model, compiled))
    expected, grad = step(plain, x)
    actual, _ = step(converted, x, grad)
    assert 0.01 < max(map(error, actual.values(), expected.values())) < 0.07


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("bias", [False, True])
def test_a_card_whose_row_scaled_gemm_writes_only_bf16(dtype, bias):
    options = {"policy": "always", "target": "l40s"}
    traced = trace(lambda: nn.Linear(64, 64, bias=bias), (32, 64), dtype=dtype, **options)
    gemms = [x for graph in traced.graphs for x in graphs.find(graph, ops.emulated_scaled_mm)]
    assert [gemm.args[4:] for gemm in gemms] == [(None, torch.bfloat16)] * 3


@pytest.mark.interpreted
@pytest.mark.parametrize(("version", "is_avoided"), [("2.11.0", True), ("2.12.0", False)])
def test_a_row_scaled_gemm_that_ignores_the_stream_is_never_called(
    device, monkeypatch, uncached, version, is_avoided
):
    """That is torch's on sm_89, before 2.12."""
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", type(torch.__version__)(version))
        offered = devices.Gemms.of((8, 9))
    monkeypatch.setattr(devices, "gemms", lambda *_: offered)
    model, scales = Lambda(lambda s, x: s.c(s.a(x) * s.b(x)), **linears("abc")), []

    def note(name, _, graph):
        if name == "defer_scales":
            scales.extend(graphs.shape(gemm.scale_a) for gemm in ScaledMm.ours(graph))

    with runner.observe_passes(note):
        x = torch.randn(32, 64).to(device, torch.bfloat16)
        assert_close(model.to(x), x, limit=0.09)
    assert scales and any(scales) != is_avoided


@pytest.mark.parametrize("options", [{}, {"exclude": ["*"]}], ids=["converted", "left alone"])
def test_autocasts_dtype_is_part_of_the_caches_key(device, options):
    model, x = Lambda(lambda s, x: s.a(x), **linears("a")).to(device), torch.randn(32, 64)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(device, dtype), torch.no_grad():
            assert fp8(model, **options)(x.to(device)).dtype == dtype


@pytest.mark.interpreted
@scalings
@pytest.mark.parametrize(("weight", "gradient"), [(1, 1e-10), (1e8, 1e-8), (1e-8, 1), (0, 1e10)])
def test_siblings_of_very_different_magnitudes(device, recipe, weight, gradient):
    """Each of the two is as accurate as it would be alone."""

    def forward(s, x):
        return torch.cat([s.a(x) * gradient, s.b(x)], 1)

    model = Lambda(forward, **linears("ab", bias=False)).to(device)
    model.a.weight.data.mul_(weight)
    compiled, x = fp8(model, recipe=recipe), torch.randn(32, 64, device=device)
    assert max(errors(model, compiled, x).values()) < 0.07
    for actual, expected in zip(compiled(x).chunk(2, 1), model(x).chunk(2, 1), strict=True):
        assert not expected.any() or 0.01 < error(actual, expected) < 0.05


@pytest.mark.interpreted
@scalings
def test_siblings_give_the_numbers_that_they_give_apart(device, recipe):
    model = Lambda(lambda s, x: s.a(x) * s.b(x), **linears("ab")).to(device)
    model.a.weight.data.mul_(5)
    apart = Lambda(model.function, **{k: fp8(v, recipe=recipe) for k, v in model.named_children()})
    x = torch.randn(32, 64, device=device)
    together, grad = step(fp8(model, recipe=recipe), x)
    assert max(map(error, together.values(), step(apart, x, grad)[0].values())) < 1e-3


@pytest.mark.interpreted
def test_a_view_whose_base_was_edited(device):
    def forward(s, x):
        h = s.a(x)
        half = h[:, :64]
        h.mul_(2)
        return s.b(half)

    model = Lambda(forward, a=nn.Linear(64, 128), b=nn.Linear(64, 64)).to(device)
    x = torch.randn(32, 64, device=device)
    found = assert_close(model, x, exclude=["a"], strict=True)
    assert min(found["input"], found["b.weight"]) > 0.01


@pytest.mark.interpreted
def test_thin_backward_gemms_are_not_decomposed_away(device):
    model, x = nn.Linear(16, 16).to(device), torch.randn(1, 16, device=device)
    assert 0.005 < errors(model, fp8(model), x)["weight"] < 0.1


@pytest.mark.interpreted
@pytest.mark.parametrize("lost", ["forward", "backward"])
def test_a_gemm_that_loses_its_tag_is_an_error(monkeypatch, lost):
    def forget(graph):
        for node in graphs.find(graph, torch.ops.aten.mm.default):
            if (node.meta["partitioner_tag"] == "is_backward") == (lost == "backward"):
                del node.meta["custom"]
                break

    model = Lambda(lambda s, x: s.a(x), **linears("a", bias=False))
    with pytest.raises(Exception, match=f"a was planned for FP8, but a {lost} GEMM"):
        step(fp8(model, joint_custom_pre_pass=forget), torch.randn(32, 64))


@pytest.mark.interpreted
@scalings
def test_a_weight_used_inside_and_outside_a_checkpoint(device, recipe):
    def forward(s, x):
        return checkpoint(lambda t: F.silu(s.a(t)) * s.b(t), s.b(x), use_reentrant=False)

    model = Lambda(forward, **linears("ab")).to(device)
    assert_close(model, torch.randn(32, 64, device=device), limit=0.09, recipe=recipe)


@pytest.mark.interpreted
def test_a_gradient_hook_that_adds_a_symbolic_size(device):
    def forward(s, x):
        h, tokens = x.sin(), x.shape[0]
        h.register_hook(lambda grad: grad + tokens)
        return s.a(h)

    model = Lambda(forward, **linears("a")).to(device)
    assert_close(model, torch.randn(32, 64, device=device), compiled=fp8(model, dynamic=True))


CHAINS = {
    "pointwise": (200, lambda x: x.sin() * 1.1 * 1.001),
    "views": (150, lambda x: x.view(4, 8, 64).transpose(0, 1).transpose(0, 1).view(32, 64)),
}


@pytest.mark.interpreted
@pytest.mark.parametrize("chain", CHAINS)
def test_no_pass_recurses_along_a_long_chain(chain):
    rounds, link = CHAINS[chain]

    def forward(s, x):
        x = x + s.b.bias
        for _ in range(rounds):
            x = link(x)
        return s.a(x) * s.b(x)

    model = Lambda(forward, **linears("ab"))
    found = errors(model, fp8(model), torch.randn(32, 64))
    assert found["output"] > 0.01 and found["a.weight"] < 0.09


def test_the_cpp_wrapper(device):
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)).to(device)
    assert_close(model, torch.randn(32, 64, device=device), limit=0.07, cpp_wrapper=True)


@pytest.mark.interpreted
def test_a_users_inference_aware_pass():
    base = getattr(torch._inductor.custom_graph_pass, "CustomInferenceAwareGraphPass", None)
    if base is None:
        pytest.skip("this torch has no such passes")
    seen = []

    class Users(base):
        def __call__(self, graph, is_inference):
            seen.append(is_inference)

        def uuid(self):
            return None

    model, x = nn.Linear(64, 64), torch.randn(32, 64)
    compiled = fp8(model, post_grad_custom_post_pass=Users())
    assert_close(model, x, compiled=compiled)
    with torch.no_grad():
        compiled(x)
    assert seen == [False, False, True]
