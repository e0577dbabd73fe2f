"""`explain` and `capture`."""

import copy
import json
import re

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import fp8inductor
from bench.common.models import ByteLlama
from fp8inductor.cli import sharding
from fp8inductor.core import devices
from fp8inductor.inspection import stages
from fp8inductor.inspection.explain import Example, FakeRun
from tests.helpers import Lambda


def captured(model, *inputs, **options):
    with fp8inductor.capture() as reports:
        torch.compile(model, backend="fp8", options=options)(*inputs)
    (report,) = reports
    return report


class Block(nn.Module):
    def __init__(self, index=0, run=lambda self, x: self.b(self.a(x))):
        super().__init__()
        self.index, self.run = index, run
        self.a, self.b = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return x + self.run(self, x)


class Stack(nn.Module):
    def __init__(self, count, *args):
        super().__init__()
        self.layers = nn.ModuleList(Block(index, *args) for index in range(count))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def test_a_report_holds_each_site_and_the_share_of_flops():
    def forward(self, x):
        h = self.up(x)
        return self.lm_head(h), h @ h.t()

    model = Lambda(forward, up=nn.Linear(64, 128), lm_head=nn.Linear(128, 32))
    options = {"recipe": "rowwise_with_gw_hp"}
    report = fp8inductor.explain(model, torch.randn(8, 64, requires_grad=True), options=options)
    document = json.loads(report.to_json())
    assert document["format_version"] == 1
    up, head, product = document["sites"]
    assert up == {
        "name": "up",
        "converted": True,
        "reason": "the weight is at least 32 by 32",
        "source": f"{__file__}:{forward.__code__.co_firstlineno + 1}",
        "flops": 3 * 2 * 8 * 64 * 128,
        "fp8_flops": 2 * 2 * 8 * 64 * 128,
        "recipe": "rowwise_with_gw_hp",
        "speedup": None,
        "shape": [8, 64, 128],
        "weight_shape": [128, 64],
        "placement": None,
    }
    assert (head["name"], head["converted"], head["recipe"]) == ("lm_head", False, None)
    assert (product["reason"], product["flops"]) == ("no operand is a weight", 6 * 8 * 128 * 8)
    assert document["coverage"] == pytest.approx(2 * 64 / (3 * (64 + 32 + 8)))


def test_explain_leaves_the_model_and_the_random_state_alone(device):
    def forward(self, x):
        self.last = self.drop(self.norm(self.a(x)))
        return self.last

    model = Lambda(forward, a=nn.Linear(64, 64), norm=nn.BatchNorm1d(64), drop=nn.Dropout())
    model, x = model.to(device), torch.randn(8, 64, device=device)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert fp8inductor.explain(model, x, options={"policy": "always"}).coverage == 1
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert not hasattr(model, "last")
    assert torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize(("blocks", "gains"), [(1, False), (12, True)])
def test_skipped_blocks_share_the_time_to_call_their_graph(blocks, gains):
    with torch.device("meta"):
        model = Stack(blocks).bfloat16()
        for layer in model.layers:
            layer.a, layer.b = (nn.Linear(2048, 2048, dtype=torch.bfloat16) for _ in range(2))
        x = torch.empty(10240, 2048, dtype=torch.bfloat16, requires_grad=True)
    fake_run = FakeRun(Example(model, [x], {}), {"target": "h100"})
    assert fake_run.explain().report.coverage == gains
    assert bool(stages.record(fake_run)[0].kernels) == gains


def _tied():
    model = Stack(5)
    for layer in model.layers:
        layer.a.weight = model.layers[0].a.weight
    return model


def _shared():
    model = Stack(5)
    for layer in model.layers:
        layer.a = model.layers[0].a
    return model


def _broken_between_blocks():
    def forward(self, x):
        for layer in self.layers[:3]:
            x = layer(x)
        torch._dynamo.graph_break()
        for layer in self.layers[3:]:
            x = layer(x)
        return x

    return Lambda(forward, layers=Stack(6).layers)


def _around(function):
    return lambda: Stack(5, lambda s, x: s.b(function(s.a, x)))


_region = torch.compiler.nested_compile_region(lambda x: x.sin())
HARD_TO_REHEARSE = {
    "tied": _tied,
    "shared": _shared,
    "broken": _broken_between_blocks,
    "flex": _around(lambda a, x: flex_attention(a(x), x, x)),
    "cond": _around(lambda a, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (a(x),))),
    "region": _around(lambda a, x: _region(_region(a(x)))),
}


