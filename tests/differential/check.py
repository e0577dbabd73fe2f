"""Runs a program eagerly and compiled, for two steps, and compares all that a user can see."""

import contextlib
import functools
import itertools
import math
import traceback
import warnings
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import fp8inductor
from bench.common import parallel
from fp8inductor import backend
from fp8inductor.compat import dispatch, distributed, inductor, monkeypatches, symbolic
from fp8inductor.core.options import parse
from fp8inductor.passes import runner
from fp8inductor.passes.ir import graphs
from fp8inductor.planning import cost, fused_loss
from fp8inductor.reporting.describe import describe, grouped_flops
from tests.helpers import fusing_small_losses

aten = torch.ops.aten

_GEMMS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._grouped_mm)
_RANKS = 2
_MARGIN, _FLOOR = 2, 0.015
"""A result may be this many times as far from eager as FP8's rounding takes it, plus the floor."""


class Fault(NamedTuple):
    kind: str
    detail: str


class Outcome(NamedTuple):
    status: str
    """One of "passed", "failed", "shared" with plain Inductor, and "invalid" even in eager."""
    fault: Fault | None = None
    matches: Counter | None = None


def check(source, device="cpu", codegen=True):
    """Without `codegen`, the graphs that Inductor would have compiled run as they are."""
    program = inductor.import_source(source)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            reference = _Reference(program, device)
        except Exception:
            return Outcome("invalid", Fault("error", traceback.format_exc(limit=-3)))
        watcher = _Watcher()
        with watcher.watching():
            fault = _compiled(reference, "fp8", program.OPTIONS, codegen)
        if _is_job(program):  # plain Inductor has no `prepare`, and a fused head drops a GEMM
            if fault is None and not watcher.matches["rewrite_gemms"]:
                fault = Fault("report", "nothing ran in FP8")
        elif fault is None:
            fault = watcher.fault
        else:
            options = {k: v for k, v in program.OPTIONS.items() if k in _inductors_options()}
            plain = _compiled(reference, "inductor", options, codegen)
            if plain and plain[0] == fault[0]:
                return Outcome("shared", fault, watcher.matches)
    return Outcome("failed" if fault else "passed", fault, watcher.matches)


_inductors_options = functools.cache(inductor.option_names)


def _is_job(program):
    return hasattr(program, "job")


def _compiled(reference, name, options, codegen):
    program = reference.program
    torch.compiler.reset()
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        # A cache hit would skip the passes, and dropout must draw eager's masks.
        enter(torch._inductor.config.patch(fx_graph_cache=False, fallback_random=True))
        enter(torch._functorch.config.patch(enable_autograd_cache=False))
        enter(mock.patch.object(runner, "always_verify", True))
        if getattr(program, "EXPERT_PARALLEL", False):
            enter(torch._dynamo.config.patch(capture_scalar_outputs=True))
        if not codegen:
            enter(monkeypatches.stop_before_codegen(lambda module, _: module.recompile()))
        if getattr(program, "FUSED_LOSS", False):
            enter(fusing_small_losses(rows=16))
            enter(mock.patch.object(fused_loss, "min_tokens", lambda *_: 1))
        enter(mock.patch.object(cost, "should_fuse_accumulation", lambda *_: True))
        try:
            results = _run(program, reference.device, _compiler(program, name, options))
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            return Fault(type(cause).__name__, traceback.format_exc(limit=-8))
    return reference.compare(results)


def _compiler(program, name, options):
    if _is_job(program):
        return functools.partial(fp8inductor.prepare, options=options)
    settings = {"backend": name, "dynamic": program.DYNAMIC, "options": options}
    if options.get("cache_weights"):  # as `prepare` compiles a block
        settings |= {"backend": backend.Compiler(*parse(options), True), "options": None}
    return functools.partial(torch.compile, **settings)


def _run(program, device, compile=lambda model: model):
    torch.manual_seed(0)
    results = program.job(device, compile) if _is_job(program) else _steps(program, device, compile)
    return {k: distributed.local_tensor(x).detach() for k, x in results.items() if x is not None}


def _steps(program, device, compile):
    """Every step's outputs and input gradient, then the buffers and the accumulated gradients."""
    model = program.Model().to(device, program.DTYPE)
    if program.EXPERT_PARALLEL:
        _mesh(device)
    if program.TP_PLAN:
        parallelize_module(model, _mesh(device), program.TP_PLAN, src_data_rank=None)
    call, results = compile(model), {}
    data = torch.Generator().manual_seed(1)
    for step, shape in enumerate(program.SHAPES):
        x = torch.randn(shape, generator=data).to(device, program.DTYPE)
        x.requires_grad_(program.INPUT_REQUIRES_GRAD)
        torch.manual_seed(step)
        with torch.set_grad_enabled(program.TRAINS):
            with torch.autocast(device, torch.bfloat16, program.AUTOCAST):
                outputs = call(x)
            used = [
                y
                for i, y in enumerate(outputs)
                if y.requires_grad and i not in program.UNUSED_OUTPUTS
            ]
            grads = [torch.randn(y.shape, generator=data).to(y) for y in used]
            torch.autograd.backward(used, grads)
        results |= {f"output {at} of step {step}": y for at, y in enumerate(outputs)}
        results[f"input gradient of step {step}"] = x.grad
    results |= dict(model.named_buffers())
    return results | {f"{name}.grad": weight.grad for name, weight in model.named_parameters()}


