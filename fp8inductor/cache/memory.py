"""How much of a GPU the FP8 copies may take: what the job leaves free at its peak, less a margin.

The allocator cannot ask for memory back, so the peak has to be known ahead. It is the largest that
was measured, less the copies held then. For two optimiser steps it is not yet measured in full, and
gradients and two fp32 moments are added to it.
"""

import time

import torch

_MARGIN = 1 / 16
"""The share of the card that is left for fragmentation and for batches larger than those so far."""
_MOMENT_BYTES = 8
_SECONDS_BETWEEN_READINGS = 0.01


class Budget:
    """The memory that one device's FP8 copies may take. Only CUDA's is limited."""

    def __init__(self, device: torch.device) -> None:
        self.held = 0
        """The bytes that the copies take now."""
        self._device = device
        self.reset()

    def reset(self) -> None:
        self._limit = self._read_at = 0.0
        self._peak = self._job_peak = self._expected = self._steps_left = 0

    @property
    def is_settled(self) -> bool:
        return not self._steps_left

    def expect_training(self, weight: torch.Tensor) -> None:
        self._expected += weight.numel() * (weight.element_size() + _MOMENT_BYTES)
        self._steps_left = 2

    def count_step(self) -> None:
        self._steps_left = max(self._steps_left - 1, 0)
        self._expected *= bool(self._steps_left)

    def limit(self) -> float:
        """Return the bytes that all copies together may take."""
        if time.monotonic() - self._read_at > _SECONDS_BETWEEN_READINGS:
            self.read()
        return self._limit - self._expected

    def read(self) -> None:
        peak, capacity = reading(self._device)
        if peak != self._peak:  # an old peak says nothing about the copies held now
            self._peak, self._job_peak = peak, max(self._job_peak, peak - self.held)
        self._limit = (1 - _MARGIN) * capacity - self._job_peak
        self._read_at = time.monotonic()


def reading(device: torch.device) -> tuple[int, float]:
    """Return the most bytes that were allocated, and the most that this process could allocate."""
    if device.type != "cuda":
        return 0, float("inf")
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    reserved = stats["reserved_bytes"]["all"]["current"]
    return stats["allocated_bytes"]["all"]["peak"], min(free + reserved, allowed)


def is_capturing(device: torch.device) -> bool:
    """Return whether the caller is recording a CUDA graph of its own."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


budgets: dict[torch.device, Budget] = {}


def of(device: torch.device) -> Budget:
    return budgets.get(device) or budgets.setdefault(device, Budget(device))


def count_step() -> None:
    for budget in budgets.values():
        budget.count_step()


def before_release() -> None:
    """Read each peak while the copies that it includes are still held."""
    for device, budget in budgets.items():
        if budget.held and not is_capturing(device):
            budget.read()
