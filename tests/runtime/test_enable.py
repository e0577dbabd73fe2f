import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import fp8inductor
from tests.helpers import Lambda, assert_close, error, fp8
from tests.models import checkpointed, in_fp8, linears, llama, tokens


def layer():
    return Lambda(lambda self, x: self.a(x), a=nn.Linear(64, 64))


@pytest.mark.interpreted
def test_it_gives_the_backends_numbers(device):
    model, x = layer().to(device), torch.randn(48, 64, device=device)
    with fp8inductor.enable({"recipe": "tensorwise", "policy": "always"}):
        compiled = torch.compile(model)
        assert_close(model, x, compiled=compiled, recipe="tensorwise")
    assert torch.equal(compiled(x), fp8(model, recipe="tensorwise")(x))


@pytest.mark.interpreted
def test_it_ends_with_its_block():
    model, x = layer(), torch.randn(48, 64)

    def is_fp8(compiled):
        return error(compiled(x), model(x)) > 0.01

    earlier = torch.compile(model)
    assert not is_fp8(earlier)
    with pytest.raises(KeyError), fp8inductor.enable():
        assert is_fp8(earlier)
        unused = torch.compile(model, backend="inductor")
        raise KeyError
    assert not is_fp8(earlier) and not is_fp8(torch.compile(model))
    assert is_fp8(unused)


def test_blocks_nest_and_other_backends_are_untouched(no_inductor):
    model, x = layer(), torch.randn(8, 64)
    with fp8inductor.enable():
        with fp8inductor.enable({"exclude": ["a"]}):
            assert in_fp8(torch.compile(model), x) == set()
        assert in_fp8(torch.compile(model, backend="eager"), x) == set()
        assert in_fp8(torch.compile(model), x) == {"a"}


def _torchs_state():
    wrapper = torch._TorchCompileInductorWrapper
    skips = torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint
    return wrapper.__init__, wrapper.__call__, skips


@pytest.mark.parametrize("order", itertools.permutations("abc"), ids="".join)
def test_closing_in_any_order(no_inductor, order):
    model = Lambda(lambda s, x: s.c(s.b(s.a(x))), **{name: nn.Linear(64, 64) for name in "abc"})
    before, x = _torchs_state(), torch.randn(8, 64)
    with contextlib.ExitStack() as stack:
        scopes = {n: stack.enter_context(fp8inductor.enable({"exclude": [n]})) for n in "abc"}
        for name in order:
            torch.compiler.reset()
            assert in_fp8(torch.compile(model), x) == set("abc") - {max(scopes)}
            scopes.pop(name).close()
    assert _torchs_state() == before


def test_a_prepared_model_does_not_prolong_it(no_inductor):
    before = _torchs_state()
    with fp8inductor.enable():
        fp8inductor.prepare(layer())(torch.randn(8, 64))
    assert _torchs_state() == before


def test_other_threads_get_all_of_it(no_inductor):
    model, before = checkpointed(llama()), _torchs_state()
    with ThreadPoolExecutor(1) as thread:
        scope = fp8inductor.enable()
        names = thread.submit(lambda: in_fp8(torch.compile(model), tokens())).result()
        thread.submit(scope.close).result()
        assert thread.submit(_torchs_state).result() == _torchs_state() == before
    assert names == linears(model, "layers")


def test_inductors_options_reach_it(monkeypatch):
    seen = {}

    def record(module, inputs, patches):
        seen.update(patches)
        return module.forward

    monkeypatch.setattr("fp8inductor.compat.inductor.run", record)
    with fp8inductor.enable({"max_autotune": True, "shape_padding": True}):
        torch.compile(layer(), options={"shape_padding": False})(torch.randn(8, 64))
    assert (seen["max_autotune"], seen["shape_padding"]) == (True, False)


@pytest.mark.interpreted
def test_a_bad_option_changes_nothing():
    with pytest.raises(ValueError, match="recipe"):
        fp8inductor.enable({"recipie": "rowwise"})
    assert in_fp8(torch.compile(layer()), torch.randn(8, 64)) == set()


def test_flex_attention(device):
    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        return self.out(flex_attention(q, k, v).transpose(1, 2).flatten(2))

    model = Lambda(forward, qkv=nn.Linear(64, 192), out=nn.Linear(64, 64, bias=False)).to(device)
    x = torch.randn(2, 128, 64, device=device)
    with torch.set_grad_enabled(device == "cuda"):  # it has no backward on a CPU
        expected = model(x)
        with fp8inductor.enable({"policy": "always"}):
            assert 0.01 < error(torch.compile(model, fullgraph=True)(x), expected) < 0.07
