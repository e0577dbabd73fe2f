"""The gathers, scatters and masks that take tokens to their experts and back."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8inductor
from bench.common.models import BLOCKS
from fp8inductor import ops
from fp8inductor.passes import runner
from fp8inductor.passes.ir import graphs
from fp8inductor.passes.ir.nodes import GroupedMm
from fp8inductor.planning import cost
from tests.helpers import Lambda, error, fp8, step
from tests.interpreter import inductor_launches_triton
from tools.tracing import trace

pytestmark = pytest.mark.usefixtures("uncached")
interpreted = pytest.mark.interpreted
aten = torch.ops.aten

EXPERTS, TOP, WIDTH = 4, 3, 72


def _count(x):
    return torch.arange(len(x), device=x.device)


UNSORTS = {
    "argsort": lambda y, order: y[order.argsort()],
    "inverse": lambda y, order: y[torch.empty_like(order).index_put_((order,), _count(order))],
    "copy": lambda y, order: torch.empty_like(y).index_copy_(0, order, y),
    "put": lambda y, order: torch.zeros_like(y).index_put_((order,), y),
}
ODD_UNSORTS = {
    "onto a view": lambda y, order: (
        y.new_zeros(len(y) // TOP, TOP, WIDTH).view(-1, WIDTH).index_copy_(0, order, y)
    ),
    "no rows": lambda y, order: (
        y.new_empty(y.shape).index_put_((order[:0],), y[:0]).index_put_((order,), y)
    ),
    "descending": lambda y, order: y[order.argsort(descending=True)],
    "repeats": lambda y, order: torch.zeros_like(y).index_add_(0, order // 2, y),
    "sorted values": lambda y, order: y[(order // 2).sort()[0]],
    "onto empty": lambda y, order: y.new_empty(len(y) + 5, WIDTH).index_put_((order,), y)[:-5],
    "onto ones": lambda y, order: torch.ones_like(y).index_add_(0, order, y),
    "counting by twos": lambda y, order: y[
        torch.empty_like(order).index_put_((order,), _count(order) // 2 * 2)
    ],
}


class Layer(nn.Module):
    """Tokens choose by their position. With `masks`, every fifth chooses experts of other ranks."""

    def __init__(self, unsort=UNSORTS["argsort"], weigh="unsorted", masks=False):
        super().__init__()
        self.unsort, self.weigh, self.masks = unsort, weigh, masks
        self.scores = nn.Parameter(torch.randn(131, TOP))
        self.gate_up = nn.Parameter(torch.randn(EXPERTS, 96, WIDTH) * WIDTH**-0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, 48) * 48**-0.5)

    def hidden(self, both):
        gate, up = both.chunk(2, -1)
        return F.silu(gate) * up

    def biased(self, y, layer, ids):
        return y

    def forward(self, x):
        scores, copies = self.scores[_count(x) % 131], torch.arange(len(x) * TOP, device=x.device)
        chosen = torch.where(
            (copies // TOP % 5 == 0) & self.masks, EXPERTS, copies**2 % 7 % EXPERTS
        )
        ids, order = chosen.sort(stable=True)
        ends = (ids[:, None] <= _count(self.down)).sum(0).int()

        def masked(y):
            return y.masked_fill(ids[:, None] == EXPERTS, 0) if self.masks else y

        def weighted(y, now):
            return y * scores.flatten()[order, None] if self.weigh == now else y

        tokens = masked(weighted(x[order // TOP], "before"))
        both = masked(self.biased(F.grouped_mm(tokens, self.gate_up.mT, offs=ends), 0, ids))
        y = masked(self.biased(F.grouped_mm(self.hidden(both), self.down.mT, offs=ends), 1, ids))
        y = self.unsort(weighted(y, "after"), order).view(-1, TOP, WIDTH)
        return (y * scores[..., None] if self.weigh == "unsorted" else y).sum(1)


class BiasedAndInterleaved(Layer):
    """As gpt-oss's experts are."""

    def __init__(self, masks):
        super().__init__(masks=masks)
        self.biases = nn.ParameterList(torch.randn(EXPERTS, width) for width in (96, WIDTH))

    def hidden(self, both):
        gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
        return (up + 1) * gate * (1.702 * gate).sigmoid()

    def biased(self, y, layer, ids):
        return y + self.biases[layer][ids.clamp(max=EXPERTS - 1)]


def _check(model, x, compiled=None):
    """Returns how often each pass matched."""
    matches = collections.Counter()
    expected, grad = step(model, x)
    with runner.observe_passes(lambda name, count, _: matches.update({name: count or 0})):
        actual, _ = step(fp8(model) if compiled is None else compiled, x, grad)
    found = {name: error(actual[name], expected[name]) for name in expected}
    assert found["gate_up" if "gate_up" in found else "output"] > 0.01, found
    assert max(found.values()) < 0.1, found
    return matches


def _tokens(count, device="cpu"):
    return torch.randn(count, WIDTH, device=device).bfloat16()


