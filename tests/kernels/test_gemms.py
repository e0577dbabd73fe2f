"""The grouped GEMMs against their reference. Those of the cards that are not at hand compile for
their card, and the same kernels give their results here.
"""

import contextlib
import re
from unittest import mock

import pytest
import torch
from triton.backends.compiler import GPUTarget

from fp8inductor.core.devices import TARGETS
from fp8inductor.core.formats import E4M3
from fp8inductor.kernels.gemm import grouped, hopper, portable
from fp8inductor.kernels.gemm.scaled import gather_rows
from fp8inductor.kernels.program import aligned
from tests import interpreter
from tests.graph.test_h100 import spills
from tests.helpers import error, our_warnings

GROUPS = {
    "skewed": [0, 5, 44, 15],
    "around-steps": [120, 20, 128, 0, 116, 300, 1, 129],
    "empty": [0, 0],
    "long": [1290, 3, 1280],
}
CARDS = {"l40s": "mma.sync", "b200": "tcgen05.mma", "rtx5090": "mma.sync", "h100": "wgmma"}


@pytest.fixture(params=[*hopper.CHUNKS, *CARDS])
def gemms(request, device):
    """The kernels' module and an accumulation: one of Hopper's, or else any for a card's config."""
    if request.param in hopper.CHUNKS:
        if device == "cpu" or torch.cuda.get_device_capability()[0] != 9:
            pytest.skip("Gluon has no interpreter, and this kernel needs a Hopper GPU")
        yield hopper, request.param
        return
    launching = interpreter.launching() if device == "cpu" else contextlib.nullcontext()
    with _configured_for(request.param), launching:
        yield portable, "chunked"


def _configured_for(card):
    config = portable.config_for(TARGETS[card].capability)
    return mock.patch.object(portable, "config_on", lambda _: config)


def _operand(*shape, device):
    """Return small integers and scales. The products sum exactly in fast_accum and bf16."""
    largest = 2 if shape[-1] < 1024 else 1
    data = torch.randint(-largest, largest + 1, shape, device=device).to(E4M3)
    return data, 2.0 ** torch.randint(-6, -2, (*shape[:-1], 1), device=device)


def _offs(sizes, device):
    return torch.tensor(sizes, device=device).cumsum(0).int()


@pytest.mark.parametrize(("k", "width"), [(144, 272), (1424, 37)])
@pytest.mark.parametrize("sizes", GROUPS.values(), ids=GROUPS)
def test_m_grouped_gemm(device, gemms, sizes, k, width):
    a, scale_a = _operand(sum(sizes) + 9, k, device=device)
    b, scale_b = _operand(len(sizes), width, k, device=device)
    if width % 2:  # any strides
        b, scale_b = b.transpose(0, 1).contiguous().transpose(0, 1), scale_b[0].expand_as(scale_b)
    args = (a, b, scale_a, scale_b, _offs(sizes, device))
    actual = gemms[0].m_grouped(*args, gemms[1])
    assert torch.equal(actual[: sum(sizes)], grouped.reference(*args)[: sum(sizes)])


@pytest.mark.parametrize("k", [144, 1424])
def test_rows_are_gathered_by_index(device, gemms, k):
    sizes = GROUPS["around-steps"]
    (tokens, _), (b, scale_b) = (_operand(*x, k, device=device) for x in ([77], [len(sizes), 48]))
    sources = torch.randint(-1, 77, (sum(sizes),), dtype=torch.int32, device=device)
    rest = b, _operand(len(sources), 1, device=device)[1], scale_b, _offs(sizes, device)
    expected = grouped.reference(gather_rows(tokens, sources), *rest)
    assert torch.equal(gemms[0].m_grouped(tokens, *rest, gemms[1], sources), expected)


