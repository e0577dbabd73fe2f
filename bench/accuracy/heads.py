"""What each value of the option `head` does to a pretrained model's predictions and gradients."""

import argparse
import copy

import torch
import transformers
from torch import Tensor, nn

import fp8inductor

from .pretrained import MODELS, divergence, language_reference, tokenize

CASES = (("backward", False), ("all", False), ("high", True), ("backward", True), ("all", True))
"""A value of `head`, and whether the blocks run in FP8."""


def logits_and_gradient(model: nn.Module, windows: Tensor) -> tuple[list[Tensor], Tensor]:
    """Return the logits, and the gradient of all parameters as one vector."""
    logits = []
    for x in windows.split(1):
        output = model(x, labels=x, use_cache=False)
        output.loss.backward()
        logits.append(output.logits.detach())
    grads = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return logits, torch.cat(grads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--windows", type=int, default=4)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name in args.models:
        windows = tokenize(name, language_reference(), args.windows).to(device)
        plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        plain.to(device)
        logits, gradient = logits_and_gradient(copy.deepcopy(plain), windows)
        print(f"{name}, on {windows.numel()} tokens", flush=True)
        for head, blocks in CASES:
            exclude = [] if blocks else [f"{plain.base_model_prefix}.*"]
            options = {"head": head, "policy": "always", "exclude": exclude}
            model = fp8inductor.prepare(copy.deepcopy(plain), options)
            our_logits, ours = logits_and_gradient(model, windows)
            kl = sum(map(divergence, our_logits, logits)) / len(logits)
            error = (ours - gradient).double().norm() / gradient.double().norm()
            print(
                f"  head={head:<10}blocks in {'FP8 ' if blocks else 'fp32'}"
                f"  KL {kl:.4f}  gradient error {error:6.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
