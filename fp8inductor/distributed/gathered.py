"""What a module's weight is between FSDP2's FP8 all-gather and the next resharding."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_map_only

from ..diagnostics import warn_once

aten = torch.ops.aten


class GatheredWeight(Tensor):
    """Stands for ``data * scale``, and becomes that on first use. `reuse_fp8` folds it away."""

    _data: Tensor
    _scale: Tensor
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, data: Tensor, scale: Tensor, dtype: torch.dtype) -> "GatheredWeight":
        self = Tensor._make_wrapper_subclass(cls, data.shape, dtype=dtype, device=data.device)
        self._data, self._scale = data, scale
        return self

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
    def per_slice(self) -> bool:
        return self._scale.dim() > 0

    def _dequantized(self) -> Tensor:
        if not is_fake(self._data):
            warn_once(
                "a weight that was gathered in FP8 is used outside compiled code, where its matmul "
                "runs in high precision. Compile that module with backend='fp8'"
            )
        return (self._data.float() * self._scale).to(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # FSDP2 makes its parameter out of these two.
        if func is aten.detach.default or (func is aten.as_strided.default and _is_whole(*args)):
            return cls(args[0]._data, args[0]._scale, args[0].dtype)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(
                f"fp8inductor: {func} would change the FP8 copy of a weight, not the weight. "
                "Call reshard() on its module first"
            )
        args, kwargs = tree_map_only(cls, cls._dequantized, (args, kwargs or {}))
        return func(*args, **kwargs)


def _is_whole(x: Tensor, shape: list[int], strides: list[int], offset: int | None = 0) -> bool:
    return (tuple(shape), tuple(strides)) == (x.shape, x.stride()) and not offset
