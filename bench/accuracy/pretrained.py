"""How far each recipe, and torchao's of that name, moves a pretrained model's predictions.

The measure is the KL divergence from the fp32 model, in nats per token. Rounding can move
perplexity either way, so that takes far more text to rank recipes.
"""

import argparse
import copy
import math
from collections.abc import Mapping
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.config import Float8LinearRecipeName

import fp8inductor
from fp8inductor.core import devices
from fp8inductor.core.recipes import RECIPES, GemmRole

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
CONTEXT = 512


def language_reference() -> str:
    return "\n".join(dict.fromkeys(topics.values()))


def tokenize(name: str, text: str, windows: int) -> Tensor:
    """Return the start of `text` in model `name`'s tokens, as rows of `CONTEXT`."""
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids)
    return tokens.unfold(0, CONTEXT, CONTEXT)[:windows]


def divergence(logits: Tensor, reference: Tensor) -> float:
    """KL(reference || logits), averaged over tokens."""
    ours, exact = (x.detach().flatten(0, -2).log_softmax(-1) for x in (logits, reference))
    return F.kl_div(ours, exact, reduction="batchmean", log_target=True).item()


@torch.no_grad()
def compare(
    plain: nn.Module, models: Mapping[str, nn.Module], windows: Tensor
) -> dict[str, Tensor]:
    """Return a row for each window: the divergence from `plain`, and the rise in loss."""
    rows: dict[str, list[tuple[float, float]]] = {label: [] for label in models}
    for x in windows.split(1):
        exact = plain(x, labels=x, use_cache=False)
        for label, model in models.items():
            found = model(x, labels=x, use_cache=False)
            rise = (found.loss - exact.loss).item()
            rows[label].append((divergence(found.logits, exact.logits), rise))
    return {label: torch.tensor(x) for label, x in rows.items()}


def under_torchao(model: nn.Module, recipe: str, emulate: bool) -> nn.Module:
    """Convert with torchao. It takes only `nn.Linear`s, so GPT-2's Conv1Ds become those first."""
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
    all_fp8 = [recipe.name for recipe in RECIPES.values() if recipe.roles == tuple(GemmRole)]
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=all_fp8)
    args = parser.parse_args()
    text = args.text.read_text() if args.text else language_reference()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    theirs = {name.value for name in Float8LinearRecipeName}
    for name in args.models:
        windows = tokenize(name, text, args.windows).to(device)
        plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        plain.to(device)
        print(f"{name}, on {windows.numel()} tokens", flush=True)
        models = {}
        for recipe in args.recipes:
            if problem := devices.why_not(torch.device(device), None, RECIPES[recipe]):
                print(f"  {recipe:<20}{problem}", flush=True)
                continue
            options = {"recipe": recipe, "policy": "always", "strict": True}
            models[recipe] = fp8inductor.prepare(copy.deepcopy(plain), options)
            if recipe in theirs:
                models[f"torchao {recipe}"] = under_torchao(
                    copy.deepcopy(plain), recipe, emulate=device == "cpu"
                )
        for label, rows in compare(plain, models, windows).items():
            kl, rise = rows.unbind(1)
            standard_error = kl.std() / math.sqrt(len(kl))
            print(
                f"  {label:<20}KL {kl.mean():.4f} +- {standard_error:.4f}"
                f"  perplexity {rise.mean().expm1():+7.2%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
