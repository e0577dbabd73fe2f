"""Writes small random programs around matmuls, as Python source.

A program is its settings and a list of steps, each with a seed of its own. Any step can be taken
out and the rest is still a program, which is how a failure is shrunk.
"""

import contextlib
import random
import textwrap
from dataclasses import dataclass, replace
from typing import NamedTuple

from fp8inductor.core.recipes import RECIPES
from tests.differential.steps import FAVOURABLE, STEPS

_TEMPLATE = """\
import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

OPTIONS = {options}
SHAPES = {shapes}  # of the input, in each step
DTYPE, AUTOCAST, DYNAMIC = torch.{s.dtype}, {s.autocast}, {s.dynamic}
TRAINS, INPUT_REQUIRES_GRAD = {s.trains}, {s.input_requires_grad}
UNUSED_OUTPUTS, FUSED_LOSS = {unused}, {s.fused_loss}
TP_PLAN, EXPERT_PARALLEL = {{{plan}}}, {exchanges}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
{members}

    def forward(self, x):
{body}
"""


@dataclass(frozen=True)
class Settings:
    """The defaults are the simplest, to which a failure is shrunk."""

    recipe: str = "rowwise"
    dtype: str = "float32"
    autocast: bool = False
    dynamic: bool = False
    tokens: tuple[int, ...] = (32,)
    width: int = 64
    trains: bool = True
    input_requires_grad: bool = True
    head: str = "high"
    fast_accum: bool | None = None
    has_target: bool = False
    emulate_precision_casts: bool = False
    async_tp: bool = False
    fp8_all_gather: bool = False
    cache_weights: bool = False
    fp8_activations: bool = False
    fused_loss: bool = False
    """Whether a head is fused with its loss although its logits are few."""


class Step(NamedTuple):
    name: str
    seed: int


class Program(NamedTuple):
    settings: Settings
    steps: tuple[Step, ...]

    @property
    def source(self):
        writer = Writer(self.settings)
        for name, seed in self.steps:
            writer.random = random.Random(seed)
            STEPS[name](writer)
        return writer.source()

    def simpler(self):
        for at in range(len(self.steps)) if len(self.steps) > 1 else ():
            yield self._replace(steps=self.steps[:at] + self.steps[at + 1 :])
        for name, default in vars(type(self.settings)()).items():
            if getattr(self.settings, name) != default:
                yield self._replace(settings=replace(self.settings, **{name: default}))


def generate(seed):
    rng = random.Random(seed)
    dtype = rng.choice(["float32", "float32", "bfloat16", "bfloat16", "bfloat16", "float16"])
    settings = Settings(
        recipe=rng.choice([*RECIPES, "rowwise", "rowwise"]),
        dtype=dtype,
        autocast=dtype == "float32" and rng.random() < 0.5,
        dynamic=rng.random() < 0.15,
        tokens=rng.choice(
            [(32,), (64,), (37,), (1,), (130,), (515,), (2, 24), (4, 16), (3, 10), (1, 48)]
        ),
        width=rng.choice([64, 64, 48, 72, 128]),
        trains=rng.random() < 0.9,
        input_requires_grad=rng.random() < 0.8,
        head=rng.choice(["high", "backward", "all"]),
        fast_accum=(None, None, None, True, True, False)[int(rng.random() * 6)],
        has_target=rng.random() < 0.6,
        emulate_precision_casts=rng.random() < 0.1,
        async_tp=rng.random() < 0.5,
        fp8_all_gather=seed % 3 != 0,
        cache_weights=seed % 5 == 4,
        fp8_activations=seed % 7 in (1, 4),
        fused_loss=seed % 4 != 0,
    )
    # Consecutive seeds go through all kinds of step, so that a short run has each of them.
    names = [list(STEPS)[seed % len(STEPS)], *rng.choices(list(STEPS), k=rng.randint(0, 3))]
    if seed // len(STEPS) % 2 == 0:
        settings = replace(settings, **FAVOURABLE.get(names[0], {}))
    rng.shuffle(names)
    return Program(settings, tuple(Step(name, rng.getrandbits(32)) for name in [*names, "linear"]))


