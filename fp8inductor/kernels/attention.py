"""Variable-length attention: torch's FlashAttention on a GPU, and its plain-torch reference.

Tensors are ``[tokens, heads, width]``, and keys and values may have fewer heads. A `Launch` pairs
ranges of queries with ranges of keys. A query without keys gets zeros, and a log-sum-exp of +inf.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten

MAX_WIDTH, WIDTH_MULTIPLE = 256, 8
UNBOUNDED = -1


class Launch(NamedTuple):
    """One call of the kernel."""

    first_query: int
    end_query: int
    first_key: int
    end_key: int
    first_offset: int
    end_offset: int
    """Its columns of `offsets`, whose rows are the cumulative lengths of queries and of keys."""
    longest: int
    """A bound on the lengths. FlashAttention would take 1 for decoding."""
    left: int
    right: int
    """The window around the diagonal that ends in a pair's last query and last key."""

    @classmethod
    def all_of(cls, launches: Tensor) -> list["Launch"]:
        """They travel in one flat CPU tensor, so that no graph guards on them or on their count."""
        return [cls(*row) for row in launches.view(-1, len(cls._fields)).tolist()]

    @property
    def queries(self) -> slice:
        return slice(self.first_query, self.end_query)

    @property
    def keys(self) -> slice:
        return slice(self.first_key, self.end_key)

    def own(self, offsets: Tensor) -> Sequence[Tensor]:
        return offsets[:, self.first_offset : self.end_offset].unbind()


class Flash:
    @staticmethod
    def forward(qkv: Sequence[Tensor], offsets: Tensor, at: Launch, scale: float) -> Any:
        shape = *at.own(offsets), at.longest, at.longest
        options = Flash._options(at, scale)
        return aten._flash_attention_forward(*qkv, *shape, 0.0, False, False, **options)[:2]

    @staticmethod
    def backward(saved: Sequence[Tensor], offsets: Tensor, at: Launch, scale: float) -> Any:
        shape = *at.own(offsets), at.longest, at.longest
        seed = offsets.new_empty(2, dtype=torch.uint64)  # read only under dropout
        options = Flash._options(at, scale)
        return aten._flash_attention_backward(*saved, *shape, 0.0, False, seed, seed, **options)

    @staticmethod
    def _options(at: Launch, scale: float) -> dict[str, Any]:
        """FlashAttention picks its causal kernel from the window."""
        return {"scale": scale, "window_size_left": at.left, "window_size_right": at.right}


class Reference(NamedTuple):
    cap: float | None = None
    """A score becomes ``cap * tanh(score / cap)``."""

    def forward(self, qkv: Sequence[Tensor], offsets: Tensor, at: Launch, scale: float) -> Any:
        q, k, v = _by_head(qkv, heads=qkv[0].shape[1])
        out, lse = torch.zeros_like(q), q.new_full(q.shape[:2], torch.inf)
        for rows, cols, scores, _ in _scores(q, k, offsets, at, scale, self.cap):
            lse[:, rows] = scores.logsumexp(-1).nan_to_num(torch.nan, neginf=torch.inf)
            out[:, rows] = (scores - lse[:, rows, None]).exp() @ v[:, cols]
        return out.transpose(0, 1).to(qkv[0].dtype), lse

    def backward(self, saved: Sequence[Tensor], offsets: Tensor, at: Launch, scale: float) -> Any:
        grad, q, k, v, out = _by_head(saved[:5], heads=saved[0].shape[1])
        dq, dk, dv = map(torch.zeros_like, (q, k, v))
        for rows, cols, scores, slopes in _scores(q, k, offsets, at, scale, self.cap):
            p = (scores - saved[5][:, rows, None]).exp()
            mean = (grad[:, rows] * out[:, rows]).sum(-1, keepdim=True)
            ds = p * (grad[:, rows] @ v[:, cols].mT - mean) * slopes
            dq[:, rows], dk[:, cols] = ds @ k[:, cols], ds.mT @ q[:, rows]
            dv[:, cols] = p.mT @ grad[:, rows]
        return [
            x.unflatten(0, (like.shape[1], -1)).sum(1).transpose(0, 1).to(like.dtype)
            for x, like in zip((dq, dk, dv), saved[1:4], strict=True)
        ]


def _by_head(tensors: Sequence[Tensor], heads: int) -> list[Tensor]:
    return [x.float().transpose(0, 1).repeat_interleave(heads // x.shape[1], 0) for x in tensors]


def _scores(
    q: Tensor, k: Tensor, offsets: Tensor, at: Launch, scale: float, cap: float | None
) -> Iterator[tuple[slice, slice, Tensor, Any]]:
    """Yield each pair's queries, keys and scores, and the scores' derivatives by ``q @ k.T``."""
    ranges = (itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in at.own(offsets))
    for rows, cols in zip(*ranges, strict=True):
        scores = q[:, rows] @ k[:, cols].mT * scale
        slopes: Any = scale
        if cap is not None:
            squashed = (scores / cap).tanh()
            scores, slopes = cap * squashed, scale * (1 - squashed**2)
        visible = torch.ones_like(scores[0], dtype=torch.bool)
        diagonal = scores.shape[2] - scores.shape[1]
        visible = visible if at.left == UNBOUNDED else visible.triu(diagonal - at.left)
        visible = visible if at.right == UNBOUNDED else visible.tril(diagonal + at.right)
        yield rows, cols, scores.masked_fill(~visible, -torch.inf), slopes


def forward(
    kernel: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    offsets: Tensor,
    launches: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The first launch spans all tokens, and no query has keys in two launches."""
    first, *others = Launch.all_of(launches)
    out, lse = kernel.forward((q, k, v), offsets, first, scale)
    for at in others:
        more, their_lse = kernel.forward(
            (q[at.queries], k[at.keys], v[at.keys]), offsets, at, scale
        )
        out[at.queries] += more
        lse[:, at.queries].clamp_(max=their_lse)
    if sinks is not None:  # a sink is one more key, whose value is zero
        sinks = sinks.float()[:, None]
        out *= (lse - sinks).sigmoid().t()[..., None]
        lse = lse.logaddexp(sinks)
    return out.contiguous(), lse.contiguous()


def backward(
    kernel: Any,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    offsets: Tensor,
    launches: Tensor,
    scale: float,
) -> tuple[Tensor, ...]:
    """`out` and `lse` include the sinks, which is all that these gradients need of them."""
    first, *others = Launch.all_of(launches)
    totals = kernel.backward((grad, q, k, v, out, lse), offsets, first, scale)
    for at in others:
        rows, cols = at.queries, at.keys
        saved = grad[rows], q[rows], k[cols], v[cols], out[rows], lse[:, rows].contiguous()
        parts = kernel.backward(saved, offsets, at, scale)
        for total, part, where in zip(totals, parts, (rows, cols, cols), strict=True):
            total[where] += part
    return tuple(x.contiguous() for x in totals)
