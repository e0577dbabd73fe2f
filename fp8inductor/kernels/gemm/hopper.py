"""The grouped GEMMs on Hopper: one persistent, warp-specialised kernel in Gluon.

One warp loads operands with TMA into a ring of stages. Two warpgroups take tiles in turn, so that
one's epilogue overlaps the other's products. Hopper's TMA cannot gather, so rows that are given by
index are copied by a whole warpgroup, with cp.async.

Hopper's tensor cores accumulate FP8 products with about 14 bits, so a long sum has to be promoted:
moved out of their accumulator from time to time.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...compat import cuda
from ...core.formats import ALIGNMENT, E4M3, E5M2
from . import edges
from .groups import group_bounds, load_table_entry, swizzle_tile, tile_table
from .scaled import gather_rows

CHUNKS = {"fast": 1 << 20, "chunked": 8, "promoted": 1}
"""K steps between promotions. On terms of one sign, chunks of 8 lose 1.4% of the sum."""
_BLOCK = gl.constexpr(128)
_SLACK = gl.constexpr(2)
"""The last chunk may have this many more steps, which saves a promotion."""
_UNCOMPENSATED_STEPS = gl.constexpr(256)
_SHARED_BYTES = 224 << 10
_TYPES = {E4M3: gl.float8e4nv, E5M2: gl.float8e5, torch.bfloat16: gl.bfloat16}
_TYPES[torch.float32] = gl.float32

# Triton 3.7 renamed these.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
_tma_store = getattr(tma, "async_store", tma.async_copy_shared_to_global)
_copy = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)


@gluon.jit
def _count_tiles(problem: gl.tuple, BLOCK_M: gl.constexpr, BY_K: gl.constexpr) -> gl.tensor:
    groups, G, M, N, _ = problem
    return (G * gl.cdiv(M, BLOCK_M) if BY_K else gl.load(groups)) * gl.cdiv(N, _BLOCK)


@gluon.jit
def _locate(
    problem: gl.tuple, tile: gl.tensor, BLOCK_M: gl.constexpr, BY_K: gl.constexpr
) -> gl.tuple:
    # Return the group, the first row and the end of the rows, the column, and the range of K.
    groups, G, M, N, K = problem
    num_pid_n = gl.cdiv(N, _BLOCK)
    if BY_K:
        per_group = gl.cdiv(M, BLOCK_M) * num_pid_n
        pid_m, pid_n = swizzle_tile(tile % per_group, gl.cdiv(M, BLOCK_M), num_pid_n)
        start, stop = group_bounds(groups, tile // per_group, G, K)
        return tile // per_group, pid_m * BLOCK_M, M, pid_n * _BLOCK, start, stop
    else:
        pid_m, pid_n = swizzle_tile(tile, gl.load(groups), num_pid_n)
        group, row, end = load_table_entry(groups, pid_m)
        return group, row, end, pid_n * _BLOCK, 0, K


@gluon.jit
def _advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def _previous(stage: gl.tensor, STAGES: gl.constexpr) -> gl.tensor:
    # A variable could not hold it: Triton does not carry one that starts as an alias of `stage`.
    return gl.where(stage == 0, STAGES - 1, stage - 1)


@gluon.jit
def _produce(problem: gl.tuple, operands: gl.tuple, ring: gl.tuple, BY_K: gl.constexpr) -> None:
    a, b, a_edges, b_edges = operands
    a_stages, b_stages, full, empty = ring
    M, N = problem[2], problem[3]
    BLOCK_M: gl.constexpr = a_stages.shape[1]
    stage, phase = 0, 1
    for tile in range(gl.program_id(0), _count_tiles(problem, BLOCK_M, BY_K), gl.num_programs(0)):
        group, row, _, col, start, stop = _locate(problem, tile, BLOCK_M, BY_K)
        for step in range(edges.count_steps(start, stop, _BLOCK)):
            k, loaded = (start // _BLOCK + step) * _BLOCK, full.index(stage)
            mbarrier.wait(empty.index(stage), phase)
            mbarrier.expect(loaded, (BLOCK_M + _BLOCK) * _BLOCK)
            if BY_K and (step == 0) | (k + _BLOCK > stop):
                edge = (2 * group + gl.minimum(step, 1)) * (M + N)
                _tma_load(a_edges, [edge + row, 0], loaded, a_stages.index(stage))
                _tma_load(b_edges, [edge + M + col, 0], loaded, b_stages.index(stage))
            else:
                _tma_load(a, [row, k], loaded, a_stages.index(stage))
                _tma_load(b, [col if BY_K else group * N + col, k], loaded, b_stages.index(stage))
            stage, phase = _advance(stage, phase, a_stages.shape[0])


@gluon.jit
def _gather(problem: gl.tuple, operands: gl.tuple, ring: gl.tuple) -> None:
    a, b, sources = operands
    a_stages, b_stages, full, empty = ring
    N, K = problem[3], problem[4] // 16 * 16  # which tells the compiler that rows are aligned
    BLOCK_M: gl.constexpr = a_stages.shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])
    stage, phase = 0, 1
    for tile in range(gl.program_id(0), _count_tiles(problem, BLOCK_M, False), gl.num_programs(0)):
        group, row, end, col, _start, _stop = _locate(problem, tile, BLOCK_M, False)
        r = row + gl.arange(0, BLOCK_M, gl.SliceLayout(1, LAYOUT))
        offsets = gl.load(sources + r, r < end, other=-1)[:, None] * K
        for first in range(0, K, _BLOCK):
            k, loaded = first + gl.arange(0, _BLOCK, gl.SliceLayout(0, LAYOUT)), full.index(stage)
            mbarrier.wait(empty.index(stage), phase)
            mbarrier.expect(loaded, _BLOCK * _BLOCK)
            _tma_load(b, [group * N + col, first], loaded, b_stages.index(stage))
            inside = (offsets >= 0) & (k < K)[None, :]
            _copy(a_stages.index(stage), a + (offsets + k[None, :]), inside)
            async_copy.mbarrier_arrive(loaded, increment_count=False)
            stage, phase = _advance(stage, phase, a_stages.shape[0])


@gluon.jit
def _multiply(
    ring: gl.tuple,
    at: gl.tuple,
    acc: gl.tensor,
    keeps: gl.tensor,
    steps: gl.tensor,
    then: gl.tuple,
    GATHERS: gl.constexpr,
) -> gl.tuple:
    # Add so many steps to `acc`, or to zero. `then` is a barrier, and whether to signal it at last.
    a_stages, b_stages, full, empty = ring
    stage, phase = at
    STAGES: gl.constexpr = a_stages.shape[0]
    pending = hopper.warpgroup_mma_init(acc)
    for step in range(steps):
        mbarrier.wait(full.index(stage), phase)
        if GATHERS:  # cp.async writes through another proxy than the one that wgmma reads
            hopper.fence_async_shared()
        a, b = a_stages.index(stage), b_stages.index(stage).permute((1, 0))
        pending = hopper.warpgroup_mma(a, b, pending, use_acc=keeps | (step > 0), is_async=True)
        pending = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[pending]))
        _barrier()
        mbarrier.arrive(empty.index(_previous(stage, STAGES)), pred=step > 0)
        stage, phase = _advance(stage, phase, STAGES)
    mbarrier.arrive(then[0], pred=then[1])
    acc = hopper.warpgroup_mma_wait(0, deps=[pending])
    _barrier()
    mbarrier.arrive(empty.index(_previous(stage, STAGES)))
    return (stage, phase), acc


# Beside a 128x128 accumulator, registers have room for a promoted sum only as packed bf16x2.


@gluon.jit
def _pairs(x: gl.tensor) -> gl.tuple:
    return x.reshape(x.shape[0], x.shape[1] // 2, 2).split()


@gluon.jit
def _add_bf16x2(packed: gl.tensor, x: gl.tensor) -> gl.tensor:
    even, odd = _pairs(x)
    return gl.inline_asm_elementwise(
        "{ .reg .b32 t; cvt.rn.bf16x2.f32 t, $3, $2; add.rn.bf16x2 $0, $1, t; }",
        "=r,r,r,r",
        [packed, even, odd],
        gl.int32,
        is_pure=True,
        pack=1,
    )


@gluon.jit
def _unpack_bf16x2(packed: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    bits = gl.join(packed << 16, packed & -0x10000).reshape(packed.shape[0], 2 * packed.shape[1])
    return gl.convert_layout(bits.to(gl.float32, bitcast=True), layout, assert_trivial=True)


@gluon.jit
def _sum_tile(
    ring: gl.tuple,
    position: gl.tensor,
    steps: gl.tensor,
    turn: gl.shared_memory_descriptor,
    CHUNK: gl.constexpr,
    GATHERS: gl.constexpr,
) -> gl.tensor:
    STAGES: gl.constexpr = ring[0].shape[0]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _BLOCK, 32])
    BLOCK_M: gl.constexpr = ring[0].shape[1]
    acc = gl.zeros((BLOCK_M, _BLOCK), gl.float32, LAYOUT)
    at, done, keeps = (position % STAGES, position // STAGES & 1), 0, False
    if CHUNK == 1:
        total = acc
        for step in range(steps):
            at, acc = _multiply(ring, at, acc, False, 1, (turn, step == steps - 1), GATHERS)
            total += acc
        return total
    else:
        packed = _pairs(acc.to(gl.int32, bitcast=True))[0]
        while steps - done > CHUNK + _SLACK:
            at, acc = _multiply(ring, at, acc, keeps, CHUNK, (turn, False), GATHERS)
            done += CHUNK
            keeps = done > _UNCOMPENSATED_STEPS
            if keeps:  # bf16's rounding error would build up, so it stays in the accumulator
                acc += _unpack_bf16x2(packed, LAYOUT)
                packed = _add_bf16x2(gl.zeros_like(packed), acc)
                acc -= _unpack_bf16x2(packed, LAYOUT)
            else:
                packed = _add_bf16x2(packed, acc)
        at, acc = _multiply(ring, at, acc, keeps, steps - done, (turn, True), GATHERS)
        return acc + _unpack_bf16x2(packed, LAYOUT)


@gluon.jit
def _stage_result(
    acc: gl.tensor,
    staged: gl.shared_memory_descriptor,
    scales: gl.tuple,
    inside: gl.tuple,
    ADDS: gl.constexpr,
) -> None:
    # `inside` counts the rows and columns that exist. Halves leave registers for the scales.
    WIDTH: gl.constexpr = _BLOCK // 2
    parts = acc.reshape(acc.shape[0], 2, WIDTH).permute(0, 2, 1).split()
    LAYOUT: gl.constexpr = parts[0].type.layout
    r = gl.arange(0, acc.shape[0], gl.SliceLayout(1, LAYOUT))
    by_row = gl.load(scales[0] + r, r < inside[0])[:, None]
    for at in gl.static_range(2):
        c = at * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
        x = parts[at] * by_row * gl.load(scales[1] + c, c < inside[1])[None, :]
        x, part = x.to(staged.dtype), staged.slice(at * WIDTH, WIDTH, 1)
        part.store(x + part.load(LAYOUT) if ADDS else x)


@gluon.jit
def _store_rows(
    staged: gl.shared_memory_descriptor, corner: gl.tensor, stride: gl.tensor, inside: gl.tuple
) -> None:
    # TMA would overwrite the next group's rows.
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    c = gl.arange(0, _BLOCK, gl.SliceLayout(0, LAYOUT))[None, :]
    ROWS: gl.constexpr = staged.shape[0]
    for first in gl.static_range(0, ROWS, 32):
        r = first + gl.arange(0, 32, gl.SliceLayout(1, LAYOUT))[:, None]
        x = staged.slice(first, 32).load(LAYOUT)
        gl.store(corner + r * stride + c, x, (r < inside[0]) & (c < inside[1]))


@gluon.jit
def _consume(
    WHO: gl.constexpr,
    problem: gl.tuple,
    results: gl.tuple,
    ring: gl.tuple,
    own: gl.tuple,
    stride: gl.tensor,
    BY_K: gl.constexpr,
    ADDS: gl.constexpr,
    CHUNK: gl.constexpr,
    GATHERS: gl.constexpr,
) -> None:
    out, out_pointer, scale_a, scale_b = results
    staged, turns, fetched = own[0].index(WHO), own[1], own[2].index(WHO)
    M, N = problem[2], problem[3]
    BLOCK_M: gl.constexpr = ring[0].shape[1]
    position, count = 0, 0
    for tile in range(gl.program_id(0), _count_tiles(problem, BLOCK_M, BY_K), gl.num_programs(0)):
        group, row, end, col, start, stop = _locate(problem, tile, BLOCK_M, BY_K)
        steps, phase = edges.count_steps(start, stop, _BLOCK), count >> 1 & 1
        if count & 1 == WHO:
            rows = end - row
            row += group * M if BY_K else 0
            if ADDS:
                tma.store_wait(0)
                _barrier()
                mbarrier.expect(fetched, out.block_type.nbytes)
                _tma_load(out, [row, col], fetched, staged)
            mbarrier.wait(turns.index(WHO), phase ^ (1 - WHO))
            acc = _sum_tile(ring, position, steps, turns.index(1 - WHO), CHUNK, GATHERS)
            if ADDS:
                mbarrier.wait(fetched, phase)
            else:
                tma.store_wait(0)
                _barrier()
            scales = scale_a + row, scale_b + group * N + col
            _stage_result(acc, staged, scales, (rows, N - col), ADDS)
            hopper.fence_async_shared()
            _barrier()
            if rows >= BLOCK_M:
                _tma_store(out, [row, col], staged)
            else:
                corner = out_pointer + row.to(gl.int64) * stride + col
                _store_rows(staged, corner, stride, (rows, stride - col))
        position = (position + steps) % (2 * ring[0].shape[0])
        count += 1  # noqa: SIM113 (Gluon has no enumerate)
    tma.store_wait(0)


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr = 1) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(COUNT):
        mbarrier.init(barriers.index(at), count=ARRIVALS)
    return barriers


@gluon.jit
def _buffers(like: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(like.dtype, [COUNT] + like.block_type.shape, like.layout)  # noqa: RUF005


@gluon.jit(do_not_specialize=["G", "M", "K"])
def fp8_gemm_groups(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    a_edges: tma.tensor_descriptor,
    b_edges: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    out_pointer: gl.tensor,
    a_pointer: gl.tensor,
    sources: gl.tensor,
    scale_a: gl.tensor,
    scale_b: gl.tensor,
    groups: gl.tensor,
    G: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    stride: gl.tensor,
    BY_K: gl.constexpr,
    ADDS: gl.constexpr,
    CHUNK: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    # `groups` are the offsets if they are along K, and otherwise the table of tiles.
    problem, results = (groups, G, M, gl.to_tensor(N), K), (out, out_pointer, scale_a, scale_b)
    GATHERS: gl.constexpr = sources is not None
    full, empty = _barriers(STAGES, 1 + 128 * GATHERS), _barriers(STAGES)
    ring = _buffers(a, STAGES), _buffers(b, STAGES), full, empty
    own = _buffers(out, 2), _barriers(2), _barriers(2)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (
                _consume,
                (gl.constexpr(0), problem, results, ring, own, stride, BY_K, ADDS, CHUNK, GATHERS),
            ),
            (
                _consume,
                (gl.constexpr(1), problem, results, ring, own, stride, BY_K, ADDS, CHUNK, GATHERS),
            ),
            (_gather, (problem, (a_pointer, b, sources), ring))
            if GATHERS
            else (_produce, (problem, (a, b, a_edges, b_edges), ring, BY_K)),
        ],
        worker_num_warps=[4, 4 if GATHERS else 1],
        worker_num_regs=[232, 40],
    )


@functools.cache
def _layout(rows: int, dtype: torch.dtype) -> Any:
    return gl.NVMMASharedLayout.get_default_for([rows, _BLOCK.value], _TYPES[dtype])


def _descriptor(x: Tensor, rows: int = _BLOCK.value) -> Any:
    """Out of bounds, TMA loads zeros and stores nothing."""
    if x.stride(1) != 1 or x.data_ptr() % ALIGNMENT or x.stride(0) * x.itemsize % ALIGNMENT:
        x = x.clone(memory_format=torch.contiguous_format)
    return TensorDescriptor.from_tensor(x, [rows, _BLOCK.value], _layout(rows, x.dtype))


def _padded_output(like: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    return cuda.empty((rows, cols + -cols % (ALIGNMENT // dtype.itemsize)), dtype, like.device)


def _block_m(accumulation: str) -> int:
    """A sum in fp32 takes as many registers as its accumulator."""
    return 64 if CHUNKS[accumulation] == 1 else 128


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _launch(
    operands: tuple[Tensor, ...],
    out: Tensor,
    scales: tuple[Tensor, Tensor],
    problem: tuple[Any, ...],
    accumulation: str,
    adds: bool = False,
    sources: Tensor | None = None,
) -> None:
    """`operands` are A and B, and for groups along K their edges too."""
    rows, size = _block_m(accumulation), _BLOCK.value
    loads = [_descriptor(x, size if at % 2 else rows) for at, x in enumerate(operands)]
    stages = (_SHARED_BYTES - 2 * rows * size * out.itemsize) // ((rows + size) * size)
    fp8_gemm_groups[(multiprocessors(out.device),)](
        *(loads * 2)[:4],
        *(_descriptor(out, rows), out, loads[0].base, sources),
        *(*(x.contiguous() for x in scales), *problem),
        *(out.stride(0), len(operands) > 2, adds, CHUNKS[accumulation], stages),
        num_warps=4,
        maxnreg=168,
    )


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
    m, (groups, n, k) = len(scale_a), b.shape
    if sources is not None and a.numel() < 2**31 - _BLOCK.value and not k % ALIGNMENT:
        a, sources = a.contiguous(), sources.contiguous()
    elif sources is not None:
        a, sources = gather_rows(a, sources), None
    out = _padded_output(a, m, n, torch.bfloat16)
    problem = tile_table(offs, m, _block_m(accumulation)), groups, m, n, k
    _launch((a, b.flatten(0, 1)), out, (scale_a, scale_b), problem, accumulation, sources=sources)
    return out if out.shape[1] == n else out[:, :n].contiguous()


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
    """`add_to` must be contiguous, with aligned rows."""
    (groups,), (m, k), (n, _), offs = offs.shape, a.shape, b.shape, offs.contiguous()
    out = _padded_output(a, groups * m, n, dtype) if add_to is None else add_to.view(-1, n)
    ends = edges.copy(a, b, offs, _BLOCK.value)
    operands, problem = (a, b, ends.view(a.dtype), ends.view(b.dtype)), (offs, groups, m, n, k)
    _launch(operands, out, (scale_a, scale_b), problem, accumulation, add_to is not None)
    return (out if out.shape[1] == n else out[:, :n].contiguous()).view(groups, m, n)
