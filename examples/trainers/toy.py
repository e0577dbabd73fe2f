"""A model and a text that the examples can train on a CPU. Put your own in their place."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

STEPS, BATCH = 30, 8
OPTIONS = {"policy": "always"}  # on a GPU, the default would find these matmuls too small to gain


def model() -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=2, use_cache=False, **sizes)
    return LlamaForCausalLM(config)


def dataset() -> Any:
    text = torch.tensor(list(Path(argparse.__file__).read_bytes()))
    return [{"input_ids": x, "labels": x} for x in text.unfold(0, 64, 64)[: STEPS * BATCH]]
