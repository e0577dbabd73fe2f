"""Every way to write a product with a weight runs in FP8, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.common.models import LlamaBlock
from tests.helpers import (
    Lambda,
    assert_close,
    converted,
    error,
    errors,
    fp8,
    logged_sites,
    step,
)
from tests.interpreter import inductor_launches_triton

# x is (4, 24, 64), w is (64, 80), b is (80,).
FORMS = {
    "linear": lambda s, x: F.linear(x, s.w.t(), s.b),
    "linear-keywords": lambda s, x: F.linear(input=x, bias=s.b, weight=s.w.t()),
    "mm": lambda s, x: torch.mm(x.flatten(0, 1), s.w),
    "addmm": lambda s, x: torch.addmm(s.b, x.flatten(0, 1), s.w),
    "addmm-scaled": lambda s, x: torch.addmm(s.b, x.flatten(0, 1), s.w, beta=0.5, alpha=2),
    "operator": lambda s, x: x @ s.w,
    "method": lambda s, x: x.matmul(s.w),
    "non-contiguous": lambda s, x: x.transpose(0, 1) @ s.w,
    "weight-first": lambda s, x: s.w.t() @ x.mT,
    "einsum": lambda s, x: torch.einsum("bsk,kn->bsn", x, s.w),
    "einsum-heads": lambda s, x: torch.einsum("khd,bsk->bhsd", s.w.view(64, 5, 16), x),
    "tensordot": lambda s, x: torch.tensordot(x, s.w, 1),
    "bmm-expanded": lambda s, x: torch.bmm(x, s.w.expand(x.shape[0], 64, 80)),
    "bmm-weight-first": lambda s, x: torch.bmm(s.w.t().expand(4, 80, 64), x.mT),
    "bmm-stacked": lambda s, x: torch.bmm(x, s.w.view(4, 64, 20)),
    "baddbmm": lambda s, x: torch.baddbmm(s.b, x, s.w.expand(4, 64, 80)),
    "computed-weight": lambda s, x: x @ (F.normalize(s.w, dim=0) * s.b.exp()),
    "sliced-weight": lambda s, x: x @ s.w[:, 8:56],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.interpreted(but="cpu-linear")
def test_forms(device, form):
    def forward(self, x):
        return FORMS[form](self, x) + 0 * self.b.sum()

    model = Lambda(forward, w=torch.randn(64, 80), b=torch.randn(80) / 4).to(device)
    found = errors(model, fp8(model), torch.randn(4, 24, 64, device=device))
    for name in ("output", "input", "w"):
        assert 0.01 < found[name] < 0.05, found


def test_frozen_linear_on_a_non_contiguous_input(device):
    linear = nn.Linear(64, 80).requires_grad_(False)
    model = Lambda(lambda s, x: s.linear(x.transpose(0, 1)), linear=linear).to(device)
    assert assert_close(model, torch.randn(4, 24, 64, device=device))["input"] > 0.01


@pytest.mark.parametrize("form", ["weight-first", "bmm-expanded", "einsum", "non-contiguous"])
@pytest.mark.interpreted(but="cpu-weight-first")
def test_forms_under_dynamic_shapes(device, form):
    model = Lambda(FORMS[form], w=torch.randn(64, 80)).to(device)
    compiled = fp8(model, dynamic=True)
    assert_close(model, torch.randn(3, 21, 64, device=device), compiled=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(model, torch.randn(5, 16, 64, device=device), compiled=compiled)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("form", ["linear", "einsum", "non-contiguous"])
@pytest.mark.interpreted(but="cpu-linear-no_grad")
def test_inference(device, form, mode):
    model = Lambda(FORMS[form], w=torch.randn(64, 80), b=torch.randn(80)).to(device)
    x = torch.randn(4, 24, 64, device=device)
    with mode():
        assert 0.01 < error(fp8(model)(x), model(x)) < 0.05


def test_a_single_vector_is_not_decomposed_away(device):
    model = nn.Linear(16, 16).to(device)
    x = torch.randn(16, device=device)
    with torch.no_grad():
        assert 0.005 < error(fp8(model, coordinate_descent_tuning=True)(x), model(x)) < 0.1


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("kdim", [64, 48])
@pytest.mark.interpreted(but="cpu-64-False")
def test_multihead_attention(device, kdim, need_weights):
    def attend(self, x):
        memory = x if kdim == 64 else x[..., :kdim]
        return self.attn(x, memory, memory, need_weights=need_weights)[0]

    attn = nn.MultiheadAttention(64, 4, bias=False, kdim=kdim, vdim=kdim, batch_first=True)
    model = Lambda(attend, attn=attn).to(device)
    x = torch.randn(4, 24, 64, device=device)
    with logged_sites() as sites:
        both = assert_close(model, x, limit=0.1)
    assert converted(sites) == {"attn", "attn.out_proj"}

    # With the output projection alone converted, attention and its projections are exact.
    one = errors(model, fp8(model, exclude=["attn"]), x)
    assert 0.01 < one["output"] < both["output"]


def test_transformer_encoder_layer_in_eval_mode(device, request):
    model = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).to(device).eval()
    x = torch.randn(4, 24, 64, device=device)
    with torch.no_grad(), pytest.warns(UserWarning, match="set_fastpath_enabled"):
        fp8(model)(x)
    torch.compiler.reset()
    request.addfinalizer(lambda: torch.backends.mha.set_fastpath_enabled(True))
    torch.backends.mha.set_fastpath_enabled(False)
    with torch.no_grad(), logged_sites() as sites:
        assert 0.003 < error(fp8(model)(x), model(x)) < 0.05
    assert converted(sites) == {"self_attn", "self_attn.out_proj", "linear1", "linear2"}


def test_products_of_activations_stay_exact(device):
    def forward(self, x):
        return (x @ x.mT).softmax(-1) @ x + self.linear(x * 0)

    model = Lambda(forward, linear=nn.Linear(64, 64, bias=False)).to(device)
    x = torch.randn(2, 32, 64, device=device) / 4
    assert error(fp8(model)(x), model(x)) < 1e-5


def test_a_weight_used_twice_and_transposed(device):
    model = Lambda(lambda s, x: F.linear(F.linear(x, s.w), s.w.t()), w=torch.randn(96, 64) / 8)
    assert_close(model.to(device), torch.randn(40, 64, device=device), limit=0.07)


def test_graph_breaks(device):
    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return self.second(x)

    model = Lambda(forward, first=nn.Linear(64, 64), second=nn.Linear(64, 64)).to(device)
    with logged_sites() as sites:
        assert_close(model, torch.randn(40, 64, device=device), limit=0.07)
    assert converted(sites) == {"first", "second"}


def test_a_data_dependent_token_count(device, monkeypatch):
    # CUDA's layout checks are the ones that stumble over such a size.
    monkeypatch.setattr(torch._meta_registrations, "device_hint", lambda tensor: "cuda")
    model = Lambda(lambda s, x: s.linear(x[x[:, 0] > 0]), linear=nn.Linear(64, 80)).to(device)
    compiled = torch.compile(model, backend="fp8", fullgraph=True, options={"policy": "always"})
    x = torch.randn(70, 64, device=device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(model, x, compiled=compiled)
        results, _ = step(compiled, -x.abs())
    assert results["output"].shape == (0, 80)
    assert not results["linear.weight"].any()


@torch.compiler.nested_compile_region
def _in_nested_region(self, x):
    return self.linear(x)


def test_nested_compile_region(device):
    model = Lambda(_in_nested_region, linear=nn.Linear(64, 64)).to(device)
    found = assert_close(model, torch.randn(40, 64, device=device))
    assert min(found["input"], found["linear.weight"]) > 0.01


@torch.compiler.nested_compile_region
def _siblings_in_nested_region(self, x):
    return self.a(x), self.b(x)


@pytest.mark.parametrize("tokens", [48, 1])
@pytest.mark.interpreted(but="cpu-48")
def test_a_nested_region_called_twice_with_the_same_weights(device, tokens):
    """The outer graph adds up the two calls' gradients, which are slices of merged GEMMs."""

    def twice(s, x):
        a, b = _siblings_in_nested_region(s, x)
        a, b = _siblings_in_nested_region(s, a + b)
        return a + 2 * b

    model = Lambda(twice, **{name: nn.Linear(64, 64, bias=False) for name in "ab"})
    assert_close(model.to(device), torch.randn(tokens, 64, device=device), limit=0.1)


