"""`cache_weights`: the same numbers from fewer casts, and never from a stale copy."""

import copy
import gc
import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8inductor
from fp8inductor.cache import copies, memory, store
from fp8inductor.compat import inductor
from fp8inductor.passes import runner
from fp8inductor.passes.ir.nodes import Quantize
from tests.helpers import Lambda, fp8, our_warnings
from tests.interpreter import inductor_launches_triton

pytestmark = pytest.mark.interpreted

optimizers = importlib.import_module("torch.optim.optimizer")

WIDTH, BLOCKS = 64, 2
LAYOUT_BYTES = BLOCKS * 3 * 2 * WIDTH**2
_MODES = ["default", pytest.param("reduce-overhead", marks=pytest.mark.slow)]


class Block(nn.Module):
    def __init__(self, checkpointed):
        super().__init__()
        self.checkpointed = checkpointed
        self.gate, self.up = (nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def inner(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))

    def forward(self, x):
        return (
            checkpoint(self.inner, x, use_reentrant=False) if self.checkpointed else self.inner(x)
        )


class Model(nn.Module):
    def __init__(self, checkpoints=None):
        super().__init__()
        self.outside = checkpoints == "outside"
        self.layers = nn.ModuleList(Block(checkpoints == "inside") for _ in range(BLOCKS))

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.outside else layer(x)
        return x


@pytest.fixture(autouse=True)
def casts(monkeypatch):
    """How many weights were cast together, for each time that some were."""
    ran, compile_auxiliary = [], inductor.compile_auxiliary

    def counting(*args):
        compiled = compile_auxiliary(*args)
        return lambda inputs: ran.append(len(inputs)) or compiled(inputs)

    monkeypatch.setattr(inductor, "compile_auxiliary", counting)
    monkeypatch.setattr(memory, "budgets", {})
    copies.clear()
    return ran


def pair(model, **options):
    """With the cache and without it, over the same parameters."""
    plain = copy.deepcopy(model, {id(x): x for x in model.parameters()})
    options = {"policy": "always", **options}
    return (
        fp8inductor.prepare(model, options | {"cache_weights": True}),
        fp8inductor.prepare(plain, options),
    )


def batch(tokens=32, device="cpu", dtype=torch.bfloat16):
    return torch.randn(tokens, WIDTH, device=device, dtype=dtype, requires_grad=True)


def results(model, x, autocast=False):
    torch.compiler.cudagraph_mark_step_begin()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        y = model(x)
    leaves = [x, *(p for p in model.parameters() if p.requires_grad)]
    grads = torch.autograd.grad(y.float().square().sum(), leaves) if y.requires_grad else ()
    return [result.detach().clone() for result in (y, *grads)]


def assert_same(cached, plain, x, **settings):
    found = results(cached, x, **settings)
    torch.testing.assert_close(found, results(plain, x, **settings), rtol=0, atol=0)
    return found


def held(device="cpu"):
    return memory.of(torch.empty(0, device=device).device).held


def fused_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


@pytest.mark.parametrize(
    "case",
    [
        {"checkpoints": "inside"},
        {"checkpoints": "outside", "recipe": "tensorwise"},
        pytest.param({"recipe": "blockwise"}, marks=pytest.mark.slow),
        {"autocast": True},
        {"mode": "reduce-overhead"},
    ],
    ids=["inside", "outside", "blockwise", "autocast", "graphed"],
)
def test_each_layout_is_cast_once_for_each_step(device, case, casts):
    options = dict(case)
    autocast = options.pop("autocast", False)
    dtype = torch.float32 if autocast else torch.bfloat16
    cached, plain = pair(Model(options.pop("checkpoints", None)).to(device, dtype), **options)
    for _ in range(2):
        casts.clear()
        for _ in range(3):
            assert_same(cached, plain, batch(32, device, dtype), autocast=autocast)
        assert sum(casts) == 2 * BLOCKS * 3
        assert held(device) >= 2 * LAYOUT_BYTES
        fused_step(cached)
        assert bool(held(device)) == ("mode" in case)


@pytest.mark.slow
@pytest.mark.interpreted(but="generated")
@pytest.mark.parametrize("kernels", ["generated"])
def test_through_inductors_own_launches(kernels):
    cached, plain = pair(Model("inside").bfloat16())
    with inductor_launches_triton() as launched:
        x = batch()
        assert_same(cached, plain, x)
        launched.clear()
        results(cached, x)
        with_cache = len(launched)
        assert_same(cached, plain, x)
    assert 0 < with_cache < len(launched) - 2 * with_cache


