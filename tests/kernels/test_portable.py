"""The grouped GEMMs of the cards that are not at hand: each compiles for its card, and the same
kernel gives its reference's results here.
"""

import re
from unittest import mock

import pytest
import torch
from triton.backends.compiler import GPUTarget

from fp8inductor.core.devices import TARGETS
from fp8inductor.core.formats import E4M3
from fp8inductor.kernels.gemm import portable, scaled
from fp8inductor.kernels.program import aligned
from tests import interpreter
from tests.graph.test_h100 import spills
from tests.helpers import error
from tests.kernels.test_gemms import GROUPS, _launching, _offs, _operand

CARDS = {"l40s": "mma.sync", "b200": "tcgen05.mma", "rtx5090": "mma.sync"}
each_card = pytest.mark.parametrize("card", CARDS)
each_grouping = pytest.mark.parametrize("sizes", GROUPS.values(), ids=GROUPS)


def _config(card):
    return portable.config_for(TARGETS[card].capability)


@each_card
@each_grouping
@pytest.mark.parametrize(("gathers", "k", "width"), [(False, 144, 264), (True, 272, 37)])
def test_m_grouped_gemm(device, card, sizes, gathers, k, width):
    rows = sum(sizes) + 9
    (a, scale_a), (b, scale_b) = (
        _operand(*x, k, device=device) for x in ([rows], [len(sizes), width])
    )
    indices = torch.randint(-2, rows, (rows,), device=device).int() if gathers else None
    args = b, scale_a, scale_b, _offs(sizes, device)
    with _launching(device):
        actual = portable.m_grouped(a, *args, _config(card), indices)
    expected = scaled.grouped_reference(scaled.gather_rows(a, indices) if gathers else a, *args)
    assert torch.equal(actual[: sum(sizes)], expected[: sum(sizes)])


@each_card
@each_grouping
@pytest.mark.parametrize(("dtype", "accumulate"), [(torch.bfloat16, True), (torch.float32, False)])
def test_k_grouped_gemm_ignores_other_groups(device, card, sizes, dtype, accumulate):
    a, b = (_operand(height, aligned(sum(sizes) + 1), device=device)[0] for height in (136, 37))
    scale_a, scale_b = (_operand(len(sizes), len(x), 1, device=device)[1] for x in (a, b))
    for x in (a, b):
        x.view(torch.uint8)[:, sum(sizes) :] = 0x7F  # NaN
    args = a, b, scale_a, scale_b, _offs(sizes, device)
    expected = scaled.grouped_reference(*args, dtype)
    total = torch.randn_like(expected) if accumulate else None
    expected = expected + total if accumulate else expected
    with _launching(device):
        actual = portable.k_grouped(*args, _config(card), dtype, total)
    assert torch.equal(total if accumulate else actual, expected)


@pytest.mark.gpu
def test_another_card_gets_these_kernels_and_keeps_a_sum_of_one_sign():
    a, b = (torch.rand(128, 8192, device="cuda").add(1).to(E4M3) for _ in range(2))
    one, offs = torch.ones(128, 1, device="cuda"), _offs([8192], "cuda")
    with (
        mock.patch.object(portable, "config_on", return_value=_config("l40s")),
        mock.patch.object(portable, "ceil_div", wraps=portable.ceil_div) as used,
    ):
        by_k = scaled.grouped(a, b, one[None], one[None], offs, "fast")[0]
        by_rows = scaled.grouped(a, b[None], one, one[None], offs, "fast")
    exact = a.double() @ b.double().t()
    assert used.call_count == 3 and max(error(by_k, exact), error(by_rows, exact)) < 0.004


@each_card
def test_they_compile_for_the_card_within_its_shared_memory(card):
    gpu, config = TARGETS[card], _config(card)
    (a, scale), offs = _operand(256, 2048, device="cpu"), _offs([100, 156], "cpu")
    stack, scales = a.repeat(2, 1, 1), scale.repeat(2, 1, 1)
    target = GPUTarget("cuda", 10 * gpu.capability[0] + gpu.capability[1], 32)
    with interpreter.compiling(target) as kernels:
        portable.m_grouped(a, stack, scale, scales, offs, config, torch.arange(256).int())
        portable.k_grouped(a, a, scales, scales, offs, config, add_to=torch.empty(2, 256, 256))
    for kernel in kernels[1:]:
        ptx = kernel.asm["ptx"]
        assert f"sm_{target.arch}" in ptx and CARDS[card] in ptx
        assert re.search(r"cp\.async\.cg.*0x10", ptx)  # 16 bytes at a time
        assert card == "b200" or re.search(r"mma\.sync.*e4m3\.e4m3", ptx)
        assert kernel.metadata.shared <= gpu.shared_bytes and not spills(kernel)
    assert len(kernels) == 3
