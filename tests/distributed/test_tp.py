"""Stock tensor-parallel plans on real ranks, against one rank's results."""

import copy
import functools
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.codecache import FxGraphCache
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

from fp8inductor.passes import runner
from tests.distributed import ranks
from tests.helpers import Lambda, error, fp8, step

BYTE = "unsigned char"


def _swiglu(self, x):
    return self.down(F.silu(self.gate(x)) * self.up(x))


def _plain(self, x):
    return self.mlp(self.norm(x))


def _checkpointed(self, x):
    return checkpoint(_plain, self, x, use_reentrant=False)


def build(hidden=128, forward=_plain, bias=False):
    sizes = {"gate": (64, hidden), "up": (64, hidden), "down": (hidden, 64)}
    mlp = Lambda(_swiglu, **{name: nn.Linear(*size, bias=bias) for name, size in sizes.items()})
    return Lambda(forward, norm=nn.RMSNorm(64), mlp=mlp)


def shard(model, mesh, prepare=True, local=True):
    """Without `prepare`, gate and up each gather their input."""
    colwise = ColwiseParallel(input_layouts=None if prepare else Shard(1), use_local_output=local)
    plan = {
        "norm": SequenceParallel(),
        "mlp.gate": colwise,
        "mlp.up": colwise,
        "mlp.down": RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
    }
    if prepare:
        plan["mlp"] = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    return parallelize_module(model, mesh, plan, src_data_rank=None)


def compare(device, model, shard_model, shape=(2, 48, 64), placement=Shard(1), **options):  # noqa: B008
    """The errors of a sharded FP8 step against float64, and the collectives that it ran."""
    options = {"fp8_all_gather": True} | options
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    x, grad = torch.randn(2, *shape).to(device)
    exact, _ = step(copy.deepcopy(model).to(device).double(), x.double(), grad)
    compiled = fp8(shard_model(model.to(device), mesh), **options)
    x, grad = (distribute_tensor(t, mesh, [placement], src_data_rank=None) for t in (x, grad))
    step(compiled, x, grad)
    with ranks.recorded_collectives() as sent:
        actual, _ = step(compiled, x, grad)
    return {name: error(ranks.whole(actual[name]), exact[name]) for name in exact}, sent


def assert_close(results, limit=0.1):
    """Three GEMMs in a row have some 7% of error."""
    errors, sent = results[0]
    assert errors["output"] > 0.01 and max(errors.values()) < limit, errors
    assert all(other == sent for _, other in results), "the ranks ran different collectives"
    return [(dtype, shape) for name, dtype, shape in sent if name == "all_gather_into_tensor"]


def _sequence_parallel(device, recipe, prepare, checkpointing):
    model = build(forward=_checkpointed if checkpointing else _plain)
    return compare(
        device, model, functools.partial(shard, prepare=prepare, local=prepare), recipe=recipe
    )


DATA, ROW_SCALES, AMAX = (BYTE, (48, 64)), ("float", (48, 1)), ("float", (1,))


@pytest.mark.parametrize(
    ("recipe", "prepare", "checkpointing", "gathers"),
    [
        ("rowwise", True, False, [ROW_SCALES, DATA] * 2),
        ("rowwise", False, True, [ROW_SCALES, DATA] * 3),
        ("tensorwise", False, False, [AMAX, DATA] * 2),
        ("blockwise", True, False, [ROW_SCALES, DATA] * 2),
        ("rowwise_with_gw_hp", True, False, [("float", (2, 24, 64))] * 2),
    ],
    ids=["rowwise", "rowwise-checkpointed", "tensorwise", "blockwise", "rowwise_with_gw_hp"],
)
@pytest.mark.interpreted(but="cpu-rowwise")
def test_sequence_parallel(device, recipe, prepare, checkpointing, gathers):
    results = ranks.run(_sequence_parallel, 2, recipe, prepare, checkpointing, device=device)
    assert assert_close(results, 0.13 if recipe == "tensorwise" else 0.1) == gathers


@torch.compiler.config.patch(force_disable_caches=True)
def _saving_activations(device, hidden):
    matches = {}
    shard_model = functools.partial(shard, local=False)
    with runner.observe_passes(lambda name, count, _: matches.update({name: count})):
        result = compare(device, build(hidden), shard_model, fp8_activations=True)
    assert matches["save_activations_in_fp8"] == 2
    return result


@pytest.mark.interpreted
def test_fp8_activations_on_shards_of_which_one_is_no_whole_block():
    assert assert_close(ranks.run(_saving_activations, 2, 255)) == [ROW_SCALES, DATA] * 2


def _uneven(device, hidden, tokens, forward=_plain):
    shard_model = functools.partial(shard, local=False)
    return compare(device, build(hidden, forward), shard_model, (2, tokens, 64))