@pytest.mark.parametrize("name", HARD_TO_REHEARSE)
@pytest.mark.filterwarnings("ignore:.*converted nothing", "ignore:flex_attention")
def test_explain_prices_unusual_stacks_as_a_real_compile_does(name, no_inductor):
    model, x = HARD_TO_REHEARSE[name](), torch.randn(2, 1, 16, 64)
    with torch.set_grad_enabled(name != "flex"):  # which has no backward on a CPU
        planned = fp8inductor.explain(model, x, options={"target": "h100"})
        real = captured(model, x, target="h100")
    assert len(real.sites) >= 10 and planned.sites == real.sites and not planned.unreached


def test_explain_while_meta_is_the_default_device():
    def forward(self, x):
        return self.a(x + torch.ones(64)).unflatten(-1, (2, -1))

    with torch.device("meta"):
        report = fp8inductor.explain(Lambda(forward, a=nn.Linear(64, 64)), torch.empty(8, 64))
        assert torch.empty(1).is_meta
    assert (report.coverage, report.graph_breaks) == (1, ())


TP_PLAN = {f"layers.*.{name}_proj": "colwise" for name in ("q", "k", "v", "gate", "up")} | {
    f"layers.*.{name}_proj": "rowwise" for name in ("o", "down")
}


@pytest.mark.parametrize("tp", [None, 2])
@pytest.mark.interpreted(but="cpu-None")
def test_explain_decides_as_a_real_compile_does(device, tp, request):
    """A CPU could not run a size at which FP8 gains, so there `include` converts the MLPs."""
    if device == "cuda":
        width, hidden, batch, options = 1024, 16384, (16, 1024), {}
        target = devices.planning_target(torch.device(device), None).name
    else:
        request.getfixturevalue("no_inductor")
        width, hidden, batch, target = 64, 128, (2, 16), "h100"
        options = {"target": target, "include": ["*.gate_proj", "*.up_proj", "*.down_proj"]}

    def build(place):
        with torch.device(place):
            model = ByteLlama(4, width, hidden, width // 32, batch[1]).bfloat16()
        if tp:
            model.tp_plan = TP_PLAN
            sharding.shard(model, tp)
        return model, torch.zeros(batch, dtype=torch.long, device=place)

    with sharding.fake_process_group(1, tp):
        planned = fp8inductor.explain(*build("meta"), options=options | {"target": target})
        real = captured(*build(device), **options)
    assert planned.sites == real.sites
    assert planned == real
    sites = {site.name: site for site in real.sites}
    assert len(sites) == 29
    assert sites["layers.2.up_proj"].converted
    assert sites["layers.2.o_proj"].speedup > 0
    assert sites["layers.2.down_proj"].placement == (tp and "Shard(1)")
    assert sites["layers.2.down_proj"].weight_shape == (width, hidden // (tp or 1))


def test_repeated_blocks_are_traced_once_and_odd_ones_apart(no_inductor):
    model = Stack(12, lambda self, x: self.a(x) if self.index == 7 else self.b(self.a(x)))
    model.layers[5].a.requires_grad_(False)
    x, options = torch.randn(8, 64), {"exclude": ["layers.3.b"]}
    fake_run = FakeRun(Example(model, (x,), {}), options)
    skipped = [repeat.name for repeat in fake_run.repeats(keep_ends=True)]
    assert skipped == [f"layers.{index}" for index in (2, 4, 6, 8, 9, 10)]
    report = fake_run.explain().report
    assert fake_run.foldable
    assert report.sites == captured(model, x, **options).sites
    assert not report.unreached
    assert "layers.[0-2,4-6,8-11].b" in str(report)


def test_sites_that_share_an_input_across_blocks_are_priced_together(no_inductor):
    def forward(self, x, memory):
        for layer in self.layers:
            x = layer(x, memory)
        return x

    blocks = (Lambda(lambda s, x, m: x + s.k(m), k=nn.Linear(64, 64)) for _ in range(6))
    model, inputs = Lambda(forward, layers=nn.ModuleList(blocks)), torch.randn(2, 8, 64)
    report = fp8inductor.explain(model, *inputs, options={"target": "h100"})
    with pytest.warns(UserWarning, match="converted nothing"):
        assert report == captured(model, *inputs, target="h100")


def _half_hidden(self, x):
    return self.hidden(self.a(x))


def test_graph_breaks_and_linears_that_never_reach_the_backend(no_inductor):
    class Hidden(Block):
        @torch.compiler.disable
        def hidden(self, x):
            return self.b(x)

    model, x = Stack(0), torch.randn(8, 64, requires_grad=True)
    model.layers.extend(Hidden(run=_half_hidden) for _ in range(5))
    for report in (fp8inductor.explain(model, x), captured(model, x)):
        assert [site.name for site in report.sites] == [f"layers.{i}.a" for i in range(5)]
        assert [linear.name for linear in report.unreached] == [f"layers.{i}.b" for i in range(5)]
        assert report.coverage == 0.5
        line = f"{__file__}:{_half_hidden.__code__.co_firstlineno + 1}"
        assert line in [found.source for found in report.graph_breaks]


def test_a_break_in_a_loop_has_its_line(no_inductor):
    def forward(self, x):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = self.block(x)
        return x

    model, x = Lambda(forward, block=Block()), torch.randn(8, 64)
    for report in (fp8inductor.explain(model, x), captured(model, x)):
        sources = [found.source for found in report.graph_breaks]
        assert sources == [f"{__file__}:{forward.__code__.co_firstlineno + 2}"]


def test_explain_sees_dynamo_give_up_on_recompiling_a_block():
    def run(self, x):
        torch._dynamo.graph_break()
        return self.a(x) if self.key else x

    model = Stack(6, run)
    for block in model.layers:
        block.key = f"layer {block.index}"
    with torch._dynamo.config.patch(recompile_limit=4):
        report = fp8inductor.explain(model, torch.randn(8, 64))
    assert [linear.name for linear in report.unreached] == ["layers.4.a", "layers.5.a"]


def test_a_graph_with_dynamic_shapes_is_reported_at_each_size():
    def forward(self, x):
        return [self.block(x[:tokens]) for tokens in (8, 12, 20)]

    block = Lambda(lambda s, x: torch._dynamo.graph_break() or s.a(x), a=nn.Linear(64, 64))
    report = fp8inductor.explain(Lambda(forward, block=block), torch.randn(32, 64))
    assert [site.shape[0] for site in report.sites] == [8, 12, 20]
    assert (report.coverage, report.unreached) == (1, ())


def test_a_model_that_reads_values_is_explained_with_a_note():
    def forward(self, x):
        return self.a(x[x[:, 0] > 0]) if x.sum().item() else x

    report = fp8inductor.explain(Lambda(forward, a=nn.Linear(64, 64)), torch.randn(8, 64))
    assert [(site.name, site.converted) for site in report.sites] == [("a", True)]
    assert report.graph_breaks
    assert "taken to be ones" in report.notes[0]


def test_capture_names_blocks_that_share_a_graph_and_reports_each_compile(no_inductor):
    model = Stack(3)
    for layer in model.layers:
        layer.compile(backend="fp8", dynamic=False)
    with fp8inductor.capture() as reports:
        for tokens in (8, 8, 16):
            model(torch.randn(tokens, 64))
    model(torch.randn(32, 64))
    names = [f"layers.{index}.{name}" for index in range(3) for name in "ab"]
    assert [[site.name for site in report.sites] for report in reports] == [names, names]
    assert [report.sites[-1].shape[0] for report in reports] == [8, 16]


def test_capture_reports_a_compiled_function(no_inductor):
    model = Block()
    report = captured(lambda x: model(x).sum(), torch.randn(8, 64))
    assert [site.name for site in report.sites] == ["a", "b"]


def test_capture_reports_a_cache_hit(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model, x = nn.Sequential(nn.Linear(64, 64, bias=False)), torch.randn(8, 64)
    counts = torch._dynamo.utils.counters["aot_autograd"]
    with torch.no_grad():
        first = captured(model, x)
        torch.compiler.reset()
        hits = counts["autograd_cache_hit"]
        assert captured(model, x) == first
    assert counts["autograd_cache_hit"] == hits + 1
    assert first.coverage == 1


def test_explain_rejects_what_the_backend_rejects():
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(8, 8)
    with pytest.raises(ValueError, match="Did you mean 'recipe'"):
        fp8inductor.explain(model, x, options={"recipy": "rowwise"})
    with pytest.raises(RuntimeError, match="converted nothing"):
        fp8inductor.explain(model, x, options={"strict": True})
    with pytest.raises(TypeError, match=r"takes an nn\.Module"):
        fp8inductor.explain(torch.relu, x)


def test_it_states_the_batch_at_which_experts_convert_and_counts_sites_with_weights():
    def explained(tokens):
        def forward(self, x, offs):
            return (x @ x.t()).sum(), nn.functional.grouped_mm(x, self.weight.mT, offs=offs)

        with torch.device("meta"):
            model = Lambda(forward, weight=torch.empty(64, 1536, 2048).bfloat16())
            x, offs = torch.empty(64 * tokens, 2048).bfloat16(), torch.empty(64, dtype=torch.int32)
        return fp8inductor.explain(model, x.requires_grad_(), offs, options={"target": "h100"})

    report = explained(100)
    assert "0 of 1 sites" in str(report) and len(report.sites) == 2
    factor, tokens = re.search(
        r"from (\S+) times .* or (\d+) tokens", report.sites[1].reason
    ).groups()
    assert float(factor) == pytest.approx(int(tokens) / 100, abs=0.1)
    assert [explained(int(tokens) + x).sites[1].converted for x in (-1, 0)] == [False, True]
