"""Builds a Hugging Face model, and the inputs of a training step."""

import argparse
import contextlib
import inspect
import logging
import os
from collections.abc import Iterator
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from ..inspection.explain import Example
from .errors import UsageError, first_line

_FAKE_TOKENS = 8192
_FAKE_LENGTH = 2048
_REAL_LENGTH = 256
_IMAGES = 32
_PREDICTS_TOKENS = ("CausalLM", "LMHeadModel", "MaskedLM", "ConditionalGeneration")


def load(args: argparse.Namespace, weights: bool) -> tuple[Example, list[str]]:
    name = args.model
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise UsageError(f"{name} is not a Hugging Face folder: it has no config.json")
    if name.startswith((".", os.sep)) and not os.path.exists(name):
        raise UsageError(f"no such file or folder: {name}")
    try:
        import transformers
    except ImportError:
        raise UsageError(
            f"{name!r} is not file.py:function or module:function, "
            "and a Hugging Face model needs `pip install transformers`"
        ) from None

    with _loading(f"{name!r} as a Hugging Face model"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config.get_text_config().use_cache = config.use_cache = False
        with _quietly():
            architecture = _architecture(transformers, config)
        if weights:
            model = architecture.from_pretrained(name, config=config, dtype="auto")
        else:
            with torch.device("meta"):
                model = architecture._from_config(config, dtype=torch.bfloat16).train()

    accepted = inspect.signature(model.forward).parameters
    if "input_ids" in accepted:
        tokens = _text(transformers, args, config) if weights else _fake_text(args, config)
        inputs = {"input_ids": tokens}
        if "labels" in accepted and architecture.__name__.endswith(_PREDICTS_TOKENS):
            inputs["labels"] = tokens.clone()
        elif "decoder_input_ids" in accepted:
            inputs["decoder_input_ids"] = tokens.clone()
        note = f"the input is {tokens.shape[0]} x {tokens.shape[1]} tokens"
    elif not weights and "pixel_values" in accepted and hasattr(config, "image_size"):
        size = config.image_size
        sides = (size, size) if isinstance(size, int) else size
        shape = (args.batch_size or _IMAGES, getattr(config, "num_channels", 3), *sides)
        inputs = {"pixel_values": torch.empty(shape, dtype=model.dtype, device="meta")}
        note = f"the input is {shape[0]} images"
    else:
        raise UsageError(
            f"cannot make up {model.main_input_name} for {name}: "
            "write a function that returns the model and its inputs"
        )
    return Example(model, (), inputs), [note]


@contextlib.contextmanager
def _loading(what: str) -> Iterator[None]:
    """transformers and the hub's client raise errors of many kinds, none from the user's code."""
    try:
        yield
    except Exception as error:
        raise UsageError(f"cannot load {what}: {first_line(error)}") from None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A model's class imports every optional package that is installed, and some log warnings."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(level)


def _architecture(transformers: Any, config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    raise ValueError(f"transformers has no model for a {type(config).__name__}")


def _length(args: argparse.Namespace, config: Any, default: int) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    if args.seq_len and 0 < limit < args.seq_len:
        raise UsageError(f"--seq-len {args.seq_len} is over the model's {limit} positions")
    # RoBERTa's 514 positions hold 512 tokens.
    return args.seq_len or (min(default, limit - limit % 8 or limit) if limit > 0 else default)


def _fake_text(args: argparse.Namespace, config: Any) -> Tensor:
    length = _length(args, config, _FAKE_LENGTH)
    batch = args.batch_size or max(_FAKE_TOKENS // length, 1)
    return torch.empty(batch, length, dtype=torch.long, device="meta")


def _text(transformers: Any, args: argparse.Namespace, config: Any) -> Tensor:
    source = args.text or resources.files(__package__) / "sample.txt"
    try:
        text = source.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read {source}: {getattr(error, 'strerror', error)}") from None
    with _loading(f"the tokenizer of {args.model!r}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise ValueError("it has no vocabulary")
    batch, length = args.batch_size or 1, _length(args, config, _REAL_LENGTH)
    ids = tokenizer(text, truncation=True, max_length=batch * length)["input_ids"]
    needed = batch * (args.seq_len or 2)
    if len(ids) < needed:
        origin = args.text or "the built-in text"
        raise UsageError(
            f"{origin} has {len(ids)} tokens, and {needed} are needed: give more --text"
        )
    return torch.tensor(ids[: len(ids) - len(ids) % batch]).view(batch, -1)
