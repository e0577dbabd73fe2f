"""FSDP2's FP8 all-gather: its scales, its messages, and what a gathered weight may be used for."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import fx, nn
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCachePickler
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

import fp8inductor
from fp8inductor.core import diagnostics
from fp8inductor.core.formats import E4M3
from fp8inductor.distributed.gathered import GatheredWeight
from tests.distributed import ranks
from tests.helpers import Lambda, error, fp8, our_warnings


def sharded(model, *parts, recipe="tensorwise", **settings):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in parts or [model]:
        fully_shard(module, mesh=mesh, **{"reshard_after_forward": True} | settings)
    fp8inductor.enable_fp8_all_gather(model, {"policy": "always", "recipe": recipe})
    return model


def linear():
    return nn.Linear(64, 64, bias=False)


def _towers(device):
    model, x = nn.ModuleDict({name: linear() for name in "abc"}), torch.randn(8, 64)
    sharded(model, *model.values())

    def load():
        model.load_state_dict({name: 3 * value for name, value in model.state_dict().items()})

    def on_one_rank():
        if dist.get_rank():
            model.b.weight.to_local().mul_(3)

    edits = [
        load,
        lambda: model.b.weight.mul_(3),
        lambda: model.b.weight.data.mul_(1e-7),
        on_one_rank,
    ]
    errors = []
    for edit in edits:
        for before in ("a", "ca", "ba"):
            with torch.no_grad():
                for name in before:
                    model[name](x)
                edit()
                errors.append(error(model.b(x), x @ model.b.weight.full_tensor().t()))
    return errors


def _edit_within_a_pass(device):
    def forward(self, x):
        self.a(x)
        self.b.weight.data.mul_(3)
        return self.b(x)

    model, x = Lambda(forward, a=linear(), b=linear()), torch.randn(8, 64)
    sharded(model, model.a, model.b, model)
    return [error(model(x), x @ model.b.weight.full_tensor().t())]


def _edit_before_backward(device):
    model = sharded(Lambda(lambda s, x: s.a(x), a=linear()))
    x = torch.randn(8, 64, requires_grad=True)
    y = fp8(model, recipe="tensorwise")(x)
    model.a.weight.data.mul_(3)
    y.backward(torch.ones_like(y))
    return [error(x.grad, torch.ones_like(y) @ model.a.weight.full_tensor())]


@pytest.mark.interpreted
@pytest.mark.parametrize("case", [_towers, _edit_within_a_pass, _edit_before_backward])
def test_tensorwise_never_uses_an_old_amax(case):
    for errors in ranks.run(case, 2):
        assert 0.01 < min(errors) <= max(errors) < 0.05


READS = {
    "copy_": lambda w, out: out.copy_(w),
    "lerp_": lambda w, out: out.lerp_(w, 0.1),
    "foreach": lambda w, out: torch._foreach_lerp_([out], [w], 0.1),
    "out=": lambda w, out: torch.mul(w, 1, out=out),
    "clone": lambda w, out: w.detach().clone(),
    "float": lambda w, out: w.float(),
    "to": lambda w, out: w.to("cpu", copy=True),
    "arithmetic": lambda w, out: 0.9 * out + 0.1 * w.data,
    "view": lambda w, out: out[0].copy_(w.t()[0]),
    "deepcopy": lambda w, out: copy.deepcopy(w),
    "save": lambda w, out: torch.save(w, io.BytesIO()),
    "write to a view": lambda w, out: w[0].zero_(),
    "write with out=": lambda w, out: torch.mm(out, out, out=w),
    "write with foreach": lambda w, out: torch._foreach_zero_([w]),
    "compiled": lambda w, out: torch.compile(lambda: out.lerp_(w, 0.1), backend="eager")(),
}


def _reads(device):
    model, refused = linear(), set()
    true = model.weight.detach().clone()
    sharded(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16)).unshard()
    for name, read in READS.items():
        try:
            with torch.no_grad():
                read(model.weight, torch.zeros_like(model.weight))
        except RuntimeError as problem:
            if "the FP8 copy of a weight" in str(problem):
                refused.add(name)
    return refused, torch.equal(model.state_dict()["weight"].full_tensor(), true)


def test_a_gathered_weight_does_not_pass_for_the_true_one():
    assert ranks.run(_reads, 2) == [(set(READS), True)] * 2


def _matmuls(device):
    model = Lambda(lambda s, x: F.linear(x, s.a.weight.double().mul(1).float()), a=linear())
    x, true = torch.randn(2, 8, 64, requires_grad=True), model.a.weight.detach().clone()
    sharded(model, recipe="rowwise", reshard_after_forward=False)
    results = []
    skipped = nn.Sequential(model.a)  # dynamo is on, but leaves torch's own module alone
    skipped.compile(backend=lambda *_: pytest.fail("dynamo traced the weight's dispatch"))
    for matmul in (
        lambda: model(x),
        lambda: F.linear(x, model.a.weight),
        lambda: x.transpose(0, 1).matmul(model.a.weight.T).transpose(0, 1),
        lambda: torch.einsum("btk,nk->btn", x, model.a.weight),
        lambda: torch.cat([x @ part.t() for part in model.a.weight.chunk(2)], -1),
        torch.autocast("cpu")(lambda: model.a(x)),
        torch.inference_mode()(lambda: model.a(x)),
        lambda: skipped(x),
    ):
        diagnostics.forget_warnings()
        model.unshard()
        with our_warnings() as said:
            y = matmul()
        if y.requires_grad:
            y.sum().backward()
        results.append((error(y, x @ true.t()), said))
    return results


def test_an_uncompiled_matmul_works_and_warns():
    for difference, (message,) in ranks.run(_matmuls, 2)[0]:
        assert 0.01 < difference < 0.05
        assert "used outside compiled code" in message


def _cache_key():
    with FakeTensorMode():
        weight = GatheredWeight(torch.empty(64, 64, dtype=E4M3), torch.empty(()), torch.bfloat16)
    return AOTAutogradCachePickler(fx.symbolic_trace(nn.Identity())).get_hash(weight)


def test_a_traced_weight_still_has_a_cache_key():
    assert _cache_key() == _cache_key()


def _message_sizes(device):
    with ranks.recorded_weight_gathers() as gathers:
        for recipe in ("tensorwise", "rowwise"):
            for dtype in (None, torch.bfloat16):
                model = nn.Sequential(nn.Linear(72, 200), nn.Linear(200, 42), nn.LayerNorm(42))
                sharded(model, recipe=recipe, mp_policy=MixedPrecisionPolicy(dtype)).unshard()
    return gathers


def test_every_message_is_a_multiple_of_16_bytes():
    (gathers,) = ranks.run(_message_sizes, 8, fake_ranks=[7])
    assert [size // 8 % 16 for size in gathers] == [0] * 4


def _uploads(device):
    uploads, to = [], torch.Tensor.to

    def recording(self, *args, **kwargs):
        if args == (torch.device(device),):
            uploads.append(kwargs)
        return to(self, *args, **kwargs)

    for recipe in ("tensorwise", "rowwise"):
        model = nn.Sequential(linear(), linear())
        sharded(model, recipe=recipe, offload_policy=CPUOffloadPolicy(pin_memory=False))
        with mock.patch.object(torch.Tensor, "to", recording):
            model.unshard()
    return uploads


def test_an_offloaded_shard_is_uploaded_once_without_blocking():
    assert ranks.run(_uploads, 2, fake_ranks=[0]) == [[{"non_blocking": True}] * 4]
