"""Collectives and their bytes at full size, seen from single ranks of the fake process group."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

import fp8inductor
from bench.common.models import BLOCKS, LlamaBlock
from bench.common.parallel import shard_block
from fp8inductor.compat import monkeypatches
from fp8inductor.core import diagnostics
from fp8inductor.passes.ir import graphs
from tests.distributed import ranks, test_tp
from tests.helpers import Lambda, fp8, our_warnings
from tools.tracing import trace


def _traced(build, shape, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    options = {"fp8_all_gather": True} | options
    return trace(build, shape, shard=lambda block: shard_block(block, mesh), **options)


def _gathered_bytes(traced):
    gathers = [x for graph in traced.graphs for x in graphs.find(graph, graphs.ALL_GATHER)]
    return sum(map(graphs.stored_bytes, gathers))


def _tp_bytes(device):
    build, (batch, tokens, dim) = BLOCKS["llama-8b"]
    settings = [{"exclude": "*"}, {"recipe": "rowwise"}, {"recipe": "tensorwise"}]
    shape = (batch, tokens // 8, dim)
    return [_gathered_bytes(_traced(build, shape, policy="always", **x)) for x in settings]


@pytest.mark.slow
def test_tp_gathers_half_the_bytes():
    ((bf16, *fp8_bytes),) = ranks.run(_tp_bytes, 8, fake_ranks=[3])
    assert bf16 == 4 * 2 * math.prod(BLOCKS["llama-8b"].input_shape)
    assert all(0.5 < size / bf16 < 0.51 for size in fp8_bytes)


def _fsdp_bytes(device):
    sizes = []
    for recipe in (None, "rowwise", "tensorwise"):
        with torch.device("meta"):
            block = BLOCKS["llama-8b"].build()
        fully_shard(
            block,
            mp_policy=MixedPrecisionPolicy(torch.bfloat16),
            mesh=init_device_mesh("cpu", (8,)),
        )
        if recipe:
            fp8inductor.enable_fp8_all_gather(block, {"recipe": recipe})
        block.to_empty(device="cpu")
        with ranks.recorded_weight_gathers() as gathers:
            block.unshard()
        sizes.append(sum(gathers))
    return sizes


@pytest.mark.slow
def test_fsdp_gathers_half_the_bytes():
    ((bf16, *fp8_bytes),) = ranks.run(_fsdp_bytes, 8, fake_ranks=[3])
    assert all(0.5 < size / bf16 < 0.51 for size in fp8_bytes)


def _more_ranks_than_rows(device):
    model = nn.Linear(5120, 512, bias=False)
    fully_shard(model, mesh=init_device_mesh("cpu", (1024,)))
    fp8inductor.enable_fp8_all_gather(model)
    rows, x = model.weight.to_local().detach().clone(), torch.randn(16, 5120)
    with fp8inductor.capture() as reports, ranks.recorded_weight_gathers() as gathers:
        y = fp8(model)(x)
        y.backward(torch.randn_like(y))
    sites = [(site.converted, site.reason) for site in reports[0].sites]
    return sites, gathers, y.detach(), x @ rows.t(), model.weight.grad.to_local().shape


def test_more_ranks_than_rows():
    """The fake group fills every rank's place with this rank's shard."""
    full, empty = ranks.run(_more_ranks_than_rows, 1024, fake_ranks=[5, 1000])
    for sites, gathers, *_ in (full, empty):
        assert sites == [(True, "its weight is gathered in FP8")]
        assert gathers[0] == 1024 * (5120 + 16)
    assert 0.01 < (full[2] - full[3]).norm() / full[2].norm() < 0.1
    assert not empty[2].any()
    assert (full[4], empty[4]) == ((1, 5120), (0, 5120))


def _fused(device, recipe, tokens=32):
    from torch.distributed import _symmetric_memory

    with _symmetric_memory._test_mode():
        options = {"policy": "always", "recipe": recipe, "_micro_pipeline_tp": True}
        traced = _traced(lambda: LlamaBlock(128, 256, 4, 2, 64), (3, tokens, 128), **options)
    nodes = [node for graph in traced.graphs for node in graph.nodes]
    plain = [
        graphs.val(x).dtype for x in nodes if x.target in (graphs.ALL_GATHER, graphs.REDUCE_SCATTER)
    ]
    return sorted(x.target.__name__ for x in nodes if "symm_mem" in str(x.target)), plain


@pytest.mark.skipif(not dist.is_nccl_available(), reason="async TP needs a build with NCCL")
@pytest.mark.parametrize(("recipe", "sums"), [("rowwise", 0), ("tensorwise", 2)])
def test_async_tp_fuses_every_collective_but_the_scales_and_sums_of_gemms(recipe, sums):
    """Under `tensorwise`, siblings keep their own scales, so their input's gradient is a sum."""
    ((fused, plain),) = ranks.run(_fused, 2, recipe, fake_ranks=[1])
    assert fused == 4 * ["fused_all_gather_scaled_matmul.default"] + (4 - sums) * [
        "fused_scaled_matmul_reduce_scatter.default"
    ]
    assert sorted(plain, key=str) == [torch.bfloat16] * sums + [torch.float32] * 4


