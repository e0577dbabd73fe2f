"""Kernels with producers fused in, as the passes build them, against their references."""

import logging
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import triton_kernel_wrap

from bench.common.models import ExpertLayer, LlamaBlock, VitBlock
from fp8inductor.compat import monkeypatches
from fp8inductor.core.formats import ALL, E4M3, Format
from fp8inductor.kernels import casts
from fp8inductor.kernels.indexing import matrix_index
from fp8inductor.kernels.pointwise import OPS
from fp8inductor.kernels.program import Builder, Output
from tests import interpreter
from tests.helpers import Lambda, error, errors, fp8, step
from tests.kernels.compare import assert_same_bits, assert_within_one_step, kernel_and_reference
from tools.tracing import concrete, random_inputs, trace

BLOCKS = {
    "one-token": (
        lambda: nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 1), nn.GELU(), nn.Linear(1, 8)),
        (1, 64),
    ),
    "llama": (lambda: LlamaBlock(128, 256, 4, 2, 64), (2, 64, 128)),
    "ragged-llama": (lambda: LlamaBlock(72, 200, 4, 2, 64), (3, 37, 72)),
    "ragged-vit": (lambda: VitBlock(80, 272, 4), (3, 37, 80)),
}


def _check_kernels(kernels, device):
    for program, inputs in kernels:
        inputs = random_inputs(program, inputs, device)
        for actual, expected in kernel_and_reference(concrete(program), inputs):
            assert_within_one_step(actual, expected)


def _gated():
    layers = {name: nn.Linear(136, 200, bias=False) for name in "ab"}
    return Lambda(lambda s, x: s.a(x) * s.b(x), **layers)


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise", "mxfp8"])
@pytest.mark.parametrize(
    "block",
    ["one-token", "ragged-llama", "ragged-vit", pytest.param("llama", marks=pytest.mark.slow)],
)
@pytest.mark.interpreted(but="cpu-one-token-rowwise")
def test_every_kernel_of_a_block(device, block, recipe):
    kernels = dict(trace(*BLOCKS[block], policy="always", recipe=recipe).kernels())
    assert any(
        value.op in ("sigmoid", "one_plus_erf") for program in kernels for value in program.values
    )
    _check_kernels(kernels.items(), device)


@pytest.mark.parametrize(
    ("hidden", "recipe"),
    [
        (384, "rowwise"),
        (1152, "rowwise"),
        (200, "rowwise"),
        (384, "tensorwise"),
        (384, "blockwise"),
    ],
)
@pytest.mark.interpreted
def test_the_kernels_that_write_and_read_fp8_activations(device, hidden, recipe):
    build = partial(LlamaBlock, 64, hidden, 4, 2, 64)
    traced = trace(build, (1, 37, 64), policy="always", recipe=recipe, fp8_activations=True)
    kernels = {x: inputs for x, inputs in traced.kernels() if x.shape == (37, hidden)}
    assert any(x.dtype == E4M3 for inputs in kernels.values() for x in inputs)
    _check_kernels(kernels.items(), device)


@pytest.mark.parametrize("head", [32, 96, 128, 512])
@pytest.mark.interpreted
def test_a_factor_that_adjacent_columns_share(device, head):
    """The factor is loaded once for each of a tile's blocks."""

    def build():
        def scaled(s, x):
            return s.a((x.unflatten(-1, (3, head)) * s.factors).flatten(1))

        return Lambda(scaled, a=nn.Linear(3 * head, 16), factors=torch.empty(37, 3, 1))

    kernels = trace(build, (37, 3 * head), policy="always").kernels()
    sharing = [x for x in kernels if any(y.shape == (37, 3, 1) for y in x[1])]
    assert len(sharing) >= 2
    _check_kernels(sharing, device)


@pytest.mark.parametrize("width", [16500, 32768])
@pytest.mark.interpreted(but="cpu-16500")
def test_a_very_wide_row_is_cast_in_one_pass(device, width):
    def build():
        return Lambda(lambda s, x: s.a(F.silu(x)), a=nn.Linear(width, 16))

    kernels = trace(build, (5, width), policy="always").kernels()
    (one_pass,) = (kernel for kernel in kernels if kernel[0].needs_whole_rows)
    _check_kernels([one_pass], device)


def test_every_kernel_of_an_expert_layer(device):
    kernels = dict(trace(lambda: ExpertLayer(72, 40, 4, 2), (1, 25, 72), policy="always").kernels())
    assert kernels
    _check_kernels(kernels.items(), device)


@pytest.mark.parametrize("shape", [(256, 512), (37, 200)])
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.interpreted(but="cpu-False-shape0")
def test_the_other_layout_of_gathered_fp8(device, shape, exact):
    data = (torch.randn(shape, device=device) * 100).clamp(-448, 448).to(E4M3)
    scale = 2.0 ** torch.randint(-3, 3, (shape[0], 1), device=device)
    if exact:
        scale *= 1 + torch.rand_like(scale)

    def with_dequantize(program):
        builder = Builder(shape)

        def load(name, index):
            if name == "amax":
                return builder.load(name, index)
            return builder.add("mul", builder.load(name, index), builder.load("s", (index[0], ())))

        return builder.finish(builder.replay(program, ["x", "amax"], load))[0]

    amaxes = list(kernel_and_reference(with_dequantize(casts.amax(shape)), [data, scale]))
    cast = with_dequantize(casts.quantize(shape, Format(E4M3, (1, ALL)), True, True))
    for actual, expected in (*amaxes, *kernel_and_reference(cast, [data, scale, amaxes[1][1]])):
        assert_same_bits(actual, expected)