@functools.cache
def _mesh(device):
    parallel.override_collective("all_to_all_single", lambda x, *_: x.clone(), device)
    return parallel.fake_mesh(_RANKS, device)


class _Reference:
    def __init__(self, program, device):
        self.program, self.device = program, device
        with _SumsInFp32():
            self.results = _run(program, device)
        assert all(x.isfinite().all() for x in self.results.values())
        self._noises = []

    def compare(self, results):
        for name, actual in results.items():
            expected = self.results.get(name)
            if expected is None:  # AOTAutograd gives zeros where eager gives no gradient
                expected = torch.zeros_like(actual)
            if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                return Fault(f"type of {name}", f"{actual.dtype} {actual.shape}")
            if expected.is_contiguous() and not actual.is_contiguous():
                return Fault(f"layout of {name}", f"strides {actual.stride()}")
            off = _distance(actual, expected)
            allowed = (self._allowed(name, expected, trial) for trial in range(8))
            if not any(off <= limit for limit in allowed):
                return Fault(f"value of {name}", f"{off / _norm(expected):.1%} from eager")
        if missing := self.results.keys() - results.keys():
            return Fault("missing", ", ".join(sorted(missing)))
        if shared := _overlaps(results) - _overlaps(self.results):
            return Fault(f"shared memory of {sorted(shared)}", "")
        return None

    def _allowed(self, name, expected, trial):
        """A program can amplify rounding without limit, so its own sensitivity is measured."""
        if trial == len(self._noises):
            with _Rounding(trial, self.program.OPTIONS["recipe"] == "tensorwise"):
                self._noises.append(_run(self.program, self.device))
        noise = _distance(self._noises[trial].get(name, expected), expected)
        return _MARGIN * noise + _FLOOR * _norm(expected)


def _norm(x):
    return x.double().norm().item() or math.ulp(0)


def _distance(a, b):
    return (a.double() - b.double()).norm().item()


def _overlaps(results):
    def addresses(x):
        offsets = torch.arange(x.untyped_storage().nbytes() // x.itemsize + 1)
        return offsets.as_strided(x.shape, x.stride()) * x.itemsize + x.data_ptr()

    def span(x):
        reach = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr(), x.data_ptr() + (reach + 1) * x.itemsize

    return {
        (first, second)
        for (first, a), (second, b) in itertools.combinations(results.items(), 2)
        if max(span(a)[0], span(b)[0]) < min(span(a)[1], span(b)[1])
        and torch.isin(addresses(a), addresses(b)).any()
    }


class _SumsInFp32(TorchDispatchMode):
    """A CPU's scatter rounds to bf16 after each row, which on a few thousand loses 3%."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if op is aten.index_put.default and any(args[3:]) and args[0].dtype == torch.bfloat16:
            return op(args[0].float(), args[1], args[2].float(), True).bfloat16()
        return op(*args, **kwargs or {})


class _Rounding(_SumsInFp32):
    """Rounds every GEMM's operands to FP8's mantissa, with no limit on their exponents."""

    def __init__(self, trial, has_e5m2):
        super().__init__()
        self.scale, self.has_e5m2 = 1 + trial * 0.618 % 1, has_e5m2

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in _GEMMS and DTensor not in types:
            args = list(args)
            for at in _factors(op):
                args[at] = torch.empty_like(args[at]).copy_(self._round(args[at]))
        return super().__torch_dispatch__(op, types, args, kwargs)

    def _round(self, x):
        steps = 8 if self.has_e5m2 and dispatch.current_sequence_nr() is not None else 16
        mantissa, exponent = torch.frexp(x.float() * self.scale)
        return torch.ldexp((mantissa * steps).round() / steps, exponent) / self.scale


def _factors(op):
    return (1, 2) if op.overloadpacket in (aten.addmm, aten.baddbmm) else (0, 1)


class _Watcher:
    """Counts the passes' matches, and the FLOPs that are reported in FP8 and that are put there."""

    def __init__(self):
        self.matches = Counter()
        self.fault = None
        self._rewritten = self._before = 0

    @contextlib.contextmanager
    def watching(self):
        compile = backend.Compiler.compile

        def counted(compiler, module, inputs, decisions):
            by_passes = [x for x in decisions if not x.fused_loss]
            self.matches["fused_loss"] += len(decisions) - len(by_passes)
            sites = [planned.site for planned in describe(module, by_passes, compiler.options)]
            self._rewritten = 0  # dynamo may have abandoned an earlier attempt
            compiled = compile(compiler, module, inputs, decisions)
            reported = sum(x.fp8_flops // (_RANKS if x.placement else 1) for x in sites)
            if reported != self._rewritten:
                self.fault = Fault("report", f"{reported} FLOPs reported, {self._rewritten} in FP8")
            return compiled

        with (
            runner.observe_passes(self._passed),
            mock.patch.object(backend.Compiler, "compile", counted),
        ):
            yield

    def _passed(self, name, matches, graph):
        after = sum(map(_high_precision_flops, graph.nodes))
        if matches is not None:
            self.matches[name] += matches
            self._rewritten += name.startswith("rewrite_") * (self._before - after)
        self._before = after


def _high_precision_flops(node):
    if getattr(node.target, "overloadpacket", None) not in _GEMMS:
        return 0
    a, b = (graphs.val(node.args[at]) for at in _factors(node.target))
    if node.target is aten._grouped_mm.default and a.dim() != b.dim():
        return grouped_flops(a, b)
    return 2 * math.prod(map(symbolic.hint, (*a.shape, b.shape[-1])))
