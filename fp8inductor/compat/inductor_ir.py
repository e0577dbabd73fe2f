"""Inductor's IR, for use inside a lowering."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor import config, ir, lowering
from torch._inductor.virtualized import V

from . import symbolic


def register_lowering(op: Any) -> Callable[..., Any]:
    return lowering.register_lowering(op, type_promotion_kind=None)


def call_eagerly(op: Any, *args: Any) -> Any:
    return lowering.fallback_handler(op, add_to_fallback_set=False)(*args)


def simplify(size: Any) -> sympy.Expr:
    is_boxed = isinstance(size, ir.ShapeAsConstantBuffer)  # torch 2.11, with nested regions
    return V.graph.sizevars.simplify(size.expr if is_boxed else sympy.sympify(size))


def hint(size: Any) -> int:
    return V.graph.sizevars.optimization_hint(sympy.sympify(size), fallback=symbolic.UNKNOWN_SIZE)


def realize(tensor: Any) -> tuple[Any, list[sympy.Expr]]:
    """Materialize a tensor in the layout that Inductor prefers, and return it with its strides."""
    stored = ir.ExternKernel.realize_input(tensor)
    _, layout = ir.as_storage_and_layout(stored, freeze=True)
    return ir.TensorBox(stored), [simplify(stride) for stride in layout.stride]


def allocate(shape: Sequence[Any], dtype: torch.dtype, device: torch.device, zeroed: bool) -> Any:
    shape = [sympy.sympify(size) for size in shape]
    strides = ir.FlexibleLayout.contiguous_strides(shape)
    if not zeroed:
        return lowering.empty_strided(shape, strides, dtype=dtype, device=device)
    zeros = lowering.full(shape, 0, dtype=dtype, device=device)
    zeros.realize()
    ir.as_storage_and_layout(zeros, freeze=True, exact_strides=strides)
    return zeros


def current_node() -> fx.Node:
    return V.graph.current_node


def state() -> dict[Any, Any]:
    """Return a dict that lasts as long as the lowering of the current graph."""
    return V.graph.__dict__.setdefault("fp8inductor_state", {})


def window(tensor: Any, shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> Any:
    """Return a strided view of a tensor from `allocate`."""
    storage, layout = ir.as_storage_and_layout(tensor)
    sizes, steps = ([*map(sympy.sympify, xs)] for xs in (shape, strides))
    view = ir.FixedLayout(layout.device, layout.dtype, sizes, steps, sympy.sympify(offset))
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=view))


def sum_first_dim(tensor: Any, dtype: torch.dtype) -> Any:
    """Sum over dim 0 in one launch. Inductor would make so narrow a sum a split reduction."""
    with config.patch(split_reductions=False):
        return lowering.to_dtype(lowering.sum_(tensor, [0]), dtype)


def launch_triton(kernel: Any, blocks: Any, args: Sequence[Any]) -> None:
    parameters = inspect.signature(ir.UserDefinedTritonKernel.__init__).parameters
    # torch 2.16 takes `launch_kwargs`, and 2.13 does not.
    extra: dict[str, Any] = {"launch_kwargs": ()} if "launch_kwargs" in parameters else {}
    ir.UserDefinedTritonKernel(
        kernel_idx=kernel_side_table.add_kernel(kernel),
        grid=[(sympy.sympify(blocks), 1, 1)],
        tma_descriptor_metadata={},
        kernel_args=dict(zip(kernel.arg_names, args, strict=True)),
        **extra,
    )
