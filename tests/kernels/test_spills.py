"""No cast of the benchmarks' blocks spills registers on an H100. It takes no GPU to see that."""

import pytest

from bench.common.models import BLOCKS, EXPERTS
from tests.graph.test_h100 import H100, compile_for, spills
from tools.tracing import trace

CASES = [
    (block, recipe, saving)
    for block in BLOCKS
    for recipe in ("rowwise", "tensorwise", "blockwise", "mxfp8")
    for saving in (False, True)
    if recipe == "rowwise" or not (saving or block in EXPERTS)
]


@pytest.mark.slow
@pytest.mark.parametrize(("block", "recipe", "saving"), CASES)
def test_no_kernel_spills(block, recipe, saving):
    options = {"target": "b200" if recipe == "mxfp8" else "h100", "fp8_activations": saving}
    traced = trace(*BLOCKS[block], policy="always", recipe=recipe, **options)
    compiled = [compile_for(H100, *kernel) for kernel in dict(traced.kernels()).items()]
    assert compiled
    assert [kernel.name for kernel in compiled if spills(kernel)] == []
