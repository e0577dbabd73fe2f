"""`cuda_graphs` gives the numbers of the same compiled graphs without it, bit for bit."""

import contextlib
import gc
from unittest import mock

import peft
import pytest
import torch
from torch import nn

import fp8inductor
from fp8inductor.compat import inductor
from fp8inductor.cuda_graphs import placement, recording, replayer, scratch
from fp8inductor.cuda_graphs.pace import Pace
from fp8inductor.cuda_graphs.recording import Recording
from fp8inductor.cuda_graphs.replayer import Replayer
from fp8inductor.planning import cost
from fp8inductor.runtime.prepared import owners
from tests.helpers import fp8, our_warnings
from tests.masks.batches import on, padded
from tests.models import checkpointed, llama


@contextlib.contextmanager
def spying(kind, name):
    """Unlike a mock, it keeps no argument alive."""
    spy, original = mock.Mock(), getattr(kind, name)
    with mock.patch.object(kind, name, lambda *args: (spy(), original(*args))[1]):
        yield spy


@pytest.fixture
def replays():
    with spying(Recording, "replay") as spy:
        yield spy


def lora(model, **settings):
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False, **settings)
    model.enable_input_require_grads()
    return peft.get_peft_model(model, config)


def train(model, start, batches, generators):
    """Return all that a job keeps, from steps with accumulation, evaluation and two passes."""
    model.load_state_dict(start)
    for seeded in (torch, *generators):
        seeded.manual_seed(0)
    optimizer, kept = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(6):
        for batch in batches:
            first, second = model.train()(**batch), model(**batch)
            first.loss.backward(retain_graph=True)
            (second.loss - 0.5 * first.loss).backward()
            kept += first.logits.detach().cpu(), second.logits.detach().cpu()
        kept += [x.grad.cpu() for x in model.parameters() if x.requires_grad]
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return [*kept, *(model(**batches[0]).logits for _ in range(4))]


