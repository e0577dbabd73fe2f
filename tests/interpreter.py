"""Runs generated Triton kernels on a CPU, alone or launched by Inductor.

Triton's interpreter rounds narrow floats wrongly and lacks libdevice, so torch supplies both. That
leaves indexing, masks, reductions and launch arguments under test; rounding needs the GPU.
"""

import contextlib
import re
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.graph import GraphLowering
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice
from triton.runtime import interpreter

from fp8inductor.compat import inductor
from fp8inductor.kernels import launch, tiling
from fp8inductor.passes.lowering import inductor_lowerings

SM90 = GPUTarget("cuda", 90, 32)

_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}
_binary_op = interpreter.InterpreterBuilder.binary_op
_patch_lang_tensor = interpreter._patch_lang_tensor
_FEW_BLOCKS = mock.patch.object(tiling, "_SMS", 1)  # so that blocks loop even over a small matrix
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_LIBDEVICE = {name: name for name in ("expm1", "log1p", "erfc", "atan", "pow", "tanh")}


def _convert_float(data, source, target, rounding_mode):
    source, target = _DTYPES[source.name], _DTYPES[target.name]
    bits = np.array(data).view(f"i{source.itemsize}")
    x = torch.from_numpy(bits).view(source).float()
    if target.itemsize == 1:
        x = x.clamp(-torch.finfo(target).max, torch.finfo(target).max)
    return x.to(target).view(_BITS[target.itemsize]).numpy()


def _through_torch(function):
    dtype = tl.float32

    def call(*args):
        result = function(*(torch.from_numpy(np.array(x.handle.data)) for x in args)).numpy()
        handle = interpreter.TensorHandle(result, dtype)
        is_block = args[0].type.is_block()
        return tl.tensor(handle, tl.block_type(dtype, list(result.shape)) if is_block else dtype)

    return call


def _assembly(assembly, constraints, args, dtype, **_):
    if "ex2" in assembly:
        return 1 / (1 + tl.exp2(args[0]))
    if len(args) == 4:
        fp8 = tl.float8e4nv if "e4m3" in assembly else tl.float8e5
        a, b, c, d = (x.to(fp8).to(tl.uint8, bitcast=True).to(tl.int32) for x in args)
        return a | b << 8 | c << 16 | d << 24
    assert f"satfinite.{ {'fp8e4nv': 'e4m3', 'fp8e5': 'e5m2'}[dtype.name] }x2" in assembly
    return args[0].to(dtype)


def _compare(builder, left, right, compare):
    """The interpreter gives a comparison its operands' type, and then rejects it as a mask."""
    result = _binary_op(builder, left, right, compare)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _patch_tensor(tensor, *args):
    """Triton 3.6 cannot take a loop bound from an array under NumPy 2.4."""
    _patch_lang_tensor(tensor, *args)
    tensor.__index__ = lambda self: self.handle.data.item()


def _call_device_function(function, *args, **kwargs):
    return interpreter.InterpretedFunction(function.fn)(*args, **kwargs)


@contextlib.contextmanager
def _interpreting():
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context
        patch(np.errstate(all="ignore"))
        patch(mock.patch.object(interpreter, "_convert_float", _convert_float))
        patch(mock.patch.object(interpreter.InterpreterBuilder, "binary_op", _compare))
        patch(mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor))
        patch(mock.patch.object(triton.JITFunction, "__call__", _call_device_function))
        patch(mock.patch.object(tl, "inline_asm_elementwise", _assembly))
        for name, reference in (_LIBDEVICE | {"rint": "round"}).items():
            patch(mock.patch.object(libdevice, name, _through_torch(getattr(torch, reference))))
        # The interpreter rebinds names in triton.language, which would break a later real compile.
        spaces = (tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base)
        before = [(space, dict(vars(space))) for space in spaces]
        try:
            yield
        finally:
            for space, names in before:
                for name, value in list(vars(space).items()):
                    if name not in names:
                        delattr(space, name)
                    elif value is not names[name]:
                        setattr(space, name, names[name])


def _interpret(function, blocks, args):
    with _interpreting():
        interpreter.InterpretedFunction(function.fn)[(blocks,)](*args)


@contextlib.contextmanager
def launching():
    """Any Triton kernel takes CPU tensors."""

    def launcher(function, grid):
        def start(*args, num_warps=None, num_stages=None, **named):
            with _interpreting():
                interpreter.InterpretedFunction(function.fn)[grid](*args, **named)

        return start

    with mock.patch.object(triton.JITFunction, "__getitem__", launcher):
        yield


@contextlib.contextmanager
def compiling(target=SM90):
    """A launch compiles its kernel and runs nothing. Yields the compiled kernels."""
    compiled = []

    def launcher(function, grid):
        return lambda *args, **named: compiled.append(function.warmup(*args, grid=grid, **named))

    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0 if target is SM90 else target.arch,  # Triton caches by device
        get_current_stream=lambda _: 0,
    )
    with (
        mock.patch.object(triton.JITFunction, "__getitem__", launcher),
        mock.patch.object(triton.runtime.driver, "_active", driver),
    ):
        yield compiled


def run(program, inputs, tiles=None):
    """`launch.run` on CPU tensors."""
    load = launch.load

    class Launcher:
        def __init__(self, *args):
            self.function, self.fn = load(*args).fn, self

        def __getitem__(self, grid):
            return lambda *args, num_warps: _interpret(self.function, grid[0], args)

    with mock.patch.object(launch, "load", Launcher), _FEW_BLOCKS:
        return launch.run(program, inputs, tiles)


@contextlib.contextmanager
def inductor_launches_triton():
    """Inductor takes the GPU's lowering for CPU tensors. Yields the names of launched kernels."""
    launched = []

    def compile_kernel(self, name, source, device_str=None):
        code = source[source.index("@triton.jit") :]
        header = (
            "import triton, triton.language as tl\nfrom triton.language.extra import libdevice\n"
        )
        function = getattr(inductor.import_source(header + code), re.search(r"def (\w+)", code)[1])

        def launch_kernel(*args, stream):
            launched.append(name)
            _interpret(function, args[-3], args[:-3])

        return SimpleNamespace(run=launch_kernel)

    driver = SimpleNamespace(get_current_target=lambda: SM90)
    with (
        mock.patch.object(inductor_lowerings, "runs_triton", lambda device: True),
        mock.patch.object(GraphLowering, "is_unspec_arg", lambda *_: False),  # 0-d CPU tensors
        _FEW_BLOCKS,
        mock.patch.object(AsyncCompile, "triton", compile_kernel),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        torch._inductor.config.patch(fx_graph_cache=False),
    ):
        yield launched
