"""Compiles a model in place, block by block, and notices what then still runs in high precision."""

import functools
import glob
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from .. import backend
from ..cache.weights import watch_state_dicts
from ..compat import dynamo, sources
from ..core.diagnostics import fp8_did_not_run, warn_once
from ..core.options import Options, parse
from ..planning import linears, plan, rules, torchao_layers
from ..planning.heads import is_output_head
from ..reporting import names
from . import blocks, checkpoints
from .all_gather import enable_fp8_all_gather
from .calls import (
    SKIPPED,
    compiled_call,
    expecting_graphs,
    linear_call,
    replace_call,
    with_fused_heads,
)
from .uncalled import UncalledLinears

_Model = TypeVar("_Model", bound=nn.Module)

_OUTSIDE = (
    "{name} never reaches the backend and runs in high precision, because it is outside the "
    "repeated blocks. Name it in `include` to convert it, or in `exclude` to leave it"
)
_NOT_A_LINEAR = (
    "{name} is included, but it is neither a linear nor in a repeated block, so it runs in high "
    "precision. torch.compile(model, backend='fp8') reaches it"
)
_NO_HEAD = (
    "`head` is set, but prepare knows no linear of this model as its output head, so the head runs "
    "in high precision. Name it in `include`, or use torch.compile(model, backend='fp8')"
)
_OVERRULED = (
    "the prepared model ran without the FP8 backend. If a trainer compiles it a second time, turn "
    "its torch_compile or dynamo_backend off. If not, TORCH_LOGS=graph_breaks,recompiles says why"
)


def prepare(model: _Model, options: Mapping[str, Any] | None = None) -> _Model:
    """Compile `model` in place with the FP8 backend, per repeated block if it has any.

    `include` and `exclude` match full names. Returns `model`.
    """
    settings, patches = parse(options)
    if not isinstance(model, nn.Module):
        raise TypeError(f"fp8inductor: prepare takes an nn.Module, not {type(model).__name__}")
    if "_orig_mod" in dict(model.named_children()):
        raise TypeError("fp8inductor: prepare takes the model itself, not torch.compile's wrapper")
    if isinstance(model, DistributedDataParallel):
        prepare(model.module, options)
        return model
    if any(torchao_layers.is_fp8_layer(type(module)) for module in model.modules()):
        fp8_did_not_run(torchao_layers.ADVICE, strict=settings.strict)
        return model

    if settings.cache_weights:
        watch_state_dicts(model)
    by_name = rules.stamp(model, settings)
    _warn_of_idle_patterns(model, settings)
    regions, left_out = _choose_regions(model, by_name, settings)
    _warn_of_unreached_weights(model, regions, by_name, settings)
    _warn_of_unknown_head(model, regions, by_name, settings)

    compiler = backend.Compiler(settings, patches, stamped=True)
    uncalled = _included_linears(model, regions, by_name, settings)
    calls = {
        region: uncalled.watching_region(region, compiled_call(region, compiler, len(regions)))
        for region in regions
    }
    for module, name in names.of_modules(model).items():
        if module in calls and module is not model and blocks.is_linear(module):
            message = SKIPPED.format(name=name)
            calls[module] = expecting_graphs(calls[module], message, settings.strict)
    root = calls.get(model) or with_fused_heads(model, calls, by_name, compiler)
    root = uncalled.watching_model(checkpoints.inside_blocks(regions, root))
    if settings.fp8_all_gather:
        exclude = [*settings.exclude, *map(glob.escape, left_out)]
        root = _gathering_in_fp8(model, root, {**(options or {}), "exclude": exclude})
    calls[model] = expecting_graphs(root, _OVERRULED, settings.strict)
    for module, call in calls.items():
        replace_call(module, call)
    return model


def _choose_regions(
    model: nn.Module, by_name: Mapping[str, rules.Rule], options: Options
) -> tuple[list[nn.Module], list[str]]:
    """The modules to compile, and the linears outside them. Any that FP8 misses will warn."""
    regions = blocks.repeated(model) or [model]
    inside = _modules_in(regions)
    left_out = []
    for module, name in names.of_modules(model).items():
        if not blocks.is_linear(module) or module in regions:
            continue
        rule = by_name.get(name) or rules.by_name(name, options)
        is_head = rule.is_wanted_head(options) and _is_wanted(module, options)
        if module not in inside and (is_head or (rule.included and not rule.excluded)):
            regions.append(module)
            continue
        if module not in inside:
            left_out.append(name)
        call = linear_call(module) if module in inside else dynamo.plain_call(module)
        is_plain = not rule.keeps_high_precision and (rule.included or _is_wanted(module, options))
        if is_plain or is_head:
            message = SKIPPED if module in inside else _OUTSIDE
            folded = re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
            call = expecting_graphs(call, message.format(name=folded), options.strict)
        replace_call(module, call)
    return regions, left_out


