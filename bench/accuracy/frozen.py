"""Held-out loss after the same LoRA fine-tune on a bf16 base and on one that is stored in FP8.

python -m bench.accuracy.frozen --out frozen.json
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

import fp8inductor
from fp8inductor.inspection import measure

from ..common.intervals import estimate
from .pretrained import MODELS, language_reference

_RANK, _LEARNING_RATE = 16, 5e-4


def build(name: str, seed: int) -> Any:
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    base.config.use_cache = False
    base.enable_input_require_grads()  # all blocks then share one graph
    torch.manual_seed(seed)
    lora = peft.LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear")
    return peft.get_peft_model(base, lora).to(measure.device())


def train(model: Any, windows: Tensor) -> None:
    """Take one step on each window, while the learning rate falls to zero."""
    optimizer = torch.optim.AdamW(
        [x for x in model.parameters() if x.requires_grad], _LEARNING_RATE
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(windows))
    for x in windows.split(1):
        model(x, labels=x).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


@torch.no_grad()
def loss(model: Any, windows: Tensor) -> float:
    return torch.stack([model(x, labels=x).loss for x in windows.split(1)]).mean().item()


def run_pair(name: str, seed: int, windows: Tensor, held_out: Tensor) -> dict[str, float]:
    """Both runs start from the same adapters, and see the same windows in the same order."""
    plain = build(name, seed)
    found = {"untrained": loss(plain, held_out)}
    train(plain, windows)
    found["bf16"] = loss(plain, held_out)
    frozen = fp8inductor.prepare(build(name, seed), fp8_frozen_weights=True, strict=True)
    train(frozen, windows)
    found["fp8"] = loss(frozen, held_out)
    peft.set_peft_model_state_dict(plain, peft.get_peft_model_state_dict(frozen))
    return found | {"fp8's adapters on bf16": loss(plain, held_out)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODELS[1])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--held-out", type=int, default=16, help="windows")
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    ids = transformers.AutoTokenizer.from_pretrained(args.model)(language_reference()).input_ids
    windows = torch.tensor(ids, device=measure.device()).unfold(0, args.context, args.context)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    held_out, rest = windows[: args.held_out], windows[args.held_out :]
    if len(rest) < args.steps:
        parser.error(f"the text has {len(rest)} windows to train on, and --steps is {args.steps}")
    runs = []
    for seed in range(args.seeds):
        order = torch.randperm(len(rest), generator=torch.Generator().manual_seed(seed))
        runs.append(run_pair(args.model, seed, rest[order[: args.steps]], held_out))
        args.out.write_text(json.dumps(runs))
        print(f"seed {seed}:", runs[-1], flush=True)
    for arm in runs[0]:
        mean = sum(run[arm] for run in runs) / len(runs)
        gap = estimate([100 * (run[arm] / run["bf16"] - 1) for run in runs])
        print(f"{arm:<26}{mean:.4f}  {gap.mean:+.2f}% +- {gap.margin or math.nan:.2f}%")


if __name__ == "__main__":
    main()
