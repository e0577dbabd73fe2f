import gc
import os

import pytest
import torch

from fp8inductor.compat import inductor, monkeypatches
from fp8inductor.core import devices, diagnostics
from fp8inductor.core.formats import Format
from fp8inductor.kernels.gemm import scaled
from fp8inductor.passes import runner
from tests.distributed import ranks


def pytest_addoption(parser):
    parser.addoption("--codegen", action="store_true", help="compile C++ for every CPU test")


def pytest_configure(config):
    runner.always_verify = True
    torch._inductor.config.triton.autotune_pointwise = False  # it compiles each kernel many times
    gc.set_threshold(50_000)  # tracing makes millions of objects
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
        torch._inductor.config.compile_threads = 1


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report their objects as leaked


def pytest_collection_modifyitems(items):
    gc.freeze()  # all that was imported
    # The longest tests start first, so that no worker is left alone with one at the end.
    items.sort(key=lambda item: item.path.name != "test_processes.py")
    if not (torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU with FP8 units"))


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch):
    for variable in [name for name in os.environ if name.startswith("FP8INDUCTOR_")]:
        monkeypatch.delenv(variable)
    torch.compiler.reset()
    gc.collect()
    gc.freeze()  # or each full collection would walk all that torch has cached in earlier tests
    diagnostics.forget_warnings()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _codegen(request, monkeypatch):
    """Compiling C++ takes most of a CPU test's time, and comes after all of our passes.

    So a CPU test that is marked `interpreted` runs the graph that Inductor would have compiled,
    except for the case that the mark names.
    """
    node = request.node
    on_gpu = hasattr(node, "callspec") and node.callspec.params.get("device") == "cuda"
    mark = node.get_closest_marker("interpreted")
    is_excepted = mark and node.name.endswith(f"[{mark.kwargs.get('but')}]")
    if not mark or is_excepted or on_gpu or request.config.getoption("codegen"):
        yield
        return
    monkeypatch.setattr(ranks, "codegen", False)
    with monkeypatches.stop_before_codegen(lambda module, _: module.recompile()):
        yield


@pytest.fixture
def uncached():
    """The passes run, although torch's caches may hold the graph."""
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@pytest.fixture
def no_inductor(monkeypatch):
    """The backend plans and reports as ever, and the graph then runs eagerly."""
    monkeypatch.setattr(inductor, "run", lambda module, *_: module.forward)


def _emulate_the_mx_gemm(monkeypatch):
    """So that a card before Blackwell runs all the rest of `mxfp8`."""
    gemms, cublas = devices.gemms, scaled.block_cublas

    def gemm(*args):
        return (scaled.block_reference if Format.decode(args[4]).is_mx else cublas)(*args)

    monkeypatch.setattr(devices, "gemms", lambda *args: gemms(*args)._replace(mxfp8=True))
    monkeypatch.setattr(scaled, "block_cublas", gemm)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda" and not devices.gemms(torch.device("cuda"), None).mxfp8:
        _emulate_the_mx_gemm(monkeypatch)
    return request.param
