"""The GPUs that the backend plans for: their throughput, and the FP8 GEMMs that each can run."""

import sys
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .diagnostics import warn_once
from .recipes import Recipe

Version = tuple[int, int]
_ON_WINDOWS = sys.platform == "win32"
_CUBLAS_SCALES = (12, 9)
"""The first CUDA version whose cuBLAS takes rowwise and blockwise scales."""
_CUBLAS_MX = (12, 8)
"""The first CUDA version whose cuBLAS takes e8m0 scales."""


@dataclass(frozen=True)
class Gpu:
    """The throughput that a training step achieves, in FLOP/s and bytes/s."""

    name: str
    capability: Version
    bf16_flops: float
    fp8_flops: float
    bandwidth: float
    kernel_seconds: float = 3e-6
    """The minimum GPU time of a kernel."""
    launch_seconds: float = 26e-6
    """The host time of one kernel launch and its allocations."""
    step_seconds: float = 1e-3
    """The estimated fixed host time of running a graph forward and backward."""
    is_measured: bool = True

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one thread block can have."""
        return 1024 * (227 if self.capability[0] in (9, 10) else 99)


def _estimated(name: str, capability: Version, bf16: float, fp8: float, bandwidth: float) -> Gpu:
    """`bandwidth` is the data sheet's, of which a card is taken to reach the H100's share."""
    return Gpu(name, capability, bf16, fp8, bandwidth * 3.03 / 3.35, is_measured=False)


TARGETS = {
    gpu.name: gpu
    for gpu in (
        Gpu("h100", (9, 0), bf16_flops=705e12, fp8_flops=1314e12, bandwidth=3.03e12),
        Gpu("h200", (9, 0), bf16_flops=688e12, fp8_flops=1331e12, bandwidth=4.17e12),
        # The H100's rates, times the ratio of the two cards' in Stas Bekman's MAMF table.
        _estimated("b200", (10, 0), 705e12 * 1745 / 794.5, 1314e12 * 3432.5 / 1402.6, 7.7e12),
        # Its data sheet's peaks, times the shares that the H100 reaches.
        _estimated("l40s", (8, 9), 362e12 * 705 / 989, 733e12 * 1314 / 1979, 0.864e12),
        # Published are the 4090's bf16 (zzc0721/torch-performance-test-data#78) and the 5090's FP8
        # (pytorch#155991). Each card is taken to reach the other's share of its peak too.
        _estimated("rtx4090", (8, 9), 160e12, 330e12 * 389 / 419, 1.008e12),
        _estimated("rtx5090", (12, 0), 210e12 * 160 / 165, 389e12, 1.792e12),
    )
}
"""`tools/calibrate.py` measures an entry. Launch times depend on the host, so entries share them.

An unlisted GPU is planned as the first entry of the closest generation.
"""


class Gemms(NamedTuple):
    """The FP8 GEMMs that a GPU supports, besides the tensorwise one."""

    rowwise: bool = True
    rowwise_to_any_dtype: bool = True
    """If False, the output is bf16: torch's CUTLASS kernel had no fp32 before pytorch#187569."""
    blockwise: bool = True
    mxfp8: bool = True
    rowwise_on_any_stream: bool = True
    """On sm_89 before torch 2.12, the rowwise GEMM ignores the current stream (pytorch#177651)."""

    @property
    def accumulating(self) -> bool:
        """True if cuBLASLt runs the GEMMs, and so can accumulate into an existing matrix."""
        return self.rowwise_to_any_dtype and not _ON_WINDOWS

    @classmethod
    def of(
        cls, capability: Version, cuda: Version = _CUBLAS_SCALES, windows: bool = False
    ) -> "Gemms":
        """Mirror the dispatch in torch's ScaledBlas.cpp. Its CUTLASS kernel is not on Windows."""
        is_hopper = capability[0] == 9
        cublas = is_hopper and cuda >= _CUBLAS_SCALES
        mxfp8 = capability[0] >= 10 and cuda >= _CUBLAS_MX
        any_stream = capability != (8, 9) or torch.__version__ >= "2.12"
        return cls(cublas or not windows, cublas, cublas, mxfp8, any_stream)


def gemms(device: torch.device, target: str | None) -> Gemms:
    """Return a GPU's own GEMMs, whatever the target. A CPU emulates the target's, or else all."""
    if device.type != "cuda":
        return Gemms.of(TARGETS[target].capability) if target else Gemms()
    major, minor = map(int, str(torch.version.cuda).split(".")[:2])
    capability = torch.cuda.get_device_capability(device)
    return Gemms.of(capability, (major, minor), _ON_WINDOWS)


def why_no_fp8(device: torch.device) -> str | None:
    """Return why `device` can neither run nor emulate FP8 GEMMs, or None if it can."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        return f"{device} is not an NVIDIA GPU"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < (8, 9):
        return f"{device} has compute capability {major}.{minor}, and FP8 needs 8.9 or later"
    return None


def why_not(
    device: torch.device, target: str | None, recipe: Recipe, grouped: bool = False
) -> str | None:
    if problem := why_no_fp8(device):
        return problem
    supported, formats = gemms(device, target), recipe.formats.values()
    if any(x.is_mx for x in formats) and not supported.mxfp8:
        return (
            f"recipe={recipe.name!r} needs a Blackwell GPU and torch built with CUDA 12.8 or later"
        )
    blocks = {x.block for x in formats if x.is_blockwise and not x.is_mx}
    if device.type == "cuda" and not blocks <= {(1, 128), (128, 128)}:
        return f"torch has no GEMM for the blocks of recipe={recipe.name!r}"
    if blocks and not supported.blockwise:
        return f"recipe={recipe.name!r} needs a Hopper GPU and torch built with CUDA 12.9 or later"
    if any(x.per_row for x in formats) and not (supported.rowwise or grouped):
        return f"on Windows torch has no GEMM for recipe={recipe.name!r}; try recipe='tensorwise'"
    return None


def _known_target(device: torch.device) -> Gpu | None:
    card = torch.cuda.get_device_name(device).lower().replace(" ", "")
    return next((gpu for name, gpu in TARGETS.items() if name in card), None)


def _closest(device: torch.device) -> Gpu:
    major, _ = torch.cuda.get_device_capability(device)
    return min(TARGETS.values(), key=lambda gpu: abs(gpu.capability[0] - major))


def planning_target(device: torch.device, target: str | None) -> Gpu | None:
    """Return the GPU that the cost model plans for, or None off CUDA without a `target`."""
    if target is not None:
        return TARGETS[target]
    return (_known_target(device) or _closest(device)) if device.type == "cuda" else None


def warn_if_unlisted(device: torch.device, target: str | None) -> None:
    if target is None and device.type == "cuda" and not _known_target(device):
        warn_once(
            f"there are no rates for the {torch.cuda.get_device_name(device)}, so it is planned as "
            f"target={_closest(device).name!r}. `fp8inductor bench` measures what FP8 gains on "
            "it, and setting `target` ends this warning"
        )
