"""Compiles a prepared model's regions, and keeps what the planner finds in their graphs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from .. import backend
from ..compat import dispatch, dynamo, inductor, monkeypatches
from ..core.diagnostics import fp8_did_not_run, say_once
from ..model import names
from ..model.roles import Finding
from ..reporting.runs import Graph
from .prepared import PreparedModel
from .region import Call, Region

_NESTED = "nested tensors are not supported, so the blocks that are given one run in high precision"


def install(prepared: PreparedModel) -> None:
    prepared.add_hook(prepared.model, _announce)
    for module in prepared.compiled:
        region = prepared.region(module)
        call = dynamo.in_own_frame(_call, module) if dynamo.is_stock(module) else region.function
        region.function = torch.compile(call, backend=prepared.compiler)
        region.hooks += [
            functools.partial(_skip_nested_tensors, module, prepared.options.strict),
            functools.partial(_configure_dynamo, len(prepared.compiled)),
            _FindingsRecorder(prepared, module),
        ]
    for linear in filter(dynamo.is_stock, prepared.inner_linears):
        prepared.add_hook(linear, functools.partial(_give_own_frame, linear, own_forward(linear)))


def compile_function(
    function: Callable[..., Any], compiler: Callable[..., Any], count: int = 1
) -> Region:
    """Return a function that is compiled as a block is, and that `count` blocks may share."""
    region = Region(torch.compile(function, backend=compiler))
    region.hooks.append(functools.partial(_configure_dynamo, count))
    return region


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """Return the `forward` of the module's class, in a frame that no other module shares."""
    return dynamo.in_own_frame(_forward, module)


def plain_inductor(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """Compile without the user's options: CUDA graphs would copy its large inputs."""
    with inductor.without_donated_buffers():
        return inductor.run(module, inputs, {"triton.cudagraphs": False})


def _announce(_: Call) -> contextlib.AbstractContextManager[None]:
    """A cold compile can take a minute, which looks like a hang."""
    if not (dynamo.is_forced_eager() or dispatch.is_in_fake_mode()):
        say_once("compiling the model, so the first steps take longer")
    return contextlib.nullcontext()


def _configure_dynamo(count: int, _: Call) -> contextlib.AbstractContextManager[None]:
    """Raise the recompile limit, which blocks share with their code. Each may need graphs of its
    own: for its patterns, its hooks, or an index that it reads.
    """
    return monkeypatches.configure_dynamo_for_blocks(count)


@contextlib.contextmanager
def _skip_nested_tensors(module: nn.Module, strict: bool, call: Call) -> Iterator[None]:
    if any(isinstance(x, Tensor) and x.is_nested for x in call.args):  # guards would abort
        fp8_did_not_run(_NESTED, strict=strict)
        call.function = dynamo.plain_call(module)
    yield


@contextlib.contextmanager
def _give_own_frame(linear: nn.Module, forward: Callable[..., Any], _: Call) -> Iterator[None]:
    """Keep a linear in FP8 if a graph break, as at a hook, has left it outside its block's graph.

    Dynamo starts no graph in a `forward` of torch.nn's.
    """
    attributes = vars(linear)
    try:
        attributes.setdefault("forward", forward)
        yield
    finally:
        if attributes.get("forward") is forward:
            del attributes["forward"]


def _forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(self).forward(self, *args, **kwargs)


def _call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return self._call_impl(*args, **kwargs)


class _FindingsRecorder:
    """Names the heads and routers in a region's graphs, during its first call.

    One graph serves many blocks, so only the parameters that it is called with tell whose they are.
    """

    def __init__(self, prepared: PreparedModel, module: nn.Module) -> None:
        self._prepared, self._module, self._is_first = prepared, module, True

    def __call__(self, _: Call) -> contextlib.AbstractContextManager[None]:
        is_first, self._is_first = self._is_first, False
        return backend.runs.observe(self._after_graph) if is_first else contextlib.nullcontext()

    def _after_graph(self, graph: Graph, inputs: Sequence[Any], _: Any) -> None:
        for at, finding in graph.findings.items():
            self._record(inputs[at], finding)

    def _record(self, weight: Tensor, finding: Finding) -> None:
        for name, owner, attribute in names.weight_fqns(self._module):
            if attribute != "bias" and getattr(owner, attribute) is weight:
                own = name if owner is not self._module else ""
                fqn = names.join(self._prepared.names[self._module], own) or name
                self._prepared.findings[fqn] = finding
