"""Recordings of hand-written graphs: on a GPU, and on a CPU that imitates a capture."""

import contextlib
import ctypes
import functools
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fp8inductor import ops
from fp8inductor.compat import autograd, cuda
from fp8inductor.compat.dispatch import TorchDispatchMode
from fp8inductor.compat.inductor import CompiledGraph
from fp8inductor.core.formats import E4M3
from fp8inductor.cuda_graphs import placement, scratch
from fp8inductor.cuda_graphs import replayer as replayers
from fp8inductor.cuda_graphs.pace import Pace
from fp8inductor.cuda_graphs.placement import Placements
from fp8inductor.cuda_graphs.recording import Recording
from fp8inductor.cuda_graphs.replayer import Replayer
from fp8inductor.cuda_graphs.safety import UnsafeError, check
from fp8inductor.reporting.notes import Notes

aten = torch.ops.aten


class Imitation(TorchDispatchMode):
    """A `Scratch` whose capture lists the ops that write to an argument, and runs none of them."""

    def __init__(self):
        super().__init__()
        self.device, self.lock, self.steps = torch.device("cpu"), threading.Lock(), []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = functools.partial(op, *args, **kwargs or {})
        if (
            op is ops.weight_gradient
            and (grad := autograd.accumulation_target(*args[0])) is not None
        ):
            self.steps.append(functools.partial(ops.scaled_addmm_, grad, *args[2:], False))
            return autograd.Zeros(grad)
        if not op._schema.is_mutable:
            return call()
        self.steps.append(call)
        return (kwargs or {}).get("out", args[0])

    @contextlib.contextmanager
    def capturing(self, _):
        on_device = lambda op, *_: op.__name__.partition(".")[0]  # noqa: E731
        with self, mock.patch("fp8inductor.cuda_graphs.safety.check", on_device):
            self.steps = steps = []
            yield SimpleNamespace(replay=lambda: [step() for step in steps])

    def upload(self, rows):
        self.table = rows.tolist()

    def copy(self, rows):
        def run():
            for source, destination, words in map(self.table.__getitem__, rows):
                ctypes.memmove(destination, source, 16 * words)

        self.steps.append(run)


def record(device, function, args, in_place=()):
    function(list(args))  # a capture cannot set cuBLAS up
    shared = Imitation() if device == "cpu" else scratch.of(torch.device("cuda", 0))
    return Recording(shared, lambda _: function, args, in_place)


def product(args):
    x, weight, size = args
    both = torch.mm(x, weight.t(), out=x.new_empty(len(x), len(weight)))
    halves = both[:, :8], both[:, 8:].view(torch.uint8)
    return [both, both, *halves, x, x[1:].t(), weight.t(), size, None, x.new_empty(0)]


@pytest.mark.parametrize("rows", [3, 70001])
def test_each_replay_returns_new_tensors_that_alias_as_the_functions_do(device, rows):
    def arguments():  # rows have gaps, and the last ends inside a word
        return [torch.randn(rows, 12, device=device)[:, :9], weight, 7]

    weight = torch.randn(16, 9, device=device)
    recording, runs = record(device, product, arguments(), in_place={1}), []
    for _ in range(3):
        weight.normal_()
        args = arguments()
        runs.append((args[0], recording.replay(recording.values(args, ())), product(args)))
    for x, actual, expected in runs:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        assert actual[0] is actual[1] and actual[4] is x
        assert actual[2].data_ptr() == actual[0].data_ptr() == actual[3].data_ptr() - 32
        assert (actual[5].data_ptr(), actual[6].data_ptr()) == (x[1].data_ptr(), weight.data_ptr())


def test_a_gemm_adds_to_the_grad_of_each_replay_and_not_to_its_neighbours(device):
    def gradient(args):
        return [ops.weight_gradient([0, 1], torch.bfloat16, *args)]

    def operands():
        factors = (torch.randint(-2, 3, (16, 32), device=device).to(E4M3) for _ in range(2))
        return [*factors, *(torch.ones((), device=device) for _ in range(2))]

    bucket = torch.ones(3, 16, 16, dtype=torch.bfloat16, device=device)
    first = bucket[0].clone()

    def target(*_):
        stand_in = autograd._stand_in.get()
        return first if stand_in is None else stand_in

    with mock.patch.object(autograd, "accumulation_target", target):
        recording = record(device, gradient, operands())
    args = operands()
    expected = 1 + args[0].float() @ args[1].float().t()
    (result,) = recording.replay(recording.values(args, [bucket[1]]))
    assert isinstance(result, autograd.Zeros) and recording.places == [(0, 1)]
    assert torch.equal(bucket[1].float(), expected) and (bucket[::2] == 1).all()


