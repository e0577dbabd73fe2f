"""The flags, the model and the text of these examples."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import HfArgumentParser

sys.path.append(str(Path(__file__).parents[1] / "trainers"))
import toy


@contextlib.contextmanager
def parse(kind: type, **defaults: Any) -> Iterator[tuple[str, Any]]:
    """Yield the model's name and the trainer's config. The default model is a small random one."""
    parser = HfArgumentParser(kind)
    parser.add_argument("--model", help="a Hugging Face name or folder")
    with tempfile.TemporaryDirectory() as folder:
        parser.set_defaults(
            output_dir=folder,
            bf16=True,
            use_cpu=not toy.ON_GPU,
            max_steps=10,
            learning_rate=toy.RATE / 10,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            **defaults,
        )
        config, own = parser.parse_args_into_dataclasses()
        if not own.model:
            toy.model().save_pretrained(folder)
            toy.tokenizer().save_pretrained(folder)
        yield own.model or folder, config


def texts() -> list[str]:
    return [passage[1:].decode() for passage in toy.passages()]
