"""The option `fp8_activations`."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from bench.blocks.steps import saved_bytes
from bench.common.models import BLOCKS, ExpertLayer, LlamaBlock
from fp8inductor.core.formats import E4M3
from fp8inductor.passes.ir import graphs
from tests.graph.test_adapters import Adapted
from tests.helpers import Lambda, errors, fp8, step
from tools.tracing import trace


def _swiglu(m, x):
    return m.down(F.silu(m.gate(x)) * m.up(x))


def _mlp(function=_swiglu, hidden=256, linear=nn.Linear):
    sizes = {"gate": (64, hidden), "up": (64, hidden), "down": (hidden, 64)}
    return Lambda(function, **{name: linear(*size) for name, size in sizes.items()})


def _handed_to_backward(forward):
    _, *saved = forward.output_node().all_input_nodes
    return [x for x in saved if graphs.base(x).op != "placeholder"]


def _saved(build, shape=(3, 37, 64), **options):
    """Of each wide activation that backward gets: whether it is in FP8, and its width."""
    forward = trace(build, shape, policy="always", fp8_activations=True, **options).graphs[0]
    saved = map(graphs.val, _handed_to_backward(forward))
    return sorted((x.dtype == E4M3, x.shape[-1]) for x in saved if x.numel() > 111 * 150)


def _saving_gemms(m, x):
    saved = [torch.ops.aten.addmm.default, torch.ops.aten.mm.default]
    policy = functools.partial(create_selective_checkpoint_contexts, saved)
    return checkpoint(_swiglu, m, x, use_reentrant=False, context_fn=policy)


def _halves(m, x):
    gate, up = m.both(x).chunk(2, -1)
    return m.down(F.silu(gate) * up)


IN_FP8 = {
    "swiglu": (_mlp, [256, 256]),
    "no whole blocks": (lambda: _mlp(hidden=200), [208, 208]),
    "gelu": (lambda: _mlp(lambda m, x: m.down(F.gelu(m.up(x), approximate="tanh"))), [256]),
    "one projection": (
        lambda: Lambda(_halves, both=nn.Linear(64, 512), down=nn.Linear(256, 64)),
        [256, 256],
    ),
    "adapters": (lambda: _mlp(linear=functools.partial(Adapted, rank=4)), [256, 256]),
    "experts": (lambda: ExpertLayer(64, 256, 4, 1), [256, 256]),
}


@pytest.mark.parametrize("case", IN_FP8)
def test_only_the_fp8_inputs_of_an_activation_are_saved(case):
    build, widths = IN_FP8[case]
    options = {"exclude": ["*lora_*"]} if case == "adapters" else {}
    assert _saved(build, **options) == [(True, width) for width in widths]


LEFT = {
    "a norm": lambda m, x: m.down(F.layer_norm(F.silu(m.up(x)), (256,))),
    "the caller": lambda m, x: F.silu(m.up(x)),
    "a checkpoint": lambda m, x: checkpoint(_swiglu, m, x, use_reentrant=False),
    "a selective checkpoint": _saving_gemms,
}


@pytest.mark.parametrize("case", LEFT)
def test_what_is_left_alone(case):
    off, on = (
        trace(lambda: _mlp(LEFT[case]), (111, 64), policy="always", fp8_activations=x).listings
        for x in (False, True)
    )
    assert on["lower"] == off["lower"]


def test_an_excluded_site_keeps_its_precision():
    assert (True, 256) in (saved := _saved(_mlp, exclude=["gate"])) and saved[0][0] is False


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise", "mxfp8"])
@pytest.mark.interpreted
def test_the_output_is_the_same_and_gradients_are_nearly_as_good(device, recipe):
    model, x = LlamaBlock(128, 384, 4, 2, 64).to(device), torch.randn(2, 61, 128, device=device)
    plain, saving = (fp8(model, recipe=recipe, fp8_activations=on) for on in (False, True))
    grad = torch.randn_like(x)
    before, after = errors(model, plain, x, grad), errors(model, saving, x, grad)
    assert after["output"] == pytest.approx(before["output"], rel=0.01)
    assert 1.02 < max(after[name] / before[name] for name in before) < 1.25
    spared = saved_bytes(plain, x.requires_grad_()) - saved_bytes(saving, x)
    assert spared >= 0.95 * 2 * 122 * 384 * 3


@pytest.mark.parametrize("hidden", [256, 200])
@pytest.mark.interpreted(but="cpu-256")
def test_one_graph_serves_every_length(device, hidden):
    model = _mlp(hidden=hidden).to(device)
    compiled = fp8(model, dynamic=True, fp8_activations=True)
    for number, tokens in enumerate((37, 130, 256)):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            found = errors(model, compiled, torch.randn(3, tokens, 64, device=device))
        assert 0.01 < max(found.values()) < 0.09


@pytest.mark.parametrize("hidden", [256, 200])
@pytest.mark.interpreted
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_data_dependent_number_of_tokens(device, hidden):
    model = _mlp(lambda m, x: _swiglu(m, x[x[:, 0] > 0]), hidden).to(device)
    x = torch.randn(96, 64, device=device)
    plain, saving = (fp8(model, fp8_activations=on) for on in (False, True))
    assert max(errors(model, saving, x).values()) < 0.09
    assert saved_bytes(saving, x.requires_grad_()) < 0.6 * saved_bytes(plain, x)


@pytest.mark.interpreted
def test_a_token_stays_independent_in_backward(device):
    compiled = fp8(_mlp().to(device), fp8_activations=True)
    x = torch.randn(48, 64, device=device)
    clean, grad = step(compiled, x)
    x[0] *= 1e4
    assert torch.equal(step(compiled, x, grad)[0]["input"][1:], clean["input"][1:])


def test_a_llama_block_saves_half_of_what_bf16_does():
    """bf16 saves 1089 MiB. The block's input counts, and its weights do not."""
    forward = trace(*BLOCKS["llama-8b"], target="h100", fp8_activations=True).graphs[0]
    assert 64 + sum(map(graphs.stored_bytes, _handed_to_backward(forward))) / 2**20 < 0.5 * 1089
