"""cuBLASLt's accumulating GEMM, and the casts of FSDP2's shards, against references."""

from unittest import mock

import pytest
import torch

from fp8inductor.core.formats import E4M3, E5M2
from fp8inductor.core.recipes import RECIPES
from fp8inductor.distributed.casts import cast_shards
from fp8inductor.kernels.gemm import accumulating, cublaslt

pytestmark = pytest.mark.gpu


def _integers(*shape, dtype):
    """Return small integers, whose products sum exactly even under fast accumulation."""
    return torch.randint(-2, 3, shape, device="cuda").to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("per_row", [True, False])
@pytest.mark.parametrize("m, n, k", [(1, 16, 16), (37, 48, 144), (1000, 2064, 528)])
def test_addmm_equals_its_reference(m, n, k, per_row, dtype):
    a, b = _integers(m, k, dtype=E4M3 if per_row else E5M2), _integers(n, k, dtype=E4M3)
    shapes = [(m, 1), (1, n)] if per_row else [(), ()]
    for fast_accum in (True, False, False):  # the last reuses its plan, with other scales
        scales = [2.0 ** torch.randint(-3, 1, shape, device="cuda") for shape in shapes]
        c = _integers(m * n + 1, dtype=dtype)[1:].view(m, n)  # at an odd address
        expected = accumulating.addmm_reference(c, a, b, *scales)
        assert torch.equal(accumulating.addmm(c, a, b, *scales, fast_accum), expected)
        accumulating.addmm_(c, a, b, *scales, fast_accum)
        assert torch.equal(c, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("offset", [16, 32, 144])
def test_cublaslt_adds_to_a_view_into_a_bucket(offset, dtype):
    (m, n, k), start = (528, 1040, 2048), offset // dtype.itemsize
    operands = [_integers(rows, k, dtype=E4M3) for rows in (m, n)]
    operands += [torch.full(shape, 0.25, device="cuda") for shape in [(m, 1), (1, n)]]
    c = _integers(start + m * n, dtype=dtype)[start:].view(m, n)
    expected = accumulating.addmm_reference(c, *operands)
    assert cublaslt.try_scaled_addmm_(c, *operands, False)
    # For this shape cuBLASLt rounds more than once in bf16, as eager's product and add do.
    torch.testing.assert_close(c, expected, rtol=0, atol=0.25 if dtype == torch.bfloat16 else 0)


@pytest.mark.parametrize("error", [OSError, cublaslt.CublasLtError])
def test_addmm_needs_no_cublaslt(monkeypatch, request, error):
    cublaslt._plan.cache_clear()
    request.addfinalizer(cublaslt._plan.cache_clear)
    monkeypatch.setattr(cublaslt, "_Plan", mock.Mock(side_effect=error))
    operands = [_integers(rows, 144, dtype=E4M3) for rows in (37, 48)]
    operands += [torch.full((), 0.5, device="cuda")] * 2
    c = _integers(37, 48, dtype=torch.bfloat16)
    expected = accumulating.addmm_reference(c, *operands)
    assert torch.equal(accumulating.addmm(c, *operands, False), expected)
    assert cublaslt._Plan.called


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_shards_that_share_a_launch_are_cast_as_on_a_cpu(monkeypatch, recipe):
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_: None)
    shapes = [(24, 4096), (5, 100), (24, 4096), (3, 14336), (5, 100), (24, 4096)]
    shards = [torch.randn(shape) * 3**at for at, shape in enumerate(shapes)]
    settings = (torch.bfloat16, RECIPES[recipe].wire, None)
    actual = cast_shards([x.cuda() for x in shards], *settings)
    for (data, scale), expected in zip(actual, cast_shards(shards, *settings), strict=True):
        assert torch.equal(data.cpu().view(torch.uint8), expected[0].view(torch.uint8))
        assert torch.equal(scale.cpu(), expected[1])
