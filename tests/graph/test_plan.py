"""Which sites are converted, under which names, and what the user is told."""

import operator
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import fp8inductor
from bench.common.models import BLOCKS, ByteLlama, LlamaBlock
from fp8inductor.compat import inductor
from fp8inductor.core import devices
from tests.helpers import Lambda, converted, logged_sites
from tools.tracing import trace


@pytest.fixture
def plan(monkeypatch):
    """Return a function that plans a model, runs it eagerly and returns its sites."""
    monkeypatch.setattr(inductor, "run", lambda module, *_, **__: module)

    def run(model, *inputs, **options):
        torch.compiler.reset()
        with logged_sites() as sites:
            torch.compile(model, backend="fp8", options=options)(*inputs or [torch.randn(8, 64)])
        return sites

    return run


def linears(*names, width=64):
    return {name: nn.Linear(64, width) for name in names}


def test_names_are_those_of_named_modules(plan):
    model = ByteLlama(2, 64, 128, 2, 8)
    sites = plan(model, torch.randint(256, (2, 8)))
    expected = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    assert set(sites) == expected
    assert converted(sites) == expected - {"lm_head"}


def test_names_in_containers_and_under_checkpointing(plan):
    def forward(self, x):
        return checkpoint(self.stack, self.table["a"](x), use_reentrant=False)

    stack = nn.Sequential(nn.Linear(64, 64), nn.Sequential(nn.ReLU(), nn.Linear(64, 64)))
    model = Lambda(forward, table=nn.ModuleDict(linears("a")), stack=stack)
    assert converted(plan(model)) == {"table.a", "stack.0", "stack.1.1"}
    assert converted(plan(stack)) == {"0", "1.1"}
    assert converted(plan(lambda x: stack(x))) == {"0", "1.1"}


def test_exclude_wins_over_include_and_include_over_policy(plan):
    model = ByteLlama(1, 16, 64, 2, 8)
    sites = plan(
        model, torch.randint(256, (2, 8)), include=["*_proj", "lm_head"], exclude=["*.[kv]_proj"]
    )
    assert sites["layers.0.k_proj"] == (False, "excluded by '*.[kv]_proj'")
    assert sites["layers.0.q_proj"] == (True, "included by '*_proj'")
    assert sites["lm_head"] == (True, "included by 'lm_head'")


def test_a_leading_wildcard_matches_when_a_block_alone_is_compiled(plan):
    sites = plan(LlamaBlock(64, 64, 2, 2, 8), torch.randn(1, 8, 64), exclude="*.k_proj")
    assert set(sites) - converted(sites) == {"k_proj"}


HEADS = {
    "cross-entropy": lambda s, x: F.cross_entropy(s.a(x).float().view(-1, 64) / 2, x.argmax(-1)),
    "nll": lambda s, x: F.nll_loss(s.a(x).log_softmax(-1), x.argmax(-1)),
    "top-k": lambda s, x: s.a(x).softmax(-1).topk(2).values,
    "checkpointed": lambda s, x: checkpoint(s.a, x, use_reentrant=False).topk(2).values,
    "tied": lambda s, x: s.a(F.embedding(x.argmax(-1), s.a.weight)),
}
NOT_HEADS = {
    "last": lambda s, x: s.a(x),
    "residual": lambda s, x: F.cross_entropy(x + s.a(x), x.argmax(-1)),
    "normalised": lambda s, x: F.layer_norm(s.a(x), (64,)).topk(2).values,
}


@pytest.mark.parametrize("policy", ["auto", "always"])
@pytest.mark.parametrize("form", HEADS | NOT_HEADS)
def test_heads_and_routers_by_structure(plan, form, policy):
    sites = plan(Lambda((HEADS | NOT_HEADS)[form], **linears("a")), policy=policy)
    assert sites["a"][0] == (form in NOT_HEADS), sites


def _stable(z, y):
    top = z.max(-1, keepdim=True).values
    return (z - top).exp().sum(-1, keepdim=True).log() + top - z.gather(-1, y[:, None])


def _in_place(z, y):
    z.sub_(z.logsumexp(-1, keepdim=True).detach())
    return z.gather(-1, y[:, None])


