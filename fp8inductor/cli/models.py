"""Load the MODEL argument as a model and its example inputs."""

import argparse
import difflib
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..compat import dispatch
from ..inspection.explain import ADOPTED, Example
from ..storage import checkpoints, freezing
from . import huggingface
from .errors import UsageError, as_usage_error, file_access


def is_function(spec: str) -> bool:
    """Return whether MODEL names a function, rather than a Hugging Face model."""
    return not os.path.isdir(spec) and (":" in spec or spec.endswith(".py"))


def load(args: argparse.Namespace, device: str, weights: bool = False) -> tuple[Example, list[str]]:
    """Return the example, and notes on assumptions. A Hugging Face model is built on `device`."""
    if is_function(args.model):
        example, notes = _from_function(args, device), list[str]()
    else:
        example, notes = huggingface.load(args, device, weights)
    if args.checkpointing:
        _apply_ac(example.model)
    model = _apply_lora(example.model, args.lora) if args.lora else example.model
    if device != "meta" and args.command != "export":  # once, since its copies share parameters
        with as_usage_error(checkpoints.CannotAdoptError):
            notes += [ADOPTED] if checkpoints.adopt(model) else []
        freezing.thaw_trained(model)
    return example._replace(model=model.eval() if args.inference else model), notes


def _apply_ac(model: nn.Module) -> None:
    if not getattr(model, "supports_gradient_checkpointing", False):
        raise UsageError(
            f"--checkpointing needs a Hugging Face model that supports it, which "
            f"{type(model).__name__} is not: checkpoint it in your own function"
        )
    # transformers 5.27 has the first name, and older releases may have only the second.
    methods = ("activation_checkpointing_enable", "gradient_checkpointing_enable")
    enable = next(getattr(model, name) for name in methods if hasattr(model, name))
    enable({"use_reentrant": False})


def _apply_lora(model: nn.Module, rank: int) -> nn.Module:
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError:
        raise UsageError("--lora needs `pip install peft`") from None
    # By default lora_B is all zeros, on which a GPU draws less power.
    config = LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
    with as_usage_error(ValueError, "--lora cannot adapt the model: "):
        return get_peft_model(model, config, autocast_adapter_dtype=False)


def _from_function(args: argparse.Namespace, device: str) -> Example:
    place, _, name = args.model.rpartition(":")
    if not place or not name.isidentifier():
        path = args.model.removesuffix(":")
        missing = path.endswith(".py") and not os.path.exists(path)
        problem = f"no such file: {path}" if missing else f"{args.model!r} names no function"
        raise UsageError(f"{problem}. Write file.py:function or module:function")
    for flag in ("batch_size", "seq_len", "text", "layers", "padding", "documents"):
        if getattr(args, flag) is not None:
            raise UsageError(
                f"--{flag.replace('_', '-')} is for Hugging Face models: {name}() gives the inputs"
            )
    is_file = place.endswith(".py") or os.sep in place
    function = _get_function(_import_file(Path(place)) if is_file else _import(place), place, name)
    return _to_example(_call_on_meta(function) if device == "meta" else function(), args.model)


def _import_file(path: Path) -> ModuleType:
    with file_access(f"read {path}"):
        path.read_bytes()
    sys.path[:0] = [str(path.resolve().parent), os.getcwd()]
    # Dynamo imports a function's module by name. That name must not displace another module.
    name = re.sub(r"\W", "_", path.stem)
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    if spec is None or spec.loader is None:
        raise UsageError(f"{path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name!r} is neither a .py file nor a module's name")
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # an import inside the user's module
            raise
        raise UsageError(f"no module named {name!r}") from None


def _get_function(module: ModuleType, place: str, name: str) -> Callable[[], Any]:
    if not hasattr(module, name):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        hint = "".join(
            f". Did you mean {x!r}?" for x in difflib.get_close_matches(name, functions, 1)
        )
        raise UsageError(f"{place} has no function {name!r}{hint}")
    function = getattr(module, name)
    if not callable(function) or isinstance(function, nn.Module):
        raise UsageError(f"{place}:{name} is of type {type(function).__name__}, not a function")
    if problem := _bind_error(function, (), {}):
        raise UsageError(f"{place}:{name} must take no arguments: {problem}")
    return function


def _bind_error(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> str:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    except ValueError:  # no signature, as for a TorchScript method
        pass
    return ""


def _to_example(result: Any, spec: str) -> Example:
    match result:
        case (nn.Module() as model, tuple() | list() as inputs):
            return _to_example((model, inputs, {}), spec)
        case (nn.Module() as model, Mapping() as kwargs):
            return _to_example((model, (), kwargs), spec)
        case (nn.Module() as model, tuple() | list() as inputs, Mapping() as kwargs):
            if problem := _bind_error(model.forward, tuple(inputs), kwargs):
                raise UsageError(
                    f"the inputs from {spec} do not fit the model's forward: {problem}"
                )
            return Example(model, tuple(inputs), dict(kwargs))
        case tuple() | list():
            found = f"({', '.join(type(x).__name__ for x in result)})"
        case _:
            found = "None" if result is None else type(result).__name__
    raise UsageError(
        f"{spec} must return (model, tuple of example inputs), not {found}. "
        "Keyword inputs go in a dict, after the tuple or in its place"
    )


def _call_on_meta(function: Callable[[], Any]) -> Any:
    try:
        with torch.device("meta"), _ForceMeta():
            return function()
    except Exception as error:
        # `.item()` and `from_pretrained` need real tensors. Any other error is the user's.
        if "meta" not in str(error).lower():
            raise
    return function()


class _ForceMeta(TorchFunctionMode):
    """Override an explicit `device=`, `.to()` or `.cuda()`, unlike ``torch.device("meta")``."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.cuda, Tensor.cpu):
            return args[0]
        if func is Tensor.to:
            return args[0].to(dtype=dispatch.parse_to_dtype(*args[1:], **kwargs))
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": "meta"}
        return func(*args, **kwargs)
