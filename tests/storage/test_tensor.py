"""A frozen weight reads as the weight that it stands for, and loses no write."""

import copy
import io

import pytest
import torch
from accelerate.utils import set_module_tensor_to_device
from safetensors.torch import load_file, save_file
from torch import nn

from fp8inductor.core.recipes import RECIPES
from fp8inductor.storage import freezing
from fp8inductor.storage.layout import Layout
from fp8inductor.storage.tensor import FrozenWeight
from tests.helpers import error, our_warnings


def frozen_linear(device="cpu", recipe="rowwise"):
    linear = nn.Linear(40, 24, device=device, dtype=torch.bfloat16).requires_grad_(False)
    layout = Layout((24, 40), RECIPES[recipe].weight_format)
    freezing.store((linear, "weight"), freezing.cast(linear.weight, layout))
    return linear


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(48, 32), (130, 200), (3, 130, 40)])
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])
def test_casting_rounds_once(device, recipe, shape, transposed):
    weight = torch.randn(shape, device=device, dtype=torch.bfloat16)
    layout = Layout(shape, RECIPES[recipe].weight_format, transposed)
    once = freezing.cast(weight, layout)
    assert (once.shape, once.dtype) == (weight.shape, weight.dtype)
    assert 0.02 < error(once.clone(), weight) < 0.035
    assert torch.equal(freezing.cast(once, layout), once)


def _step_optimizer(weight, **kind):
    weight.requires_grad_().grad = torch.ones(weight.shape, dtype=weight.dtype)
    torch.optim.AdamW([weight], lr=1e-3, **kind).step()


def _add_through_data(weight):
    weight.data += 1e-3


def _write_in_inference_mode(weight):
    with torch.inference_mode():
        weight.reshape(-1)[5:].add_(1e-3)


WRITES = {
    "in place": lambda w: w.add_(1e-3),
    "data": _add_through_data,
    "new data": lambda w: setattr(w, "data", w.data.float() + 1e-3),
    "detached": lambda w: w.detach().mul_(1.01),
    "view": lambda w: w.t()[3:9].chunk(2, 1)[1].add_(1e-3),
    "item": lambda w: w.__setitem__((2, 3), 0.123),
    "out": lambda w: torch.add(w, 1e-3, out=w),
    "init": lambda w: nn.init.normal_(w, generator=torch.Generator().manual_seed(0)),
    "foreach": lambda w: _step_optimizer(w, foreach=True),
    "fused": lambda w: _step_optimizer(w, fused=True),
    "inference mode": _write_in_inference_mode,
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_gives_what_it_gives_a_plain_weight(name):
    linear = frozen_linear()
    weight, before = linear.weight, linear.weight.clone()
    plain = nn.Parameter(before.clone(), requires_grad=False)
    for x in (weight, plain):
        WRITES[name](x)
    assert linear.weight is weight and isinstance(weight, nn.Parameter)
    assert torch.equal(weight, plain) and not torch.equal(plain.bfloat16(), before)
    assert torch.equal(linear.state_dict()["weight"], plain)


def test_data_may_be_swapped_out_and_back():
    weight, other = frozen_linear().weight, torch.ones(24, 40, dtype=torch.bfloat16)
    old, values = weight.data, weight.clone()
    weight.data = other
    other.mul_(2)  # as DeepSpeed updates its flat buffer
    assert torch.equal(weight, other)
    weight.data = old
    assert freezing.is_in_fp8(weight) and torch.equal(weight, values)


def test_accelerate_can_move_it():
    linear = frozen_linear()
    values = linear.weight.clone()
    for device, value in (("meta", None), ("cpu", values)):
        set_module_tensor_to_device(linear, "weight", device, value)
    assert torch.equal(linear.weight, values)


def test_loading_stays_in_fp8_only_if_nothing_is_rounded():
    linear, other, plain = frozen_linear(), frozen_linear(), nn.Linear(40, 24).bfloat16()
    with our_warnings() as messages:
        linear.load_state_dict(other.state_dict())
        assert freezing.is_in_fp8(linear.weight) and torch.equal(linear.weight, other.weight)
        linear.state_dict()["weight"].copy_(plain.weight.detach())
    assert not freezing.is_in_fp8(linear.weight) and torch.equal(linear.weight, plain.weight)
    assert ["has been written to" in x for x in messages] == [True]


@pytest.mark.parametrize(
    "write",
    [lambda w: w.t_(), lambda w: w.copy_(torch.ones(24, 40, dtype=torch.float8_e4m3fn))],
)
def test_what_cannot_be_written_raises(write):
    with pytest.raises(RuntimeError, match="a weight that is stored in FP8"):
        write(frozen_linear().weight)


def test_moving_and_copying_keep_fp8_and_share_no_write(device):
    linear = frozen_linear()
    values, weight = linear.weight.clone(), linear.weight
    twin = copy.deepcopy(linear.to(device).float())
    linear.weight.half().add_(1e-3)
    assert linear.weight is weight
    assert freezing.is_in_fp8(twin.weight) and twin.weight.dtype == torch.float32
    twin.weight.add_(1e-3)
    assert freezing.is_in_fp8(weight) and torch.equal(weight.bfloat16().cpu(), values)


def test_saved_files_hold_plain_tensors(device, tmp_path):
    linear, file = frozen_linear(device), io.BytesIO()
    state, values = linear.state_dict(), linear.weight.clone().cpu()
    assert state["weight"]._on_host is None
    save_file(state, tmp_path / "weights")
    assert torch.equal(load_file(tmp_path / "weights")["weight"], values)
    torch.save([state["weight"], linear.weight], file)
    file.seek(0)
    for loaded in torch.load(file, weights_only=True):
        assert not isinstance(loaded, FrozenWeight) and torch.equal(loaded.cpu(), values)


def test_eager_backward_saves_no_dequantized_copy():
    linear, saved = frozen_linear(), []
    x = torch.randn(8, 40, dtype=torch.bfloat16, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = linear(x)
    y.backward(torch.ones_like(y))
    assert saved and all(x.weight is not None for x in saved)
    assert torch.equal(x.grad, torch.ones_like(y) @ linear.weight.clone())