def _uneven_twice(device, folder):
    """The second time, only rank 0 finds its graphs in the cache."""
    tokens = 47 if torch.__version__ >= "2.13" else 48  # eager DTensor fails on 2.11
    results, cache = [], f"{folder}/{dist.get_rank()}"
    torch._functorch.config.enable_autograd_cache = False
    for _ in range(2):
        torch.compiler.reset()
        torch.manual_seed(0)
        counters.clear()
        with mock.patch.object(FxGraphCache, "_get_tmp_dir", lambda: cache):
            results.append(_uneven(device, 50, tokens, _checkpointed))
        if dist.get_rank():
            shutil.rmtree(cache)
    return *results, counters["inductor"]["fxgraph_cache_hit"]


@pytest.mark.slow
def test_uneven_shards_whatever_is_cached(tmp_path):
    """17, 17 and 16 hidden units: only the last rank's are aligned, so the graphs differ."""
    cold, mixed, hits = zip(*ranks.run(_uneven_twice, 3, tmp_path), strict=True)
    assert hits[0] and not any(hits[1:])
    assert [dtype for dtype, _ in assert_close(cold)].count(BYTE) == 3
    assert mixed == cold


@pytest.mark.interpreted
def test_an_empty_shard():
    """2, 2 and 0 hidden units. With so few, errors do not average out."""
    gathers = assert_close(ranks.run(_uneven, 3, 4, 48), limit=0.2)
    assert gathers and BYTE not in dict(gathers)


def _unaligned_then_skewed(device):
    def shard_model(model, mesh):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel(use_local_output=False)}
        return parallelize_module(model, mesh, plan)

    results = []
    for recipe, skew in (("rowwise", 1), ("rowwise", 1000), ("tensorwise", 1000)):
        model = nn.Sequential(
            nn.Linear(64, 48), nn.Softsign() if skew == 1 else nn.Identity(), nn.Linear(48, 64)
        )
        model[0].weight.data[:24] *= skew
        results.append(compare(device, model, shard_model, placement=Replicate(), recipe=recipe))
    return results


@pytest.mark.interpreted
def test_unaligned_and_skewed_shards():
    for results in zip(*ranks.run(_unaligned_then_skewed, 2), strict=True):
        assert_close(results)


def _async_layout(device):
    with pytest.warns(match="no process group has symmetric memory"):
        return compare(device, build(), shard, _micro_pipeline_tp=True)


@pytest.mark.interpreted
def test_the_order_of_rows_that_async_tp_gets_is_right():
    """Without symmetric memory, this runs the graph that would be fused."""
    results = ranks.run(_async_layout, 2)
    assert assert_close(results) == [ROW_SCALES, DATA] * 2
    scattered = [shape for name, _, shape in results[0][1] if name == "reduce_scatter_tensor"]
    assert scattered == [(96, 64)] * 2


def _gathered_and_alone(device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    model, x = nn.Sequential(nn.Linear(64, 64, bias=False)), torch.randn(48, 64)
    alone = fp8(copy.deepcopy(model))(x)
    style = ColwiseParallel(input_layouts=Shard(0), use_local_output=False)
    parallelize_module(model, mesh, {"0": style}, src_data_rank=None)
    x = distribute_tensor(x, mesh, [Shard(0)], src_data_rank=None)
    with ranks.recorded_collectives() as sent:
        y = fp8(model, fp8_all_gather=True)(x)
    return error(ranks.whole(y), alone), [dtype for _, dtype, _ in sent]


@pytest.mark.interpreted
def test_gathering_tokens_in_fp8_changes_no_forward_result():
    for difference, dtypes in ranks.run(_gathered_and_alone, 2):
        assert difference < 1e-5 and BYTE in dtypes


def _with_a_faint_channel(device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    model = nn.Sequential(nn.Linear(64, 64, bias=False)).to(device)
    x = torch.randn(48, 64).to(device)
    x[:, 5] *= 1e-6
    alone, grad = step(fp8(copy.deepcopy(model)), x)
    style = ColwiseParallel(input_layouts=Shard(0), output_layouts=Replicate())
    parallelize_module(model, mesh, {"0": style}, src_data_rank=None)
    actual, _ = step(fp8(model), x.chunk(2)[dist.get_rank()], grad)
    return error(ranks.whole(actual["0.weight"])[:, 5], alone["0.weight"][:, 5])


@pytest.mark.interpreted
def test_by_default_a_faint_channel_has_the_gradient_of_one_rank(device):
    assert max(ranks.run(_with_a_faint_channel, 2, device=device)) < 1e-3


def _gather_of_columns(device):
    def shard_model(model, mesh):
        plan = {
            "0": ColwiseParallel(),
            "1": ColwiseParallel(
                input_layouts=Shard(-1), output_layouts=Replicate(), use_local_output=False
            ),
        }
        return parallelize_module(model, mesh, plan)

    model = nn.Sequential(nn.Linear(64, 72, bias=False), nn.Linear(72, 64, bias=False))
    return compare(device, model, shard_model, placement=Replicate())


@pytest.mark.interpreted
def test_a_gather_along_the_contraction():
    gathers = assert_close(ranks.run(_gather_of_columns, 2), 0.07)
    assert gathers[:2] == [("float", (96, 1)), (BYTE, (96, 36))]