def test_every_pointwise_op(device):
    builder = Builder((8, 64))
    index = matrix_index(builder.shape)
    loads = [builder.load(name, index) for name in "xyz"]
    outputs = []
    for name, op in OPS.items():
        arity = 1 + ("{1}" in op.triton) + ("{2}" in op.triton)
        outputs.append(Output(builder.add(name, *loads[:arity]), torch.float32, index))
    inputs = list(torch.randn(3, 8, 64, device=device) * 3)
    inputs[0][0, :4] = torch.tensor([0, torch.nan, torch.inf, 2.5])
    inputs[1][1] = inputs[0][1]
    inputs[1][2, 0] = torch.nan
    pairs = kernel_and_reference(builder.finish(outputs)[0], inputs)
    for name, (actual, expected) in zip(OPS, pairs, strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6, equal_nan=True, msg=name)


PRODUCERS = {
    "gelu-tanh": lambda x: F.gelu(x, approximate="tanh"),
    "squared-relu": lambda x: x.relu().square(),
    "leaky-relu": F.leaky_relu,
    "hardswish": F.hardswish,
    "elu": F.elu,
    "mish": F.mish,
    "geglu-chunks": lambda x: F.gelu(x.repeat(1, 1, 2).chunk(2, -1)[0]) * x,
    "masks": lambda x: torch.where((x > -1) & ~(x > 1), x, x.sign()).add(x.abs(), alpha=0.5),
    "broadcasts": lambda x: x * x[:, :1].sigmoid() + x[:1, :, :1] - x[0, 0] / 3,
    "shuffle": lambda x: x.tanh().unflatten(-1, (4, 12)).transpose(-1, -2).flatten(-2),
    "uneven-view": lambda x: x.sin().view(2, 48, 21).transpose(0, 1).reshape(2, 21, 48),
    "softmax-like": lambda x: x.exp() / x.exp().sum(-1, keepdim=True),
    "standardise": lambda x: (x - x.mean(-1, keepdim=True)) / torch.var_mean(x, -1)[0][..., None],
    "per-head-norm": lambda x: F.rms_norm(x.unflatten(-1, (4, 12)), (12,)).flatten(-2),
    "two-dim-norm": lambda x: F.layer_norm(x.unflatten(-1, (4, 12)), (4, 12)).flatten(-2),
}


@pytest.mark.parametrize("producer", PRODUCERS)
@pytest.mark.interpreted(but="cpu-gelu-tanh")
def test_a_fused_producer_gives_what_an_unfused_one_does(device, producer):
    """Eager computes the producer and its backward for the reference, and FP8 only the GEMMs."""
    function, first, second = PRODUCERS[producer], nn.Linear(48, 48), nn.Linear(48, 48)
    model = Lambda(lambda s, x: s.second(function(s.first(x))), first=first, second=second)
    unfused = Lambda(model.function, first=fp8(first), second=fp8(second))
    x = torch.randn(2, 21, 48, device=device) * 2
    actual, grad = step(fp8(model.to(device)), x)
    expected, _ = step(unfused, x, grad)
    for a, b in zip(actual.values(), expected.values(), strict=True):
        assert error(a, b) < 4e-3
    assert errors(model, fp8(model), x)["output"] > 0.01


@pytest.mark.parametrize(
    ("block", "dynamic", "recipe"),
    [
        pytest.param("llama", False, "tensorwise", marks=pytest.mark.slow),
        pytest.param("ragged-llama", False, "rowwise", marks=pytest.mark.slow),
        ("gated", False, "tensorwise"),
        pytest.param("ragged-vit", True, "rowwise", marks=pytest.mark.slow),
        ("gated", True, "rowwise"),
        pytest.param("gated", True, "blockwise", marks=pytest.mark.slow),
        pytest.param("gated", True, "mxfp8", marks=pytest.mark.slow),
    ],
)
def test_inductor_launches_the_kernels_with_the_right_arguments(
    block, dynamic, recipe, caplog, monkeypatch
):
    build, shape = (_gated, (150, 136)) if block == "gated" else BLOCKS[block]
    model, x = build(), torch.randn(shape)
    with monkeypatches.stop_before_codegen(lambda module, _: module.recompile()):
        expected, grad = step(fp8(model, dynamic, recipe=recipe), x)
    torch.compiler.reset()
    with interpreter.inductor_launches_triton() as launched, caplog.at_level(logging.WARNING):
        monkeypatch.setattr(triton_kernel_wrap.log, "handlers", [caplog.handler])
        actual, _ = step(fp8(model, dynamic, recipe=recipe), x, grad)
    # Where Inductor cannot tell what a kernel writes, it stores all that depends on its inputs.
    assert "assuming every input is mutated" not in caplog.text
    assert any("transpose" in name for name in launched)
    for name in expected.keys() - {"k_proj.bias"}:
        assert error(actual[name], expected[name]) < 0.01, name
