"""Inputs that break other FP8 tools, each with its right result."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from bench.blocks.steps import saved_bytes
from bench.common.models import ByteLlama
from tests.helpers import (
    RECIPE_NAMES,
    Lambda,
    assert_close,
    converted,
    error,
    fp8,
    logged_sites,
    step,
)

recipes = pytest.mark.parametrize("recipe", RECIPE_NAMES)
scalings = pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])


@scalings
@pytest.mark.parametrize("tokens", [1, 13, 197, 257])
@pytest.mark.interpreted(but="cpu-1-rowwise")
def test_token_counts(device, recipe, tokens):
    x = torch.randn(tokens, 64, device=device)
    assert_close(
        nn.Linear(64, 128).to(device), x, recipe=recipe, limit=0.1 if tokens == 1 else 0.05
    )


@pytest.mark.parametrize(("hidden", "checkpointed"), [(28672, False), (16500, True)])
@pytest.mark.interpreted(but="cpu-28672-False")
def test_very_wide_layers(device, hidden, checkpointed):
    def mlp(s, x):
        return s.down(F.silu(s.gate(x)) * s.up(x))

    run = functools.partial(checkpoint, mlp, use_reentrant=False) if checkpointed else mlp
    sizes = {"gate": (32, hidden), "up": (32, hidden), "down": (hidden, 32)}
    model = Lambda(run, **{name: nn.Linear(*size) for name, size in sizes.items()})
    assert_close(model.to(device), torch.randn(48, 32, device=device), limit=0.09)


@pytest.mark.parametrize("dynamic", [True, None])
@pytest.mark.interpreted(but="cpu-True")
def test_dynamic_token_counts_take_at_most_two_compiles(device, dynamic):
    model = nn.Linear(64, 128).to(device)
    compiled = fp8(model, dynamic=dynamic)
    counters.clear()
    for tokens in (17, 32, 33, 48, 64, 79, 80):
        assert_close(model, torch.randn(tokens, 64, device=device), compiled=compiled)
    assert 1 <= counters["stats"]["unique_graphs"] <= 2


@recipes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.interpreted(but="cpu-dtype0-rowwise")
def test_odd_sizes(device, recipe, dtype):
    x = torch.randn(50, 72, device=device, dtype=dtype)
    assert_close(nn.Linear(72, 200).to(x), x, recipe=recipe)


@pytest.mark.interpreted
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_long_contractions_that_are_odd_multiples_of_16(device, recipe):
    sizes = {"gate": (528, 560), "up": (528, 560), "down": (560, 520)}
    layers = {name: nn.Linear(*size) for name, size in sizes.items()}
    model = Lambda(lambda s, x: s.down(F.silu(s.gate(x)) * s.up(x)), **layers).to(device)
    assert_close(model, torch.randn(520, 528, device=device), limit=0.08, recipe=recipe)


def test_empty_input(device):
    results, _ = step(fp8(nn.Linear(64, 128).to(device)), torch.randn(0, 64, device=device))
    assert results["output"].shape == (0, 128)
    assert torch.equal(results["weight"], torch.zeros(128, 64, device=device))


LAYOUTS = {
    "transposed": lambda rows, cols, **like: torch.randn(cols, rows, **like).t(),
    "sliced": lambda rows, cols, **like: torch.randn(2 * rows, 2 * cols + 1, **like)[::2, 1::2],
    "offset": lambda rows, cols, **like: torch.randn(rows, cols + 3, **like)[:, 3:],
    "stride-0": lambda rows, cols, **like: torch.randn(1, cols, **like).expand(rows, cols),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.interpreted(but="cpu-transposed")
def test_strided_operands(device, layout):
    make = functools.partial(LAYOUTS[layout], device=device)
    limit = 0.1 if layout == "stride-0" else 0.05  # every row is then the same single row
    for name in ("input", "weight", "grad_output"):
        w, x, grad = (
            make(*shape) if operand == name else torch.randn(shape, device=device)
            for operand, shape in {
                "weight": (96, 128),
                "input": (48, 128),
                "grad_output": (48, 96),
            }.items()
        )
        assert_close(Lambda(lambda self, x: F.linear(x, self.w), w=w), x, grad, limit=limit)


def test_sizes_that_are_multiples_of_16_only(device):
    assert_close(nn.Linear(656, 6560).to(device), torch.randn(656, 48, device=device).t())


@scalings
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.interpreted(but="cpu-dtype0-rowwise")
def test_zeros(device, recipe, dtype):
    x = torch.randn(32, 64, device=device, dtype=dtype)
    x[::2] = 0
    model = nn.Linear(64, 128).to(x)
    compiled = fp8(model, recipe=recipe)
    results, grad = step(compiled, x)
    assert torch.equal(results["output"][::2], model.bias.expand(16, 128))
    assert all(result.isfinite().all() for result in results.values())

    results, _ = step(compiled, x, torch.zeros_like(grad))
    assert not any(results[name].any() for name in ("input", "weight", "bias"))

    nn.init.zeros_(model.weight)
    results, _ = step(compiled, x, grad)
    assert torch.equal(results["output"], model.bias.expand(32, 128))
    assert not results["input"].any()
    assert results["weight"].isfinite().all()


@scalings
@pytest.mark.interpreted(but="cpu-rowwise")
def test_tiny_values(device, recipe):
    model = nn.Linear(64, 128, bias=False).to(device)
    compiled = fp8(model, recipe=recipe)
    x, grad = torch.randn(32, 64, device=device), torch.randn(32, 128, device=device)
    for small_x, small_grad in ((1e-20, 1), (1, 1e-20)):
        assert_close(model, x * small_x, grad * small_grad, compiled=compiled, recipe=recipe)
    for small_x, small_grad in ((1e-38, 1), (1, 1e-38)):
        results, _ = step(compiled, x * small_x, grad * small_grad)
        assert all(result.isfinite().all() for result in results.values())


def test_an_outlier_or_a_nan_stays_in_its_row(device):
    compiled = fp8(nn.Linear(64, 128).to(device))
    x = torch.randn(32, 64, device=device)
    clean, grad = step(compiled, x)
    others = torch.arange(32, device=device) != 5

    x[5, 7] = 6e4
    output = step(compiled, x, grad)[0]["output"]
    assert torch.equal(output[others], clean["output"][others])
    assert output.isfinite().all()

    x[5] = torch.nan
    output = step(compiled, x, grad)[0]["output"]
    assert torch.equal(output[others], clean["output"][others])
    assert output[5].isnan().all()


@recipes
@pytest.mark.interpreted(but="cpu-rowwise")
def test_grad_scaler_skips_a_step_that_overflowed(device, recipe):
    model = nn.Linear(64, 128, bias=False).to(device)
    before = model.weight.clone()
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1), torch.amp.GradScaler(device)
    grad = torch.randn(32, 128, device=device)
    grad[3, 4] = torch.inf
    y = fp8(model, recipe=recipe)(torch.randn(32, 64, device=device))
    scaler.scale((y * grad).sum()).backward()
    assert not model.weight.grad.isfinite().all()
    scaler.step(optimizer)
    assert torch.equal(model.weight, before)


@scalings
@pytest.mark.interpreted(but="cpu-rowwise")
def test_fp16_does_not_overflow_before_the_scales_apply(device, recipe):
    model = Lambda(lambda self, x: x @ self.w, w=torch.ones(1024, 64)).to(device).half()
    with logged_sites() as sites:
        y = fp8(model, recipe=recipe)(torch.ones(32, 1024, device=device).half())
    assert converted(sites) == {"w"}
    # Fast accumulation loses over 1% on operands of one sign.
    torch.testing.assert_close(y, torch.full_like(y, 1024), rtol=0.02, atol=0)


@scalings
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "autocast"])
@pytest.mark.interpreted(but="cpu-bfloat16-True-rowwise")
def test_dtypes(device, recipe, dtype, bias):
    x = torch.randn(48, 64, device=device, dtype=getattr(torch, dtype.replace("autocast", "float")))
    with torch.autocast(device, torch.bfloat16, enabled=dtype == "autocast"):
        assert_close(nn.Linear(64, 128, bias=bias).to(x), x, recipe=recipe)


@pytest.mark.interpreted
def test_later_tokens_do_not_move_earlier_logits(device):
    compiled = fp8(ByteLlama(2, 64, 128, 2, 48).to(device))
    tokens = torch.randint(256, (2, 48), device=device)
    changed = torch.cat([tokens[:, :32], (tokens[:, 32:] + 1) % 256], dim=1)
    before, after = compiled(tokens), compiled(changed)
    assert torch.equal(before[:, :32], after[:, :32])
    assert not torch.equal(before[:, 32:], after[:, 32:])


@scalings
@pytest.mark.interpreted(but="cpu-rowwise")
def test_padding_does_not_expose_freed_memory(device, recipe):
    model = nn.Linear(72, 200).to(device)
    compiled, x = fp8(model, recipe=recipe), torch.randn(13, 72, device=device)
    step(compiled, x)
    # 0xFF bytes are NaN in fp32 and in both FP8 formats.
    sizes = [2**power for power in range(6, 21)] * 8
    poison = [torch.full((size,), 0xFF, dtype=torch.uint8, device=device) for size in sizes]
    del poison
    assert_close(model, x, compiled=compiled, recipe=recipe)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.randn(524289, 4096, device="cuda", dtype=torch.bfloat16)
    model = nn.Linear(4096, 64, bias=False).to(x)
    grad = torch.zeros(len(x), 64).to(x)
    grad[-64:].normal_()
    actual, _ = step(fp8(model), x, grad)
    expected, _ = step(model.float(), x[-64:].float(), grad[-64:])
    for name in ("output", "input", "weight"):
        assert 0.01 < error(actual[name][-64:], expected[name]) < 0.05, name


@pytest.mark.gpu
@scalings
def test_long_sums_do_not_lose_accuracy(recipe):
    model = nn.Linear(256, 256, bias=False).cuda().bfloat16()
    compiled = fp8(model, dynamic=False, recipe=recipe)

    def weight_error(tokens):
        x, grad = torch.rand(2, tokens, 256, device="cuda", dtype=torch.bfloat16)
        return error(step(compiled, x, grad)[0]["weight"], grad.double().t() @ x.double())

    short, long = weight_error(1024), weight_error(65536)
    assert long < max(1.2 * short, 0.005), (short, long)


def _save_gemms(_, op, *args, **kwargs):
    return op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


@scalings
@pytest.mark.interpreted
def test_checkpointing_saves_less_and_changes_nothing(device, recipe):
    def mlp(self, x):
        return self.down(F.softmax(self.up(x), -1).cumsum(-1).sin())

    selective = functools.partial(create_selective_checkpoint_contexts, _save_gemms)
    forwards = {
        "none": mlp,
        "selective": lambda s, x: checkpoint(mlp, s, x, use_reentrant=False, context_fn=selective),
        "full": lambda s, x: checkpoint(mlp, s, x, use_reentrant=False),
    }
    layers = {"up": nn.Linear(64, 256).to(device), "down": nn.Linear(256, 64).to(device)}
    x, grad = torch.randn(2, 128, 64, device=device)
    results, saved = {}, {}
    for name, forward in forwards.items():
        with logged_sites() as sites:
            compiled = fp8(Lambda(forward, **layers), recipe=recipe)
            results[name], _ = step(compiled, x, grad)
        assert converted(sites) == {"up", "down"}
        saved[name] = saved_bytes(compiled, x.detach().requires_grad_())
    assert saved["full"] < saved["selective"] < saved["none"]
    for name in ("selective", "full"):
        for key, result in results[name].items():
            assert error(result, results["none"][key]) < 1e-3, (name, key)


@pytest.mark.parametrize("first_use", ["plain", "checkpointed"])
def test_a_weight_that_a_later_checkpoint_uses_transposed(first_use):
    def forward(self, x):
        def decode(h):
            return F.linear(h.sin(), self.code.weight.t()).cos()

        encode = functools.partial(checkpoint, self.code, use_reentrant=False)
        h = (encode if first_use == "checkpointed" else self.code)(x)
        return checkpoint(decode, h, use_reentrant=False)

    model = Lambda(forward, code=nn.Linear(64, 128, bias=False))
    assert_close(model, torch.randn(32, 64), limit=0.09)


def test_frozen_base_with_an_adapter():
    model = Lambda(
        lambda self, x: self.base(x) + self.b(self.a(x)),
        base=nn.Linear(256, 256).requires_grad_(False),
        a=nn.Linear(256, 8, bias=False),
        b=nn.Linear(8, 256, bias=False),
    )
    compiled, x = fp8(model, policy="auto"), torch.randn(32, 256)
    with logged_sites() as sites:
        assert_close(model, x, compiled=compiled)
    assert converted(sites) == {"base"}
    assert set(sites) == {"base", "a", "b"}
    with torch.profiler.profile() as profile:
        step(compiled, x)
    assert sum("_scaled_mm" in x.name or "scaled_addmm" in x.name for x in profile.events()) == 2


@pytest.mark.interpreted
def test_the_model_is_not_modified(device):
    model = ByteLlama(1, 64, 128, 2, 16).to(device)
    model.lm_head.weight = model.embed.weight
    plain = copy.deepcopy(model)
    compiled, optimizer = fp8(model), torch.optim.AdamW(model.parameters())
    for _ in range(2):
        tokens = torch.randint(256, (2, 16), device=device)
        F.cross_entropy(compiled(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    def types(module):
        state = module.state_dict(keep_vars=True)
        return [(k, type(v), v.dtype) for k, v in state.items()], [*map(type, module.modules())]

    assert types(model) == types(plain)
    assert model.lm_head.weight is model.embed.weight
    assert not torch.equal(model.layers[0].up_proj.weight, plain.layers[0].up_proj.weight)


def test_reduce_overhead_replays_correctly(device):
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)).to(device)
    graphed = fp8(model, mode="reduce-overhead", recipe="tensorwise")
    plain = fp8(copy.deepcopy(model), recipe="tensorwise")
    counters.clear()
    # Falling magnitudes expose an amax that is not reset between replays.
    for magnitude in (1e4, 1e2, 1, 1e-2, 1e-4):
        torch.compiler.cudagraph_mark_step_begin()
        x, grad = torch.randn(2, 48, 64, device=device) * magnitude
        actual = {name: result.clone() for name, result in step(graphed, x, grad)[0].items()}
        torch.testing.assert_close(actual, step(plain, x, grad)[0])
    if device == "cuda":
        manager = torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
        assert list(manager.get_roots())
        assert not counters["inductor"]["cudagraph_skips"]
