"""Compiling, running and comparing, as a user would."""

import contextlib
import copy
import itertools
import logging
import re
import warnings
from unittest import mock

import torch
from torch import nn

from fp8inductor.core.recipes import RECIPES
from fp8inductor.loss import chunks
from fp8inductor.planning import fused_loss

RECIPE_NAMES = list(RECIPES)


def fp8(model, dynamic=None, **options):
    return torch.compile(
        model, backend="fp8", dynamic=dynamic, options={"policy": "always", **options}
    )


class Lambda(nn.Module):
    """`function(self, *inputs)`, over the given submodules and parameters."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            is_tensor = isinstance(member, torch.Tensor)
            setattr(self, name, nn.Parameter(member) if is_tensor else member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def error(actual, expected):
    """Relative error in the 2-norm."""
    expected = expected.detach().double()
    return ((actual.detach().double() - expected).norm() / expected.norm()).item()


def step(model, x, grad=None):
    """The output and every gradient by name, and the output gradient, random unless given."""
    x = x.detach().requires_grad_(x.is_floating_point())
    y = model(x)
    grad = torch.randn_like(y) if grad is None else grad
    leaves = {
        name.removeprefix("_orig_mod."): leaf
        for name, leaf in [("input", x), *model.named_parameters()]
        if leaf.requires_grad
    }
    grads = torch.autograd.grad(y, list(leaves.values()), grad.to(y.dtype))
    return {"output": y.detach(), **dict(zip(leaves, grads, strict=True))}, grad


def errors(model, compiled, x, grad=None):
    """Each result's error against float64, after checking it against eager's shape and dtype."""
    eager, grad = step(model, x, grad)
    actual, _ = step(compiled, x, grad)
    exact, _ = step(copy.deepcopy(model).double(), x.double(), grad)
    for name, result in actual.items():
        assert (result.shape, result.dtype) == (eager[name].shape, eager[name].dtype), name
        assert result.isfinite().all(), name
    return {name: error(actual[name], exact[name]) for name in actual}


def assert_close(model, x, grad=None, *, limit=0.05, compiled=None, **options):
    """Within `limit` everywhere, yet over 1% off in the output, which proves that FP8 ran."""
    found = errors(model, fp8(model, **options) if compiled is None else compiled, x, grad)
    gradient_limit = limit * 1.4 if options.get("recipe") == "tensorwise" else limit
    assert 0.01 < found["output"] < limit, found
    assert max(found.values()) < gradient_limit, found
    return found


@contextlib.contextmanager
def logged_sites():
    """Yields a dict that fills with `label: (converted, reason)` from the log."""
    sites = {}

    class Handler(logging.Handler):
        def emit(self, record):
            if line := re.match(r"site=(\S+) converted=(\w+) .* reason=(.*)", record.getMessage()):
                sites[line[1]] = (line[2] == "yes", line[3])

    logger, handler = logging.getLogger("fp8inductor"), Handler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield sites
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextlib.contextmanager
def our_warnings():
    """Yields a list that fills, at the end, with our warnings but for the one about CPUs."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    texts = (str(warning.message) for warning in caught)
    messages += [text for text in texts if re.match("fp8inductor: (?!on a CPU)", text)]


def converted(sites):
    return {label for label, (is_converted, _) in sites.items() if is_converted}


@contextlib.contextmanager
def fusing_small_losses(rows=32):
    """A head is fused with its loss whatever its vocabulary, in chunks of so many rows, or in
    a large batch twice as many.
    """
    with (
        mock.patch.object(fused_loss, "MIN_LOGITS", 1),
        mock.patch.object(chunks, "ROWS", rows),
    ):
        yield


def peak_bytes(function, device="cpu"):
    """The most memory that a call has allocated at once, beyond what there was before it."""
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        function()
        return torch.cuda.max_memory_allocated() - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        function()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    return max(itertools.accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())))
