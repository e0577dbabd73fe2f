"""Fold repeated blocks, so that dynamo traces each distinct block once.

A block that repeats an earlier one is made to return its input, so that dynamo sees the same model
with fewer layers. Its sites are then copied from the block that it repeats.
"""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

from torch import Tensor, nn

from ..compat import dispatch
from ..compat.dispatch import tensors_in
from ..core.options import Options
from ..model import names
from ..model.names import first_match
from ..planning.host_time import RepeatCounts
from ..reporting.graph_runs import Entry, GraphRuns
from ..reporting.records import Unreached
from .eager_trace import BlockCall, tensor_meta


class Repeat(NamedTuple):
    """A block that runs the same ops as `original`, and comes right after `previous`."""

    name: str
    original: str
    previous: str
    module: nn.Module
    bypass: Callable[..., Any]
    sites: set[str]


def find_repeats(calls: Sequence[BlockCall], options: Options, keep_ends: bool) -> list[Repeat]:
    """Return the blocks to skip.

    With `keep_ends`, the first and last blocks are traced: their neighbours affect the plan.
    """
    counts = Counter(call.name for call in calls)
    stacks: dict[str, list[BlockCall]] = defaultdict(list)
    for call in calls:
        stacks[names.parent(call.name)].append(call)
    repeats: list[Repeat] = []
    for name, stack in stacks.items():
        skipped = any(names.is_within(name, repeat.name) for repeat in repeats)
        if skipped or any(counts[call.name] > 1 for call in stack):
            continue
        originals: dict[Hashable, str] = {}
        for at, call in enumerate(stack):
            end = at if keep_ends and at in (0, len(stack) - 1) else None
            original = originals.setdefault((end, _signature(call, options)), call.name)
            if original != call.name and (bypass := _bypass(call, stack[at - 1])):
                previous = stack[at - 1].name
                repeats.append(
                    Repeat(call.name, original, previous, call.module, bypass, call.sites)
                )
    return repeats


def _signature(call: BlockCall, options: Options) -> Hashable:
    """Return a block's ops, inputs, matched patterns and flags. A flag may cause a graph break."""
    patterns = tuple(
        first_match(name, [pattern])
        for name in _member_names(call)
        for pattern in (*options.include, *options.exclude)
    )
    flags = tuple(
        (type(module), *(item for item in vars(module).items() if isinstance(item[1], bool)))
        for module in call.module.modules()
    )
    return (tuple(call.ops), tuple(map(tensor_meta, tensors_in(call.inputs))), flags, patterns)


def _member_names(call: BlockCall) -> list[str]:
    modules = [names.join(call.name, name) for name in names.module_fqns(call.module).values()]
    return modules + [names.join(call.name, name) for name, _ in call.module.named_parameters()]


def _bypass(call: BlockCall, previous: BlockCall) -> Callable[..., Any] | None:
    """Return a forward that passes on the previous block's output, or None if it does not fit."""
    args, kwargs = call.inputs
    arguments = {**dict(enumerate(args)), **kwargs}
    previous_outputs = {id(x) for x in tensors_in(previous.output)}
    chained = {key: x for key, x in arguments.items() if id(x) in previous_outputs}
    # Sites that share an input are priced together, across blocks too, as in cross-attention.
    if call.gemm_inputs - {dispatch.storage_of(x) for x in chained.values()}:
        return None
    is_sequence = type(call.output) in (tuple, list)
    keys: list[Any] = []
    for result in call.output if is_sequence else [call.output]:
        if result is None:
            keys.append(None)
            continue
        if not isinstance(result, Tensor):
            return None
        fitting = [
            k for k, x in chained.items() if k not in keys and tensor_meta(x) == tensor_meta(result)
        ]
        if not fitting:
            return None
        keys.append(fitting[0])
    container = type(call.output)

    def forward(*args: Any, **kwargs: Any) -> Any:
        results = [k if k is None else args[k] if isinstance(k, int) else kwargs[k] for k in keys]
        return container(results) if is_sequence else results[0]

    return forward


@contextlib.contextmanager
def skip_repeats(repeats: Sequence[Repeat]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for repeat in repeats:
            stack.enter_context(mock.patch.object(repeat.module, "forward", repeat.bypass))
        yield


def is_equivalent(graph_runs: GraphRuns, repeats: Sequence[Repeat]) -> bool:
    """Return whether each skipped block would be in its original's graph, with its own weights."""
    originals = {repeat.original for repeat in repeats}
    # Blocks that are compiled one by one share their graphs, up to dynamo's `recompile_limit`.
    # Only the whole stack shows whether they stay under it.
    if any(names.is_within(frame, block) for frame in graph_runs.frames for block in originals):
        return False
    for stack in {names.parent(repeat.name) for repeat in repeats}:
        uses = (any(names.is_within(x.site.name, stack) for x in run) for run in graph_runs.graphs)
        if sum(uses) > 1:
            return False
    for entry in (x for x in graph_runs.entries if x.site.shape):
        for block in originals:
            inside = [names.is_within(name, block) for name in (entry.site.name, *entry.weights)]
            if any(inside) and not (all(inside) and entry.weights):
                return False
    return True


def covers_all_matmuls(unreached: Sequence[Unreached], repeats: Sequence[Repeat]) -> bool:
    """Return whether `unfold` gave the skipped blocks all their matmuls."""
    return not any(matmul.name in repeat.sites for matmul in unreached for repeat in repeats)


def multiplicities(model: nn.Module, repeats: Sequence[Repeat]) -> RepeatCounts:
    """Return how many modules of the unfolded model each module represents."""
    counts = Counter(repeat.original for repeat in repeats)
    return {
        module: math.prod(1 + n for block, n in counts.items() if names.is_within(name, block))
        for module, name in names.module_fqns(model).items()
        if counts
    }


def unfold(entries: Sequence[Entry], repeats: Sequence[Repeat]) -> list[Entry]:
    """Return `entries` with those of the skipped blocks added, in program order."""
    entries = list(entries)
    for repeat in sorted(repeats, key=lambda repeat: -repeat.name.count(".")):
        moved = [
            entry.moved(repeat.original, repeat.name)
            for entry in entries
            if names.is_within(entry.site.name, repeat.original)
        ]
        before = (
            at + 1 for at, e in enumerate(entries) if names.is_within(e.site.name, repeat.previous)
        )
        position = max(before, default=len(entries))
        entries[position:position] = moved
    return entries