@pytest.mark.skipif(not dist.is_nccl_available(), reason="async TP needs a build with NCCL")
@pytest.mark.parametrize(("recipe", "gathers"), [("rowwise", 0), ("tensorwise", 4)])
def test_async_tp_fuses_no_gather_whose_scales_would_be_unaligned(recipe, gathers):
    ((fused, _),) = ranks.run(_fused, 2, recipe, 31, fake_ranks=[1])
    assert fused.count("fused_all_gather_scaled_matmul.default") == gathers


def _async_without_the_option(device):
    from torch.distributed import _symmetric_memory

    with _symmetric_memory._test_mode(), our_warnings() as said:
        options = {"policy": "always", "_micro_pipeline_tp": True, "fp8_all_gather": False}
        _traced(lambda: LlamaBlock(128, 256, 4, 2, 64), (3, 32, 128), train=False, **options)
    return said


@pytest.mark.skipif(not dist.is_nccl_available(), reason="async TP needs a build with NCCL")
def test_async_tp_asks_for_fp8_on_the_wire():
    ((message,),) = ranks.run(_async_without_the_option, 2, fake_ranks=[1])
    assert "fp8_all_gather=True" in message


def _fused_with_biases_and_a_dynamic_length(device, tokens):
    from torch.distributed import _symmetric_memory

    model = test_tp.shard(test_tp.build(bias=True), init_device_mesh("cpu", (2,)))
    x, targets = torch.randn(3, tokens, 64).bfloat16(), []
    torch._dynamo.maybe_mark_dynamic(x, 1)

    def receive(module, _):
        module.graph.lint()
        targets.extend(str(node.target) for node in module.graph.nodes)
        raise InterruptedError  # the fused ops do not run on a CPU

    with (
        _symmetric_memory._test_mode(),
        monkeypatches.stop_before_codegen(receive),
        pytest.raises(Exception, match="InterruptedError"),
        torch.no_grad(),
    ):
        fp8(model.bfloat16(), _micro_pipeline_tp=True, fp8_all_gather=True)(x)
    return [target.split(".")[1] for target in targets if "scaled_m" in target]


@pytest.mark.skipif(not dist.is_nccl_available(), reason="async TP needs a build with NCCL")
@pytest.mark.parametrize(
    ("tokens", "first"), [(24, "fused_all_gather_scaled_matmul"), (25, "emulated_scaled_mm")]
)
def test_async_tp_with_biases_and_a_dynamic_length(tokens, first):
    assert ranks.run(_fused_with_biases_and_a_dynamic_length, 2, tokens, fake_ranks=[0]) == [
        [first, "fused_scaled_matmul_reduce_scatter"]
    ]


def _with_changing_lengths(device):
    mlp = test_tp.build().mlp
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    compiled = fp8(parallelize_module(mlp, init_device_mesh("cpu", (2,)), plan), dynamic=True)
    x = torch.randn(2, 14, 64, requires_grad=True)
    torch._dynamo.mark_static(x, [0, 2])
    with monkeypatches.stop_before_codegen(lambda module, _: module.recompile()):
        compiled(x).sum().backward()
    return x.grad.shape


def test_tp_traces_a_batch_of_dynamic_length():
    assert ranks.run(_with_changing_lengths, 2, fake_ranks=[0]) == [(2, 14, 64)]


def _beside_a_thin_sibling(device):
    mesh = init_device_mesh("cpu", (2,))

    def build():
        layers = {"wide": nn.Linear(64, 96, bias=False), "thin": nn.Linear(64, 1, bias=False)}
        return nn.Sequential(Lambda(lambda s, x: (s.wide(x), s.thin(x)), **layers))

    def shard(model):
        gather = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
        plan = dict.fromkeys(("wide", "thin"), ColwiseParallel())
        for style in (gather, plan):
            parallelize_module(model[0], mesh, style, src_data_rank=None)

    (graph,) = trace(build, (2, 24, 64), train=False, shard=shard, fp8_all_gather=True).graphs
    return [(graphs.val(x).dtype, graphs.shape(x)) for x in graphs.find(graph, graphs.ALL_GATHER)]


