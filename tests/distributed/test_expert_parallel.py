"""Expert parallelism on real ranks: what the all-to-alls carry, and the results of one rank."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8inductor
from tests.distributed import ranks
from tests.helpers import Lambda, error, fp8, step

RANKS, LOCAL, WIDTH, HIDDEN = 3, 2, 256, 64
EXPERTS = RANKS * LOCAL
BYTES = {"unsigned char": 1, "c10::BFloat16": 2, "float": 4}


class Experts(nn.Module):
    def __init__(self, count, width=WIDTH, hidden=HIDDEN):
        super().__init__()
        self.gate, self.up = (nn.Parameter(torch.randn(count, hidden, width) / 16) for _ in "gu")
        self.down = nn.Parameter(torch.randn(count, width, hidden) / 8)

    def forward(self, x, counts):
        ends = counts.cumsum(0).int()
        gate, up = (torch._grouped_mm(x, w.mT, ends) for w in (self.gate, self.up))
        return torch._grouped_mm(F.silu(gate) * up, self.down.mT, ends)


def padded(experts, x, ids):
    """As torchtitan does it: spare rows point at a row of zeros, which is dropped afterwards."""
    order = F.pad(ids.argsort(stable=True), (0, 8), value=-1)
    x = torch.vstack((x, x.new_zeros(x.shape[1])))
    y = x.new_empty(x.shape)
    y[order, :] = experts(x[order, :], count(ids, len(experts.down)))
    return y[:-1]


def sorted_by_expert(experts, x, ids):
    order = ids.argsort(stable=True)
    return experts(x[order], count(ids, len(experts.down)))[order.argsort()]


def with_residual(experts, x, ids):
    return padded(experts, x, ids) + x


def checkpointed(experts, x, ids):
    return checkpoint(padded, experts, x, ids, use_reentrant=False)


def count(ids, length):
    return (ids[:, None] == torch.arange(length, device=ids.device)).sum(0)


def splits(ids):
    """How many rows this rank gets from each, and how many it sends to each."""
    sent = count(ids // LOCAL, RANKS)
    received = collectives.all_to_all_single(sent, None, None, dist.group.WORLD)
    return (received + 0).tolist(), sent.tolist()


def layer(self, x, local=padded, sizes=None):
    """`self.ids`, sorted, has each token's expert."""
    received, sent = sizes or splits(self.ids)
    ids = collectives.all_to_all_single(self.ids, received, sent, dist.group.WORLD) % LOCAL
    x = collectives.all_to_all_single_autograd(x, received, sent, dist.group.WORLD)
    y = local(self.experts, x, ids)
    return collectives.all_to_all_single_autograd(y, sent, received, dist.group.WORLD) * 1


ROUTINGS = {
    "uneven": ([50, 37, 61], range(EXPERTS)),
    "rank 1 receives nothing": ([50, 37, 61], [0, 1, 5]),
    "rank 2 has no tokens": ([50, 37, 0], range(EXPERTS)),
}


def _train(device, local, routings=tuple(ROUTINGS), reads_sizes=True, **options):
    """By routing: this rank's results, those of one rank with all tokens, and what was sent."""
    rank, whole = dist.get_rank(), Experts(EXPERTS).to(device, torch.bfloat16)
    own, part = slice(rank * LOCAL, (rank + 1) * LOCAL), Experts(LOCAL).to(whole.down)
    part.load_state_dict({name: w[own] for name, w in whole.state_dict().items()})
    model = Lambda(lambda s, x: layer(s, x, local, s.sizes), experts=part)
    single = Lambda(lambda s, x: local(s.experts, x, s.ids), experts=whole)
    options = {"fp8_all_gather": True} | options
    compiled, found = fp8(model, **options), {}
    torch._dynamo.config.capture_scalar_outputs = True
    for name in routings:
        tokens, chosen = ROUTINGS[name]
        picks = (torch.randint(len(chosen), (n,)).sort().values for n in tokens)
        ids = [torch.tensor(chosen)[at].to(device) for at in picks]
        x, grad = torch.randn(2, sum(tokens), WIDTH).to(whole.down)
        single.ids, model.ids = torch.cat(ids), ids[rank]
        model.sizes = None if reads_sizes else splits(model.ids)
        mine = slice(sum(tokens[:rank]), sum(tokens[: rank + 1]))
        step(compiled, x[mine], grad[mine])
        with ranks.recorded_collectives() as sent:
            actual, _ = step(compiled, x[mine], grad[mine])
        expected, _ = step(fp8(single, **options), x, grad)
        expected = {k: v[own if "experts" in k else mine] for k, v in expected.items()}
        found[name] = actual, expected, [(BYTES[d], shape) for _, d, shape in sent if d in BYTES]
    return found


