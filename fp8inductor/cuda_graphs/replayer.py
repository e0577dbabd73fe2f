"""Stands in for a forward or backward graph's function, and replays the calls that repeat."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..cache import copies
from ..compat import autograd, dispatch, distributed, inductor
from ..planning.provenance import value_of
from ..reporting.notes import Notes
from . import safety, scratch, tally
from .pace import Pace
from .placement import Placements
from .recording import Place, Recording, can_accumulate_into, span
from .safety import UnsafeError
from .signature import Signature

MAX_RECORDINGS = 2048
"""For each graph: one for each block and set of sizes. Other calls run without."""
_MAX_SEEN = 8 * MAX_RECORDINGS
_PLAIN_CALLS = 2
"""A capture takes as long as a few calls, so it waits until its key has come up so often."""
_FREE_SHARE, _POOL_FACTOR = 0.1, 4
"""A capture must leave this share of the card free, at so many times its inputs and results."""
_STATE_BYTES = 8
"""It also leaves room for Adam's state of each trained weight, which may be yet to come."""

_replayers: weakref.WeakSet["Replayer"] = weakref.WeakSet()


def install(graphs: Sequence[inductor.CompiledGraph], device: torch.device, pace: Pace) -> None:
    """`graphs` are those that AOTAutograd has made of one of dynamo's."""
    weights, notes = dict[int, int](), Notes()
    for graph in graphs:
        graph.wrap(Replayer(graph, device, pace, weights, notes))


def forget() -> None:
    """Free all recordings and their pool. Dynamo keeps graphs for longer than their models."""
    for replayer in list(_replayers):
        replayer.forget()


def is_likely(module: fx.GraphModule) -> bool:
    """Return whether the planner may count on replays."""
    values = [*map(value_of, module.graph.find_nodes(op="placeholder"))]
    is_sharded = any(distributed.local_tensor(x) is not x for x in values)
    graphs = (x.graph for x in module.modules() if isinstance(x, fx.GraphModule))
    is_foreign = any(safety.is_foreign(node.target) for x in graphs for node in x.nodes)
    return len(gpus_of(values)) <= 1 and not (is_sharded or is_foreign)  # none under a `target`


def gpus_of(inputs: Sequence[Any]) -> set[torch.device]:
    return {x.device for x in inputs if isinstance(x, Tensor) and x.is_cuda}


