"""The GPUs that the backend plans for, and what the device at hand can do."""

from dataclasses import dataclass

import torch

from .recipes import Recipe


@dataclass(frozen=True)
class Gpu:
    """Measured rates, in FLOP/s and bytes/s."""

    name: str
    bf16_flops: float
    fp8_flops: float
    bandwidth: float
    kernel_seconds: float = 3e-6
    """The least that a kernel takes on the GPU."""
    launch_seconds: float = 26e-6
    """What one more launch and its allocations take on the CPU."""
    step_seconds: float = 1e-3
    """What the CPU takes, besides, to run a graph forward and backward. An estimate."""


TARGETS = {
    "h100": Gpu("h100", bf16_flops=705e12, fp8_flops=1314e12, bandwidth=3.03e12),
    "h200": Gpu("h200", bf16_flops=705e12, fp8_flops=1314e12, bandwidth=4.3e12),
}
"""`tools/calibrate.py` measures an entry. The H200's is the H100's with more bandwidth."""


def why_no_fp8(device: torch.device) -> str | None:
    """Why `device` can neither run nor emulate FP8 GEMMs, if it cannot."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        return f"{device} is not an NVIDIA GPU"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < (8, 9):
        return f"{device} has compute capability {major}.{minor}, and FP8 needs 8.9 or later"
    return None


def planning_target(device: torch.device, target: str | None) -> Gpu | None:
    """The GPU whose speed to weigh. A card that has no figures here is planned as an H100."""
    if target is not None:
        return TARGETS[target]
    if device.type != "cuda":
        return None
    card = torch.cuda.get_device_name(device).lower()
    return next((gpu for name, gpu in TARGETS.items() if name in card), TARGETS["h100"])


def why_not(device: torch.device, recipe: Recipe, grouped: bool = False) -> str | None:
    if problem := why_no_fp8(device):
        return problem
    blocks = {x.block for x in recipe.formats.values() if x.in_blocks}
    if device.type == "cuda" and not blocks <= {(1, 128), (128, 128)}:
        return f"torch has no GEMM for the blocks of recipe={recipe.name!r}"
    if blocks and not has_cublas_scales(device):
        return f"recipe={recipe.name!r} needs a Hopper GPU and torch built with CUDA 12.9 or later"
    if grouped and not is_hopper(device):
        return "grouped FP8 GEMMs need a Hopper GPU"
    return None


def is_hopper(device: torch.device) -> bool:
    """The Triton GEMMs are written for it. A CPU runs their references."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9


def has_cublas_scales(device: torch.device) -> bool:
    """Scales by block, and by row with any result but bf16, need cuBLAS 12.9, on Hopper."""
    if device.type != "cuda":
        return True
    cuda = tuple(map(int, str(torch.version.cuda).split(".")[:2]))
    return cuda >= (12, 9) and is_hopper(device)