def test_the_input_that_a_nested_region_saves_is_not_overwritten(device):
    """Inductor gives the memory of ``x + 1`` to the next result of that size."""

    def forward(s, x):
        return s.excluded(
            s.excluded(_in_nested_region(s, x + 1) + _in_nested_region(s, x * 2)).sin()
        )

    layers = {name: nn.Linear(64, 64, bias=False) for name in ("linear", "excluded")}
    model = Lambda(forward, **layers).to(device)
    assert_close(model, torch.randn(40, 64, device=device), limit=0.07, exclude=["excluded"])


def test_a_size_that_goes_both_to_a_nested_region_and_to_a_kernel():
    def forward(s, x):
        return _siblings_in_nested_region(s, x + 1)[0] + s.b(x.mT.contiguous().mT.cos())

    model = Lambda(forward, **{name: nn.Linear(64, 64, bias=False) for name in "ab"})
    with inductor_launches_triton():
        assert_close(model, torch.randn(3, 10, 64), compiled=fp8(model, dynamic=True), limit=0.07)


def test_dropout_ahead_of_a_site_keeps_one_mask(device):
    linear = nn.Linear(64, 64, bias=False)
    nn.init.eye_(linear.weight)
    model = nn.Sequential(nn.Dropout(0.5), linear).to(device)
    x, grad = torch.rand(2, 96, 64, device=device) + 1
    results, _ = step(fp8(model), x, grad)
    kept = results["output"] != 0
    assert 0.4 < kept.float().mean() < 0.6
    assert error(results["input"], 2 * grad * kept) < 0.05
    assert error(results["1.weight"], grad.t() @ (2 * x * kept)) < 0.05


