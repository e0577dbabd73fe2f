"""A model and a text that the examples can train in a minute. Put your own in their place."""

import argparse
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

ON_GPU = torch.cuda.is_available()
STEPS, BATCH = 30, 8
WIDTH, LENGTH, RATE = (2048, 1024, 2e-4) if ON_GPU else (64, 64, 5e-3)
OPTIONS = {} if ON_GPU else {"policy": "always"}

_TEXT = Path(argparse.__file__).read_bytes()


def model() -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH if ON_GPU else 2 * WIDTH}
    sizes["num_attention_heads"] = max(4, WIDTH // 128)
    config = LlamaConfig(vocab_size=256, num_hidden_layers=2, use_cache=False, **sizes)
    return LlamaForCausalLM(config)


def tokenizer() -> PreTrainedTokenizerFast:
    """One token for each character."""
    characters = Tokenizer(models.BPE({chr(n): n for n in range(256)}, merges=[]))
    return PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="\x03", pad_token="\x04")


def passages() -> list[bytes]:
    return [_TEXT[64 * n :][:LENGTH] for n in range(STEPS * BATCH)]


def dataset() -> Any:
    return [{"input_ids": x, "labels": x} for x in torch.tensor([list(x) for x in passages()])]