def test_the_report_says_how_much_it_keeps():
    model = pair(Model().bfloat16())[0]
    with fp8inductor.capture() as reports:
        results(model, batch())
        with torch.no_grad():
            results(model, batch())
    assert [report.notes for report in reports] == [
        (f"cache_weights keeps {size} KiB of FP8 copies, as memory allows",)
        for size in (96.0, 48.0)
    ]
    assert 96 <= held() / 1024 < 1.1 * 96


def test_no_weight_is_cast_in_the_graphs_and_siblings_stay_merged():
    graphs = []

    def observe(name, matches, graph):
        if name == "trace_fused_collectives" and any("scaled_mm" in x.name for x in graph.nodes):
            gemms = sum(x.target is torch.ops.aten._scaled_mm.default for x in graph.nodes)
            graphs.append((gemms, {cast.operand.value for cast in Quantize.all(graph)}))

    with runner.observe_passes(observe):
        for model in pair(Model("inside").bfloat16()):
            results(model, batch())
    assert graphs == [
        (2, {"input"}),
        (5, {"input", "grad_output"}),
        (2, {"input", "weight"}),
        (5, {"input", "grad_output", "weight"}),
    ]


@pytest.mark.slow
def test_graphs_share_copies_and_frozen_weights_keep_theirs(casts):
    model = Model().bfloat16()
    model.layers[0].requires_grad_(False)
    cached, plain = pair(model)
    x = batch()
    with torch.no_grad():
        results(cached, x)
    assert LAYOUT_BYTES <= held() < 1.2 * LAYOUT_BYTES
    results(cached, x)
    casts.clear()
    assert_same(cached, plain, batch(56))
    with torch.no_grad():
        assert_same(cached, plain, x)
    assert not casts
    fused_step(model.layers[1])
    assert_same(cached, plain, x)
    assert len(casts) == 4


def _edit(model):
    with torch.no_grad():
        model.layers[1].up.weight.mul_(2)


def _edit_data(model):
    model.layers[1].up.weight.data.mul_(2)


def _edit_state_dict(model):
    model.state_dict()["layers.1.up.weight"].data.mul_(2)


def _assign_data(model):
    model.layers[0].down.weight.data = torch.randn_like(model.layers[0].down.weight)


def _through_another_dtype(model):
    model.to(torch.float8_e5m2).bfloat16()


def _master_weights(model):
    alias = model.layers[0].gate.weight.detach().view(torch.int16).numpy()
    torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()
    alias[:] = 0


def _unseen_with_the_remedy(model):
    model.layers[1].up.weight.detach().view(torch.int16).numpy()[:] = 0
    torch.autograd.graph.increment_version(model.layers[1].up.weight)


@pytest.mark.parametrize("mode", _MODES)
def test_every_change_is_seen(mode):
    cached, plain = pair(Model().bfloat16(), mode=mode)
    assert cached.state_dict().keys() == Model().state_dict().keys()
    x = batch()
    before = assert_same(cached, plain, x)
    for change in (
        lambda model: model.load_state_dict(Model().state_dict()),
        _edit,
        _edit_data,
        _edit_state_dict,
        _through_another_dtype,
        _assign_data,
        fused_step,
        _master_weights,
        _unseen_with_the_remedy,
    ):
        change(cached)
        after = assert_same(cached, plain, x)
        assert not torch.equal(after[0], before[0]), change
        before = after
    del cached, plain
    torch.compiler.reset()
    gc.collect()
    assert held() == 0


def test_master_weights_are_seen_when_another_model_steps_ahead_of_backward():
    cached, plain = pair(Model().bfloat16())
    x = batch()
    loss = cached(x).sum()
    torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()  # as a GAN's discriminator does
    loss.backward()
    _master_weights(cached)
    assert_same(cached, plain, x)


def test_merging_an_adapter_is_seen():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["up", "down"], init_lora_weights=False)
    model = peft.get_peft_model(Model().bfloat16(), config, autocast_adapter_dtype=False)
    fp8inductor.prepare(model, {"cache_weights": True, "include": ["*.up", "*.down"]})
    x = batch()
    with torch.no_grad():
        model(x)
        assert held()
        model.merge_adapter()
        merged = model(x)
        copies.clear()
        assert torch.equal(merged, model(x))


def test_copies_are_freed_with_their_weights():
    model = pair(Model().bfloat16())[0].requires_grad_(False)
    results(model, batch())
    assert held()
    model.float()
    assert held() == 0


