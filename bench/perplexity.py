"""Perplexity of pretrained models in fp32, under each recipe, and under torchao's of that name."""

import argparse
import copy
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.config import Float8LinearRecipeName

import fp8inductor
from fp8inductor.core import devices
from fp8inductor.core.recipes import RECIPES, Role

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
CONTEXT = 512


def language_reference() -> str:
    return "\n".join(dict.fromkeys(topics.values()))


def tokenize(name: str, text: str, windows: int) -> Tensor:
    """The start of `text` in model `name`'s tokens, as rows of `CONTEXT`."""
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids)
    return tokens.unfold(0, CONTEXT, CONTEXT)[:windows]


@torch.no_grad()
def perplexity(model: nn.Module, windows: Tensor) -> float:
    losses = [model(x, labels=x, use_cache=False).loss for x in windows.split(1)]
    return math.exp(torch.stack(losses).mean())


def under_torchao(model: nn.Module, recipe: str, emulate: bool) -> nn.Module:
    """It takes only `nn.Linear`s, so GPT-2's Conv1D layers become those first."""
    for name, module in list(model.named_modules()):
        if isinstance(module, transformers.pytorch_utils.Conv1D):
            linear = nn.Linear(*module.weight.shape)
            linear.weight, linear.bias = nn.Parameter(module.weight.t().contiguous()), module.bias
            model.set_submodule(name, linear)
    config = Float8LinearConfig.from_recipe_name(recipe)
    object.__setattr__(config, "emulate", emulate)
    return convert_to_float8_training(
        model, config=config, module_filter_fn=lambda _, name: name != "lm_head"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--windows", type=int, default=8, help=f"of {CONTEXT} tokens each")
    args = parser.parse_args()
    text = args.text.read_text() if args.text else language_reference()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    theirs = {name.value for name in Float8LinearRecipeName}
    for name in args.models:
        windows = tokenize(name, text, args.windows).to(device)
        plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        reference = perplexity(plain.to(device), windows)
        print(f"{name}: {reference:.3f} in fp32, on {windows.numel()} tokens", flush=True)
        for recipe in (r.name for r in RECIPES.values() if r.roles == tuple(Role)):
            if problem := devices.why_not(torch.device(device), None, RECIPES[recipe]):
                print(f"  {recipe:<20}{problem}", flush=True)
                continue
            options = {"recipe": recipe, "policy": "always", "strict": True}
            models = {recipe: fp8inductor.prepare(copy.deepcopy(plain), options)}
            if recipe in theirs:
                models[f"torchao {recipe}"] = under_torchao(
                    copy.deepcopy(plain), recipe, emulate=device == "cpu"
                )
            for label, model in models.items():
                found = perplexity(model, windows)
                print(f"  {label:<20}{found:9.3f}{found / reference - 1:+9.2%}", flush=True)


if __name__ == "__main__":
    main()
