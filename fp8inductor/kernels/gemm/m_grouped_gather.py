"""The M-grouped GEMM of `m_grouped.py`, with the MoE token gather fused into its load of A.

Hopper's TMA cannot gather, so A takes ordinary loads and the GEMM is 10% slower. On an H100 that
beats materializing the permuted tokens if the GEMMs that read them total N <= about 3700.
"""

import triton
import triton.language as tl
from torch import Tensor

from . import m_grouped, tma
from .m_grouped import load_table_entry, scale_and_store
from .template import GemmConfig, mainloop, swizzle_tile, tiles_per_cta


@triton.jit
def _locate(args: tl.tuple, tile_id: tl.tensor) -> tl.tuple:
    _, b, table, indices, arange_m, num_pid_m, num_pid_n, steps, _ = args
    pid_m, pid_n = swizzle_tile(tile_id, num_pid_m, num_pid_n)
    group, row, end = load_table_entry(table, pid_m)
    a_rows = tl.load(indices + row + arange_m, mask=row + arange_m < end, other=-1)
    return group, row, pid_n * b.block_shape[1], a_rows, end, steps


@triton.jit
def _load(args: tl.tuple, tile: tl.tuple, step: tl.tensor) -> tl.tuple:
    a, b, K = args[0], args[1], args[8]
    BLOCK_K: tl.constexpr = b.block_shape[2]
    b_tile = b.load([tile[0], tile[2], step * BLOCK_K]).reshape(b.block_shape[1], BLOCK_K)
    a_rows, k = tile[3][:, None], step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    mask = (a_rows >= 0) & (k < K)
    return tl.load(a + a_rows.to(tl.int64) * K + k, mask=mask, other=0.0), b_tile


@triton.jit
def fp8_gemm_gathered_rows(
    a: tl.tensor,
    b: tl.tensor_descriptor,
    indices: tl.tensor,
    table: tl.tensor,
    out: tl.tensor_descriptor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    scale_stride: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    promote_every: tl.constexpr,
) -> None:
    BLOCK_M: tl.constexpr = out.block_shape[3]
    BLOCK_N: tl.constexpr = b.block_shape[1]
    num_pid_m, num_pid_n, steps = tl.load(table), tl.cdiv(N, BLOCK_N), tl.cdiv(K, b.block_shape[2])
    arange_m, iters = tl.arange(0, BLOCK_M), tiles_per_cta(num_pid_m * num_pid_n) * steps
    args = (a, b, table, indices, arange_m, num_pid_m, num_pid_n, steps, K)
    results = (out, scale_a, scale_b, scale_stride, N)
    tile = (0, 0, 0, arange_m, 0, steps)
    mainloop(
        args, results, iters, _locate, _load, scale_and_store, BLOCK_M, BLOCK_N, promote_every, tile
    )


def run(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor,
    config: GemmConfig,
    indices: Tensor,
) -> Tensor:
    """Multiply ``a[indices]``, whose scales are `scale_a`. A negative int32 index reads zeros."""
    operands = (a.contiguous(), tma.descriptor(b, 1, config.block_n), indices.contiguous())
    return m_grouped.launch(fp8_gemm_gathered_rows, operands, b, scale_a, scale_b, offs, config)