# z is (8, 64), and y holds its labels.
LOSSES = {
    "logsumexp": lambda z, y: z.logsumexp(-1) - z.gather(-1, y[:, None]).squeeze(-1),
    "gather": lambda z, y: -z.float().log_softmax(-1).gather(1, y[:, None]).mean(),
    "take_along_dim": lambda z, y: torch.take_along_dim(F.log_softmax(z, dim=1), y[:, None], 1),
    "indexed": lambda z, y: torch.logsumexp(z, dim=1) - z[torch.arange(8), y],
    "one-hot": lambda z, y: -(F.one_hot(y, 64) * z.log_softmax(-1)).sum(-1),
    "one-hot logits": lambda z, y: z.logsumexp(-1) - (z * F.one_hot(y, 64)).sum(-1),
    "soft": lambda z, y: torch.einsum("tv,tv->", F.one_hot(y, 64) * 0.9, z.log_softmax(-1)),
    "by hand": lambda z, y: z.exp().sum(-1).log() - z[range(8), y],
    "row by row": lambda z, y: torch.stack([row.logsumexp(-1) for row in z]) - z[range(8), y],
    "stable": _stable,
    "in place": _in_place,
    "log of softmax": lambda z, y: -(z.softmax(-1)[torch.arange(8), y] + 1e-9).log(),
    "ratio": lambda z, y: (z.exp() / z.exp().sum(-1, keepdim=True)).gather(1, y[:, None]).log(),
    "kl_div": lambda z, y: F.kl_div((z / 2).log_softmax(-1), F.one_hot(y, 64) / 1, reduction="sum"),
    "chosen tokens": lambda z, y: F.cross_entropy(z[y % 8], y),
}
# x is the layer's input.
LAYERS = {
    "attention": lambda z, x: (z @ x.t()).softmax(-1) @ x,
    "attention by hand": lambda z, x: ((z - z.logsumexp(-1, keepdim=True)).exp() * x).sum(-1),
    "gate": lambda z, x: z.sigmoid() * x + z.softmax(-1) * x,
    "gated, then a loss": lambda z, x: F.cross_entropy(z * x, x.argmax(-1)),
    "attention pooling": lambda z, x: (z.softmax(0) * x).sum(0),
    "log pooling": lambda z, x: (z.log_softmax(0) * x).sum(0),
    "logsumexp pooling": lambda z, x: z.logsumexp(0) - z.mean(0),
    "last token": lambda z, x: z[x.argmax(-1) % 8] + z.logsumexp(-1, keepdim=True) * x,
    "max pooling": lambda z, x: z.amax(-1) + z.gather(-1, x.argmax(-1, keepdim=True))[:, 0],
}


@pytest.mark.parametrize("form", LOSSES)
def test_a_head_whose_loss_is_written_out(plan, form):
    model = Lambda(lambda s, x: LOSSES[form](s.proj(x), x.argmax(-1)), **linears("proj"))
    assert plan(model)["proj"] == (False, "output head: it feeds a cross-entropy")


@pytest.mark.parametrize("form", LAYERS)
def test_a_layer_that_normalises_is_no_head(plan, form):
    model = Lambda(lambda s, x: LAYERS[form](s.proj(x), x), **linears("proj"))
    assert converted(plan(model)) == {"proj"}


def test_heads_and_routers_by_name(plan):
    members = linears("lm_head", "router", "output", "gate")
    inner = Lambda(lambda s, x: s.output(x), **linears("output"))
    model = Lambda(lambda s, x: [child(x) for child in s.children()], **members, inner=inner)
    assert converted(plan(model)) == {"gate", "inner.output"}


def test_buffers_activations_and_weight_products_are_not_sites(plan):
    def forward(self, x):
        cache = torch.zeros(64, 64)
        cache[:8] = x
        return x @ self.table, x @ x.t(), self.w @ self.w, x @ (cache + self.w), x @ self.w[0]

    model = Lambda(forward, w=torch.randn(64, 64))
    model.register_buffer("table", torch.randn(64, 64))
    assert [reason for _, reason in plan(model, policy="always").values()] == [
        "no operand is a weight",
        "no operand is a weight",
        "both operands are weights",
        "no operand is a weight",
        "it is not a product of two matrices",
    ]


