"""Build FP8 GEMMs node by node, for graphs that tracing on a CPU cannot give."""

import contextlib

import torch
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode

from fp8inductor import ops
from fp8inductor.core import tags
from fp8inductor.core.options import Options
from fp8inductor.core.recipes import RECIPES, GemmRole, Operand
from fp8inductor.passes.ir import casts, graphs
from fp8inductor.passes.ir.context import Context
from fp8inductor.passes.ir.nodes import ScaledMm
from fp8inductor.planning.marks import SitePlan
from fp8inductor.planning.saving import Saving

CONTEXT = Context.of(Options(), [], {"0": SitePlan("a", RECIPES["rowwise"], False, Saving())})


@contextlib.contextmanager
def fake_mode():
    with V.set_fake_mode(FakeTensorMode()):
        yield


def gemm_on(graph, device="cpu", k=64):
    """Emit a wgrad GEMM of a new input with itself."""
    with graph.inserting_before(None):
        x = graph.placeholder(f"x{len(graph.nodes)}")
    with V.fake_mode:
        x.meta["val"] = torch.empty(32, k, dtype=torch.bfloat16, device=device)
    tags.put(x, tags.MATMUL, "0")
    emit, use = graphs.Emitter(x), (GemmRole.GRAD_WEIGHT, Operand.INPUT)
    amax = emit.item(emit(ops.amax, x), ops.PER_ROW)
    cast = casts.quantize(emit, x, amax, RECIPES["rowwise"].formats[use], use)
    return ScaledMm(casts.scaled_mm(emit, use[0], cast, cast, None, torch.bfloat16, False))
