"""What a CPU would hide: CUDA's rules for `_scaled_mm`, and whether the kernels compile for sm_90."""

import re

import pytest
import torch
import torch.nn.functional as F
import triton
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from bench.common.models import BLOCKS, LlamaBlock, Mlp, VitBlock
from fp8inductor import ops
from fp8inductor.compat import symbolic
from fp8inductor.core.devices import TARGETS
from fp8inductor.core.formats import E4M3, E5M2
from fp8inductor.kernels import codegen, launch, tiling
from fp8inductor.kernels.gemm import scaled
from fp8inductor.passes.ir import graphs
from tests.helpers import Lambda
from tools.tracing import trace

H100 = TARGETS["h100"]
MODELS = {
    "llama-8b": BLOCKS["llama-8b"],
    "vit-l": BLOCKS["vit-l"],
    "ragged-llama": (lambda: LlamaBlock(72, 200, 4, 2, 64), (3, 37, 72)),
    "ragged-vit": (lambda: VitBlock(72, 200, 4), (3, 37, 72)),
    "one-token": (
        lambda: nn.Sequential(nn.LayerNorm(72), nn.Linear(72, 1), nn.Linear(1, 40)),
        (1, 72),
    ),
    "weight-first": (lambda: Lambda(lambda s, x: s.w @ x.mT, w=torch.empty(40, 72)), (3, 37, 72)),
}
_TRITON_TYPES = {
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float32: "fp32",
    torch.uint8: "u8",
    torch.bool: "u1",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    E4M3: "fp8e4nv",
    E5M2: "fp8e5",
}


def assert_legal_on_cuda(a, b, scale_a, scale_b, bias, out_dtype):
    def on_cuda(x):
        shape, strides = ([*map(symbolic.hint, sizes)] for sizes in (x.shape, x.stride()))
        return torch.empty_strided(shape, strides, dtype=x.dtype, device="cuda")

    with FakeTensorMode():
        torch._scaled_mm(*map(on_cuda, (a, b, scale_a, scale_b)), out_dtype=out_dtype)
    # The rest is checked only by the CUDA kernel.
    assert (a.dtype, b.dtype) != (E5M2, E5M2)
    assert scale_a.dim() == scale_b.dim()
    assert bias is None or (bias.dtype == out_dtype != torch.float32 and bias.shape == b.shape[1:])
    for size in (a.shape[1], b.shape[1]):
        assert graphs.is_aligned(symbolic.expression(size))


def gemms_in(traced):
    nodes = [node for graph in traced.graphs for node in graphs.find(graph, ops.emulated_scaled_mm)]
    assert nodes
    return [torch.fx.map_arg(node.args, graphs.val) for node in nodes]


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow
def test_gemms_obey_cudas_rules(model, recipe):
    for args in gemms_in(trace(*MODELS[model], policy="always", target="h100", recipe=recipe)):
        assert_legal_on_cuda(*args)


@pytest.mark.parametrize("model", ["ragged-vit", "weight-first"])
def test_gemms_obey_cudas_rules_in_fp32_with_dynamic_shapes(model):
    traced = trace(
        *MODELS[model], dtype=torch.float32, dynamic=True, policy="always", target="h100"
    )
    for args in gemms_in(traced):
        assert_legal_on_cuda(*args)


@pytest.mark.parametrize("model", ["llama-8b", "ragged-vit", "one-token", "weight-first"])
@pytest.mark.slow
def test_block_scales_are_laid_out_for_cublas(model):
    """torch's CUDA kernel tells strips from squares by these shapes and strides."""
    traced = trace(*MODELS[model], policy="always", target="h100", recipe="blockwise")
    nodes = [node for graph in traced.graphs for node in graphs.find(graph, ops.block_scaled_mm)]
    kinds = set()
    for gemm in nodes:
        fakes = map(graphs.val, gemm.args[:4])
        a, b, scale_a, scale_b = scaled.block_operands(
            *(torch.empty(x.shape, dtype=x.dtype, device="meta") for x in fakes), *gemm.args[4:6]
        )
        assert_legal_on_cuda(a, b, scale_a, scale_b, None, gemm.args[6])
        for data, scale in ((a, scale_a), (b.t(), scale_b.t())):
            rows, blocks = data.shape[0], data.shape[1] // 128
            if scale.shape == (rows, blocks):
                assert scale.t().is_contiguous() and rows % 4 == 0
                kinds.add("strips")
            else:
                assert scale.shape == (rows // 128, blocks)
                assert scale.is_contiguous() and blocks % 4 == 0
                kinds.add("squares")
    assert kinds == ({"strips", "squares"} if model == "llama-8b" else {"strips"})


def test_the_check_rejects_a_row_major_right_operand():
    a, scale = torch.empty(32, 32, dtype=E4M3), torch.ones(())
    assert_legal_on_cuda(a, a.t(), scale, scale, None, torch.bfloat16)
    with pytest.raises(RuntimeError, match="col_major"):
        assert_legal_on_cuda(a, a, scale, scale, None, torch.bfloat16)


def compile_for(gpu, program, inputs):
    strides = [[*map(symbolic.expression, x.stride())] for x in inputs]
    width = int(program.shape[1]) if program.shape[1].is_number else 8192
    tiles = tiling.choose(program, width, [x.dtype for x in inputs], inputs[0].device)
    code = codegen.generate(program, tiles, strides)
    function = launch.load(code.name, code.source, code.tiling.warps).fn
    types = [f"*{_TRITON_TYPES[x.dtype]}" for x in (*inputs, *code.buffers)]
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(len(types))}
    signature = dict(zip(function.arg_names, types + ["i64"] * len(code.sizes), strict=True))
    source = ASTSource(function, signature, attrs=aligned)
    target = GPUTarget("cuda", 10 * gpu.capability[0] + gpu.capability[1], 32)
    return triton.compile(source, target=target, options={"num_warps": code.tiling.warps})