EDITS = {
    "copy_": lambda target, value: target[:8].copy_(value),
    "out": lambda target, value: torch.mul(value, 2, out=target[:8]),
    "foreach": lambda target, value: torch._foreach_add_([target[:8]], [value]),
    "operator": lambda target, value: operator.ipow(target[:8], value),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_in_place_makes_a_weight_or_an_activation(plan, edit):
    def forward(self, x):
        cache, assembled = torch.ones(64, 64), torch.ones(64, 64)
        EDITS[edit](cache, x)
        EDITS[edit](assembled, self.b[:8])
        return x @ (cache + self.a), x @ assembled

    with torch.no_grad():
        sites = plan(Lambda(forward, a=torch.randn(64, 64), b=torch.randn(64, 64)))
    assert converted(sites) == {"b"}


def test_a_long_chain_of_ops_is_planned_without_recursion():
    def forward(self, x):
        x = self.a(x)
        for _ in range(2000):
            x = x.neg()
        return self.b(x)

    report = fp8inductor.explain(Lambda(forward, **linears("a", "b")), torch.randn(8, 64))
    assert [site.converted for site in report.sites] == [True, True]


def test_auto_on_a_cpu_needs_32_by_32(plan):
    model = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 32), nn.Linear(32, 31))
    assert converted(plan(model)) == {"0", "1"}


def _warnings(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(w.message) for w in caught if str(w.message).startswith("fp8inductor")]


def _broken_in_two(width=64):
    def forward(self, x):
        y = self.a(x)
        torch._dynamo.graph_break()
        return y + self.b(x)

    return Lambda(forward, **linears("a", "b", width=width))


def test_a_cpu_says_so_once_even_when_strict(plan):
    (message,) = _warnings(lambda: plan(_broken_in_two(), strict=True))
    assert "on a CPU" in message


def test_fp8_all_gather_means_nothing_without_fsdp(plan):
    (message,) = _warnings(lambda: plan(nn.Linear(64, 64), fp8_all_gather=True))
    assert "on a CPU" in message


def test_converting_nothing_is_said_once(plan):
    (message,) = _warnings(lambda: plan(_broken_in_two(width=8)))
    assert "converted nothing" in message
    with pytest.raises(Exception, match="converted nothing"):
        plan(_broken_in_two(width=8), strict=True)


class _CustomLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x)
        return x @ w

    @staticmethod
    def backward(ctx, grad):
        return None, ctx.saved_tensors[0].t() @ grad.sign()


UNSUPPORTED = {
    "float64": lambda s, x: x.double() @ s.w.double(),
    "bilinear": lambda s, x: F.bilinear(x, x, s.w[None]),
    "cond": lambda s, x: torch.cond(x.sum() > 0, lambda x: x @ s.w, torch.sin, (x,)),
    "autograd.Function": lambda s, x: _CustomLinear.apply(x, s.w),
}


@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_what_cannot_be_converted_is_never_silent(plan, cause):
    model = Lambda(UNSUPPORTED[cause], w=torch.randn(64, 64))
    with pytest.warns(UserWarning, match=f"will not run in FP8: .*{cause}"):
        assert not converted(plan(model))
    with pytest.raises(Exception, match=r"strict=True"):
        plan(model, strict=True)


def test_an_old_gpu_gets_one_warning_and_inductors_result(monkeypatch):
    """No such card is at hand, so the CPU answers as one."""
    check = devices.why_no_fp8
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (8, 0))
    monkeypatch.setattr(devices, "why_no_fp8", lambda device: check(torch.device("cuda", 0)))
    model, x, results = _broken_in_two(), torch.randn(8, 64), []
    (message,) = _warnings(lambda: results.append(torch.compile(model, backend="fp8")(x)))
    assert "compute capability 8.0" in message
    assert torch.equal(results[0], torch.compile(model)(x))
    with pytest.raises(Exception, match=r"compute capability 8\.0"):
        torch.compile(model, backend="fp8", options={"strict": True})(x)


def _planned_for_h100(build, shape, **options):
    with logged_sites() as sites:
        trace(build, shape, target="h100", **options)
    return sites


@pytest.mark.parametrize("block", ["llama-8b", "llama-1b"])
def test_auto_converts_all_of_a_large_block(block):
    sites = _planned_for_h100(*BLOCKS[block])
    assert len(converted(sites)) == len(sites) == 7
    assert sites["k_proj"] == sites["q_proj"]  # priced together, as they run together


