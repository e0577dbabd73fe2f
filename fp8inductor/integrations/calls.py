"""The calls that `prepare` puts in the place of modules' own."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from .. import backend
from ..compat import dynamo, inductor, monkeypatches
from ..core.diagnostics import fp8_did_not_run
from ..planning import rules
from ..reporting import names
from . import huggingface, losses
from .head_loss import HeadLoss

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
    """The model's call, in which its loss is compiled. Updates the calls of its heads."""
    options, again = compiler.options, dataclasses.replace(compiler, reports=False)
    heads = HeadLoss(lambda x: expecting_graphs(_compile(x, again, 1), _LOSS, options.strict))
    # CUDA graphs would copy the logits, and wait for a backward pass of the head that never comes.
    if losses.owners(model) and not inductor.setting("triton.cudagraphs", compiler.patches):
        for module, name in names.of_modules(model).items():
            if module in calls and name in by_name and by_name[name].is_wanted_head(options):
                calls[module] = heads.watching(module, calls[module])
    return losses.with_compiled_losses(model, dynamo.plain_call(model), heads)


def compiled_call(region: nn.Module, compiler: backend.Compiler, count: int) -> Callable[..., Any]:
    call = dynamo.plain_call(region)
    if dynamo.is_stock(region):
        call = dynamo.in_own_frame(_call, region)
    compiled = _compile(call, compiler, count)
    checkpointed = _compile(_apply, compiler, count)

    @dynamo.untraced
    def run(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, torch.Tensor) and x.is_nested for x in args):  # guards would abort
            fp8_did_not_run(_NESTED, strict=compiler.options.strict)
            return dynamo.plain_call(region)(*args, **kwargs)
        with (
            huggingface.traceable_output_hooks(region),
            huggingface.compiling_inside_checkpoint(region, checkpointed),
        ):
            return compiled(*args, **kwargs)

    return run


def _compile(
    call: Callable[..., Any], compiler: backend.Compiler, count: int
) -> Callable[..., Any]:
    compiled = torch.compile(call, backend=compiler)

    # Blocks share their code, and with it one recompile limit. Yet each may need graphs of its own:
    # for its patterns, or for its index into a key-value cache.
    @dynamo.untraced
    def run(*args: Any, **kwargs: Any) -> Any:
        with monkeypatches.multiplied_recompile_limits(count), monkeypatches.tracing_checkpoints():
            return compiled(*args, **kwargs)

    return run


def replace_call(module: nn.Module, call: Callable[..., Any]) -> None:
    @dynamo.untraced
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting():  # it runs no backend, so no warning would be true
            return dynamo.plain_call(module)(*args, **kwargs)
        if getattr(dynamo.caller(), "_is_replica", False):  # it would run the original's weights
            raise RuntimeError(
                "fp8inductor: a prepared model cannot run under nn.DataParallel. Start one process "
                "for each GPU, with torchrun or accelerate launch"
            )
        return call(*args, **kwargs)

    dynamo.replace_call(module, run)


@dynamo.untraced
def _apply(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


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