CASES = {
    "plain": (lambda: llama(hidden_size=256), {}),
    "monitored": (lambda: lora(llama()), {"monitor_every": 3}),
    "checkpointed lora with dropout": (lambda: lora(checkpointed(llama()), lora_dropout=0.1), {}),
    "cached weights": (lambda: lora(llama()), {"cache_weights": True}),
    "padded": (lambda: lora(llama()), {"exclude": ["*.self_attn.*"]}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_replays_change_no_number(case, replays, monkeypatch):
    monkeypatch.setattr(cost, "should_fuse_accumulation", lambda *_: True)
    monkeypatch.setattr(placement, "_MIN_BYTES", 0)
    monkeypatch.setattr(recording, "_LARGE_BYTES", 2048)
    gc.collect()  # what earlier tests left in the allocator can keep addresses from returning
    torch.cuda.empty_cache()
    build, options = CASES[case]
    model = build().to("cuda", torch.bfloat16)
    model.get_input_embeddings().requires_grad_(False)  # a GPU adds its gradient in any order
    start = {name: x.clone() for name, x in model.state_dict().items()}
    lengths = [(20, 11, 3), (9, 31)] if case == "padded" else [(16, 16)] * 2
    batches = [on("cuda", padded(x)) for x in lengths]
    fp8inductor.prepare(model, options, policy="always", mode="reduce-overhead")
    generators = []

    def plain(replayer, args):
        generators.extend(x for x in args if isinstance(x, torch.Generator))
        return replayer._function(args)

    with mock.patch.object(Replayer, "__call__", plain):
        train(model, start, batches, ())  # checkpoints make generators of their own
        expected = train(model, start, batches, generators)
    with (
        mock.patch.object(Replayer, "_say", autospec=True) as say,
        spying(Recording, "fixed_to") as fixed,
    ):
        actual = train(model, start, batches, generators)
    said = {call.args[1] for call in say.call_args_list}
    assert said == {"is replayed"}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert replays.call_count > 40 and (fixed.call_count or case == "monitored")  # it shifts them


@torch.library.custom_op("fp8_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    counted.calls += 1
    return x + counted.calls


counted.calls = 0
counted.register_fake(torch.empty_like)
counted.register_autograd(lambda _, grad: grad)


class Block(nn.Module):
    def __init__(self, k=64, n=64):
        super().__init__()
        self.linear = nn.Linear(k, n, bias=False)

    def forward(self, x):
        return self.linear(x).tanh()


class Counting(Block):
    def forward(self, x):
        return counted(super().forward(x))


def stack(kind, device="cuda", **options):
    model = nn.Sequential(*(kind() for _ in range(4)))
    return fp8inductor.prepare(model.to(device, torch.bfloat16), exclude=["*"], **options)


@pytest.mark.gpu
def test_an_unknown_op_runs_in_every_call_and_the_log_says_so():
    model, counted.calls = stack(Counting, cuda_graphs="always"), 0
    with mock.patch.object(Replayer, "_say", autospec=True) as say, torch.no_grad():
        for _ in range(4):
            model(torch.ones(16, 64, device="cuda", dtype=torch.bfloat16))
    assert counted.calls == 16
    assert "fp8_tests::counted, which is not known" in say.call_args.args[1]


@pytest.mark.gpu
@pytest.mark.parametrize("is_busy", [False, True])
def test_auto_replays_only_if_the_gpu_runs_dry(is_busy, replays):
    model, x = stack(Block), torch.ones(16, 64, device="cuda").bfloat16()
    for _ in range(24):
        hidden = x
        for block in model:
            if not is_busy:
                torch.cuda.synchronize()  # or another test's process could keep the GPU busy
            else:
                torch.cuda._sleep(10**7)
            hidden = block(hidden)
        hidden.sum().backward()
    assert bool(replays.call_count) != is_busy


@pytest.mark.gpu
@pytest.mark.parametrize("ending", ["unprepare", "del"])
def test_what_is_kept_is_not_overwritten_and_the_pool_ends_with_the_model(ending, replays):
    model = stack(Block, cuda_graphs="always")
    inputs = torch.randn(8, 16, 64, device="cuda").bfloat16()
    kept = [(y := model(x.clone()).detach(), y.clone()) for x in inputs]
    assert all(torch.equal(*pair) for pair in kept) and replays.call_count and scratch.pool_bytes()
    if ending == "unprepare":
        fp8inductor.unprepare(model)
    else:
        del model
    gc.collect()
    assert not scratch.pool_bytes()


def test_running_out_of_memory_frees_the_graphs():
    model = fp8inductor.prepare(llama())
    with (
        mock.patch.object(model.model, "forward", side_effect=torch.OutOfMemoryError),
        mock.patch.object(replayer, "forget") as forget,
        pytest.raises(torch.OutOfMemoryError),
    ):
        model(**padded((4, 4)))
    assert forget.called


@pytest.mark.filterwarnings("ignore:.*converted nothing")
def test_the_planner_counts_on_replays_unless_an_op_prevents_them(no_inductor):
    def converted(kind, **options):
        torch.compiler.reset()
        model = fp8inductor.prepare(kind(2048, 8192), options, target="h100")
        with fp8inductor.capture() as reports, torch.no_grad():
            model(torch.zeros(2048, 2048))
        return reports[0].sites[0].converted

    assert converted(Block) and not converted(Block, cuda_graphs="never")
    assert not converted(Counting)


@pytest.mark.parametrize(
    ("idle", "of", "is_waiting"), [(6, 8, True), (2, 3, False), (4, 16, False)]
)
def test_the_pace_is_judged_after_the_warm_up(monkeypatch, idle, of, is_waiting):
    was_idle = [True] * 64 + [at % of < idle for at in range(200)] + [False] * 200
    stream = mock.Mock(record_event=lambda: mock.Mock(query=answers.__next__))
    answers = iter(was_idle[1:])
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    pace = Pace(is_waiting=False)
    for _ in was_idle:
        pace.observe()
    assert pace.is_waiting == is_waiting


def test_reduce_overhead_means_our_graphs_under_prepare():
    (owner,) = owners(stack(Block, "cpu", mode="reduce-overhead"))
    assert owner.compiler.pace.is_waiting and owner.compiler.patches["triton.cudagraphs"] is False


def test_an_explicit_never_wins_over_the_mode():
    (owner,) = owners(stack(Block, "cpu", mode="max-autotune", cuda_graphs="never"))
    assert owner.compiler.pace is None and owner.compiler.patches["triton.cudagraphs"] is False


def test_the_backend_alone_says_that_it_does_not_replay(no_inductor):
    with our_warnings() as said:
        fp8(nn.Linear(32, 32), cuda_graphs="always")(torch.ones(4, 32))
    assert any("cuda_graphs does not apply to the backend alone" in x for x in said)


def test_a_compile_hands_over_both_graphs_from_the_cache_too():
    def backend(module, inputs):
        with inductor.collecting_graphs() as graphs:
            compiled = inductor.run(module, inputs, {})
        for graph in graphs:
            graph.wrap(lambda args, x=graph: calls.append(x) or x.function(args))
        return compiled

    model = nn.Linear(8, 8, bias=False)
    for _ in range(2):
        calls = []
        torch.compiler.reset()
        torch.compile(lambda x: model(x), backend=backend)(torch.ones(4, 8)).sum().backward()
        assert [(x.is_backward, len(x.parameters)) for x in calls] == [(False, 1), (True, 0)]
    assert torch.equal(model.weight.grad, torch.full((8, 8), 8.0))
