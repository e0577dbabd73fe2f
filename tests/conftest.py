import os

import pytest
import torch

from fp8inductor import diagnostics


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
        torch._inductor.config.compile_threads = 1


def pytest_collection_modifyitems(items):
    if not (torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU with FP8 units"))


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch):
    for variable in [name for name in os.environ if name.startswith("FP8INDUCTOR_")]:
        monkeypatch.delenv(variable)
    torch.compiler.reset()
    diagnostics.forget_warnings()
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
