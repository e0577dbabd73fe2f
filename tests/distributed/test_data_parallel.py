"""DDP, FSDP2 and its FP8 all-gather on real ranks, against the same backend on one rank."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import fp8inductor
from fp8inductor.core.formats import E4M3
from tests.distributed import ranks
from tests.helpers import Lambda, converted, error, fp8, logged_sites


def _mlp(self, x):
    return self.down(F.silu(self.gate(x)) * self.up(x))


def mlp(dim=64, hidden=128):
    sizes = {"gate": (dim, hidden), "up": (dim, hidden), "down": (hidden, dim)}
    return Lambda(_mlp, **{name: nn.Linear(*size) for name, size in sizes.items()})


def sharded(model, device, options=None, shape=None, **settings):
    mesh = init_device_mesh(
        device, shape or (dist.get_world_size(),), mesh_dim_names=("a", "b")[-len(shape or [0]) :]
    )
    fully_shard(model, mesh=mesh, reshard_after_forward=True, **settings)
    if options is not None:
        fp8inductor.enable_fp8_all_gather(model, {"policy": "always", **options})
    return model


def train(model, compiled, x, grad, steps=2):
    """Outputs and gradients of the last step. The steps between change the weights a lot."""
    for number in range(steps):
        if number:
            for parameter in model.parameters():
                parameter.data.mul_(4)
        model.zero_grad()
        y = compiled(x := x.detach().requires_grad_())
        y.backward(grad.to(y.dtype))
    gradients = {name: ranks.whole(p.grad) for name, p in model.named_parameters()}
    return {"output": y.detach(), "input": x.grad, **gradients}


def _rounded_by_row(model):
    """A copy in fp32, whose weights are the values that `rowwise` gathers."""
    model = copy.deepcopy(model).float()
    for weight in (p.data for p in model.parameters() if p.dim() == 2):
        scale = weight.abs().amax(1, keepdim=True) * (1 / 448)
        weight.copy_((weight * scale.reciprocal()).to(E4M3).float() * scale)
    return model


def against_one_rank(device, model, shard, dtype=torch.float32, exact_rows=False, **options):
    """Every rank has the same batch. Returns the largest error, all-reduces and gathered bytes.

    Weights that are gathered with `exact_rows` give one rank's output, and the gradients that one
    rank gets from the gathered values.
    """
    alone = copy.deepcopy(model).to(device, dtype)
    x = torch.randn(48, next(model.parameters()).shape[1]).to(device, dtype)
    grad = torch.randn_like(alone(x))
    rounded = _rounded_by_row(alone)
    expected = train(alone, fp8(alone, **options), x, grad)
    if exact_rows:
        results = train(rounded, fp8(rounded, **options), x.float(), grad)
        expected |= {name: value.to(dtype) for name, value in results.items() if name != "output"}
    with ranks.recorded_calls("all_reduce") as reduces, ranks.recorded_weight_gathers() as gathers:
        actual = train(shard(model), fp8(model, **options), x, grad)
    return max(error(actual[name], expected[name]) for name in expected), len(reduces), gathers


def _gathers(device, recipe):
    options = {"recipe": recipe}
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)

    def shard(model):
        return sharded(model, device, options, mp_policy=policy)

    model, exact_rows = nn.Linear(64, 128), recipe == "rowwise"
    return against_one_rank(device, model, shard, torch.bfloat16, exact_rows, **options)


@pytest.mark.parametrize(
    ("recipe", "all_reduces"), [("rowwise", 0), ("tensorwise", 4), ("blockwise", 0)]
)
@pytest.mark.interpreted(but="cpu-rowwise-0")
def test_fp8_all_gather_of_uneven_shards_in_mixed_precision(device, recipe, all_reduces):
    for worst, reduces, gathers in ranks.run(_gathers, 3, recipe, device=device):
        assert worst < 1e-3
        assert reduces == all_reduces  # one for each gather
        scales = 1 if recipe == "tensorwise" else 43
        message = 43 * 64 + 4 * scales + 43 * 2
        assert gathers == [3 * (message + -message % 16)] * 4


def _on_and_off(device):
    model, (x, grad) = mlp(), torch.randn(2, 48, 64)
    model.gate.weight.data.mul_(3)
    results = []
    for options in (None, {"recipe": "tensorwise"}):
        copied = sharded(copy.deepcopy(model), device, options)
        results.append(train(copied, fp8(copied, recipe="tensorwise"), x, grad))
    return max(error(results[1][name], expected) for name, expected in results[0].items())


@pytest.mark.interpreted
def test_tensorwise_siblings_give_the_same_numbers_with_fp8_all_gather():
    assert max(ranks.run(_on_and_off, 2)) < 1e-3


def _odd_ones(device):
    def offloaded(model):
        return sharded(model, device, {}, offload_policy=CPUOffloadPolicy(pin_memory=False))

    return [
        against_one_rank(device, nn.Sequential(nn.Linear(16, 1)), offloaded, exact_rows=True)[0],
        against_one_rank(
            device, mlp(72, 200), lambda model: sharded(model, device, {}), exact_rows=True
        )[0],
    ]


@pytest.mark.interpreted
def test_an_empty_shard_and_unaligned_sizes():
    for errors in ranks.run(_odd_ones, 2):
        assert max(errors) < 1e-3


def _hybrid(device):
    def run(options):
        def shard(model):
            return sharded(model, device, options, (2, 2))

        return against_one_rank(device, mlp(), shard, exact_rows=options is not None)

    return [run(None), run({})]


@pytest.mark.interpreted
def test_hsdp_with_and_without_fp8_all_gather():
    for (plain_error, _, plain), (fp8_error, _, gathered) in ranks.run(_hybrid, 4):
        assert max(plain_error, fp8_error) < 1e-3
        assert sum(gathered) < 0.3 * sum(plain)


def _saved(device):
    sizes = []
    for options in (None, {}):
        model = sharded(
            mlp(256, 512), device, options, mp_policy=MixedPrecisionPolicy(torch.bfloat16)
        )
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):  # noqa: B023
            y = fp8(model)(torch.randn(16, 256, requires_grad=True))
        sizes.append([x.untyped_storage().nbytes() for x in saved])
        y.backward(torch.randn_like(y))
    return sizes


@pytest.mark.interpreted
def test_no_weight_sized_tensor_outlives_resharding():
    for sizes in ranks.run(_saved, 2)[0]:
        assert 0 in sizes  # the weights themselves, freed
        assert 0 < max(sizes) <= 256 * 512 // 4


def _language_model(self, tokens):
    return self.out(self.again(self.body(self.embed(tokens)) + self.skipped(self.embed(tokens))))


def language_model():
    layers = {name: nn.Linear(64, 64, bias=False) for name in ("body", "again", "skipped")}
    model = Lambda(_language_model, embed=nn.Embedding(99, 64), **layers, out=nn.Linear(64, 99))
    model.out.weight, model.again.weight = model.embed.weight, model.body.weight
    return model


def _life_cycle(device, folder):
    """From the meta device through a distributed checkpoint, a training step and another one."""
    options, tokens = {"exclude": ["skipped"]}, torch.arange(48)
    dcp.save((original := language_model()).state_dict(), checkpoint_id=folder / "before")
    with torch.device("meta"):
        model = language_model()
    sharded(model, device, options).to_empty(device=device)
    dcp.load(state := model.state_dict(), checkpoint_id=folder / "before")
    model.load_state_dict(state)
    with logged_sites() as sites:
        logits = fp8(model, **options)(tokens)
    F.cross_entropy(logits, tokens).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    dcp.save(model.state_dict(), checkpoint_id=folder / "after")
    trained = {name: ranks.whole(x) for name, x in model.state_dict().items()}
    return sites, error(logits, fp8(original, **options)(tokens)), trained, original.state_dict()


@pytest.mark.interpreted
def test_meta_initialisation_tied_weights_and_checkpoints(tmp_path):
    sites, difference, trained, original = ranks.run(_life_cycle, 2, tmp_path)[0]
    assert sites == {
        "body": (True, "its weight is gathered in FP8"),
        "again": (True, "its weight is gathered in FP8"),
        "skipped": (False, "excluded by 'skipped'"),
        "out": (False, "output head: its weight is tied to an embedding"),
    }
    assert difference < 1e-5
    state = language_model().state_dict()
    dcp.load(state, checkpoint_id=tmp_path / "after", no_dist=True)
    torch.testing.assert_close(dict(state), trained, rtol=0, atol=0)
    assert not any(torch.equal(state[name], original[name]) for name in state)


def _ddp(device):
    model, tokens = language_model(), torch.arange(48)
    results, dist._DEFAULT_FIRST_BUCKET_BYTES = [], 1
    for wrapped in (copy.deepcopy(model), DistributedDataParallel(model, bucket_cap_mb=1e-4)):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        with logged_sites() as sites:
            F.cross_entropy(fp8(wrapped, policy="auto")(tokens), tokens).backward()
        graphs = torch._dynamo.utils.counters["aot_autograd"]["total"]
        results.append((sites, graphs, [p.grad for p in wrapped.parameters()]))
    return results


@pytest.mark.interpreted
def test_ddp_converts_the_same_sites_though_it_splits_the_graph():
    (sites, graphs, expected), (ddp_sites, ddp_graphs, actual) = ranks.run(_ddp, 2)[0]
    assert graphs == 1 < ddp_graphs
    assert ddp_sites == sites
    assert converted(sites) == {"body", "again", "skipped"}
    assert max(map(error, actual, expected)) < 0.02


def _included_head(device):
    layers = {"body": nn.Linear(64, 64, False), "lm_head": nn.Linear(64, 128, False)}
    model = Lambda(lambda s, x: s.lm_head(s.body(x)), **layers)
    options, x = {"include": ["lm_head"]}, torch.randn(48, 64)
    alone = fp8(copy.deepcopy(model), **options)(x)
    fp8inductor.enable_fp8_all_gather(fully_shard(model), options)
    return error(fp8(model, **options)(x), alone)


@pytest.mark.interpreted
def test_a_head_is_gathered_with_the_scales_of_its_own_gemm():
    assert max(ranks.run(_included_head, 2)) < 1e-5
