import pytest
import torch

from fp8inductor.compat import dynamo
from fp8inductor.runtime import audit


@pytest.fixture
def uncompiled(monkeypatch):
    """`prepare` does all else, but its regions run eagerly."""
    monkeypatch.setattr(dynamo, "is_forced_eager", lambda: False)
    monkeypatch.setattr(audit, "fp8_did_not_run", lambda *_, **__: None)
    with torch.compiler.set_stance("force_eager"):
        yield
