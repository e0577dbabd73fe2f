"""One run of `bench.convergence`: a Llama that is trained from scratch in one precision."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fp8inductor
from fp8inductor.inspection import measure

BASE, NOISE = "bf16", "bf16-reseeded"
FP8_ARMS: dict[str, dict[str, Any]] = {"default": {}, "head-backward": {"head": "backward"}}
ARMS = (BASE, NOISE, *FP8_ARMS)
_BLOCK_LINEARS = 7


class Setup(NamedTuple):
    layers: int = 12
    width: int = 1536
    hidden: int = 4096
    heads: int = 12
    vocabulary: int = 8192
    context: int = 1024
    batch: int = 16
    learning_rate: float = 4e-4
    steps: int = 2800
    evaluations: int = 14
    held_out_batches: int = 16

    @property
    def tokens(self) -> int:
        return (self.held_out_batches + self.steps) * self.batch * self.context

    def rate(self, step: int) -> float:
        """It rises over the first twentieth of the steps, and falls to zero over the last half."""
        return self.learning_rate * min(20 * (step + 1) / self.steps, 1, 2 - 2 * step / self.steps)


TINY = Setup(2, 128, 256, 2, 384, 32, 4, 3e-3, steps=6, evaluations=2, held_out_batches=2)


def split(tokens: Tensor, setup: Setup, seed: int) -> tuple[Tensor, ...]:
    """Return the held-out batches, which all seeds share, and this seed's training batches."""
    windows = tokens.view(-1, setup.context).long()
    held_out = setup.held_out_batches * setup.batch
    order = torch.randperm(len(windows) - held_out, generator=torch.Generator().manual_seed(seed))
    windows = torch.cat([windows[:held_out], windows[held_out:][order]]).to(measure.device())
    return windows.unflatten(0, (-1, setup.batch)).split([setup.held_out_batches, setup.steps])


def _llama(setup: Setup, seed: int) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    settings: dict[str, Any] = {
        "vocab_size": setup.vocabulary,
        "hidden_size": setup.width,
        "intermediate_size": setup.hidden,
        "num_hidden_layers": setup.layers,
        "num_attention_heads": setup.heads,
        "use_cache": False,
    }
    torch.manual_seed(seed)
    with torch.device(measure.device()):
        return LlamaForCausalLM(LlamaConfig(**settings))


def _loss(model: Any, ids: Tensor) -> Tensor:
    with torch.autocast(ids.device.type, torch.bfloat16):
        return model(ids, labels=ids).loss


def _compiled(arm: str, plain: Any, ids: Tensor) -> Any:
    """Return a compiled model with `plain`'s parameters."""
    model = copy.deepcopy(plain, {id(x): x for x in plain.parameters()})
    if arm in FP8_ARMS:
        fp8inductor.prepare(model, FP8_ARMS[arm], policy="always", strict=True)
    else:
        for block in model.model.layers:
            block.compile(fullgraph=True)
    converted = sum(measure.first_step(lambda: _loss(model, ids).backward())[1].values())
    wanted = _BLOCK_LINEARS * plain.config.num_hidden_layers + ("head" in FP8_ARMS.get(arm, ()))
    if converted != (wanted := wanted if arm in FP8_ARMS else 0):
        raise RuntimeError(f"{arm} has {converted} linears in FP8, and should have {wanted}")
    return model


def train(setup: Setup, tokens: Tensor, arm: str) -> dict[str, Any]:
    """Return the loss of each step, and the held-out loss by step, which is that of eager bf16."""
    seed = int(arm == NOISE)
    plain, shape = _llama(setup, seed), (setup.batch, setup.context)
    model = _compiled(arm, plain, torch.randint(setup.vocabulary, shape, device=measure.device()))
    held_out, batches = split(tokens, setup, seed)
    optimizer = torch.optim.AdamW(plain.parameters(), betas=(0.9, 0.95), fused=True)
    due = {setup.steps * (x + 1) // setup.evaluations for x in range(setup.evaluations)}
    losses, curve = [], {}
    for step, ids in enumerate(batches, 1):
        optimizer.zero_grad()
        (loss := _loss(model, ids)).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0, error_if_nonfinite=step in due)
        optimizer.param_groups[0]["lr"] = setup.rate(step - 1)
        optimizer.step()
        losses.append(loss.detach())
        if step in due:
            with torch.no_grad():
                curve[str(step)] = torch.stack([_loss(plain, x) for x in held_out]).mean().item()
            print(f"{arm}, step {step}: held-out loss {curve[str(step)]:.4f}", flush=True)
    # Gradients stay enabled, so that the training graph is reused.
    own = torch.stack([_loss(model, x).detach() for x in held_out]).mean().item()
    return {"training": torch.stack(losses).tolist(), "held_out": curve, "in_own_precision": own}
