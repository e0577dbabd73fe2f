"""One graph whose linears lie on two GPUs, which fake tensors can show without any."""

import operator

import torch
from torch import fx

from fp8inductor import ops
from fp8inductor.compat import dispatch
from fp8inductor.core.options import Options
from fp8inductor.core.recipes import E4M3, Role
from fp8inductor.passes import pipeline
from fp8inductor.passes.ir import graphs
from fp8inductor.passes.joint.rewrite import ROLE, Cast, scaled_mm
from fp8inductor.passes.lowering.inductor_lowerings import POOL


def _backward_gemms_on(devices, mode):
    graph, results = fx.Graph(), []
    inputs = [graph.placeholder(f"x{at}") for at in range(len(devices))]
    for x, device in zip(inputs, devices, strict=True):
        with mode:
            x.meta["val"] = torch.empty(64, 32768, dtype=torch.bfloat16, device=device)
    for x in inputs:
        emit = graphs.Emitter(x)
        amaxes = emit(ops.amax, x)
        cast = emit(ops.quantize, x, emit.item(amaxes, ops.PER_ROW), E4M3, True, False, False)
        operand = Cast(emit.item(cast, 0), emit.item(cast, 1))
        results.append(scaled_mm(emit, operand, operand, None, torch.bfloat16, False))
        results[-1].meta[ROLE] = Role.GRAD_WEIGHT
        results.append(emit.item(amaxes, ops.PER_COLUMN))
    graph.output(results)
    return graph


def test_constants_and_amax_pools_stay_on_their_own_device(monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_name", lambda device: "H100")
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: (9, 0))
    with torch._inductor.virtualized.V.set_fake_mode(mode := dispatch.FakeTensorMode()):
        graph = _backward_gemms_on(["cuda:0", "cuda:1", "cuda:0"], mode)
        for graph_pass in pipeline.STAGES["post_grad_custom_post_pass"]:
            graph_pass(graph, Options())
    gemms = graphs.find(graph, torch.ops.aten._scaled_mm.default)
    placed = [{graphs.val(x).device.index for x in gemm.all_input_nodes} for gemm in sorted(gemms)]
    assert placed == [{0}, {1}, {0}]
    results = [x for x in sorted(graphs.find(graph, operator.getitem)) if POOL in x.meta]
    assert {(x.meta[POOL].pool, graphs.val(x).device.index) for x in results} == {(0, 0), (1, 1)}