SIBLINGS = {
    "mixed-layouts": lambda s, x: s.a(x) + x @ s.w,
    "opposite-sides": lambda s, x: x @ s.w + s.a.weight @ x,
    "three": lambda s, x: torch.cat([s.a(x), s.b(x).sin(), s.a(x).cos()], 1),
    "one-excluded": lambda s, x: s.a(x) + s.excluded(x) + s.b(x),
}


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
@pytest.mark.parametrize("form", SIBLINGS)
@pytest.mark.interpreted(but="cpu-mixed-layouts-rowwise")
def test_sites_that_share_an_input(device, form, recipe):
    def forward(self, x):
        return SIBLINGS[form](self, x) + 0 * sum(p.sum() for p in self.parameters())

    layers = {name: nn.Linear(64, 64) for name in ("a", "b", "excluded")}
    spread = torch.logspace(-1, 1, 64)[:, None]
    model = Lambda(forward, **layers, w=torch.randn(64, 64) * spread / 32).to(device)
    x = torch.randn(64, 64, device=device)
    found = errors(model, fp8(model, recipe=recipe, exclude="excluded"), x)
    assert all(0.01 < found[name] < 0.07 for name in ("output", "input", "a.weight")), found


def test_a_column_sum_that_feeds_the_cast(device):
    first, second = nn.Linear(64, 64, bias=False), nn.Linear(64, 64)
    model = nn.Sequential(first, nn.BatchNorm1d(64), second).to(device)
    assert_close(model, torch.randn(96, 64, device=device), limit=0.07)


def test_an_expanded_weight_under_autocast_is_one_gemm(device):
    model = Lambda(FORMS["bmm-expanded"], w=torch.randn(64, 80)).to(device)
    compiled = fp8(model, dynamic=True)
    with torch.autocast(device, torch.bfloat16):
        assert_close(model, torch.randn(3, 21, 64, device=device), compiled=compiled)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_close(model, torch.randn(5, 16, 64, device=device), compiled=compiled)


@pytest.mark.interpreted
def test_written_out_attention_that_inductor_fuses(device):
    block = LlamaBlock(64, 128, 4, 4, 32).to(device)
    with sdpa_kernel(SDPBackend.MATH):
        found = errors(block, fp8(block), torch.randn(8, 32, 64, device=device))
    assert 0.005 < found["output"] <= max(found.values()) < 0.15


def test_freezing(device):
    model, x = nn.Linear(64, 80).to(device), torch.randn(24, 64, device=device)
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        assert 0.01 < error(fp8(model)(x), model(x)) < 0.05
