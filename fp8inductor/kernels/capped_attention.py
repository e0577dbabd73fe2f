"""Variable-length attention with a soft cap on its scores, which torch's FlashAttention lacks.

These are FlashAttention-2's loops, with `attention.Flash`'s interface. A block takes a tile of one
pair's queries, or in the last kernel of its keys, and skips the tiles that the window hides.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .attention import UNBOUNDED, Launch

_FAR = 2**30
_TILES = {
    64: ((64, 4), (64, 4), (32, 4)),
    128: ((64, 4), (64, 8), (32, 4)),
    256: ((64, 8), (32, 4), (32, 8)),
}
"""By width, the tokens and warps for the output, the queries' gradient, and the keys'. These are
the largest that hardly spill and fit the shared memory of sm_89."""
_VARYING = ["query_offsets", "key_offsets", "tokens", "left", "right"]


@triton.jit
def _pair(query_offsets, key_offsets):  # type: ignore[no-untyped-def]
    """Return the first query, the number of queries, the first key and the number of keys."""
    pair = tl.program_id(1)
    query, key = tl.load(query_offsets + pair), tl.load(key_offsets + pair)
    queries, keys = tl.load(query_offsets + pair + 1) - query, tl.load(key_offsets + pair + 1) - key
    return query, queries, key, keys


@triton.jit
def _tile(first, at, count, head, HEADS: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the offsets and the mask of these tokens of one head."""
    lanes = tl.arange(0, LANES)
    rows = ((first + at).to(tl.int64) * HEADS + head) * WIDTH
    return rows[:, None] + lanes[None, :], (at < count)[:, None] & (lanes < WIDTH)[None, :]


@triton.jit
def _capped(products, diagonals, keys, is_key, left, right, scale, cap):  # type: ignore[no-untyped-def]
    """Return the scores, with -inf where they are hidden, and their derivatives by the products."""
    squashed = 1 - 2 / (tl.exp(products * (2 * scale / cap)) + 1)  # tanh
    visible = is_key & (keys - diagonals >= -left) & (keys - diagonals <= right)
    return tl.where(visible, squashed * cap, -float("inf")), scale * (1 - squashed * squashed)


@triton.jit(do_not_specialize=_VARYING)
def capped_attention_queries(  # type: ignore[no-untyped-def]
    q,
    k,
    v,
    result,
    lse,
    grad,
    means,
    query_offsets,
    key_offsets,
    tokens,
    left,
    right,
    scale,
    cap,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
):
    """Write the output and `lse`, or given `grad` the queries' gradient."""
    first_query, queries, first_key, keys = _pair(query_offsets, key_offsets)
    start, head = tl.program_id(0) * TILE, tl.program_id(2)
    rows, shift = start + tl.arange(0, TILE), keys - queries
    at, mask = _tile(first_query, rows, queries, head, HEADS, WIDTH, LANES)
    by_row = head.to(tl.int64) * tokens + first_query + rows
    query = tl.load(q + at, mask, 0.0)
    total = tl.zeros((TILE, LANES), tl.float32)
    if grad is None:
        top, weight = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    else:
        given = tl.load(grad + at, mask, 0.0)
        top = tl.load(lse + by_row, rows < queries, float("inf"))
        mean = tl.load(means + by_row, rows < queries, 0.0)
    end = tl.where(start < queries, tl.minimum(start + shift + TILE + right, keys), 0)
    for begin in range(tl.maximum(start + shift - left, 0), end, TILE):
        cols = begin + tl.arange(0, TILE)
        their, is_read = _tile(
            first_key, cols, keys, head // (HEADS // GROUPS), GROUPS, WIDTH, LANES
        )
        key, value = tl.load(k + their, is_read, 0.0), tl.load(v + their, is_read, 0.0)
        products, diagonals, at_keys = (
            tl.dot(query, tl.trans(key)),
            (rows + shift)[:, None],
            cols[None, :],
        )
        scores, slopes = _capped(
            products, diagonals, at_keys, at_keys < keys, left, right, scale, cap
        )
        if grad is None:
            highest = tl.maximum(top, tl.max(scores, 1))
            base = tl.where(highest == -float("inf"), 0.0, highest)
            probs, decay = tl.exp(scores - base[:, None]), tl.exp(top - base)
            total = tl.dot(probs.to(value.dtype), value, total * decay[:, None])
            top, weight = highest, weight * decay + tl.sum(probs, 1)
        else:
            centered = tl.dot(given, tl.trans(value)) - mean[:, None]
            of_products = tl.exp(scores - top[:, None]) * centered * slopes
            total = tl.dot(of_products.to(key.dtype), key, total)
    if grad is None:
        total /= tl.where(weight == 0, 1.0, weight)[:, None]
        tl.store(
            lse + by_row, tl.where(weight == 0, float("inf"), top + tl.log(weight)), rows < queries
        )
    tl.store(result + at, total, mask)