class Value(NamedTuple):
    """A tensor with a row of `width` features for each token."""

    name: str
    width: int

    def __str__(self):
        return self.name


class Writer:
    """What a step writes with."""

    def __init__(self, settings):
        self.settings, self.random = settings, random.Random(0)
        self.members, self.lines, self.plan = [], [], []
        self.values = [Value("x", settings.width)]
        self.outputs = []
        """Expressions that are returned as well, each with whether it gets a gradient."""
        self.linears = []
        self.exchanges = False
        self.depth = 0
        self._unread, self._count = {}, 0

    def chance(self, probability):
        return self.random.random() < probability

    def choose(self, *choices):
        return self.random.choice(choices)

    def name(self, prefix):
        self._count += 1
        return f"{prefix}{self._count}"

    def read(self, width=None):
        """An earlier value, mostly the last. None if none has that width."""
        fitting = [value for value in self.values if width in (None, value.width)]
        value = fitting and (fitting[-1] if self.chance(0.7) else self.random.choice(fitting))
        self._unread.pop(value or None, None)
        return value or None

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def let(self, expression, width):
        """A temporary, which the step itself must use."""
        value = Value(self.name("v"), width)
        self.line(f"{value} = {expression}")
        return value

    def result(self, expression, width):
        """A value for later steps. If none reads it, it is returned."""
        value = expression if isinstance(expression, Value) else self.let(expression, width)
        self.values.append(value)
        self._unread[value] = None
        return value

    def member(self, prefix, expression):
        self.members.append(f"self.{(name := self.name(prefix))} = {expression}")
        return f"self.{name}"

    def buffer(self, expression):
        self.members.append(
            f'self.register_buffer("{(name := self.name("buffer"))}", {expression})'
        )
        return f"self.{name}"

    @contextlib.contextmanager
    def function(self, x, decorator=None):
        """Steps inside it see only its argument. Yields its name, and the widths of its results."""
        name, widths, outside = self.name("f"), [], (self.values, self._unread)
        self.values, self._unread = [Value("t", x.width)], {}
        if decorator:
            self.line(decorator)
        self.line(f"def {name}(t):")
        self.depth += 1
        yield name, widths
        self.line(f"return {', '.join(map(str, self._unread))},")
        widths += [value.width for value in self._unread]
        self.depth -= 1
        self.values, self._unread = outside

    def source(self):
        s = self.settings
        outputs = [*((str(value), True) for value in self._unread), *self.outputs]
        options = {"recipe": s.recipe, "policy": "always", "exclude": ["excluded*"]}
        switches = ("fast_accum", "cache_weights", "fp8_activations", "emulate_precision_casts")
        for name in ("head", *switches):
            if getattr(s, name) != getattr(Settings(), name):
                options[name] = getattr(s, name)
        if s.has_target:
            options["target"] = "h100"
        if s.fp8_all_gather and (self.plan or self.exchanges):
            options["fp8_all_gather"] = True
        if s.async_tp and self.plan:
            options["_micro_pipeline_tp"] = True
        later = (*s.tokens[:-1], s.tokens[-1] + 6) if s.dynamic and s.tokens[-1] > 1 else s.tokens
        body = [*self.lines, f"return {', '.join(text for text, _ in outputs)},"]
        return _TEMPLATE.format(
            s=s,
            options=options,
            shapes=[(*tokens, s.width) for tokens in (s.tokens, later)],
            unused=[at for at, (_, used) in enumerate(outputs) if not used],
            plan=", ".join(self.plan),
            exchanges=self.exchanges,
            members=textwrap.indent("\n".join(self.members), " " * 8),
            body=textwrap.indent("\n".join(body), " " * 8),
        )
