"""`fp8inductor check` over NCCL."""

import re
import sys

import pytest

from fp8inductor.cli.check import cluster
from tests.distributed import ranks

# The trials of one card have their own tests, in tests/inspection.
CLUSTER_ONLY = """
import sys
from fp8inductor.cli.check import machine
from fp8inductor.cli.main import main
machine.accuracy = machine.speed = lambda *_: "left out"
sys.exit(main(["check"]))
"""


@pytest.mark.gpu
def test_check_passes_on_two_ranks():
    first, second = ranks.launch(2, sys.executable, "-c", CLUSTER_ONLY)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "2 ranks on nccl" in first.stdout and "2 passed" in first.stdout
    for name in cluster.CHECKS:
        assert len(re.findall(rf"{name} +\w+wise +ok", first.stdout)) == 2
