"""The `export` command: load MODEL with its weights, and write an FP8 checkpoint."""

import argparse
import os
from pathlib import Path
from typing import Any

from torch import nn

from ..exporting import checkpoint, staging
from ..exporting.errors import CannotExportError, listed
from . import models
from .errors import Outcome, UsageError, as_usage_error, first_line

_TOKENIZER = (
    "tokenizer*",
    "vocab*",
    "*.model",
    "*.tiktoken",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)
_EXTRAS = (*_TOKENIZER, "chat_template*", "additional_chat_templates/*", "*processor_config.json")


def run(args: argparse.Namespace) -> Outcome:
    folder = Path(args.out)
    with as_usage_error(OSError):
        staging.check_free(folder)  # before the slow load
    if models.is_function(args.model):
        model, extras = models.load(args, "cpu", weights=True)[0].model, dict[str, Path]()
    else:
        model, extras = _load(args.model)
    try:
        summary = checkpoint.write(model, folder, args.options, extras)
    except CannotExportError as error:
        raise UsageError(first_line(error)) from None
    except OSError as error:
        reason = f"cannot write to {folder}: {error.strerror}" if error.strerror else error
        raise UsageError(str(reason).removeprefix("fp8inductor: ")) from None
    if summary is None:
        return Outcome("")
    has_tokenizer = any(Path(name).match(pattern) for name in extras for pattern in _TOKENIZER)
    note = "" if has_tokenizer else ". It has no tokenizer: save one there before serving"
    size = f"{summary.nbytes / 1e6:,.1f} MB"
    return Outcome(f"wrote {folder}: {summary.fp8_matrices} matrices in FP8, {size}{note}")


def _load(name: str) -> tuple[nn.Module, dict[str, Path]]:
    """Return a Hugging Face model, and the files that a server needs beside its weights."""
    if name.startswith((".", os.sep)) and not os.path.exists(name):
        raise UsageError(f"no such file or folder: {name}")
    if Path(name, "adapter_config.json").exists() and not Path(name, "config.json").exists():
        raise UsageError(f"{name} holds only an adapter. Save the result of merge_and_unload()")
    try:
        import huggingface_hub
        import transformers
    except ImportError:
        raise UsageError("a Hugging Face model needs `pip install transformers`") from None
    with as_usage_error(Exception, f"cannot load {name!r}: "):  # these libraries raise many kinds
        model = _from_pretrained(transformers, name)
        root = Path(name)
        if not root.is_dir():
            root = Path(huggingface_hub.snapshot_download(name, allow_patterns=list(_EXTRAS)))
    found = [file for pattern in _EXTRAS for file in root.glob(pattern) if file.is_file()]
    return model, {str(file.relative_to(root)): file for file in found}


def _from_pretrained(transformers: Any, name: str) -> nn.Module:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise ValueError("it is already quantised: its config has a quantization_config")
    known = [x for x in config.architectures or () if hasattr(transformers, x)]
    architecture = getattr(transformers, known[0] if known else "AutoModelForCausalLM")
    # With no dtype in the config, "auto" takes that of the stored weights.
    config.dtype = None
    model, report = architecture.from_pretrained(
        name, config=config, dtype="auto", output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"its files lack {listed(missing)}, which would be exported at random")
    return model
