"""The text of `bench.convergence`: Python source, in a BPE vocabulary that is trained on it."""

import array
import itertools
import random
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor

_FILE_CHARACTERS = 50_000
"""Only so much of a file is read, or a few generated tables would be much of the text."""
_SAMPLE_CHARACTERS_PER_WORD = 600
"""How much text the vocabulary is trained on, for each of its entries."""
_FILES_AT_ONCE = 1024


def installed_source() -> list[Path]:
    return sorted({Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")})


def _texts(folders: Sequence[Path]) -> Iterator[str]:
    """Distinct files, in a fixed random order."""
    files = sorted({file for folder in folders for file in folder.rglob("*.py")})
    random.Random(0).shuffle(files)
    seen = {""}
    for file in filter(Path.is_file, files):
        with file.open(encoding="utf-8", errors="replace") as stream:
            text = stream.read(_FILE_CHARACTERS)
        if text not in seen:
            seen.add(text)
            yield text


def tokenize(folders: Sequence[Path], vocabulary: int, count: int) -> Tensor:
    """`count` tokens of the Python files under `folders`."""
    texts, batch, size = _texts(folders), [], 0
    while size < _SAMPLE_CHARACTERS_PER_WORD * vocabulary and (text := next(texts, None)):
        batch.append(text)
        size += len(text)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(batch, vocabulary, show_progress=False)
    tokens = array.array("h")
    while batch:
        for encoding in tokenizer.encode_batch(batch):
            tokens.extend(encoding.ids)
        if len(tokens) >= count:
            return torch.frombuffer(tokens, dtype=torch.int16)[:count].clone()
        batch = list(itertools.islice(texts, _FILES_AT_ONCE))
    raise ValueError(f"the text has {len(tokens):,} tokens, and not repeating it takes {count:,}")
