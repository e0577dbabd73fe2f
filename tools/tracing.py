"""Runs the whole pipeline on fake tensors and stops short of code generation.

That takes seconds at any model size, and needs neither a GPU nor memory.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from fp8inductor import ops
from fp8inductor.compat import dispatch, monkeypatches
from fp8inductor.kernels.program import Program
from fp8inductor.passes import runner
from fp8inductor.passes.ir import graphs
from fp8inductor.passes.ir.listing import listing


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
    shard: Callable[[nn.Module], object] = lambda model: None,
    **options: Any,
) -> Trace:
    result = Trace()

    def passed(name: str, matches: int | None, graph: fx.Graph) -> None:
        if matches is not None:
            result.listings[name].append(listing(graph))

    with torch.device("meta"):
        model = build().to(dtype)
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(
            monkeypatches.stop_before_codegen(lambda module, _: result.graphs.append(module.graph))
        )
        enter(runner.observe_passes(passed))
        enter(dispatch.FakeTensorMode(allow_non_fake_inputs=True))
        enter(torch.set_grad_enabled(train))
        _make_fake(model)
        shard(model)
        x = torch.empty(shape, dtype=dtype, requires_grad=train)
        torch.compiler.reset()
        torch.compile(model, backend="fp8", dynamic=dynamic, options=options)(x)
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
    """A program of static shape, with ints for sizes, as the reference and the launcher take it."""
    return Program.decode(program.encode()[0], ())


def random_inputs(
    program: Program, like: Sequence[torch.Tensor], device: str
) -> list[torch.Tensor]:
    """Row numbers name each row about equally often, in no order."""
    inputs = [random_like(x, device) for x in like]
    for position, _, rows in (value.attr for value in program.values if value.op == "index"):
        inputs[position].copy_(torch.randperm(len(like[position])) % int(rows))
    for position, _, count in (value.attr for value in program.values if value.op == "ends"):
        inputs[position].copy_(torch.randint(int(program.shape[0]) + 1, (count,)).sort().values)
    for position, _ in (value.attr for value in program.values if value.op == "lookup"):
        inputs[position].abs_()
    for amax in (program.values[x.args[0]] for x in program.values if x.op == "scale"):
        if amax.op == "load":
            inputs[amax.attr[0]].abs_()
    return inputs


def random_like(x: torch.Tensor, device: str) -> torch.Tensor:
    """Data in the layout of a fake input. Small fp32 inputs are statistics, hence positive."""
    length = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    data = torch.randn(length, device=device)
    if x.dtype == torch.float32 and (x.dim() == 0 or 1 in x.shape):
        data = data.abs() + 1
    return (data > 0 if x.dtype == torch.bool else data.to(x.dtype)).as_strided(x.shape, x.stride())