class Replayer:
    def __init__(
        self,
        graph: inductor.CompiledGraph,
        device: torch.device,
        pace: Pace,
        weights: dict[int, int],
        notes: Notes,
    ) -> None:
        """`weights` are addresses of storages, which the forward graph tells the backward one, with
        their numbers of trained elements.
        """
        self._function, self._allocating = graph.function, graph.allocating
        self._parameters, self._mutated = graph.parameters, graph.mutated
        self._name = "backward" if graph.is_backward else "forward"
        self._device, self._pace, self._weights, self._notes = device, pace, weights, notes
        self._signature: Signature | None = None
        self._places: Sequence[Place] = ()
        self._result_bytes = 0
        """Of the last call that was not replayed."""
        self._is_refused = False
        self.forget()
        _replayers.add(self)

    def forget(self) -> None:
        self._seen: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, Placements] = {}
        self._weights.clear()

    def __call__(self, args: list[Any]) -> Any:
        if self._is_refused or not self._is_usual_call():
            return self._function(args)
        if not self._pace.is_waiting:
            self._pace.observe()
            return self._function(args)
        try:
            if (outputs := self._replay(args)) is not None:
                return outputs
        except UnsafeError as reason:
            self._is_refused, self._recordings = True, {}
            self._say(f"runs without, because {reason}")
        for x in filter(torch.is_tensor, map(args.__getitem__, self._parameters)):
            self._weights[_address(x)] = x.numel() * x.requires_grad
        outputs = self._function(args)
        new = [x for x in outputs if type(x) is Tensor and _address(x) not in self._weights]
        self._result_bytes = sum(x.nbytes for x in new)
        return outputs

    def _is_usual_call(self) -> bool:
        """Graphs share their pool, so all must run on one stream. A mode would miss their ops."""
        index = torch.cuda.current_device()
        is_here = index == self._device.index and not inductor.raw_stream(index)
        return is_here and not (torch.is_inference_mode_enabled() or dispatch.has_dispatch_modes())

    def _replay(self, args: list[Any]) -> list[Any] | None:
        if self._signature is None:
            if self._name == "backward" and not self._weights:
                return None  # its forward graph has yet to tell them
            self._signature = Signature(args, self._device, self._find_weights(args))
        sizes, grads = self._signature.key(args), self._grads()
        if sizes is None or not all(x is None or can_accumulate_into(x) for x in grads):
            return None
        found = self._recordings.get((sizes, *[x is None for x in grads]))
        if found is None:
            if (anywhere := self._record(self._signature, sizes, args)) is None:
                return None
            self._places = anywhere.places
            grads = self._grads()
            found = self._recordings[(sizes, *[x is None for x in grads])] = Placements(anywhere)
        values = found.anywhere.values(args, grads)
        recording = found.choose(values, self._fix)
        if found.keeps_copying and not self._pace.is_close():  # copies would only slow a busy GPU
            return None
        outputs = recording.replay(values)
        args.clear()
        tally.replays += 1
        return outputs

    def _grads(self) -> list[Tensor | None]:
        """Return the ``.grad`` that each of the graph's GEMMs adds to."""
        return [autograd.accumulation_target(*x) for x in self._places]

    def _find_weights(self, args: Sequence[Any]) -> list[int]:
        """This choice affects speed alone: a key holds the address of what is read in place."""
        known = self._weights.keys() | copies.addresses()
        return [
            at
            for at, x in enumerate(args)
            if isinstance(x, Tensor)
            if at in self._mutated
            or (x.device == self._device and (at in self._parameters or _address(x) in known))
        ]

    def _record(
        self, signature: Signature, sizes: Hashable, args: Sequence[Any]
    ) -> Recording | None:
        if len(self._seen) == _MAX_SEEN:
            self._seen.clear()
        self._seen[sizes] += 1
        tally.lessons += self._seen[sizes] > 0
        if self._seen[sizes] <= _PLAIN_CALLS:
            return None
        found = None
        if len(self._recordings) == MAX_RECORDINGS:
            self._say(f"runs new sizes without: {MAX_RECORDINGS} are captured")
        elif self._has_room(sum(span(args[at]) for at in signature.copied)):
            shared = scratch.of(self._device)
            arguments = shared, self._allocating, args, signature.weights
            found = self._capture(lambda: Recording(*arguments))
        if found is None:
            self._seen[sizes] = -64  # asking the driver takes a while
        else:
            self._say("is replayed")
        return found

    def _fix(self, anywhere: Recording, values: Sequence[Any]) -> Recording | None:
        return self._capture(lambda: anywhere.fixed_to(values)) if self._has_room(0) else None

    def _capture(self, record: Callable[[], Recording]) -> Recording | None:
        tally.lessons += 1
        try:
            with scratch.of(self._device).lock:
                return record()
        except torch.OutOfMemoryError:
            self._say("runs without, because memory is short")
            return None
        except UnsafeError:
            raise
        except Exception as error:
            problem = str(error).partition("\n")[0]
            raise UnsafeError(f"its capture failed ({problem})") from None

    def _has_room(self, input_bytes: int) -> bool:
        needed = _POOL_FACTOR * (input_bytes + self._result_bytes)
        needed += _STATE_BYTES * sum(self._weights.values())
        free, total = torch.cuda.mem_get_info(self._device)
        if not (has_room := free - needed > _FREE_SHARE * total):
            self._say("runs without, because memory is short")
        return has_room

    def _say(self, text: str) -> None:
        self._notes.add(f"cuda_graphs: a {self._name} graph {text}", kind=self._name + text)


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