@interpreted(but="cpu-inverse-after-True")
@pytest.mark.parametrize(
    ("unsort", "weigh", "masks"),
    [
        ("argsort", "unsorted", False),
        ("inverse", "after", True),
        ("copy", "unsorted", True),
        ("put", "before", False),
    ],
)
def test_each_token_is_cast_once_however_it_is_routed(device, unsort, weigh, masks):
    model = Layer(UNSORTS[unsort], weigh, masks).to(device, torch.bfloat16)
    matches = _check(model, _tokens(101, device))
    assert matches["cast_before_dispatch"] == matches["gather_in_gemms"] == 2
    assert matches["split_row_masks"] == 2 * masks


@interpreted(but="cpu-True-False")
@pytest.mark.parametrize(("masks", "dynamic"), [(True, False), (False, True)])
def test_biased_and_interleaved_experts(device, masks, dynamic):
    model = BiasedAndInterleaved(masks).to(device, torch.bfloat16)
    matches = _check(model, _tokens(101, device), fp8(model, dynamic=dynamic))
    assert (matches["split_pairs"], matches["sum_bias_gradients"]) == (3, 2)


def test_biased_and_interleaved_experts_save_and_cast_their_gemms_results():
    traced = trace(lambda: BiasedAndInterleaved(True), (64, WIDTH), policy="always")
    saved = traced.graphs[0].output_node().all_input_nodes
    large = [
        graphs.base(x) for x in saved if graphs.numel(x) > 64 * TOP * 40 and x.op != "placeholder"
    ]
    assert len(large) == 2 and all(map(GroupedMm.of, large))
    assert all(x.stride()[-1:] != (2,) for _, inputs in traced.kernels() for x in inputs)


@pytest.mark.parametrize(("unsort", "masks"), [("argsort", False), ("inverse", True)])
def test_no_copies_of_tokens_are_scattered_or_saved_and_casts_gather_them(unsort, masks):
    def build():
        return Layer(UNSORTS[unsort], "after", masks)

    forward, backward = (traced := trace(build, (64, WIDTH), policy="always")).graphs
    assert graphs.find(forward, aten.sort.default) == []
    scatters = [x for y in traced.graphs for x in graphs.find(y, aten.index_put.default)]
    assert [x for x in scatters if graphs.shape(x)[-1] == WIDTH] == []
    saved = [x for x in forward.output_node().all_input_nodes if graphs.numel(x) > 64 * TOP * 40]
    of_tokens = [x.target for x in saved if graphs.shape(x)[0] == 64 * TOP]
    assert of_tokens == [ops.grouped_scaled_mm] * 2
    for cast in graphs.find(backward, ops.kernel):
        read = (x for x in graphs.arg(cast, 1) if x.op != "placeholder")
        assert (64 * TOP, WIDTH) not in map(graphs.shape, read)
    sums = (graphs.arg(x, 0) for x in graphs.find(backward, aten.sum.dim_IntList))
    assert (64 * TOP, WIDTH) not in map(graphs.shape, sums)  # the router's gradient is ours


@pytest.mark.parametrize(("tokens", "converted"), [(4096, False), (8192, True), (16384, True)])
def test_auto_counts_on_the_cheap_casts_of_routed_tokens(tokens, converted):
    with torch.device("meta"):
        model = BLOCKS["fine-grained"].build().bfloat16()
        x = torch.empty(1, tokens, 2048, dtype=torch.bfloat16, requires_grad=True)
    _, *experts = fp8inductor.explain(model, x, options={"target": "h100"}).sites
    assert [site.converted for site in experts] == [converted] * 2


def test_auto_counts_the_saving_on_copies_once_and_only_where_casts_see_them():
    def speedup(shared=False, factor=()):
        def layer(s, x):
            numbers, ends = torch.arange(8 * len(x), device=x.device) // 8, _count(s.a).int()
            first, second = (x[numbers] * x.new_ones(factor) for _ in range(2))
            pairs = (first, s.a), (first if shared else second, s.b)
            return [F.grouped_mm(tokens.bfloat16(), w.mT, offs=ends) for tokens, w in pairs]

        with torch.device("meta"):
            model = Lambda(layer, a=torch.empty(128, 768, 2048), b=torch.empty(128, 768, 2048))
            x = torch.empty(8192, 2048, dtype=torch.bfloat16, requires_grad=True)
        return fp8inductor.explain(model.bfloat16(), x, options={"target": "h100"}).sites[0].speedup

    assert speedup(factor=(65536, 1)) == speedup() > speedup(shared=True) > speedup(factor=(2048,))


@interpreted
@pytest.mark.parametrize("layer", ["masked", "padded"])
def test_gemms_that_gather_equal_those_that_read_copies(device, layer, monkeypatch):
    model = Layer(weigh="after", masks=True) if layer == "masked" else Padded()
    model.scores.requires_grad_(False)  # this layer's own lookup of them takes atomics
    model, x, found = model.to(device, torch.bfloat16), _tokens(101, device), []
    for pays in (False, True):
        torch.compiler.reset()
        monkeypatch.setattr(cost, "should_fuse_gather", lambda *_, pays=pays: pays)
        compiled = fp8(model)
        assert _check(model, x, compiled)["gather_in_gemms"] == 2 * pays
        found.append(step(compiled, x, x)[0])
    assert all(torch.equal(found[1][name], value) for name, value in found[0].items())