@triton.jit(do_not_specialize=_VARYING)
def capped_attention_keys(  # type: ignore[no-untyped-def]
    q,
    k,
    v,
    grad_k,
    grad_v,
    lse,
    grad,
    means,
    query_offsets,
    key_offsets,
    tokens,
    left,
    right,
    scale,
    cap,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
):
    first_query, queries, first_key, keys = _pair(query_offsets, key_offsets)
    start, group = tl.program_id(0) * TILE, tl.program_id(2)
    cols, shift = start + tl.arange(0, TILE), keys - queries
    at, mask = _tile(first_key, cols, keys, group, GROUPS, WIDTH, LANES)
    key, value = tl.load(k + at, mask, 0.0), tl.load(v + at, mask, 0.0)
    of_keys, of_values = tl.zeros((TILE, LANES), tl.float32), tl.zeros((TILE, LANES), tl.float32)
    end = tl.where(start < keys, tl.minimum(start - shift + TILE + left, queries), 0)
    for member in range(HEADS // GROUPS):
        head = group * (HEADS // GROUPS) + member
        for begin in range(tl.maximum(start - shift - right, 0), end, TILE):
            rows = begin + tl.arange(0, TILE)
            their, is_read = _tile(first_query, rows, queries, head, HEADS, WIDTH, LANES)
            query, given = tl.load(q + their, is_read, 0.0), tl.load(grad + their, is_read, 0.0)
            by_row = head.to(tl.int64) * tokens + first_query + rows
            top = tl.load(lse + by_row, rows < queries, float("inf"))
            mean = tl.load(means + by_row, rows < queries, 0.0)
            products, diagonals, at_keys = (
                tl.dot(key, tl.trans(query)),
                (rows + shift)[None, :],
                cols[:, None],
            )
            scores, slopes = _capped(
                products, diagonals, at_keys, at_keys < keys, left, right, scale, cap
            )
            probs = tl.exp(scores - top[None, :])
            of_values = tl.dot(probs.to(given.dtype), given, of_values)
            of_products = probs * (tl.dot(value, tl.trans(given)) - mean[None, :]) * slopes
            of_keys = tl.dot(of_products.to(query.dtype), query, of_keys)
    tl.store(grad_k + at, of_keys, mask)
    tl.store(grad_v + at, of_values, mask)


class Capped(NamedTuple):
    cap: float

    def forward(self, qkv: Sequence[Tensor], offsets: Tensor, at: Launch, scale: float) -> Any:
        q, k, v = (x.contiguous() for x in qkv)
        out, lse = torch.empty_like(q), q.new_empty(q.shape[1::-1], dtype=torch.float32)
        self._launch(capped_attention_queries, (q, k, v, out, lse, None, None), offsets, at, scale)
        return out, lse

    def backward(self, saved: Sequence[Tensor], offsets: Tensor, at: Launch, scale: float) -> Any:
        grad, q, k, v, out, lse = (x.contiguous() for x in saved)
        dq, dk, dv = map(torch.empty_like, (q, k, v))
        given = lse, grad, (grad.float() * out).sum(-1).t().contiguous()
        self._launch(capped_attention_queries, (q, k, v, dq, *given), offsets, at, scale)
        self._launch(capped_attention_keys, (q, k, v, dk, dv, *given), offsets, at, scale)
        return dq, dk, dv

    def _launch(
        self, kernel: Any, tensors: Sequence[Any], offsets: Tensor, at: Launch, scale: float
    ) -> None:
        (tokens, heads, width), groups = tensors[0].shape, tensors[1].shape[1]
        lanes, is_keys = max(triton.next_power_of_2(width), 16), kernel is capped_attention_keys
        tile, warps = _TILES[max(lanes, 64)][is_keys + (tensors[-1] is not None)]
        pairs = at.end_offset - at.first_offset - 1
        with torch.cuda.device(offsets.get_device()):
            kernel[triton.cdiv(at.longest, tile), pairs, groups if is_keys else heads](
                *(*tensors, *at.own(offsets), tokens),
                *(_FAR if x == UNBOUNDED else x for x in (at.left, at.right)),
                *(scale, self.cap, heads, groups, width, lanes, tile),
                num_warps=warps,
                num_stages=2 if lanes <= 128 else 1,
            )
