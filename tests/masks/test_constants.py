"""What depends on shapes alone is read from the device once, and all else in every call."""

import contextlib

import pytest
import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode

from fp8inductor.compat import dispatch
from fp8inductor.runtime.masks import spans
from fp8inductor.runtime.masks.constants import Constants, Memo
from tests.masks.batches import compare, is_fast, on, packed, padded, step, twins, unmasked
from tests.masks.families import build
from tests.models import llama


@pytest.fixture
def waits(monkeypatch):
    """Lists each value that is read from a tensor, and each reading of masks."""
    found, read_all = [], spans.read_all

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten._local_scalar_dense.default and args[0].dtype == torch.bool:
                found.append("truth")
            return op(*args, **kwargs or {})

    monkeypatch.setattr(dispatch, "has_dispatch_modes", lambda: False)
    monkeypatch.setattr(spans, "read_all", lambda *x: found.append("masks") or read_all(*x))

    def during(function):
        found.clear()
        with Watch():
            function()
        return [*found]

    return during


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_oss"])
def test_a_call_without_a_mask_waits_only_at_a_new_shape(uncompiled, waits, family):
    plain, model = twins(build(family))

    def call(*shape):
        return waits(lambda: model(**unmasked(*shape), use_cache=False))

    call(1, 9)  # the probes run once
    first = call(2, 20)
    assert first and ("masks" in first) == (family != "llama")
    assert [call(2, 20), call(2, 21), call(3, 20), call(2, 20)] == [[], first, first, []]
    said = compare(plain, model, unmasked(2, 20) | {"use_cache": False})
    assert is_fast(said) == (family != "llama")
    assert not _get_current_function_mode_stack()


def test_data_is_read_in_every_call(uncompiled):
    models = twins(build("gemma3_text"))
    for batch in (packed([20]), packed([5, 15]), packed([12, 8]), padded((20,)), padded((20, 4))):
        compare(*models, batch)


@contextlib.contextmanager
def naming(truths):
    constants = Constants(truths, Memo(2))
    constants.start()
    try:
        yield constants
    finally:
        constants.stop()


EDITS = {
    "in place": lambda x, value: x.fill_(value),
    "a view": lambda x, value: x[1:].fill_(value),
    "data": lambda x, value: x.data.fill_(value),
    "numpy": lambda x, value: x[1:].numpy().fill(value),
    "out": lambda x, value: torch.full((4,), value, out=x),
    "an operand": lambda x, value: x + torch.tensor([0, 0, 0, value - 3]),
    "a number": lambda x, value: x + (value - 3),
    "a slice": lambda x, value: x[: value + 1],
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_tensor_that_was_changed_is_read_again(edit):
    truths = Memo(8)
    for value in (3, 1, 3):
        with naming(truths):
            x = torch.arange(4)
            result = edit(x, value)
            x = result if torch.is_tensor(result) and len(result) != 3 else x
            assert bool(x[-1] == 3) == (value == 3)


def test_a_mask_that_is_edited_later_is_read_again():
    with naming(Memo(1)) as constants:
        mask = torch.arange(4) < 2
    assert [constants.recall([mask], lambda x=x: x) for x in (1, 2)] == [1, 1]
    mask.fill_(True)
    assert constants.recall([mask], lambda: 3) == 3


def test_a_long_computation_is_named_and_a_large_number_still_overflows():
    with naming(Memo(1)) as constants:
        x = torch.arange(8)
        for _ in range(100):
            x = torch.where(x > 3, x - 1, x)
        assert torch.tensor(1e40, device="cpu", dtype=torch.float32).isinf()
    assert [constants.recall([x], lambda at=at: at) for at in (1, 2)] == [1, 1]


def test_other_modes_stay_in_place():
    with naming(Memo(1)) as constants, TorchFunctionMode() as inner:
        constants.stop()
        assert _get_current_function_mode_stack() == [inner]
    constants = Constants(Memo(1), Memo(1))
    with TorchFunctionMode() as outer:
        constants.start()
        assert _get_current_function_mode_stack() == [outer]


def test_a_function_may_be_compiled_ahead_of_the_blocks():
    function = torch.compile(lambda x: (x + 1).sin(), backend="eager", fullgraph=True)
    with naming(Memo(1)):
        result = function(torch.arange(4))
    assert torch.equal(result, torch.arange(1, 5).sin())


def test_an_error_ahead_of_the_blocks_leaves_no_mode(uncompiled):
    _, model = twins(llama())
    model.model.rotary_emb.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(**unmasked(2, 8))
    assert not _get_current_function_mode_stack()


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_the_host_never_waits_ahead_of_the_loss(family):
    plain = build(family, output_router_logits=False).to("cuda", torch.bfloat16)
    _, model = twins(plain, policy="always", cuda_graphs="never")
    batch = on("cuda", {"input_ids": unmasked(2, 32)["input_ids"], "use_cache": False})
    expected = step(model, batch)[0].logits
    try:
        torch.cuda.set_sync_debug_mode("error")
        actual = model(**batch).logits
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(actual, expected)
