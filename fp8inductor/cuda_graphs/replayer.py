"""Stands in for a forward or backward graph's function, and replays the calls that repeat."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..cache import copies
from ..compat import autograd, dispatch, distributed, inductor
from ..planning.provenance import value_of
from ..reporting.notes import Notes
from . import scratch
from .pace import Pace
from .recording import WORD, Boxed, Place, Recording, can_accumulate_into, span
from .safety import UnsafeError

MAX_RECORDINGS = 1024
"""For each graph: one for each block and set of sizes. Other calls run without."""
_MAX_SEEN = 16 * MAX_RECORDINGS
_MAX_HOST_ELEMENTS = 1024
_FREE_SHARE, _POOL_FACTOR = 0.1, 4
"""A capture must leave this share of the card free, at so many times its inputs and results."""


def install(graphs: Sequence[inductor.CompiledGraph], device: torch.device, pace: Pace) -> None:
    """`graphs` are those that AOTAutograd has made of one of dynamo's."""
    weights, notes = set[int](), Notes()
    for graph in graphs:
        graph.wrap(Replayer(graph, device, pace, weights, notes))


def is_likely(module: fx.GraphModule) -> bool:
    """Return whether the planner may count on replays. Dynamic sizes may never repeat."""
    values = [*map(value_of, module.graph.find_nodes(op="placeholder"))]
    is_sharded = any(distributed.local_tensor(x) is not x for x in values)
    is_dynamic = any(isinstance(x, torch.SymInt) for x in values)
    return len(gpus_of(values)) <= 1 and not (is_sharded or is_dynamic)  # none under a `target`


def gpus_of(inputs: Sequence[Any]) -> set[torch.device]:
    return {x.device for x in inputs if isinstance(x, Tensor) and x.is_cuda}


class Replayer:
    def __init__(
        self,
        graph: inductor.CompiledGraph,
        device: torch.device,
        pace: Pace,
        weights: set[int],
        notes: Notes,
    ) -> None:
        """`weights` are addresses of storages, which the forward graph tells the backward one."""
        self._function: Boxed = graph.function
        self._parameters, self._mutated = graph.parameters, graph.mutated
        self._name = "backward" if graph.is_backward else "forward"
        self._device, self._pace, self._weights, self._notes = device, pace, weights, notes
        self._in_place: frozenset[int] | None = None
        self._places: Sequence[Place] = ()
        self._seen: dict[Hashable, int] = {}
        """The bytes of the results, for each key that has run once."""
        self._recordings: dict[Hashable, Recording] = {}
        self._is_refused = False

    def __call__(self, args: list[Any]) -> Any:
        if self._is_refused or not self._is_usual_call():
            return self._function(args)
        if not self._pace.is_waiting:
            self._pace.observe()
            return self._function(args)
        try:
            key = self._key(args)
            if key in self._seen and (found := self._recording(key, args)):
                return found[0].replay(args, found[1])
        except UnsafeError as reason:
            self._is_refused, key = True, None
            self._say(f"a {self._name} graph runs without, because {reason}")
        if len(self._seen) == _MAX_SEEN:
            self._seen.clear()
        if key not in self._seen:
            self._weights.update(_address(args[at]) for at in self._parameters)
        outputs = self._function(args)
        if key is not None and key not in self._seen:
            new = [x for x in outputs if type(x) is Tensor and _address(x) not in self._weights]
            self._seen[key] = sum(map(span, new))
        return outputs

    def _is_usual_call(self) -> bool:
        """Graphs share their pool, so all must run on one stream. A mode would miss their ops."""
        index = torch.cuda.current_device()
        is_here = index == self._device.index and not inductor.raw_stream(index)
        return is_here and not (torch.is_inference_mode_enabled() or dispatch.has_dispatch_modes())

    def _key(self, args: Sequence[Any]) -> Hashable:
        """Return all that a replay takes for granted, or None if these arguments allow none."""
        if self._in_place is None:
            if self._name == "backward" and not self._weights:
                return None  # its forward graph has yet to tell them
            self._in_place = self._find_weights(args)
        key: list[Any] = []
        for at, x in enumerate(args):
            if not isinstance(x, Tensor):
                key.append(id(x) if isinstance(x, torch.Generator) else x)
            elif at in self._in_place:
                key += x.data_ptr(), x.shape, x.stride()
            elif x.device == self._device:
                if x.data_ptr() % WORD:
                    return None
                key += x.shape, x.stride()
            elif x.is_cpu and x.numel() <= _MAX_HOST_ELEMENTS and at not in self._mutated:
                key.append(repr(x.tolist()))
            else:
                raise UnsafeError(f"it has an input on {x.device}")
        return tuple(key)

    def _find_weights(self, args: Sequence[Any]) -> frozenset[int]:
        """This choice affects speed alone: a key holds the address of what is read in place."""
        known = self._weights | copies.addresses()
        return frozenset(
            at
            for at, x in enumerate(args)
            if isinstance(x, Tensor) and x.device == self._device
            if at in self._parameters or at in self._mutated or _address(x) in known
        )

    def _recording(
        self, key: Hashable, args: Sequence[Any]
    ) -> tuple[Recording, list[Tensor | None]] | None:
        """Return it with the ``.grad`` that each of its GEMMs adds to. Capture it if need be."""
        grads = [autograd.accumulation_target(*x) for x in self._places]
        if not all(x is None or can_accumulate_into(x) for x in grads):
            return None
        if found := self._recordings.get((key, tuple([x is None for x in grads]))):
            return found, grads
        if len(self._recordings) == MAX_RECORDINGS:
            self._say(f"a {self._name} graph runs new sizes without: {MAX_RECORDINGS} are captured")
            return None
        if not self._has_room(key, args):
            return None
        shared = scratch.of(self._device)
        try:
            with shared.lock:
                found = Recording(shared, self._function, args, self._in_place or ())
        except RuntimeError as error:
            raise UnsafeError(f"its capture failed ({str(error).splitlines()[0]})") from None
        self._places = found.places
        grads = [autograd.accumulation_target(*x) for x in self._places]
        self._recordings[key, tuple([x is None for x in grads])] = found
        self._say(f"a {self._name} graph is replayed")
        return found, grads

    def _has_room(self, key: Hashable, args: Sequence[Any]) -> bool:
        copied = (x for at, x in enumerate(args) if at not in (self._in_place or ()))
        nbytes = self._seen[key] + sum(span(x) for x in copied if isinstance(x, Tensor))
        free, total = torch.cuda.mem_get_info(self._device)
        if not (has_room := free - _POOL_FACTOR * nbytes > _FREE_SHARE * total):
            self._say(f"a {self._name} graph runs without, because memory is short")
        return has_room

    def _say(self, text: str) -> None:
        self._notes.add(f"cuda_graphs: {text}", kind=text)


def _address(x: Any) -> int:
    return x.untyped_storage().data_ptr() if isinstance(x, Tensor) else 0
