"""`mxfp8` under TP and FSDP2, where it travels as `rowwise` does."""

import pytest

from tests.distributed import ranks
from tests.distributed import test_data_parallel as fsdp
from tests.distributed import test_tp as tp

pytestmark = pytest.mark.interpreted


@pytest.mark.slow
def test_sequence_parallel_with_checkpointing():
    results = ranks.run(tp._sequence_parallel, 2, "mxfp8", False, True)
    assert tp.assert_close(results) == [tp.ROW_SCALES, tp.DATA] * 3


def test_fp8_all_gather_of_uneven_shards():
    for worst, all_reduces, gathers in ranks.run(fsdp._gathers, 3, "mxfp8"):
        assert worst < 1e-3 and not all_reduces
        assert gathers and max(gathers) < 1.1 * 128 * 64 + 3 * 43 * 2
