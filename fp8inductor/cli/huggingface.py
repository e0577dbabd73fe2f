"""Build a Hugging Face model, and the inputs of a training step."""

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
from . import batches
from .errors import UsageError, first_line

_TOKENS = 8192
_CPU_TOKENS = 256


def load(args: argparse.Namespace, device: str, weights: bool) -> tuple[Example, list[str]]:
    """Return an example and notes. Without `weights`, build a random bf16 model from the config."""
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

    with _load_errors(f"{name!r} as a Hugging Face model"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config.get_text_config().use_cache = config.use_cache = False
        notes = _truncate_layers(config.get_text_config(), args.layers) if args.layers else []
        # A model's class imports every optional package that is installed, and some log warnings.
        with contextlib.ExitStack() as stack:
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.WARNING)
            architecture = _architecture(transformers, config)
        if weights:
            model = architecture.from_pretrained(name, config=config, dtype="auto")
        else:
            with torch.device(device):
                model = architecture._from_config(config, dtype=torch.bfloat16).train()
                notes += _quantize_layers(model, device)

    if not weights:
        tokens = _CPU_TOKENS if device == "cpu" else _TOKENS
        inputs, note = batches.make_batch(model, args, tokens)
        inputs = batches.add_mask(inputs, args)
    elif "input_ids" in inspect.signature(model.forward).parameters:
        ids = _tokenize(transformers, args, config)
        inputs, note = batches.token_inputs(model, ids), batches.describe(ids)
    else:
        raise batches.unsupported_inputs(model, args)
    if args.inference and "labels" in inputs:
        labels = inputs.pop("labels")
        inputs |= {"decoder_input_ids": labels} if config.is_encoder_decoder else {}
    return Example(model, (), inputs), [note, *notes]


def _quantize_layers(model: Any, device: str) -> list[str]:
    """Give a meta model the layers that its FP8 checkpoint loads into, or return a note."""
    if not (settings := getattr(model.config, "quantization_config", None)):
        return []
    method = settings.get("quant_method", "bitsandbytes")
    is_fp8 = method == "fp8" or settings.get("format") == "float-quantized"
    if not (is_fp8 and device == "meta"):
        return [f"this is the 16-bit model, not the checkpoint as {method} has quantized it"]
    from transformers.quantizers import AutoHfQuantizer

    model.hf_quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=True)
    if method != "fp8":  # without a GPU, that one would switch to dequantizing
        model.hf_quantizer.validate_environment()
    model.hf_quantizer.preprocess_model(model, config=model.config, dtype=torch.bfloat16)
    return []


def _truncate_layers(config: Any, layers: int) -> list[str]:
    """Truncate the config to its first layers, including per-layer lists such as `layer_types`."""
    total = config.num_hidden_layers
    if layers > total:
        raise ValueError(f"--layers {layers} is over its {total} layers")
    for field, value in list(vars(config).items()):
        if "layer" in field and isinstance(value, list) and len(value) == total:
            setattr(config, field, value[:layers])
    config.num_hidden_layers = layers
    return [f"with {layers} of {total} layers, the output head weighs more than in the whole model"]


@contextlib.contextmanager
def _load_errors(what: str) -> Iterator[None]:
    """Re-raise errors as usage errors: transformers and huggingface_hub raise many kinds."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise UsageError(f"cannot load {what}: {first_line(error)}") from None


def _architecture(transformers: Any, config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    raise ValueError(f"transformers has no model for a {type(config).__name__}")


def _tokenize(transformers: Any, args: argparse.Namespace, config: Any) -> Tensor:
    source = args.text or resources.files(__package__) / "sample.txt"
    try:
        text = source.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read {source}: {getattr(error, 'strerror', error)}") from None
    with _load_errors(f"the tokenizer of {args.model!r}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise ValueError("it has no vocabulary")
    batch, length = args.batch_size or 1, batches.sequence_length(args, config, _CPU_TOKENS)
    ids = tokenizer(text, truncation=True, max_length=batch * length)["input_ids"]
    needed = batch * (args.seq_len or 2)
    if len(ids) < needed:
        origin = args.text or "the built-in text"
        raise UsageError(
            f"{origin} has {len(ids)} tokens, and {needed} are needed: give more --text"
        )
    return torch.tensor(ids[: len(ids) - len(ids) % batch]).view(batch, -1)
