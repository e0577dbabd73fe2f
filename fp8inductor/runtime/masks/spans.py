"""Turns a dense attention mask into launches of the variable-length kernel.

Nothing is assumed about how the mask was made. It is reduced to each query's span of keys, and a
plan is used only if it gives every query exactly that span. The GPU is idle meanwhile, so plans
are made in NumPy, whose small ops cost less than torch's.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.attention import UNBOUNDED, Launch

_CHUNK = 1 << 26
"""How many of a mask's elements are examined at a time, which bounds the temporaries."""

_MIN_LONGEST, _OFFSETS_MULTIPLE = 1024, 8
"""A launch is rounded up, so that a CUDA graph fits many batches. Empty blocks exit at once."""


class Spans(NamedTuple):
    """On the host. Tokens are numbered through the batch, and query i sees ``start[i]:end[i]``."""

    start: np.ndarray
    end: np.ndarray

    @property
    def is_real(self) -> np.ndarray:
        """Padding is what cannot see itself."""
        token = np.arange(len(self.start))
        return (self.start <= token) & (token < self.end)

    def without_padding(self) -> "Spans | None":
        """Number the real tokens alone, unless one of them sees padding."""
        is_real = self.is_real
        before = np.append(0, is_real.cumsum())
        kept = Spans(before[self.start[is_real]], before[self.end[is_real]])
        return kept if np.array_equal(kept.sizes, self.sizes[is_real]) else None

    def with_copies(self, count: int) -> "Spans":
        """Append the first tokens again. They see only each other."""
        tokens, start, end = len(self.start), self.start[:count], self.end[:count].clip(max=count)
        return Spans(np.append(self.start, tokens + start), np.append(self.end, tokens + end))

    @property
    def sizes(self) -> np.ndarray:
        return self.end - self.start


def read(mask: Tensor) -> Spans | None:
    """Return the spans of a ``[batch, query, key]`` mask, or None if it has gaps or biases."""
    return read_all([mask], ())[0][0]


