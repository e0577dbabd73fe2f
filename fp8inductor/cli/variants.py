"""Sets a model up as `--lora`, `--checkpointing` and `--inference` ask."""

import argparse

from torch import nn

from .errors import UsageError, first_line


def apply(model: nn.Module, args: argparse.Namespace) -> nn.Module:
    if args.checkpointing:
        _checkpoint(model)
    if args.lora:
        model = _with_adapters(model, args.lora)
    return model.eval() if args.inference else model


def _checkpoint(model: nn.Module) -> None:
    if not getattr(model, "supports_gradient_checkpointing", False):
        raise UsageError(
            f"--checkpointing needs a Hugging Face model that supports it, which "
            f"{type(model).__name__} is not: checkpoint it in your own function"
        )
    methods = ("activation_checkpointing_enable", "gradient_checkpointing_enable")  # newer first
    enable = next(getattr(model, name) for name in methods if hasattr(model, name))
    enable({"use_reentrant": False})


def _with_adapters(model: nn.Module, rank: int) -> nn.Module:
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError:
        raise UsageError("--lora needs `pip install peft`") from None
    # By default half of the adapters are zeros, on which a card draws less power.
    config = LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
    try:
        return get_peft_model(model, config, autocast_adapter_dtype=False)
    except ValueError as error:
        raise UsageError(f"--lora cannot adapt the model: {first_line(error)}") from None
