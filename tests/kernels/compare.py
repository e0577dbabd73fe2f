import torch

from fp8inductor.kernels import launch, reference
from tests import interpreter


def kernel_and_reference(program, inputs, tiles=None):
    """Return (kernel, reference) output pairs. On a CPU, Triton's interpreter runs the kernel."""
    run = launch.run if inputs[0].is_cuda else interpreter.run
    return zip(run(program, inputs, tiles), reference.run(program, inputs), strict=True)


def assert_same_bits(actual, expected):
    """Assert bitwise equality, with any NaN equal to any other."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    nan = expected.float().isnan()
    assert torch.equal(actual.float().isnan(), nan)
    bits = {1: torch.uint8, 4: torch.int32}[actual.itemsize]
    assert torch.equal(actual.view(bits)[~nan], expected.view(bits)[~nan])


def assert_within_one_step(actual, expected):
    """Assert that FP8 values rarely differ, by one ULP, and that wider dtypes are close."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.dtype == torch.uint8:  # e8m0 scales
        assert torch.equal(actual, expected)
        return
    if actual.itemsize > 1:
        slack = 1e-5 * expected.abs().max().item()
        rtol = 1e-4 if actual.itemsize == 4 else 1e-2
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=slack)
        return

    def ordinal(x):
        bits = x.view(torch.uint8).int()
        return torch.where(bits < 128, bits, 128 - bits)

    steps = (ordinal(actual) - ordinal(expected)).abs()
    assert steps.max() <= 1
    assert steps.sum() <= max(2, steps.numel() // 1000)
