"""Writes small random training jobs under `prepare`, as Python source.

A job is its settings and a list of actions, each with a seed of its own. Any action can be taken
out, which is how a failure is shrunk.
"""

import random
import textwrap
from collections import defaultdict
from dataclasses import dataclass, replace

from fp8inductor.core.recipes import RECIPES
from tests.differential.programs import Program, Step

_TEMPLATE = """\
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

OPTIONS = {options}
FUSED_LOSS = {s.fused_loss}
{model}

def job(device, prepare):
    model, results, handles = build().to(device, torch.{s.dtype}).train(), {{}}, []
{before_prepare}
    model = prepare(model)
    data = torch.Generator().manual_seed(1)
    for step in range(2):
        if step == 0:
{first_step}
        else:
{second_step}
        for part in range({s.micro_batches}):
            at, ids = f"of {{step}}.{{part}}", torch.randint(96, (2, 16), generator=data).to(device)
            with torch.autocast(device, torch.bfloat16, {s.autocast}):
                loss, logits = loss_and_logits(model, ids)
{before_backward}
            loss.backward()
{after_backward}
            results |= {{f"loss {{at}}": loss, f"logits {{at}}": logits}}
        for name, weight in model.named_parameters():
            if weight.grad is not None:
                results[f"{{name}}.grad of {{step}}"] = weight.grad.clone()
            with torch.no_grad():
                weight.mul_(-1.25)  # an update that a stale copy would miss
        model.zero_grad({s.set_to_none})
    return results
"""

_PLAIN = """

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(64)
        self.mlp = nn.Sequential(nn.Linear(64, 48), nn.Tanh(), nn.Linear(48, 64))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lm_head = nn.Embedding(96, 64), nn.Linear(64, 96, bias=False)
        self.layers = nn.ModuleList(Block() for _ in range({s.blocks}))

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = {call}
        logits = self.lm_head(x)
{before_loss}
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()), logits


build = Model


def loss_and_logits(model, ids):
    return model(ids)
"""

_LLAMA = """

def build():
    from tests.models import checkpointed, llama

    model = llama(num_hidden_layers={s.blocks}, initializer_range=0.1)
    return {built}


def loss_and_logits(model, ids):
    at = torch.arange(16, device=ids.device)
    mask = torch.stack([at < 16, at < 9])
    output = model(ids, {inputs})
    return output.loss, output.logits{real}
"""

_MASKS = {
    "": "labels=ids",
    "ignored padding": "mask, labels=ids.masked_fill(~mask, -100)",
    "counted padding": "mask, labels=ids",
    "left padding": "mask.flip(1), labels=ids",
    "documents": "position_ids=torch.stack([at % 7, at % 11]), labels=ids",
}

_IN_A_BLOCK = {
    False: ("", ".norm", ".mlp", ".mlp.0", ".mlp.1", ".mlp.2"),
    True: ("", ".input_layernorm", ".self_attn.v_proj", ".mlp", ".mlp.up_proj", ".mlp.down_proj"),
}


@dataclass(frozen=True)
class Settings:
    """The defaults are the simplest, to which a failure is shrunk."""

    llama: bool = False
    blocks: int = 2
    dtype: str = "float32"
    autocast: bool = False
    reentrant: bool | None = None
    """Of each block's checkpoint. None for no checkpoint."""
    micro_batches: int = 1
    set_to_none: bool = True
    recipe: str = "rowwise"
    head: str = "high"
    cache_weights: bool = False
    cuda_graphs: str = "never"
    monitor_every: int = 0
    fp8_frozen_weights: bool = False
    mask: str = ""
    """A Llama's. Outputs at ignored padding mean nothing, so nothing may read them."""
    fused_loss: bool = False
    """Whether a Llama's head is fused with its loss although its logits are few."""


class Writer:
    """What an action writes with. Lines go into one of the template's places."""

    def __init__(self, settings):
        self.settings, self.random = settings, random.Random(0)
        self.lines = defaultdict(list)

    def choose(self, *choices):
        return self.random.choice(choices)

    def module(self):
        s = self.settings
        if self.random.random() < 0.15 and s.mask != "ignored padding":
            return "model.lm_head"
        layer = f"{'model.' * s.llama}layers.{self.random.randrange(s.blocks)}"
        return f"model.get_submodule({layer + self.choose(*_IN_A_BLOCK[s.llama])!r})"

    def between_steps(self, line):
        self.lines[self.choose("before_prepare", "first_step", "second_step")].append(line)

    def source(self):
        s = self.settings

        def place(name, depth):
            return textwrap.indent("\n".join(self.lines[name] or ["pass"]), "    " * depth)

        if s.fp8_frozen_weights:
            self.lines["before_prepare"].append(
                f"model.{'model.' * s.llama}layers[1].requires_grad_(False)"
            )
        reentrant = f"use_reentrant={s.reentrant}"
        model = (_LLAMA if s.llama else _PLAIN).format(
            s=s,
            call="layer(x)" if s.reentrant is None else f"checkpoint(layer, x, {reentrant})",
            built="model" if s.reentrant is None else f"checkpointed(model, {reentrant})",
            inputs=_MASKS[s.mask],
            real="[:, :9]" * (s.mask == "ignored padding"),
            before_loss=place("before_loss", 2),
        )
        names = ("recipe", "head", "cache_weights", "monitor_every", "fp8_frozen_weights")
        options = {name: getattr(s, name) for name in (*names, "cuda_graphs")}
        # A backward hook on the head takes it out of FP8, which `head` then reports.
        options |= {"policy": "always", "strict": s.head == "high"}
        depths = {"before_prepare": 1} | dict.fromkeys(
            ("first_step", "second_step", "before_backward", "after_backward"), 3
        )
        places = {name: place(name, depth) for name, depth in depths.items()}
        return _TEMPLATE.format(s=s, options=options, model=model, **places)