def _included_linears(
    model: nn.Module,
    regions: Sequence[nn.Module],
    by_name: Mapping[str, rules.Rule],
    options: Options,
) -> UncalledLinears:
    """Watches the linears that are compiled on their own."""
    in_blocks = _modules_in([region for region in regions if not blocks.is_linear(region)])
    outside = {
        module: name
        for module, name in names.of_modules(model).items()
        if blocks.is_linear(module) and module not in in_blocks and module is not model
    }
    heads = [module for module, name in outside.items() if name in by_name and by_name[name].head]
    included = {module: name for module, name in outside.items() if module in regions}
    return UncalledLinears(included, heads[0] if len(heads) == 1 else None, options.strict)


def _modules_in(regions: Sequence[nn.Module]) -> set[nn.Module]:
    return {module for region in regions for module in region.modules()}


def _warn_of_unreached_weights(
    model: nn.Module,
    regions: Sequence[nn.Module],
    by_name: Mapping[str, rules.Rule],
    options: Options,
) -> None:
    compiled = _modules_in(regions)
    for name, module, attribute in rules.weights(model):
        wanted = by_name[name].included and not by_name[name].excluded
        if wanted and module not in compiled and _may_be_a_weight(module, attribute):
            fp8_did_not_run(_NOT_A_LINEAR.format(name=name), strict=options.strict)


def _warn_of_unknown_head(
    model: nn.Module,
    regions: Sequence[nn.Module],
    by_name: Mapping[str, rules.Rule],
    options: Options,
) -> None:
    """A head may be a bare parameter, or an embedding that `forward` multiplies by."""
    if options.head == "high" or model in regions or any(map(blocks.is_linear, regions)):
        return
    layers = [name for x, name in names.of_modules(model).items() if blocks.is_linear(x)]
    if not any(is_output_head(by_name[name].head) for name in layers if name in by_name):
        fp8_did_not_run(_NO_HEAD, strict=options.strict)


def _warn_of_idle_patterns(model: nn.Module, options: Options) -> None:
    sites = rules.site_names(model)
    for option, patterns in (("include", options.include), ("exclude", options.exclude)):
        for pattern in patterns:
            if not any(rules.matching(name, [pattern]) for name in sites):
                example = f", such as {sites[len(sites) // 2]!r}" if sites else ""
                warn_once(
                    f"the {option} pattern {pattern!r} matches no linear. "
                    f"It must match a whole name{example}"
                )


def _may_be_a_weight(module: nn.Module, attribute: str) -> bool:
    """Of torch's own layers, only the linears have a matmul that could be converted."""
    is_other_layer = dynamo.is_stock(module) and not blocks.is_linear(module)
    return sources.may_be_a_matrix(getattr(module, attribute)) and not is_other_layer


def _is_wanted(linear: nn.Module, options: Options) -> bool:
    """Where FSDP1 has flattened the parameters, their shapes are read from the modules."""
    matrices = [parameter.shape for parameter in linear.parameters() if parameter.dim() > 1]
    shapes = matrices or filter(None, map(linears.weight_shape, linear.modules()))
    return options.policy == "always" or any(min(shape) >= plan.MIN_WEIGHT for shape in shapes)


def _gathering_in_fp8(
    model: nn.Module, call: Callable[..., Any], options: Mapping[str, Any]
) -> Callable[..., Any]:
    """A trainer may shard the model after `prepare`, so the first call looks again."""

    def enable() -> bool:
        sharded = any(isinstance(module, FSDPModule) for module in model.modules())
        if sharded:
            enable_fp8_all_gather(model, options)
        return sharded

    if enable():
        return call
    enable_once = torch.compiler.disable(functools.cache(enable))

    @dynamo.untraced
    def run(*args: Any, **kwargs: Any) -> Any:
        enable_once()
        return call(*args, **kwargs)

    return run