@pytest.mark.parametrize(("block", "gathers"), [("fine-grained", [1, 1]), ("mixtral", [0, 0])])
def test_only_narrow_experts_gather_their_tokens(block, gathers):
    traced = trace(*BLOCKS[block], target="h100")
    assert [sum(bool(x.sources) for x in GroupedMm.all(y)) for y in traced.graphs] == gathers


class Padded(Layer):
    """As torchtitan does it: spare rows point at a row of zeros, and a bmm weighs the results."""

    def forward(self, x):
        scores = self.scores[_count(x) % 131] * x[:, :TOP]
        copies = torch.arange(len(x) * TOP, device=x.device)
        ids, order = (copies**2 % 7 % EXPERTS).sort(stable=True)
        ends = (ids[:, None] <= _count(self.down)).sum(0).int() + 5
        places = F.pad(copies, (5, 8), value=-1).int()
        tokens = torch.vstack((x[order // TOP], x.new_zeros(WIDTH)))
        gate, up = F.grouped_mm(tokens[places, :], self.gate_up.mT, offs=ends).chunk(2, -1)
        y = tokens.new_empty(tokens.shape)
        y[places, :] = F.grouped_mm(F.silu(gate) * up, self.down.mT, offs=ends)
        y = UNSORTS["put"](y[:-1], order).view(-1, TOP, WIDTH)
        return torch.bmm(scores[:, None].float(), y.float()).to(x.dtype).squeeze(1)


@interpreted(but="cpu-False")
@pytest.mark.parametrize("dynamic", [False, True])
def test_padded_groups_and_a_bmm_of_weights(device, dynamic):
    model = Padded().to(device, torch.bfloat16)
    matches = _check(model, _tokens(101, device), fp8(model, dynamic=dynamic))
    assert matches["cast_before_dispatch"] == matches["gather_in_gemms"] == 2
    assert matches["expand_weighted_sums"] in (2, 3)  # torch 2.13 expands the outer product itself


@interpreted
@pytest.mark.parametrize("unsort", ODD_UNSORTS)
def test_odd_scatters_and_numbers_that_only_look_like_a_permutation(unsort):
    _check(Layer(ODD_UNSORTS[unsort]).bfloat16(), _tokens(100))


@interpreted
def test_a_token_that_no_expert_here_takes_changes_nothing(device):
    model, x = Layer(masks=True).to(device, torch.bfloat16), _tokens(50, device)
    compiled = fp8(model)
    expected, grad = step(compiled, x)
    x[0], x[5], grad[10] = torch.nan, 1e30, 1e30
    actual, _ = step(compiled, x, grad)
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


@interpreted
def test_any_token_count_under_checkpointing(device):
    inner = Layer(UNSORTS["copy"], masks=True)
    model = Lambda(lambda s, x: checkpoint(s.inner, x, use_reentrant=False), inner=inner)
    compiled = fp8(model.to(device, torch.bfloat16), dynamic=True)
    assert _check(model, _tokens(101, device), compiled)["cast_before_dispatch"] == 2
    with torch.compiler.set_stance("fail_on_recompile"):
        _check(model, _tokens(130, device), compiled)


def test_inductor_launches_the_casts_that_gather():
    with inductor_launches_triton() as launched:
        _check(Layer(masks=True).bfloat16(), _tokens(37))
    # For the tokens and for their gradients: each expert's column amaxes, and the transposed cast.
    assert sum("gather" in name for name in launched) == 4


@interpreted
def test_an_expanded_scalar_still_widens_the_rows_that_are_gathered():
    def unsort(y, order):
        copies = y[::TOP, None] * torch.tensor(1.5).expand(len(y) // TOP, TOP, WIDTH)
        return copies.flatten(0, 1)[order]

    with torch.no_grad():
        assert fp8(Layer(unsort).bfloat16())(_tokens(20)).dtype == torch.float32


@pytest.mark.parametrize("dims", [(0, 1), (1, 0)])
def test_a_linear_of_gathered_rows_takes_negative_numbers(device, dims):
    numbers = torch.randint(-20, 20, (WIDTH,), device=device)
    linear = nn.Linear(WIDTH, 48)
    model = Lambda(lambda s, x: s.a((x[numbers] * 2).permute(dims).contiguous()), a=linear)
    with inductor_launches_triton() if device == "cpu" else torch.device(device):
        _check(model.to(device, torch.bfloat16), _tokens(20, device))


@pytest.mark.gpu
def test_gradients_repeat_bit_for_bit():
    model, x = Layer().to("cuda", torch.bfloat16), _tokens(5000, "cuda")
    model.scores.requires_grad_(False)  # this layer's own lookup of them takes atomics
    first, grad = step(compiled := fp8(model), x)
    again, _ = step(compiled, x, grad)
    assert all(torch.equal(first[name], again[name]) for name in first)
