"""The fused loss's kernel against its reference: on a GPU, and in Triton's interpreter."""

import contextlib

import pytest
import torch

from fp8inductor.loss import softmax
from fp8inductor.loss.settings import Settings
from tests import interpreter
from tests.graph.test_h100 import spills

CAPPED = (("mul", 0.25), ("tanh", 0.0), ("mul", 4.0))
EXTRAS = ("logsumexp", "entropy", "argmax")
CASES = {
    "plain": {},
    "weighted": {"steps": (("mul", -0.5),), "ignore_index": 1},
    "smoothed": {"label_smoothing": 0.1, "steps": CAPPED},
    "extras": {"extras": EXTRAS},
    "everything": {"label_smoothing": 0.2, "steps": CAPPED, "extras": EXTRAS, "ignore_index": 1},
}
"""Those that ignore class 1 also have class weights."""


def operands(settings, classes, width, device):
    logits = 3 * torch.randn(7, width, dtype=settings.dtype, device=device)
    labels = torch.randint(classes, (7,), device=device)
    labels[1], labels[2] = settings.ignore_index, classes - 1
    weights = torch.rand(classes, device=device) if settings.ignore_index == 1 else None
    names = [x for x in ("loss", *settings.extras) if x != "argmax"]
    return logits, labels, weights, {x: torch.randn(7, device=device) for x in names}


def compare(settings, classes, logits, *rest):
    ours, theirs = logits.clone(), logits.clone()
    with contextlib.nullcontext() if logits.is_cuda else interpreter.launching():
        found = softmax.kernel_(settings, classes, ours, *rest)
    expected = softmax.reference_(settings, classes, theirs, *rest)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    torch.testing.assert_close(ours, theirs, rtol=2e-2, atol=1e-6, equal_nan=True)
    return ours


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("classes", "width", "dtype"), [(37, 128, "float32"), (17001, 17024, "bfloat16")]
)
def test_the_kernel_equals_its_reference(device, case, classes, width, dtype):
    settings = Settings(dtype, **CASES[case])
    logits, *rest, given = operands(settings, classes, width, device)
    assert not torch.equal(compare(settings, classes, logits, *rest, given), logits)
    assert torch.equal(compare(settings, classes, logits, *rest, {}), logits)


def test_masked_classes_count_for_nothing_and_a_nan_spreads(device):
    settings = Settings("bfloat16", extras=("entropy",))
    logits, labels, *rest = operands(settings, 20000, 20000, device)
    logits[:, :9000], logits[3, 9500] = -torch.inf, torch.nan
    gradient = compare(settings, 20000, logits, labels.fill_(9999), *rest)
    assert gradient.isnan().any(1).tolist() == [x == 3 for x in range(7)]


@pytest.mark.parametrize("case", ["plain", "everything"])
def test_it_compiles_for_an_h100_without_spills(case):
    settings = Settings("bfloat16", **CASES[case])
    with interpreter.compiling() as compiled:
        softmax.kernel_(settings, 128256, *operands(settings, 128256, 128256, "cpu"))
    assert [bool(spills(x)) for x in compiled] == [False]