def read_all(
    masks: Sequence[Tensor], flags: Sequence[Tensor]
) -> tuple[list[Spans | None], np.ndarray]:
    """Take masks of one shape, and `flags` with a value for each token. They all come to the host
    in one copy, which is the only wait for the device.
    """
    batch, length, _ = masks[0].shape
    queries = max(_CHUNK // (batch * length), 1)
    rows = [torch.cat([_reduce(x) for x in mask.split(queries, dim=1)], dim=2) for mask in masks]
    found = torch.cat([*rows, *(x.to(rows[0])[None] for x in flags)]).cpu().numpy()
    by_mask, marks = np.split(found.reshape(len(found), -1), [3 * len(masks)])
    first = (length * np.arange(batch)).repeat(length)
    return [
        Spans(first + start, first + end) if is_exact.all() else None
        for start, end, is_exact in by_mask.reshape(len(masks), 3, -1)
    ], marks != 0


def _reduce(mask: Tensor) -> Tensor:
    """Return each query's first key, the end of its keys, and whether these two say everything."""
    length, is_bool = mask.shape[-1], mask.dtype == torch.bool
    visible = mask if is_bool else mask == 0
    has_keys, start = visible.view(torch.uint8).max(-1)
    end = (length - visible.view(torch.uint8).flip(-1).argmax(-1)) * has_keys
    key = torch.arange(length, dtype=torch.int32, device=mask.device)
    in_span = (key >= start.int()[..., None]) & (key < end.int()[..., None])
    is_wrong = in_span != visible
    if not is_bool:
        is_wrong |= visible == (mask <= torch.finfo(mask.dtype).min / 2)
    return torch.stack([start, end, ~is_wrong.any(-1)])


class _Pair(NamedTuple):
    """Consecutive queries and their keys: a document, or the padding that looks at one."""

    first_query: int
    end_query: int
    first_key: int
    end_key: int
    left: int
    right: int


def plan(spans: Spans, length: int) -> tuple[Tensor, Tensor] | None:
    """Return the kernel's `offsets` and `launches`, or None if it cannot give these spans.

    No pair crosses a multiple of `length`.
    """
    documents, padding = _pairs(spans, length) if length else ([], [])
    if not documents:
        return None
    # A window is seen only in the documents that are longer than it.
    left, right = max(x.left for x in documents), max(x.right for x in documents)
    documents = [x._replace(left=left, right=right) for x in documents]
    if not _gives(sorted(documents + padding), spans):
        return None

    groups: dict[tuple[int, int], list[_Pair]] = {}
    for pair in padding:
        groups.setdefault((pair.left, pair.right), []).append(pair)
    offsets: list[tuple[int, int]] = []
    launches, tokens = [], len(spans.start)
    for pairs in (documents, *groups.values()):
        corners = [
            y for x in pairs for y in ((x.first_query, x.first_key), (x.end_query, x.end_key))
        ]
        corners = [(0, 0), *corners, (tokens, tokens)] if pairs is documents else corners
        if any(a[1] > b[1] for a, b in itertools.pairwise(corners)):  # keys that two pairs share
            return None
        launches.append(_launch(corners, pairs, offsets))
    return (
        torch.tensor(offsets, dtype=torch.int32, device="cpu").t().contiguous(),
        torch.tensor(launches, device="cpu").flatten(),
    )


def fits_kernel(offsets: Tensor, tokens: int) -> bool:
    """Backward pads each sequence by 128 rows of fp32, and a CUDA grid has 65,535 rows at most."""
    return offsets.shape[1] <= min(max(tokens // 16, 256), 65535)


def _pairs(spans: Spans, length: int) -> tuple[list[_Pair], list[_Pair]]:
    """Return the documents, and the runs of padding that has keys."""
    (start, end), is_real = spans, spans.is_real
    kind = (end > start).astype(np.int8) + is_real
    begins = is_real & (start == np.arange(len(start)))
    begins[1:] |= kind[1:] != kind[:-1]
    begins[::length] = True
    first = np.flatnonzero(begins)
    last = np.append(first[1:], len(start)) - 1
    columns = kind[first], first, last, start[first], start[last], end[first], end[last]
    found: tuple[list[_Pair], ...] = [], [], []
    for which, q0, q1, start0, start1, end0, end1 in np.stack(columns, 1).tolist():
        left = end1 - 1 - start1 if start1 > start0 else UNBOUNDED
        right = end0 - (end1 - (q1 - q0)) if end0 < end1 else UNBOUNDED
        found[which].append(_Pair(q0, q1 + 1, start0, end1, max(left, -1), max(right, -1)))
    return found[2], found[1]


def _gives(pairs: Sequence[_Pair], spans: Spans) -> bool:
    """Return whether the kernel would show each query of these pairs its span, and no more."""
    table = np.array(pairs).T
    end_query, start, end, left, right = table[1:].repeat(table[1] - table[0], 1)
    has_keys = spans.sizes > 0
    diagonal = np.flatnonzero(has_keys) - end_query + end
    start = np.where(left == UNBOUNDED, start, np.maximum(start, diagonal - left))
    end = np.where(right == UNBOUNDED, end, np.minimum(end, diagonal + right + 1))
    return np.array_equal(start, spans.start[has_keys]) and np.array_equal(end, spans.end[has_keys])


def _launch(
    corners: Sequence[tuple[int, int]], pairs: Sequence[_Pair], offsets: list[tuple[int, int]]
) -> Launch:
    """Append to `offsets`. Between two pairs, the queries get no keys and the keys no queries."""
    (q0, k0), (q1, k1) = corners[0], corners[-1]
    starts, path = {(x.first_query, x.first_key) for x in pairs}, [corners[0]]
    for here, there in itertools.pairwise(dict.fromkeys(corners)):
        path += [there] if here in starts else [(there[0], here[1]), there]
    path = list(dict.fromkeys(path))
    longest = max(max(b[0] - a[0], b[1] - a[1]) for a, b in itertools.pairwise(path))
    longest = max(1 << (longest - 1).bit_length(), _MIN_LONGEST)
    path += path[-1:] * (-len(path) % _OFFSETS_MULTIPLE)
    offsets += [(q - q0, k - k0) for q, k in path]
    columns = len(offsets) - len(path), len(offsets)
    return Launch(q0, q1, k0, k1, *columns, longest, pairs[0].left, pairs[0].right)
