"""One graph whose linears are on two GPUs, which fake tensors can show without any."""

import operator
from dataclasses import replace

import torch
from torch import fx

from fp8inductor import ops
from fp8inductor.core import devices
from fp8inductor.passes import pipeline
from fp8inductor.passes.ir import graphs
from fp8inductor.passes.ir.context import Target
from fp8inductor.passes.ir.kernel_nodes import POOL
from fp8inductor.passes.ir.verify import verify
from tests.graph.by_hand import CONTEXT, fake_mode, gemm_on


def test_constants_and_amax_pools_stay_on_their_own_device():
    h100 = Target(devices.TARGETS["h100"], devices.gemms(torch.device("cpu"), "h100"))
    context = replace(CONTEXT, targets={torch.device("cuda", x): h100 for x in (0, 1)})
    graph = fx.Graph()
    with fake_mode():
        gemms = [gemm_on(graph, device, k=32768) for device in ("cuda:0", "cuda:1", "cuda:0")]
        amaxes = [
            graphs.Emitter(node).item(node, ops.PER_COLUMN) for node in graphs.find(graph, ops.amax)
        ]
        graph.output([*(gemm.node for gemm in gemms), *amaxes])
        for graph_pass in pipeline.STAGES["post_grad_custom_post_pass"]:
            graph_pass.run(graph, context)
    verify(graph, [graph_pass.name for graph_pass in pipeline.PASSES])
    assert len(graphs.find(graph, torch.ops.aten.full.default)) == 2
    results = [x for x in graphs.find(graph, operator.getitem) if POOL in x.meta]
    assert {(x.meta[POOL].pool, graphs.val(x).device.index) for x in results} == {(0, 0), (1, 1)}
