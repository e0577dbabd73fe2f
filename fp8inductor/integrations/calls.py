"""The calls that `prepare` puts in the place of modules' own."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from .. import backend
from ..compat import dynamo, inductor, monkeypatches
from ..core.diagnostics import fp8_did_not_run
from ..planning import rules
from ..planning.heads import is_output_head
from ..reporting import names
from . import blocks, huggingface, kv_cache, losses
from .head_loss import HeadLoss
from .labels import CheckingLabels

SKIPPED = (
    "{name} never reaches the backend and runs in high precision, because dynamo did not compile "
    "the code that calls it. TORCH_LOGS=graph_breaks,recompiles says why"
)
_LOSS = SKIPPED.format(name="the backward pass of the output head")
_NESTED = "nested tensors are not supported, so the blocks that are given one run in high precision"


def with_fused_heads(
    model: nn.Module,
    calls: dict[nn.Module, Callable[..., Any]],
    by_name: Mapping[str, rules.Rule],
    compiler: backend.Compiler,
) -> Callable[..., Any]:
    """The model's call, in which its loss is compiled. Updates the calls of its parts."""
    options, again = compiler.options, dataclasses.replace(compiler, reports=False)
    is_plain = not losses.owners(model)
    heads = HeadLoss(
        lambda x: expecting_graphs(_compile(x, CheckingLabels(again), 1), _LOSS, options.strict),
        takes_cross_entropy=is_plain,
    )
    # CUDA graphs would copy the logits, and wait for a backward pass of the head that never comes.
    may_fuse = not inductor.setting("triton.cudagraphs", compiler.patches)
    if is_plain:  # what is taken for its head may be a projection of its input
        calls |= {x: heads.watching_block(calls[x]) for x in calls if not blocks.is_linear(x)}
    for head, rule in _heads(model, calls, by_name).items():
        fuses = may_fuse and head in calls and bool(rule and rule.is_wanted_head(options))
        if fuses or is_plain:
            call = calls.get(head) or dynamo.current_call(head)
            calls[head] = heads.watching_head(head, call, fuses=fuses)
    return heads.watching_model(losses.with_compiled_losses(model, dynamo.plain_call(model), heads))


def _heads(
    model: nn.Module, regions: Iterable[nn.Module], by_name: Mapping[str, rules.Rule]
) -> dict[nn.Module, rules.Rule | None]:
    """The output heads outside the blocks. If none is known as one, the last linear may be it."""
    inside = {x for region in regions if not blocks.is_linear(region) for x in region.modules()}
    linears = {
        module: by_name.get(name)
        for module, name in names.of_modules(model).items()
        if blocks.is_linear(module) and module not in inside
    }
    known = {x: rule for x, rule in linears.items() if rule and is_output_head(rule.head)}
    return dict(known or list(linears.items())[-1:])


def compiled_call(region: nn.Module, compiler: backend.Compiler, count: int) -> Callable[..., Any]:
    call = dynamo.plain_call(region)
    if dynamo.is_stock(region):
        call = dynamo.in_own_frame(_call, region)
    compiled = kv_cache.sharing_graphs(region, _compile(call, compiler, count))
    checkpointed = _compile(_apply, compiler, count)

    @dynamo.untraced
    def run(*args: Any, **kwargs: Any) -> Any:
        for x in args:
            if isinstance(x, torch.Tensor) and x.is_nested:  # guards would abort
                fp8_did_not_run(_NESTED, strict=compiler.options.strict)
                return dynamo.plain_call(region)(*args, **kwargs)
        if not huggingface.checkpoints(region):
            return compiled(*args, **kwargs)
        with (
            huggingface.traceable_output_hooks(),
            huggingface.compiling_inside_checkpoint(region, checkpointed),
        ):
            return compiled(*args, **kwargs)

    return run


def _compile(
    call: Callable[..., Any], compiler: Callable[..., Any], count: int
) -> Callable[..., Any]:
    compiled = torch.compile(call, backend=compiler)

    # Blocks share their code, and with it one recompile limit. Yet each may need graphs of its own:
    # for its patterns, or for an index that it reads.
    @dynamo.untraced
    def run(*args: Any, **kwargs: Any) -> Any:
        undo = monkeypatches.configure_dynamo_for_blocks(count)
        try:
            return compiled(*args, **kwargs)
        finally:
            undo()

    return run


def replace_call(module: nn.Module, call: Callable[..., Any]) -> None:
    """Make eager code that calls `module` run `call`. A tracer still sees the plain module."""

    @dynamo.untraced
    def run(*args: Any, **kwargs: Any) -> Any:
        # Dynamo traces into this function if the module has a hook or a `forward` of its own.
        if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
            return dynamo.plain_call(module)(*args, **kwargs)
        if dynamo.is_called_for_replica():  # it would run the original's weights
            raise RuntimeError(
                "fp8inductor: a prepared model cannot run under nn.DataParallel. Start one process "
                "for each GPU, with torchrun or accelerate launch"
            )
        return call(*args, **kwargs)

    dynamo.replace_call(module, run)


@dynamo.untraced
def _apply(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def linear_call(linear: nn.Module) -> Callable[..., Any]:
    """Return the call of a block's linear that a graph break has left outside the block's graph.

    A hook that dynamo cannot trace does that. Dynamo starts no graph in a `forward` of torch.nn's,
    so the linear gets a frame of its own, and with it stays in FP8.
    """
    call = dynamo.plain_call(linear)
    if not dynamo.is_stock(linear):
        return call
    forward = dynamo.in_own_frame(_forward, linear)

    @dynamo.untraced
    def run(*args: Any, **kwargs: Any) -> Any:
        attributes = vars(linear)
        if "forward" in attributes:
            return call(*args, **kwargs)
        try:
            attributes["forward"] = forward
            return call(*args, **kwargs)
        finally:
            if attributes.get("forward") is forward:
                del attributes["forward"]

    return run


def _forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(self).forward(self, *args, **kwargs)


def _call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return self._call_impl(*args, **kwargs)


def expecting_graphs(call: Callable[..., Any], message: str, strict: bool) -> Callable[..., Any]:
    """A linear gets here only if it is called from outside a graph, so this costs FP8 nothing."""
    backend.runs.start()

    @dynamo.untraced
    def run(*args: Any, **kwargs: Any) -> Any:
        before = backend.runs.count
        result = call(*args, **kwargs)
        if backend.runs.count == before and not dynamo.is_forced_eager():
            fp8_did_not_run(message, strict=strict)
        return result

    return run
