"""Propagate the values of small FakeTensors that depend on no weight or floating-point input.

Those are token ids, masks, positions and image grids, from which a model may compute its shapes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..compat import dispatch, schemas
from ..compat.dispatch import no_dispatch, tensors_in, tree_map_only

_MAX_ELEMENTS = 2**20


class KnownValues:
    def __init__(self) -> None:
        self._values = WeakIdKeyDictionary()

    def remember(self, fake: Tensor, real: Tensor) -> None:
        if dispatch.is_plain_tensor(fake) and _is_small(real) and not real.is_meta:
            with no_dispatch():
                self._values[fake] = real.detach().to("cpu", copy=True)

    def knows(self, arguments: Any) -> bool:
        return all(x in self._values for x in tensors_in(arguments))

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Run the op on real tensors, with ones in place of those whose values are unknown."""

        def real(x: Tensor) -> Tensor:
            value = self._values.get(x)
            return torch.ones((), dtype=x.dtype).expand(x.shape) if value is None else value

        with no_dispatch():
            args, kwargs = tree_map_only(Tensor, real, (args, kwargs))
            return op(*args, **(kwargs | {"device": "cpu"} if "device" in kwargs else kwargs))

    def propagate(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Compute the values of a fake result, if those of the op's inputs are known."""
        outputs = tensors_in(result)
        if not outputs:
            return
        if op is torch.ops.aten.lift_fresh.default:  # from `torch.tensor`
            if type(args[0]) is Tensor:
                self.remember(result, args[0])
        elif op is torch.ops.aten.rand.default and result.dim() == 0:
            # LayerDrop branches on such a draw. The median takes the likelier branch.
            with no_dispatch():
                self._values[result] = torch.full((), 0.5, dtype=result.dtype, device="cpu")
        elif (
            self.knows([*args, *kwargs.values()]) and all(map(_is_small, outputs)) and _is_pure(op)
        ):
            self._values.update(zip(outputs, tensors_in(self.run(op, args, kwargs)), strict=True))
        elif schemas.mutates(op):
            for written in filter(self._values.__contains__, outputs):
                self._forget_storage(self._values[written])

    def _forget_storage(self, value: Tensor) -> None:
        address = value.untyped_storage().data_ptr()
        for fake, other in list(self._values.items()):
            if other.untyped_storage().data_ptr() == address:
                del self._values[fake]


def _is_small(x: Tensor) -> bool:
    return x.layout == torch.strided and x.numel() <= _MAX_ELEMENTS


def _is_pure(op: Any) -> bool:
    """Return whether the op is a deterministic ATen op."""
    is_aten = op.namespace == "aten" and "empty" not in str(op)
    return is_aten and torch.Tag.nondeterministic_seeded not in op.tags
