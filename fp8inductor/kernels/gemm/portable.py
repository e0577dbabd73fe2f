"""The grouped GEMMs for cards other than Hopper: plain loads, and one CTA for each tile.

They always add as accurately as the "promoted" accumulation does.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...compat import cuda
from ...core.devices import Version
from ..indexing import ceil_div
from .groups import group_bounds, load_table_entry, swizzle_tile, tile_table


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    promotes: bool
    """Whether each K step's sum is added outside the tensor cores, which truncate before sm_100."""
    num_warps: int
    num_stages: int


def config_for(capability: Version) -> Config:
    """sm_89 and sm_120 have 99 KiB of shared memory for a CTA."""
    block_k, stages = (128, 3) if capability[0] in (9, 10, 11) else (64, 4)
    return Config(128, 128, block_k, capability[0] < 10, num_warps=8, num_stages=stages)


def config_on(device: torch.device) -> Config:
    return config_for(torch.cuda.get_device_capability(device))


@triton.jit
def _apply_scales(
    x: tl.tensor, by_row: tl.tensor, by_column: tl.tensor, inside: tl.tuple
) -> tl.tensor:
    return (
        x * tl.load(by_row, mask=inside[0])[:, None] * tl.load(by_column, mask=inside[1])[None, :]
    )


@triton.jit
def _add_product(acc: tl.tensor, a: tl.tensor, b: tl.tensor, promotes: tl.constexpr) -> tl.tensor:
    if promotes:  # the limit keeps Triton from folding the add into the dot
        return acc + tl.dot(a, b.T, max_num_imprecise_acc=a.shape[1])
    else:
        return tl.dot(a, b.T, acc)


@triton.jit
def fp8_gemm_portable_rows(
    a: tl.tensor,
    b: tl.tensor,
    sources: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    promotes: tl.constexpr,
) -> None:
    num_pid_m, num_pid_n = tl.load(table), tl.cdiv(N, BLOCK_N)
    if tl.program_id(0) < num_pid_m * num_pid_n:
        pid_m, pid_n = swizzle_tile(tl.program_id(0), num_pid_m, num_pid_n)
        group, row, end = load_table_entry(table, pid_m)
        r, c = row + tl.arange(0, BLOCK_M), pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
        k = tl.arange(0, BLOCK_K)[None, :]
        source, has_row = r, r < end
        if sources is not None:
            source = tl.load(sources + r, mask=has_row, other=-1)
            has_row = source >= 0
        a_at = a + source[:, None].to(tl.int64) * K + k
        b_at = b + (group.to(tl.int64) * N + c[:, None]) * K + k
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(0, K, BLOCK_K):
            x = tl.load(a_at + first, mask=has_row[:, None] & (first + k < K), other=0.0)
            w = tl.load(b_at + first, mask=(c[:, None] < N) & (first + k < K), other=0.0)
            acc = _add_product(acc, x, w, promotes)
        acc = _apply_scales(acc, scale_a + r, scale_b + group * N + c, (r < end, c < N))
        inside = (r[:, None] < end) & (c[None, :] < N)
        tl.store(out + r[:, None].to(tl.int64) * N + c[None, :], acc.to(tl.bfloat16), mask=inside)


@triton.jit
def _load_edge(at: tl.tensor, inside: tl.tensor, keep: tl.tensor) -> tl.tensor:
    bits = tl.load(at, mask=inside, other=0.0).to(tl.uint8, bitcast=True)
    return tl.where(keep, bits, 0).to(tl.uint8).to(at.dtype.element_ty, bitcast=True)


@triton.jit(do_not_specialize=["G"])
def fp8_gemm_portable_k(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    offs: tl.tensor,
    G: tl.tensor,
    K: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    accumulate: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    promotes: tl.constexpr,
) -> None:
    num_pid_m, num_pid_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    group = tl.program_id(0) // (num_pid_m * num_pid_n)
    pid_m, pid_n = swizzle_tile(tl.program_id(0) % (num_pid_m * num_pid_n), num_pid_m, num_pid_n)
    r, c = pid_m * BLOCK_M + tl.arange(0, BLOCK_M), pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)[None, :]
    a_at, b_at = a + r[:, None].to(tl.int64) * K + k, b + c[:, None].to(tl.int64) * K + k
    in_a, in_b = r[:, None] < M, c[:, None] < N

    # Only the steps at a group's two ends hold other groups' columns, which may be NaN.
    start, end = group_bounds(offs, group, G, K)
    first, last = start // BLOCK_K, end // BLOCK_K
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(first + 1, last):
        x = tl.load(a_at + step * BLOCK_K, mask=in_a, other=0.0)
        y = tl.load(b_at + step * BLOCK_K, mask=in_b, other=0.0)
        acc = _add_product(acc, x, y, promotes)
    for edge in tl.range(tl.minimum(last - first, 1) + 1, num_stages=1):
        at = (first + edge * (last - first)) * BLOCK_K
        keep = (at + k >= start) & (at + k < end)
        x = _load_edge(a_at + at, in_a & (at + k < K), keep)
        y = _load_edge(b_at + at, in_b & (at + k < K), keep)
        acc = _add_product(acc, x, y, promotes)

    acc = _apply_scales(acc, scale_a + group * M + r, scale_b + group * N + c, (r < M, c < N))
    out += (group.to(tl.int64) * M + r[:, None]) * N + c[None, :]
    inside, result = in_a & (c[None, :] < N), acc.to(out.dtype.element_ty)
    if accumulate:
        result = (result.to(tl.float32) + tl.load(out, mask=inside)).to(result.dtype)
    tl.store(out, result, mask=inside)


def m_grouped(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor,
    accumulation: str,
    sources: Tensor | None = None,
) -> Tensor:
    """The rows after the last group are left uninitialized."""
    m, (groups, n, k), config = len(scale_a), b.shape, config_on(a.device)
    out = cuda.empty((m, n), torch.bfloat16, a.device)
    tiles = (m // config.block_m + groups) * ceil_div(n, config.block_n)
    fp8_gemm_portable_rows[(tiles,)](
        *(a.contiguous(), b.contiguous(), None if sources is None else sources.contiguous()),
        *(tile_table(offs, m, config.block_m), out),
        *(scale_a.contiguous(), scale_b.contiguous(), n, k, *config[:4]),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
    return out


def k_grouped(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor,
    accumulation: str,
    dtype: torch.dtype = torch.bfloat16,
    add_to: Tensor | None = None,
) -> Tensor:
    """`add_to` must be contiguous."""
    (groups,), (m, k), (n, _), config = offs.shape, a.shape, b.shape, config_on(a.device)
    out = cuda.empty((groups, m, n), dtype, a.device) if add_to is None else add_to
    tiles = groups * ceil_div(m, config.block_m) * ceil_div(n, config.block_n)
    fp8_gemm_portable_k[(tiles,)](
        *(a.contiguous(), b.contiguous(), out, scale_a.contiguous(), scale_b.contiguous()),
        *(offs.contiguous(), groups, k, m, n, add_to is not None, *config[:4]),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
    return out