def module_hook(w):
    doubled = "tuple(x if x is None else 2 * x for x in {})"
    hook = w.choose(
        "register_forward_hook(lambda m, args, y: y * -2)",
        "register_forward_hook(lambda m, args, y: y + 1)",
        "register_forward_hook(torch.compiler.disable(lambda m, args, y: y * -2))",
        "register_forward_pre_hook(lambda m, args: (args[0] * -2, *args[1:]))",
        f"register_full_backward_hook(lambda m, dx, dy: {doubled.format('dx')})",
        f"register_full_backward_pre_hook(lambda m, dy: {doubled.format('dy')})",
    )
    w.between_steps(f"handles.append({w.module()}.{hook})")


def recording_hook(w):
    factor = 1 + w.random.random()  # Inductor would give two equal copies one buffer
    hook = f"lambda m, args, y: results.update({{'seen {factor}': y.detach() * {factor}}})"
    w.between_steps(f"handles.append({w.module()}.register_forward_hook({hook}))")


def weight_hook(w):
    hook = w.choose(
        "register_hook(lambda grad: grad * -2)",
        "register_post_accumulate_grad_hook(lambda weight: (weight.grad.mul_(2), None)[1])",
    )
    weights = f"{w.module()}.parameters()"
    w.between_steps(f"handles += [x.{hook} for x in {weights} if x.requires_grad]")


def removed_hook(w):
    module_hook(w)
    w.lines["second_step"].append("handles and handles.pop(0).remove()")


def frozen_module(w):
    w.between_steps(f"{w.module()}.requires_grad_(False)")


def evaluation(w):
    ids = "torch.arange(32, device=device).view(2, 16)"
    w.between_steps(f"results['evaluation'] = torch.no_grad()(loss_and_logits)(model, {ids})[1]")


def logits_before_the_loss(w):
    """A Llama's own code does nothing there."""
    w.lines["before_loss"].append(
        w.choose(
            *["logits = logits.float()"] * 3,
            "logits = 2 * torch.tanh(logits.float() / 2)",
            "logits = logits * 3",
            "logits.argmax(-1), logits.is_cuda, len(logits)",
            "logits = logits.clone(); logits[..., :40] *= 3",
            "logits.data.mul_(3)",
            "logits.requires_grad and logits.register_hook(lambda grad: grad * -2)",
        )
    )


def logits_are_read(w):
    w.lines["before_backward"].append(
        w.choose(
            "loss = loss + logits.float().square().mean()",
            "loss = loss + 0.1 * logits.float().logsumexp(-1).square().mean()",
            "results[f'softmax {at}'] = logits.detach().float().softmax(-1)",
        )
    )


def logits_are_edited(w):
    edit = w.choose("logits.data.neg_()", "logits.detach().neg_()", "logits.data[:, 3:] = 0")
    w.lines[w.choose("before_backward", "before_backward", "after_backward")].append(edit)


def logits_gradient(w):
    if w.settings.mask == "ignored padding":  # these logits are a slice, off the loss's path
        return
    if w.settings.head != "high":  # that option goes around the logits, and warns of it
        return
    if w.choose(True, False):
        w.lines["before_backward"].append("logits.register_hook(lambda grad: grad * -2)")
    else:
        w.lines["before_backward"].append("logits.retain_grad()")
        w.lines["after_backward"].append("results[f'gradient of logits {at}'] = logits.grad")


ACTIONS = {
    action.__name__: action
    for action in (
        *(module_hook, recording_hook, weight_hook, removed_hook, frozen_module, evaluation),
        *(logits_before_the_loss, logits_are_read, logits_are_edited, logits_gradient),
    )
}


class Job(Program):
    @property
    def source(self):
        writer = Writer(self.settings)
        for name, seed in self.steps:
            writer.random = random.Random(seed)
            ACTIONS[name](writer)
        return writer.source()


def generate(seed):
    rng = random.Random(seed)
    dtype = rng.choice(["float32", "bfloat16"])
    settings = Settings(
        llama=rng.random() < 0.2,
        blocks=rng.choice([2, 3]),
        dtype=dtype,
        autocast=dtype == "float32" and rng.random() < 0.5,
        reentrant=rng.choice([None, None, None, False, False, True]),
        micro_batches=rng.choice([1, 2, 3]),
        set_to_none=rng.random() < 0.7,
        recipe=rng.choice([*RECIPES, *["rowwise"] * 6]),
        head=rng.choice(["high", "high", "high", "backward", "all"]),
        cache_weights=rng.random() < 0.15,
        monitor_every=rng.choice([0, 0, 0, 0, 1, 2]),
        fp8_frozen_weights=rng.random() < 0.15,
        fused_loss=seed % 3 != 0,
        cuda_graphs="always" if seed % 4 == 1 else "never",
    )
    # Consecutive seeds go through all kinds of action, so that a short run has each of them.
    names = [list(ACTIONS)[seed % len(ACTIONS)], *rng.choices(list(ACTIONS), k=rng.randint(0, 3))]
    rng.shuffle(names)
    steps = tuple(Step(name, rng.getrandbits(32)) for name in names)
    return Job(replace(settings, mask=rng.choice([*_MASKS]) if settings.llama else ""), steps)