@pytest.mark.parametrize(
    ("dtype", "accumulate"),
    [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, True)],
)
@pytest.mark.parametrize("sizes", GROUPS.values(), ids=GROUPS)
def test_k_grouped_gemm_ignores_trailing_columns(device, gemms, sizes, dtype, accumulate):
    heights = (136, 48 - 11 * (not accumulate))
    a, b = (_operand(height, aligned(sum(sizes) + 1), device=device)[0] for height in heights)
    scale_a, scale_b = (_operand(len(sizes), height, 1, device=device)[1] for height in heights)
    for x in (a, b):
        x.view(torch.uint8)[:, sum(sizes) :] = 0x7F  # NaN
    args = (a, b, scale_a, scale_b, _offs(sizes, device))
    expected = grouped.reference(*args, dtype)
    total = torch.randn_like(expected) if accumulate else None
    expected = expected + total if accumulate else expected
    actual = gemms[0].k_grouped(*args, gemms[1], dtype, total)
    assert torch.equal(total if accumulate else actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("accumulation", ["chunked", "promoted"])
def test_many_tiles_for_each_multiprocessor(accumulation):
    sizes = torch.randint(1500, (24,)).tolist()
    tokens, offs = aligned(sum(sizes)), _offs(sizes, "cuda")
    (a, scale_a), (b, scale_b) = (_operand(*x, 1424, device="cuda") for x in ([tokens], [24, 1040]))
    gemm = a, b, scale_a, scale_b, offs
    actual, expected = grouped.run(*gemm, accumulation), grouped.reference(*gemm)
    assert torch.equal(actual[: sum(sizes)], expected[: sum(sizes)])
    sources = torch.randint(-1, 999, (tokens,), dtype=torch.int32, device="cuda")
    actual = grouped.run(*gemm, accumulation, sources)
    expected = grouped.reference(gather_rows(a, sources), *gemm[1:])
    assert torch.equal(actual[: sum(sizes)], expected[: sum(sizes)])
    a, b = (_operand(height, tokens, device="cuda")[0] for height in (1040, 784))
    gemm = a, b, scale_b, scale_b[:, :784], offs
    total = grouped.k_grouped(*gemm, accumulation, add_to=grouped.run(*gemm, accumulation))
    assert torch.equal(total, 2 * grouped.reference(*gemm))


@pytest.mark.gpu
def test_a_very_long_sum_compensates_for_bf16_rounding():
    """One chunk takes the sum past 2**18, where each of the others adds half of bf16's step."""
    a, one = torch.ones(16, 44 * 1024, device="cuda"), torch.ones(1, 16, 1, device="cuda")
    a[:, 2**15 : 2**15 + 1024] = 16
    total = grouped.run(a.to(E4M3), a.to(E4M3), one, one, _offs([44 * 1024], "cuda"), "chunked")
    assert error(total[0], a @ a.t()) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernels", "accumulation", "limit"),
    [(hopper, "promoted", 0.004), (hopper, "chunked", 0.015), (portable, "fast", 0.004)],
)
@pytest.mark.parametrize("length", [8192, 2**18])
def test_sums_of_one_sign_are_kept(kernels, accumulation, limit, length):
    if kernels is hopper and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("this kernel needs a Hopper GPU")
    a, b = (torch.rand(128, length, device="cuda").add(1).to(E4M3) for _ in range(2))
    one, offs = torch.ones(128, 1, device="cuda"), _offs([length], "cuda")
    exact = a.double() @ b.double().t()
    assert (
        error(kernels.k_grouped(a, b, one[None], one[None], offs, accumulation)[0], exact) < limit
    )
    assert error(kernels.m_grouped(a, b[None], one, one[None], offs, accumulation), exact) < limit


@pytest.mark.parametrize(
    ("capability", "fault", "expected"),
    [
        ((9, 0), None, hopper),
        ((9, 0), AttributeError("renamed"), portable),
        ((9, 0), lambda *gemm: 2 * grouped.reference(*gemm[:5]), portable),
        ((8, 9), None, portable),
    ],
)
def test_hoppers_kernel_is_used_only_if_it_is_right(monkeypatch, capability, fault, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)

    def right(a, b, scale_a, scale_b, offs, _, sources=None):
        rows = a if sources is None else gather_rows(a, sources)
        return grouped.reference(rows, b, scale_a, scale_b, offs)

    monkeypatch.setattr(hopper, "m_grouped", right)
    monkeypatch.setattr(hopper, "k_grouped", mock.Mock(side_effect=fault or hopper.m_grouped))
    with our_warnings() as said:
        assert grouped.kernels_for.__wrapped__(torch.device("cpu")) is expected
    assert len(said) == bool(fault)


@pytest.mark.gpu
def test_hoppers_kernel_passes_its_check():
    is_hopper = torch.cuda.get_device_capability()[0] == 9
    assert grouped.kernels_for(torch.device("cuda", 0)) is (hopper if is_hopper else portable)


def _compiled(kernels, accumulation, target):
    (a, scale), offs = _operand(256, 2048, device="cpu"), _offs([100, 156], "cpu")
    stack, scales = a.repeat(2, 1, 1), scale.repeat(2, 1, 1)
    with interpreter.compiling(target) as compiled:
        kernels.m_grouped(a, stack, scale, scales, offs, accumulation)
        kernels.m_grouped(a, stack, scale, scales, offs, accumulation, torch.zeros(256).int())
        kernels.k_grouped(a, a, scales, scales, offs, accumulation, add_to=torch.empty(2, 256, 256))
    found = [kernel for kernel in compiled if "gemm" in kernel.name]
    assert len(found) == 3
    return found


@pytest.mark.parametrize("accumulation", ["chunked", "promoted"])
def test_hoppers_kernel_compiles_within_its_shared_memory(monkeypatch, accumulation):
    monkeypatch.setattr(hopper, "multiprocessors", lambda _: 132)
    for kernel in _compiled(hopper, accumulation, interpreter.SM90):
        assert "wgmma" in kernel.asm["ptx"] and "setmaxnreg" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= TARGETS["h100"].shared_bytes


@pytest.mark.parametrize("card", CARDS)
def test_the_others_compile_for_their_card_within_its_shared_memory(card):
    gpu = TARGETS[card]
    target = GPUTarget("cuda", 10 * gpu.capability[0] + gpu.capability[1], 32)
    with _configured_for(card):
        compiled = _compiled(portable, "chunked", target)
    for kernel in compiled:
        ptx = kernel.asm["ptx"]
        assert f"sm_{target.arch}" in ptx and CARDS[card] in ptx
        assert re.search(r"cp\.async\.cg.*0x10", ptx)  # 16 bytes at a time
        assert card == "b200" or re.search(r"mma.*e4m3\.e4m3", ptx)
        assert kernel.metadata.shared <= gpu.shared_bytes and not spills(kernel)