def test_a_call_is_replayed_once_its_sizes_and_weights_repeat(monkeypatch):
    monkeypatch.setattr(Replayer, "_is_usual_call", lambda _: True)
    monkeypatch.setattr(scratch, "of", lambda _: Imitation())
    monkeypatch.setattr(torch.cuda, "mem_get_info", memory := mock.Mock(return_value=(10**9,) * 2))
    function = mock.Mock(side_effect=product)
    graph = CompiledGraph(function, lambda _: function, False, frozenset([1]), frozenset(), print)
    replayer = Replayer(graph, torch.device("cpu"), Pace(True), {}, Notes())
    first, second = torch.randn(2, 16, 12)

    def python_runs(weight, rows=4, size=7, start=0):
        function.reset_mock()
        for _ in range(4):
            args = [torch.randn(rows, 13)[:, start : start + 12], weight, size]
            torch.testing.assert_close(replayer(list(args)), product(args), rtol=0, atol=0)
        return function.call_count

    assert [python_runs(first), python_runs(first)] == [3, 0]
    assert [python_runs(second), python_runs(first, rows=5), python_runs(first, size=8)] == [3] * 3
    assert python_runs(first, start=1) == 4
    memory.return_value = (10**7, 10**9)
    assert [python_runs(first, rows=6), python_runs(first)] == [4, 0]
    replayers.forget()
    assert python_runs(first) == 4


def test_large_tensors_are_not_copied_where_their_addresses_return(device, monkeypatch):
    monkeypatch.setattr(placement, "_MIN_BYTES", 0)
    rows, weight = 1 << 15, torch.randn(16, 16, device=device)

    def allocating(empty):
        def function(args):
            x, bias = args
            between, result = (empty((rows, 16), (16, 1), x.dtype) for _ in range(2))
            torch.mm(torch.addmm(bias, x, weight, out=between), weight, out=result)
            return [result[1:], torch.mm(x, weight, out=x.new_empty(x.shape)), x.t()]

        return function

    def arguments():
        return [torch.randn(rows, 16, device=device), torch.randn(16, device=device)]

    plain = allocating(cuda.allocator(weight.device))
    plain(arguments())
    shared = Imitation() if device == "cpu" else scratch.of(weight.device)
    placements = Placements(anywhere := Recording(shared, allocating, arguments(), ()))
    steady, copies = anywhere.values(arguments(), ()), []
    for is_steady in (True, True, False, True):
        values = steady if is_steady else anywhere.values(arguments(), ())
        values[0].normal_()
        values[1] = torch.randn(16, device=device)
        chosen = placements.choose(values, Recording.fixed_to)
        torch.testing.assert_close(chosen.replay(values), plain(values[:2]), rtol=0, atol=0)
        copies.append(len(chosen.large))
    assert copies == [3, 1, 3, 1]  # the function makes one of its results elsewhere


def test_addresses_that_return_by_chance_cost_few_captures():
    placements, capture = Placements(SimpleNamespace(large={0: 1 << 30})), mock.Mock()
    for call in range(2000):
        placements.choose([SimpleNamespace(data_ptr=lambda x=call // 2: x)], capture)
    assert 4 < capture.call_count < 12 and placements.keeps_copying


def test_ops_that_a_replay_might_not_repeat_are_refused():
    on_gpu, attention = (
        torch.ones(2, 2, device="meta"),
        aten._scaled_dot_product_efficient_attention,
    )
    assert check(aten.mm.out, (on_gpu, on_gpu), {"out": on_gpu}) == "mm"
    assert check(attention.default, (on_gpu, 0.0), {"scale": 0.5})
    with pytest.raises(UnsafeError, match="on the host's memory"):
        check(aten._to_copy.default, (on_gpu,), {"device": torch.device("cpu")})
    for op, args, reason in [
        (aten.nonzero.default, (on_gpu,), "aten::nonzero, which is not known"),
        (aten._local_scalar_dense.default, (on_gpu,), "not known"),
        (aten.copy_.default, (on_gpu, torch.ones(2, 2)), "copy_ on the host's memory"),
        (attention.default, (on_gpu, 0.1), "seed of its dropout"),
    ]:
        with pytest.raises(UnsafeError, match=reason):
            check(op, args, {})


@pytest.mark.gpu
def test_a_failed_capture_leaves_the_gpu_usable():
    x = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="captur"):
        record("cuda", lambda _: [torch.cuda.synchronize()], [x])
    assert torch.rand(64, device="cuda").std() > 0.1