def test_ranks_agree_although_an_unconverted_sibling_is_empty_on_one():
    full, empty = ranks.run(_beside_a_thin_sibling, 2, fake_ranks=[0, 1])
    assert full == empty
    assert full[0] == (torch.bfloat16, (4, 24, 64))


def _growth_with_a_repeated_layer(device):
    mesh = init_device_mesh("cpu", (2,))
    layers = {name: nn.Linear(64, 64, bias=False) for name in "ab"}
    model = Lambda(lambda s, x: s.b(s.b(s.a(x))), **layers)
    for module in (*layers.values(), model):
        fully_shard(module, mesh=mesh)
    fp8inductor.enable_fp8_all_gather(model, {"recipe": "tensorwise"})
    x = torch.randn(8, 64)
    with torch.no_grad():
        before = model(x)
        model.a.weight.data.mul_(4)
        return before, model(x)


def test_tensorwise_scales_follow_the_weights_when_a_layer_runs_twice():
    ((before, after),) = ranks.run(_growth_with_a_repeated_layer, 2, fake_ranks=[0])
    torch.testing.assert_close(after, 4 * before)


def _listings(device):
    mesh = init_device_mesh("cpu", (2,))

    def shard(model):
        plan = dict.fromkeys("ab", ColwiseParallel(input_layouts=Shard(0)))
        parallelize_module(model, mesh, plan, src_data_rank=None)

    def build():
        layers = {name: nn.Linear(64, 96, bias=False) for name in "ab"}
        return Lambda(lambda s, x: s.a(x) * s.b(x), **layers)

    traced = trace(build, (16, 64), train=False, shard=shard, policy="always", fp8_all_gather=True)
    return [traced.listings[name][0] for name in ("gather_in_fp8", "reuse_fp8")]


def test_gather_in_fp8_and_reuse_fp8():
    ((gathered, reused),) = ranks.run(_listings, 2, fake_ranks=[0])
    assert_expected_inline(
        gathered,
        """\
%0 = amax(bf16[16,64]) -> f32[16,1]
%1 = quantize(bf16[16,64], %0.0) -> e4m3[16,64] f32[16,1]
%2 = all_gather_into_tensor(%1.1) -> f32[32,1]
%3 = all_gather_into_tensor(%1.0) -> uint8[32,64]
%4 = amax(bf16[32,64]) -> f32[32,1]
%5 = quantize(bf16[32,64], %4.0) -> e4m3[32,64] f32[32,1]
%6 = amax(bf16[48,64]) -> f32[48,1]
%7 = quantize(bf16[48,64], %6.0) -> e4m3[48,64] f32[48,1]
%8 = scaled_mm(%5.0, %7.0, %5.1, %7.1, fast_accum) -> bf16[32,48]
%9 = amax(bf16[32,64]) -> f32[32,1]
%10 = quantize(bf16[32,64], %9.0) -> e4m3[32,64] f32[32,1]
%11 = amax(bf16[48,64]) -> f32[48,1]
%12 = quantize(bf16[48,64], %11.0) -> e4m3[48,64] f32[48,1]
%13 = scaled_mm(%10.0, %12.0, %10.1, %12.1, fast_accum) -> bf16[32,48]""",
    )
    assert_expected_inline(
        reused,
        """\
%0 = amax(bf16[16,64]) -> f32[16,1]
%1 = quantize(bf16[16,64], %0.0) -> e4m3[16,64] f32[16,1]
%2 = all_gather_into_tensor(%1.1) -> f32[32,1]
%3 = all_gather_into_tensor(%1.0) -> uint8[32,64]
%4 = amax(bf16[48,64]) -> f32[48,1]
%5 = amax(bf16[48,64]) -> f32[48,1]
%6 = quantize(bf16[48,64], %4.0) -> e4m3[48,64] f32[48,1]
%7 = quantize(bf16[48,64], %5.0) -> e4m3[48,64] f32[48,1]
%8 = concat(%6.0, %7.0) -> e4m3[96,64]
%9 = concat(%6.1, %7.1) -> f32[96,1]
%10 = scaled_mm(%3, %8, %2, %9, fast_accum) -> bf16[32,96]""",
    )


def _priced(device):
    speedups = []
    for ranks_in_mesh in (1, 8):
        mesh = init_device_mesh(
            "cpu", (8 // ranks_in_mesh, ranks_in_mesh), mesh_dim_names=("dp", "tp")
        )
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(4096, 4096), nn.ReLU()).bfloat16()
            x = torch.empty(16384, 4096).bfloat16().requires_grad_()
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel()})
        speedups.append(fp8inductor.explain(model, x, options={"target": "h100"}).sites[0].speedup)
    return speedups