def assert_as_on_one_rank(by_rank):
    """The gradient's trip rounds nothing, which `down` shows. Tokens are rounded a second time."""
    for actual, expected, _ in by_rank:
        assert torch.equal(actual["output"], expected["output"])
        for name, x in expected.items():
            limit = 1e-3 if name == "experts.down" else 0.06
            assert torch.equal(actual[name], x) or error(actual[name], x) < limit, name


def itemsizes(by_rank):
    """Of each all-to-all of rows, in order. Ranks must agree on them."""
    (sizes,) = {tuple(size for size, _ in sent) for *_, sent in by_rank}
    return sizes


@pytest.mark.interpreted(but="cpu-checkpointed")
@pytest.mark.parametrize(
    "local",
    [padded, *(pytest.param(x, marks=pytest.mark.slow) for x in (sorted_by_expert, checkpointed))],
)
def test_tokens_and_their_gradients_reach_the_experts_in_fp8(device, local):
    results = ranks.run(_train, RANKS, local, device=device)
    for routing, (tokens, _) in ROUTINGS.items():
        by_rank = [found[routing] for found in results]
        assert_as_on_one_rank(by_rank)
        # Dispatch and combine, and then the backward of combine and of dispatch.
        assert itemsizes(by_rank) == (1, 4, 2, 1, 4, 2)
        sent = sum(size * math.prod(shape) for *_, sent in by_rank for size, shape in sent)
        assert sent == 2 * sum(tokens) * (WIDTH + 4 + 2 * WIDTH)


def skipping_if_empty(experts, x, ids):
    return padded(experts, x, ids) if len(x) else x + sum(w.sum() for w in experts.parameters()) * 0


def _stay_in_bf16(device):
    routing = ["rank 1 receives nothing"]
    runs = (
        _train(device, with_residual, routing),
        _train(device, padded, routing, recipe="rowwise_with_gw_hp"),
        _train(device, skipping_if_empty, routing, reads_sizes=False),
    )
    return [run[routing[0]] for run in runs]


@pytest.mark.interpreted
@pytest.mark.slow
def test_rows_stay_in_bf16_if_they_are_needed_so_or_if_ranks_may_trace_other_code(device):
    for by_rank in zip(*ranks.run(_stay_in_bf16, RANKS, device=device), strict=True):
        assert_as_on_one_rank(by_rank)
        assert itemsizes(by_rank) == (2, 2, 2, 2)


def logging_on_one_rank(experts, x, ids):
    if dist.get_rank() == 1:
        experts.norm_of_tokens = x.detach().norm()
    return padded(experts, x, ids)


def _with_different_graphs(device):
    return _train(device, logging_on_one_rank, ["uneven"], fp8_all_gather=False)["uneven"]


@pytest.mark.interpreted
def test_by_default_ranks_may_run_different_code_between_the_exchanges(device):
    by_rank = ranks.run(_with_different_graphs, RANKS, device=device)
    assert_as_on_one_rank(by_rank)
    assert itemsizes(by_rank) == (2, 2, 2, 2)


def _plan(width, hidden):
    """Ranks differ in their tokens, in their experts and in the rest of their graph."""
    rank = dist.get_rank()
    with torch.device("meta"):
        members = {
            "experts": Experts(1 + 31 * rank, width, hidden),
            "dense": nn.Linear(width, width),
        }
        model = Lambda(lambda s, x: layer(s, s.dense(x)), **members).bfloat16()
        x = torch.empty(64 * 128**rank, width, dtype=torch.bfloat16, requires_grad=True)
        model.register_buffer("ids", torch.empty(len(x), dtype=torch.long))
    torch._dynamo.config.capture_scalar_outputs = True
    report = fp8inductor.explain(model, x, options={"target": "h100"})
    return [(site.converted, site.speedup) for site in report.sites if "experts" in site.name]


def _plans(device):
    return _plan(7168, 2048), _plan(512, 128)


def test_auto_gives_every_rank_the_same_answer():
    first, *others = ranks.run(_plans, RANKS, fake_ranks=range(RANKS))
    assert others == [first, first]
    assert [[converted for converted, _ in plan] for plan in first] == [[True] * 3, [False] * 3]
