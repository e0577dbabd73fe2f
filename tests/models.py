"""Small models from transformers, with random weights."""

import torch
import transformers
from torch import nn

import fp8inductor

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def llama(**settings):
    config = transformers.LlamaConfig(**SIZES | {"use_cache": False} | settings)
    return transformers.LlamaForCausalLM(config)


def tokens():
    return torch.randint(3, SIZES["vocab_size"], (2, 16))


def linears(model, within=""):
    kinds = (nn.Linear, transformers.pytorch_utils.Conv1D)
    return {n for n, m in model.named_modules() if isinstance(m, kinds) and within in n}


def checkpointed(model, **settings):
    newer = getattr(model, "activation_checkpointing_enable", None)
    (newer or model.gradient_checkpointing_enable)(settings or None)
    return model.train()


def in_fp8(call, *inputs, **named):
    """The full names of the sites that run in FP8 in a call."""
    with fp8inductor.capture() as reports:
        call(*inputs, **named)
    return {site.name for report in reports for site in report.sites if site.converted}