def test_the_cost_model_prices_a_shard():
    (whole, eighth), other_rank = ranks.run(_priced, 8, fake_ranks=[0, 7])
    assert eighth < 1 < whole
    assert other_rank == [whole, eighth]


def _priced_next_to_a_local_site(device):
    with torch.device("meta"):
        members = {name: nn.Linear(1024, 1024) for name in ("sharded", "local")}
        model = Lambda(lambda s, x, own: (s.sharded(x), s.local(own)), **members)
        inputs = torch.empty(512, 1024), torch.empty(512 * (1 + dist.get_rank()), 1024)
    parallelize_module(model, init_device_mesh("cpu", (2,)), {"sharded": ColwiseParallel()})
    return fp8inductor.explain(model, *inputs, options={"target": "h100"}).sites[0].speedup


def test_a_ranks_own_tokens_do_not_sway_the_price_of_a_shard():
    first, second = ranks.run(_priced_next_to_a_local_site, 2, fake_ranks=[0, 1])
    assert 0 < first == second


def _sharded_head(device):
    def loss(self, x):
        return nn.functional.cross_entropy(self.projection(x).float(), x.argmax(-1))

    model = Lambda(loss, projection=nn.Linear(64, 96))
    plan = {"projection": ColwiseParallel(output_layouts=Replicate())}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan, src_data_rank=None)
    return fp8inductor.explain(model, torch.randn(8, 64)).sites[0].reason


def test_a_sharded_head_is_known_by_its_loss():
    assert ranks.run(_sharded_head, 2, fake_ranks=[1]) == ["output head: it feeds a cross-entropy"]


def _wrapped_siblings(device):
    with torch.device("meta"):
        layers = {"q": nn.Linear(8192, 8192), "k": nn.Linear(8192, 256)}
        model, x = Lambda(lambda s, x: (s.q(x), s.k(x)), **layers), torch.empty(16384, 8192)
    plan = {name: ColwiseParallel() for name in layers}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    return [x.converted for x in fp8inductor.explain(model, x, options={"target": "h100"}).sites]


def test_siblings_that_each_wrap_their_input_are_priced_together():
    assert ranks.run(_wrapped_siblings, 2, fake_ranks=[1]) == [[True, True]]


def _cut_blocks(device):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(128, 192), nn.Linear(192, 256))
        x = torch.empty(64, 128)
    plan = {"0": ColwiseParallel(output_layouts=Replicate()), "1": ColwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    return [x.reason for x in fp8inductor.explain(model, x, options={"recipe": "blockwise"}).sites]


def test_the_report_says_where_a_shard_cuts_a_block():
    (reasons,) = ranks.run(_cut_blocks, 2, fake_ranks=[1])
    assert ["blocks start anew at each shard" in reason for reason in reasons] == [True, False]


def _misuse(device):
    mesh, enable = init_device_mesh("cpu", (4,)), fp8inductor.enable_fp8_all_gather

    def sharded(**settings):
        model = Lambda(lambda s, x: F.cross_entropy(s.out(x), x), out=nn.Linear(64, 64))
        return fully_shard(model, mesh=mesh, **settings)

    with pytest.raises(ValueError, match="after fully_shard"):
        enable(nn.Linear(64, 64))
    with pytest.raises(ValueError, match="Did you mean 'recipe'"):
        enable(sharded(), {"recipes": "rowwise"})
    with pytest.raises(RuntimeError, match="reshard_after_forward is a number"):
        enable(sharded(reshard_after_forward=2), {"strict": True})
    with pytest.warns(match="no weight is gathered in FP8"):
        enable(sharded(), {"exclude": "out"})
    diagnostics.forget_warnings()
    adapted = Lambda(None, lm_head=Lambda(None, base_layer=nn.Linear(64, 64)))  # as PEFT leaves it
    with pytest.warns(match="no weight is gathered in FP8"):
        enable(fully_shard(adapted, mesh=mesh))

    enable(model := sharded(reshard_after_forward=False))
    x = torch.randn(32, 64)
    with pytest.warns(match="used outside compiled code"):
        model(x)
    with pytest.raises(RuntimeError, match="before the first forward pass"):
        enable(model)
    with pytest.raises(RuntimeError, match=r"Call reshard\(\)"), torch.no_grad():
        model.out.weight.zero_()
    with pytest.warns() as said, monkeypatches.stop_before_codegen(lambda *_: None):
        fp8(model, recipe="tensorwise")(x)
    return [str(warning.message) for warning in said]


def test_misuse_of_fp8_all_gather_is_named():
    (said,) = ranks.run(_misuse, 4, fake_ranks=[0])
    assert any("out should stay in high precision (output head" in text for text in said)
    assert any("under another recipe than 'tensorwise'" in text for text in said)
