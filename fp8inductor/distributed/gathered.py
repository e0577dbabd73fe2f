"""The tensor subclass that a module's weight is between an FP8 all-gather and the next reshard."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves, tree_map_only

from ..compat import distributed, schemas
from ..core.diagnostics import warn_once
from ..storage.tensor import dense

aten = torch.ops.aten

_MATMULS = {
    *(aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.baddbmm_),
    *(aten.mv, aten.addmv, aten.addmv_, aten.linear, aten.matmul, aten.einsum),
}
_READ_NO_VALUES = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.rand_like, aten.randn_like, aten.new_empty, aten.new_empty_strided),
    *(aten.new_zeros, aten.new_ones, aten.new_full, aten.is_same_size),
}
_CASTS = {aten._to_copy, aten.to}


def _never() -> bool:
    return False


class GatheredWeight(Tensor):
    """Represents ``data * scale``, and dequantizes on use. `reuse_fp8` folds that away.

    Its module's forward and backward may compute with it. Other code that reads it, such as a
    checkpoint or an EMA, wants the true weight, and gets an error unless it is a matmul. Gathering
    the true weight at that point would hang a program that reads it on one rank only.
    """

    _data: Tensor
    _scale: Tensor
    _module_is_running: Callable[[], bool]
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(
        cls,
        data: Tensor,
        scale: Tensor,
        dtype: torch.dtype,
        module_is_running: Callable[[], bool] = _never,
    ) -> "GatheredWeight":
        self = Tensor._make_wrapper_subclass(
            cls, data.shape, data.stride(), dtype=dtype, device=data.device
        )
        self._data, self._scale, self._module_is_running = data, scale, module_is_running
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not is_fake(self._data):  # torch pickles fake ones for its cache keys
            raise _fp8_copy_error("pickling", "save")
        return super().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight({self._data.dtype}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["_data", "_scale"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], dtype: torch.dtype, *_: Any) -> Tensor:
        return GatheredWeight(inner["_data"], inner["_scale"], dtype)

    def _stable_hash_for_caching(self) -> str:
        return repr((self, self._scale.shape, self.requires_grad))

    @property
    def per_row(self) -> bool:
        return self._scale.dim() > 0

    def _dequantized(self) -> Tensor:
        return (self._data.float() * self._scale).to(self.dtype)

    @classmethod
    @torch.compiler.disable  # dynamo would trace it when it skips the caller's frame
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # FSDP2 builds its unsharded parameter with these two ops.
        if func is aten.detach.default or (func is aten.as_strided.default and _is_noop(*args)):
            return cls(args[0]._data, args[0]._scale, args[0].dtype, args[0]._module_is_running)
        kwargs, op = kwargs or {}, func.overloadpacket
        written = tree_leaves(schemas.written_arguments(func, args, kwargs))
        if any(isinstance(x, cls) for x in written):
            raise _fp8_copy_error(func, "change")
        if func._schema.is_mutable and op not in _MATMULS:
            raise _fp8_copy_error(func, "read")

        def run() -> Any:
            plain_args, plain_kwargs = tree_map_only(cls, cls._dequantized, (args, kwargs))
            return func(*plain_args, **plain_kwargs)

        weights = [x for x in tree_leaves((args, kwargs)) if isinstance(x, cls)]
        if op in _READ_NO_VALUES or any(is_fake(x._data) for x in weights):
            return run()
        if op in _MATMULS or all(x._module_is_running() for x in weights):
            warn_once(
                "a weight that was gathered in FP8 is used outside compiled code, where its matmul "
                "runs in high precision. Compile that module with backend='fp8'"
            )
            return run()
        if _under_autocast() if op in _CASTS else func.is_view:
            # A matmul may follow. Anything else is refused when it reads the result.
            return tree_map_only(Tensor, lambda x: cls(x, x.new_ones(()), x.dtype), run())
        raise _fp8_copy_error(func, "read")


def dequantize(x: Tensor) -> Tensor:
    """Return the values of a gathered weight, also inside a DTensor, or of any other tensor."""
    local = distributed.local_tensor(x)
    if not isinstance(local, GatheredWeight):
        return dense(x)
    values = local._dequantized()
    return values if local is x else distributed.with_local_tensor(x, values)


def _fp8_copy_error(op: Any, verb: str) -> RuntimeError:
    return RuntimeError(
        f"fp8inductor: {op} would {verb} the FP8 copy of a weight that FSDP2 has gathered, not the "
        "weight. Call reshard() on its module first, or exclude it from enable_fp8_all_gather"
    )


def _under_autocast() -> bool:
    """Detect autocast by its nesting count, because it disables itself while casting an operand."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def _is_noop(x: Tensor, shape: list[int], strides: list[int], offset: int | None = 0) -> bool:
    return (tuple(shape), tuple(strides)) == (x.shape, x.stride()) and not offset