def test_a_small_sites_launches_hide_behind_larger_sites():
    def build(hidden):
        return nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, hidden))

    next_to_small, next_to_large = (
        _planned_for_h100(lambda n=hidden: build(n), (6144, 2048), include="1")["0"][0]
        for hidden in (2048, 65536)
    )
    assert (next_to_small, next_to_large) == (False, True)


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize(("m", "k", "n"), [(1024, 1024, 1024), (1, 4096, 4096)])
def test_auto_leaves_small_gemms_alone(m, k, n, train):
    with pytest.warns(UserWarning, match="converted nothing"):
        sites = _planned_for_h100(lambda: nn.Linear(k, n), (m, k), train=train)
    assert sites["weight"][0] is False
    assert sites["weight"][1].startswith("predicted 0.")


@pytest.mark.filterwarnings("ignore:.*converted nothing")
def test_auto_plans_again_when_a_dynamic_size_crosses_break_even(plan):
    plans = []
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = nn.Sequential(nn.Linear(4096, 4096))
        compiled = torch.compile(model, backend="fp8", dynamic=True, options={"target": "h100"})
        for tokens in (8, 9, 50_000, 60_000):
            with logged_sites() as sites:
                compiled(torch.empty(tokens, 4096, requires_grad=True))
            plans.append(sites["0"][0] if sites else "reused")
    assert plans == [False, "reused", True, "reused"]


@pytest.mark.filterwarnings("ignore:.*converted nothing")
def test_every_site_is_planned_again_at_its_own_break_even(plan):
    with FakeTensorMode(allow_non_fake_inputs=True):
        wide, narrow = nn.Linear(8192, 8192), nn.Linear(2048, 2048)
        model = Lambda(lambda s, x: s.narrow(s.wide(x)[:, :2048]), wide=wide, narrow=narrow)
        options = {"target": "h100", "triton.cudagraphs": True}
        compiled, plans = torch.compile(model, backend="fp8", dynamic=True, options=options), []
        for tokens in (1100, 50_000):
            with logged_sites() as sites:
                compiled(torch.empty(tokens, 8192, requires_grad=True))
            plans.append(converted(sites))
    assert plans == [{"wide"}, {"wide", "narrow"}]


@pytest.mark.filterwarnings("ignore:.*converted nothing", "ignore:.*too few tokens")
def test_experts_are_planned_again_whatever_their_rows_divide_by(plan):
    with FakeTensorMode(allow_non_fake_inputs=True):
        stack = torch.empty(128, 1536, 2048, dtype=torch.bfloat16)
        model = Lambda(lambda s, x, offs: F.grouped_mm(x, s.w.mT, offs=offs), w=stack)
        options, offs = {"target": "h100", "triton.cudagraphs": True}, torch.zeros(128).int()
        compiled, plans = torch.compile(model, backend="fp8", options=options), []
        for rows in (128, 2**19 + 8, 8200):
            with logged_sites() as sites:
                compiled(torch.empty(rows, 2048, dtype=torch.bfloat16, requires_grad=True), offs)
            plans.append(sites["w"][0])
    assert plans == [False, True, False]


def _decisions(monkeypatch, tokens, *, frozen=False, grad=True, prepared=True, **options):
    for name in ("run", "run_with_inner_compile"):
        monkeypatch.setattr(inductor, name, lambda *args: args[-3].forward)
    torch.compiler.reset()
    with FakeTensorMode(allow_non_fake_inputs=True), torch.set_grad_enabled(grad):
        model = nn.Linear(4096, 4096, bias=False, dtype=torch.bfloat16).requires_grad_(not frozen)
        options["target"] = "h100"
        if prepared:
            model = fp8inductor.prepare(model, options)
        else:
            model = torch.compile(model, backend="fp8", options=options)
        with logged_sites() as sites, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model(torch.empty(tokens, 4096, dtype=torch.bfloat16))
    (decision,) = sites.values()
    return decision


@pytest.mark.parametrize(("tokens", "expected"), [(1024, False), (4096, True)])
def test_auto_plans_alike_whether_or_not_gradients_are_wanted(monkeypatch, tokens, expected):
    kinds = ({}, {"frozen": True}, {"grad": False})
    (decision,) = {_decisions(monkeypatch, tokens, **kind) for kind in kinds}
    assert decision[0] == expected


def test_auto_converts_for_decoding_where_the_weights_are_cast_once(monkeypatch):
    def converts(**options):
        return _decisions(monkeypatch, 16, grad=False, mode="reduce-overhead", **options)[0]

    assert not converts()
    assert converts(cache_weights=True)
    assert not converts(cache_weights=True, prepared=False)
    assert not converts(freezing=True)  # as an option, it leaves the weights as they are
    with torch._inductor.config.patch(freezing=True):
        assert converts()
