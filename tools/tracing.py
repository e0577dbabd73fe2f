"""Runs the whole pipeline on fake tensors and stops short of code generation.

That takes seconds at any model size, and needs neither a GPU nor memory.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import fx, nn
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode

from fp8inductor import ops
from fp8inductor.kernels.program import Program
from fp8inductor.passes import graphs, pipeline
from fp8inductor.passes.listing import listing


@dataclass
class Trace:
    listings: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """After each pass, by its name: the joint graph, or the forward and the backward."""
    graphs: list[fx.Graph] = field(default_factory=list)
    """What Inductor would generate code for."""

    def kernels(self) -> list[tuple[Program, list[torch.Tensor]]]:
        """Every kernel, with its fake inputs."""
        return [
            (node.meta["fp8_program"], [graphs.val(x) for x in graphs.arg(node, 1)])
            for graph in self.graphs
            for node in graphs.find(graph, ops.kernel)
        ]


def trace(
    build: Callable[[], nn.Module],
    shape: Sequence[int],
    *,
    dtype: torch.dtype = torch.bfloat16,
    train: bool = True,
    dynamic: bool = False,
    **options: Any,
) -> Trace:
    result = Trace()

    def recorded(graph_pass: pipeline.Pass) -> pipeline.Pass:
        @functools.wraps(graph_pass)
        def run(graph: fx.Graph, settings: Any) -> int:
            matches = graph_pass(graph, settings)
            result.listings[graph_pass.__name__].append(listing(graph))
            return matches

        return run

    def stop(module: fx.GraphModule, inputs: Any, is_inference: bool = False, **_: Any) -> Any:
        view_to_reshape(module)
        with V.set_fake_mode(compile_fx.fake_tensor_prop(module, inputs)):
            post_grad_passes(module, is_inference)
        result.graphs.append(module.graph)
        return make_boxed_func(module)

    with torch.device("meta"):
        model = build().to(dtype)
    stages = {hook: [*map(recorded, passes)] for hook, passes in pipeline.STAGES.items()}
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        stopping = functools.partial(compile_fx.compile_fx, inner_compile=stop)
        enter(mock.patch.object(compile_fx, "compile_fx", stopping))
        enter(mock.patch.dict(pipeline.STAGES, stages))
        enter(torch._functorch.config.patch(enable_autograd_cache=False))
        enter(FakeTensorMode(allow_non_fake_inputs=True))
        enter(torch.set_grad_enabled(train))
        _make_fake(model)
        x = torch.empty(shape, dtype=dtype, requires_grad=train)
        torch.compiler.reset()
        y = torch.compile(model, backend="fp8", dynamic=dynamic, options=options)(x)
        if train:
            y.backward(torch.empty_like(y))
    return result


def _make_fake(model: nn.Module) -> None:
    fakes: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        for name, old in [
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        ]:
            new = torch.empty_strided(old.shape, old.stride(), dtype=old.dtype)
            if isinstance(old, nn.Parameter):
                new = nn.Parameter(new, old.requires_grad)
            setattr(module, name, fakes.setdefault(old, new))


def concrete(program: Program) -> Program:
    """A program of static shape, with ints for sizes, as the twin and the launcher take it."""
    return Program.decode(program.encode()[0], ())


def random_like(x: torch.Tensor, device: str) -> torch.Tensor:
    """Data in the layout of a fake input. Small fp32 inputs are statistics, hence positive."""
    length = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    data = torch.randn(length, device=device)
    if x.dtype == torch.float32 and (x.dim() == 0 or 1 in x.shape):
        data = data.abs() + 1
    return (data > 0 if x.dtype == torch.bool else data.to(x.dtype)).as_strided(x.shape, x.stride())