@pytest.mark.parametrize(
    ("model", "recipe", "dynamic"),
    [
        ("llama-8b", "rowwise", False),
        ("llama-8b", "tensorwise", False),
        ("llama-8b", "blockwise", False),
        ("weight-first", "mxfp8", True),
        ("ragged-vit", "rowwise", True),
        ("weight-first", "blockwise", True),
        ("one-token", "tensorwise", False),
    ],
)
@pytest.mark.slow
def test_kernels_compile_for_sm90(model, recipe, dynamic):
    target = "b200" if recipe == "mxfp8" else "h100"
    traced = trace(*MODELS[model], dynamic=dynamic, policy="always", target=target, recipe=recipe)
    assert traced.kernels()
    for program, inputs in dict(traced.kernels()).items():
        compiled = compile_for(H100, program, inputs)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= H100.shared_bytes
        if any(output.dtype in (E4M3, E5M2) for output in program.outputs):
            # One saturating conversion, straight from fp32, is what the reference computes.
            assert re.search(r"cvt.rn.satfinite.e.m.x2.f32", compiled.asm["ptx"])
            # ptxas miscompiles conversions that it folds into one register (writer._TO_FP8).
            merged_with = re.findall(r"F2FP.SATFINITE\S+ .*, (\S+?) ?;", compiled.asm["sass"])
            assert set(merged_with) == {"RZ"}


def spills(compiled):
    """Count the instructions that spill registers to local memory."""
    return len(re.findall(r"\bSTL\b", compiled.asm["sass"]))


def test_the_largest_kernels_stay_in_registers():
    """Check the backward of a SwiGLU and a wide norm. tests/kernels/test_spills.py has the rest."""
    kernels = dict(trace(*BLOCKS["llama-70b"], policy="always", target="h100").kernels())
    largest = [kernel for kernel in kernels.items() if len(kernel[0].matrix_loads) > 2]
    assert len(largest) >= 2
    assert not any(spills(compile_for(H100, *kernel)) for kernel in largest)


def test_a_stack_of_experts_is_transposed_with_wide_loads():
    """The cast's columns are those of all experts, concatenated."""
    kernels = dict(trace(*BLOCKS["fine-grained"], policy="always", target="h100").kernels())
    stacks = [x for x in kernels.items() if x[0].transposes and x[1][0].dim() == 3]
    assert len(stacks) == 2
    assert not any("LDG.E.U16" in compile_for(H100, *kernel).asm["sass"] for kernel in stacks)


@pytest.mark.timeout(120, method="thread")
def test_a_row_sum_of_one_hot_labels_is_spread_over_the_threads():
    """The kernel reads no matrix. With the whole row in each thread, it never compiles."""

    def build():
        def loss(s, x):
            return F.cross_entropy(s.lm_head(x).float(), s.labels.long())

        return Lambda(loss, lm_head=nn.Linear(256, 2048, bias=False), labels=torch.empty(4096))

    kernels = trace(build, (4096, 256), policy="always", target="h100", head="backward").kernels()
    (summing,) = (x for x in kernels if any(value.op == "sum" for value in x[0].values))
    assert compile_for(H100, *summing).asm["ptx"].count(";\n") < 2000


def test_the_threads_share_a_lone_token():
    """If each thread holds the whole row, code grows with the width and compiling takes minutes."""
    traced = trace(lambda: Mlp(1024), (1, 1024), policy="always", target="h100")
    kernels = [compile_for(H100, *kernel) for kernel in dict(traced.kernels()).items()]
    assert max(kernel.asm["ptx"].count("\n") for kernel in kernels) < 3000
