"""`FrozenWeight`: a parameter that reads as a high-precision weight, and holds FP8 bytes.

No write to it is rounded, since a merged adapter or an optimiser's step can be far smaller than the
gap between two FP8 values. Unless FP8 holds the result exactly, the weight thaws: it holds high
precision from then on.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import dispatch, schemas, subclasses
from ..compat.dispatch import tree_leaves, tree_map_only
from ..core.diagnostics import warn_once
from ..core.formats import E4M3, HIGH_PRECISION
from .layout import Layout

aten = torch.ops.aten

_THAWED = (
    "a weight that was stored in FP8 has been written to, and is now kept in high precision so "
    "that nothing is rounded away. Call prepare with fp8_frozen_weights=True to cast it again"
)


class _Lazy(subclasses.Wrapper):
    """A frozen weight or a view of one. It is dequantized for each op that reads it."""

    @property
    def weight(self) -> "FrozenWeight":
        raise NotImplementedError

    def view_of(self, whole: Tensor) -> Tensor:
        """Return the part of the dequantized weight that this tensor stands for."""
        return whole

    def dense(self) -> Tensor:
        return self.view_of(self.weight.dequantize())

    def __repr__(self) -> str:  # type: ignore[override]
        held = self.weight._data.dtype
        return f"{type(self).__name__}({held}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def tolist(self) -> Any:
        return self.dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dense().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if subclasses.is_fake(self.weight._data):  # torch pickles fake ones for its cache keys
            return super().__reduce_ex__(protocol)
        return _as_parameter_if(self, self.dense().contiguous()).__reduce_ex__(protocol)

    @classmethod
    @torch.compiler.disable  # dynamo would trace it when it skips the caller's frame
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, kwargs = args[0], kwargs or {}
        if func is aten.detach.default and isinstance(first, FrozenWeight):
            return type(first)(first._data, first._scale, first.fp8_layout, first.dtype)
        operands = _lazy_in((args, kwargs))
        written = _lazy_in(schemas.written_arguments(func, args, kwargs))
        if any(subclasses.is_fake(x.weight._data) for x in operands):
            return _trace(func, args, kwargs, written)
        if func.namespace == "c10d":  # their schemas do not say what they write
            written = operands
        if written:
            return _write(func, args, kwargs, written)
        if func.is_view:
            result = func.decompose(*args, **kwargs)  # inference mode leaves `to` and such whole
            return _views(func, first, args[1:], kwargs) if result is NotImplemented else result
        if func is aten._to_copy.default and type(first) is FrozenWeight and first.in_fp8:
            dtype, device = kwargs.get("dtype") or first.dtype, kwargs.get("device") or first.device
            if dtype in HIGH_PRECISION:
                return first._converted(dtype, device)
        args, kwargs = tree_map_only(_Lazy, _Lazy.dense, (args, kwargs))
        return func(*args, **kwargs)


class FrozenWeight(_Lazy):
    """Its aliases share the objects `_data` and `_scale`, whose contents only `_replace` changes.

    Neither may be a view, because it would keep its old base.
    """

    _data: Tensor
    _scale: Tensor
    fp8_layout: Layout

    def __new__(cls, data: Tensor, *rest: Any, requires_grad: bool = False) -> Any:
        """Take the bytes, the scales, the layout and the dtype."""
        if not rest:  # as accelerate remakes a parameter that it has moved
            return nn.Parameter(data, requires_grad)
        scale, layout, dtype = rest
        self = cls.make(layout.shape, dtype, data.device)
        self._data, self._scale, self.fp8_layout = data, scale, layout
        return self

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Layout, torch.dtype]]:
        return ["_data", "_scale"], (self.fp8_layout, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], rest: Any, *_: Any) -> Tensor:
        return FrozenWeight(inner["_data"], inner["_scale"], *rest)

    def _stable_hash_for_caching(self) -> str:
        return repr((self, self.fp8_layout, self._data.stride(), self.requires_grad))

    @property
    def weight(self) -> "FrozenWeight":
        return self

    @property
    def in_fp8(self) -> bool:
        """False once it has thawed."""
        return self._data.dtype == E4M3

    def dequantize(self) -> Tensor:
        if not self.in_fp8:
            return self._data
        return self.fp8_layout.dequantize(self._data, self._scale, self.dtype)

    def thaw(self) -> None:
        """Hold high precision from now on, as a plain parameter unless that would lose a hook."""
        with torch.inference_mode(False), torch.no_grad():
            values = self.dense().contiguous()
        if subclasses.is_in_autograd(self):
            self._replace(values, self._scale)
        else:
            become(self, values)

    def _converted(self, dtype: torch.dtype, device: torch.device) -> "FrozenWeight":
        """Return a copy that is still in FP8, so that ``model.to`` expands nothing."""
        layout = self.fp8_layout
        if self.dtype not in (dtype, torch.float32):
            layout = layout._replace(rounding=layout.rounding or self.dtype)
        return FrozenWeight(self._data.data.to(device), self._scale.data.to(device), layout, dtype)

    def _assign(self, values: Tensor) -> None:
        """Take `values`, which nobody else holds."""
        if not self.in_fp8 or torch.equal(values, self.dequantize()):
            return
        data, scale = self.fp8_layout.cast(values)
        if not torch.equal(values, self.fp8_layout.dequantize(data, scale, self.dtype)):
            warn_once(_THAWED)
            data = values
        self._replace(data, scale)

    def _replace(self, data: Tensor, scale: Tensor) -> None:
        self._data.data, self._scale.data = data, scale
        torch.autograd.graph.increment_version([self._data, self._scale])

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        """Torch's setter would change the wrapper's sizes alone, and keep the old bytes."""
        if (new.shape, new.dtype, new.device) != (self.shape, self.dtype, self.device):
            become(self, new.alias() if isinstance(new, FrozenWeight) else dense(new).detach())
        elif isinstance(new, FrozenWeight):
            self._data, self._scale, self.fp8_layout = new._data, new._scale, new.fp8_layout
        else:  # it stays of this class, so that it can be given its old `data` back
            self._data, self._scale = dense(new).contiguous().data, self._scale.data

    def alias(self) -> "FrozenWeight":
        return FrozenWeight(self._data, self._scale, self.fp8_layout, self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        data, scale = copy.deepcopy((self._data, self._scale), memo)
        return _as_parameter_if(self, type(self)(data, scale, self.fp8_layout, self.dtype))


class SavedWeight(FrozenWeight):
    """A frozen weight in a state_dict. Its values are put in host memory if someone asks for their
    address, as safetensors does. Saving an adapter thus expands no weight.
    """

    _on_host: Tensor | None = None

    def _expanded(self) -> Tensor:
        if self._on_host is None:
            self._on_host = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        return self._on_host.copy_(self.dequantize())

    def untyped_storage(self) -> Any:
        return self._expanded().untyped_storage()

    def data_ptr(self) -> int:
        return self._expanded().data_ptr()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._expanded().__reduce_ex__(protocol)


class _View(_Lazy):
    """Autograd can save it for backward at no cost, and a write to it reaches the weight."""

    _parent: _Lazy
    _select: Callable[[Tensor], Tensor]

    @property
    def weight(self) -> FrozenWeight:
        return self._parent.weight

    def view_of(self, whole: Tensor) -> Tensor:
        return self._select(self._parent.view_of(whole.contiguous()))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def dense(x: Tensor) -> Tensor:
    """Return the values of a frozen weight or of its view, and any other tensor as it is."""
    return x.dense().contiguous() if isinstance(x, _Lazy) else x


def become(tensor: Tensor, new: Tensor) -> None:
    """Give a tensor the class and contents of `new`. Optimisers and tied modules follow."""
    with torch.inference_mode(False):
        new = _as_parameter_if(tensor, new)
    own = ("_data", "_scale", "fp8_layout", "_is_param")
    if type(tensor) in (Tensor, nn.Parameter, FrozenWeight):  # keep what libraries noted on it
        vars(new).update({key: x for key, x in vars(tensor).items() if key not in own})
    subclasses.swap(tensor, new)


def _as_parameter_if(old: Tensor, new: Tensor) -> Tensor:
    return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new


def _lazy_in(tree: Any) -> list[_Lazy]:
    return [x for x in tree_leaves(tree) if isinstance(x, _Lazy)]


def _views(func: Any, parent: _Lazy, args: Any, kwargs: Any) -> Any:
    def select(x: Tensor) -> Any:
        return func(x, *args, **kwargs)

    def wrap(meta: Tensor, pick: Callable[[Tensor], Tensor]) -> _View:
        view = _View.like(meta, parent.device)
        view._parent, view._select = parent, pick
        return view

    whole = parent.weight
    with dispatch.no_dispatch_modes():
        metas = select(parent.view_of(torch.empty(whole.shape, dtype=whole.dtype, device="meta")))
    if isinstance(metas, Tensor):
        return wrap(metas, select)
    return [wrap(x, lambda y, at=at: select(y)[at]) for at, x in enumerate(metas)]  # type: ignore[misc]


def _write(func: Any, args: Any, kwargs: Any, written: list[_Lazy]) -> Any:
    """Run a mutating op on dequantized copies, and have the weights take the results."""
    if torch.Tag.inplace_view in func.tags:
        raise _unsupported(f"{func} cannot change the shape of")
    if func is aten.copy_.default and args[1].dtype == E4M3:
        raise _unsupported("FP8 bytes without their scales cannot be copied into")
    weights = {id(x.weight._data): x.weight for x in written}
    with torch.inference_mode(False), torch.no_grad():
        copies = {key: weight.dequantize().contiguous() for key, weight in weights.items()}

    def unwrap(x: _Lazy) -> Tensor:
        return x.view_of(copies[key]) if (key := id(x.weight._data)) in copies else x.dense()

    plain_args, plain_kwargs = tree_map_only(_Lazy, unwrap, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    subclasses.wait_for(result)
    with torch.inference_mode(False), torch.no_grad():
        for key, weight in weights.items():
            weight._assign(copies[key])
    pairs = zip(tree_leaves((plain_args, plain_kwargs)), tree_leaves((args, kwargs)), strict=True)
    originals = {id(plain): original for plain, original in pairs}
    return tree_map_only(Tensor, lambda x: originals.get(id(x), x), result)


def _trace(func: Any, args: Any, kwargs: Any, written: list[_Lazy]) -> Any:
    """Put the dequantization in the graph, where `reuse_fp8` folds it into the GEMM."""
    if any(x.weight.in_fp8 for x in written):
        raise _unsupported("compiled code cannot write to")
    with subclasses.never_saved():
        plain_args, plain_kwargs = tree_map_only(_Lazy, _Lazy.dense, (args, kwargs))
        if func in (aten.view.default, aten._unsafe_view.default):
            return func(plain_args[0].contiguous(), *plain_args[1:])
        if func.is_view or func is aten._to_copy.default:
            return func(*plain_args, **plain_kwargs)
    result = func(*plain_args, **plain_kwargs)
    return args[0] if written and result is plain_args[0] else result


def _unsupported(action: str) -> RuntimeError:
    return RuntimeError(
        f"fp8inductor: {action} a weight that is stored in FP8. fp8inductor.unprepare(model) "
        "makes it a plain parameter"
    )
