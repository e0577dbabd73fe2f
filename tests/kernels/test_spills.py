"""No kernel of the benchmarks' blocks spills registers on an H100. It takes no GPU to see that."""

import pytest
import torch

from bench.common.models import BLOCKS, EXPERTS
from fp8inductor import ops
from fp8inductor.kernels.gemm import epilogue, k_grouped, m_grouped, m_grouped_gather
from fp8inductor.kernels.gemm.template import CONFIGS
from fp8inductor.kernels.program import Program
from fp8inductor.passes.ir import graphs
from tests.graph.test_h100 import H100, compile_for, spills
from tests.interpreter import compiling
from tools.tracing import trace

CASES = [
    (block, recipe, saving)
    for block in BLOCKS
    for recipe in ("rowwise", "tensorwise", "blockwise", "mxfp8")
    for saving in (False, True)
    if recipe == "rowwise" or not (saving or block in EXPERTS)
]


def _empty_like(node):
    x = graphs.val(node)
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)


def _gemms(graph):
    with compiling() as compiled:
        for node in graphs.find(graph, ops.gemm_kernel):
            args = torch.fx.map_arg(node.args, _empty_like)
            epilogue.run(epilogue.Operands(*args[:6]), Program.decode(args[6], ()), *args[7:])
        for node in graphs.find(graph, ops.grouped_scaled_mm):
            args = torch.fx.map_arg(node.args, _empty_like)
            module = m_grouped if args[1].dim() == 3 else k_grouped
            module = m_grouped_gather if args[6:] else module
            module.run(*args[:5], CONFIGS[args[5]], *args[6:])
        for node in graphs.find(graph, ops.grouped_weight_gradient):
            *args, accumulation = torch.fx.map_arg(node.args[2:], _empty_like)
            for grad in (None, _empty_like(node)):
                k_grouped.run(*args, CONFIGS[accumulation], add_to=grad)
    return compiled


@pytest.mark.slow
@pytest.mark.parametrize(("block", "recipe", "saving"), CASES)
def test_no_kernel_spills(block, recipe, saving):
    options = {"target": "b200" if recipe == "mxfp8" else "h100", "fp8_activations": saving}
    traced = trace(*BLOCKS[block], policy="always", recipe=recipe, **options)
    compiled = [compile_for(H100, *kernel) for kernel in dict(traced.kernels()).items()]
    compiled += [kernel for graph in traced.graphs for kernel in _gemms(graph)]
    assert compiled
    assert [kernel.name for kernel in compiled if spills(kernel)] == []