def test_each_model_owns_its_copies_and_the_last_one_removes_the_observers():
    last = pair(Model())  # a model that was only collected leaves the observers on
    for leftover in list(store.stores):
        leftover.close()
    del last

    def observers():
        return "data" in vars(nn.Parameter), len(optimizers._global_optimizer_pre_hooks)

    before, x = observers(), batch()
    first, second = (pair(Model().bfloat16()) for _ in range(2))
    assert_same(*first, x)
    one = held()
    assert_same(*second, x)
    assert held() == 2 * one > 0 and observers() == (True, before[1] + 1)
    fp8inductor.unprepare(first[0])
    assert held() == one
    _edit_data(second[0])
    assert_same(*second, x)
    fp8inductor.unprepare(second[0])
    assert held() == 0 and observers() == before and not before[0]
    again = pair(first[0])
    assert_same(*again, x)
    _edit_data(again[0])
    assert_same(*again, x)


def test_swapping_averaged_weights_in_and_out_leaves_nothing_behind():
    model, x = pair(Model().bfloat16())[0], batch()
    weight, counts = model.layers[0].down.weight, []
    for data in 2 * [weight.detach().clone(), weight.detach()]:
        weight.data = data
        model(x)
        counts.append(sum(type(found) is store.Weight for found in gc.get_objects()))
    assert counts[-1] <= counts[0]


def test_expert_stacks_are_cached(device, casts):
    def experts(self, x):
        ends = torch.arange(16, 33, 16, dtype=torch.int32, device=x.device)
        return torch._grouped_mm(x, self.stack.transpose(1, 2), ends)

    cached, plain = pair(Lambda(experts, stack=torch.randn(2, 32, WIDTH)).to(device).bfloat16())
    x = batch(32, device)
    for _ in range(2):
        cached(x).backward(torch.ones_like(x[:, :32]))
    assert len(casts) == 2
    assert_same(cached, plain, x)


@pytest.mark.parametrize("mode", _MODES)
def test_copies_take_only_what_the_job_leaves_free(mode, monkeypatch, casts):
    card = {"peak": 2**24, "room": 1.3 * LAYOUT_BYTES}
    capacity = (card["peak"] + card["room"]) / (1 - memory._MARGIN)
    monkeypatch.setattr(memory, "reading", lambda _: (card["peak"] + held(), capacity))
    monkeypatch.setattr(memory, "_SECONDS_BETWEEN_READINGS", 0)
    cached, plain = pair(Model().bfloat16(), mode=mode)
    x = batch()
    with our_warnings() as messages:
        for _ in range(2):  # the optimiser's state may not be there yet
            assert_same(cached, plain, x)
            assert held() == 0
            fused_step(cached)
        for _ in range(2):
            assert_same(cached, plain, x)
    assert LAYOUT_BYTES < held() <= card["room"]
    assert len(messages) == 1 and "no memory for every FP8 copy" in messages[0]
    card["peak"] += LAYOUT_BYTES
    assert_same(cached, plain, x)
    assert held() <= 0.3 * LAYOUT_BYTES


@pytest.mark.gpu
def test_a_job_that_only_just_fits_still_runs(monkeypatch):
    monkeypatch.setitem(globals(), "WIDTH", 4096)
    cached, plain = pair(Model().cuda().bfloat16())
    optimizer = torch.optim.AdamW(cached.parameters(), 1e-5, fused=True)

    def train(model):
        for _ in range(4):
            for _ in range(2):
                model(batch(256, "cuda")).float().square().mean().backward()
            kept = held("cuda")
            optimizer.step()
            optimizer.zero_grad()
        return kept

    train(plain)
    all_copies = train(cached)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    train(plain)
    allowed = torch.cuda.max_memory_reserved() + all_copies / 4
    monkeypatch.setattr(memory, "budgets", {})
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        assert train(cached) < all_copies
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
def test_a_graph_that_the_user_captures_reads_the_copies(casts):
    cached, plain = pair(Model().cuda().bfloat16())
    x, graph = batch(16, "cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad(), our_warnings() as messages:
        for model in (plain, cached, cached):
            model(x)
        casts.clear()
        with torch.cuda.graph(graph):
            y = cached(x)
        assert not casts
        _edit(cached)
        cached(x)
        graph.replay()
        assert torch.equal(y, plain(x))
    assert len(messages) == 1 and "call the model once outside the graph" in messages[0]


def test_it_says_once_where_it_does_not_apply(no_inductor):
    masked = Lambda(lambda self, x: x @ (self.w * self.mask), w=torch.randn(WIDTH, WIDTH))
    masked.register_buffer("mask", torch.ones(WIDTH, WIDTH))
    with our_warnings() as messages:
        for layer in Model().layers:
            fp8(layer, cache_weights=True)(batch(dtype=torch.float32))
        pair(masked)[0](batch(dtype=torch.float32))
    assert [message.partition("does not apply to ")[2][:25] for message in messages] == [
        "the backend alone. Use fp",
        "weights that are computed",
    ]
