import sys
import textwrap
from typing import NamedTuple

import pytest

from fp8inductor.cli.main import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs the command in this process, in an empty folder. `source` becomes model.py."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(command, source=None):
        if source is not None:
            header = "import torch\nfrom torch import nn\n"
            (tmp_path / "model.py").write_text(header + textwrap.dedent(source))
        capfd.readouterr()
        try:
            return Result(main(command.split()), *capfd.readouterr())
        finally:
            for name in [name for name in sys.modules if name.rstrip("_") == "model"]:
                del sys.modules[name]

    return run
