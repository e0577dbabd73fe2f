"""Observe an eager run: which module runs each op, and which GEMMs have a weight."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..compat import distributed
from ..compat.dispatch import TorchDispatchMode, tensors_in
from ..model import names
from ..model.names import clean_fqn
from ..ops import GEMMS


class WeightGemm(NamedTuple):
    """A GEMM of an activation and a weight."""

    site: str
    weight_names: frozenset[str]
    operands: tuple[Tensor, Tensor]
    weight_side: int  # the weight's index in `operands`
    grouped: bool
    offs: Tensor | None = None


class OpObserver(TorchDispatchMode):
    """A dispatch mode that calls `on_op` after each op, and tracks the module stack."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.names = names.module_fqns(model)
        self._stack = [model]
        # As in the planner, a weight is computed from parameters, buffers and constants alone.
        self._weights = WeakIdKeyDictionary()
        for buffer in model.buffers():
            self._weights[buffer] = frozenset()
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self.add_weight(parameter, [clean_fqn(name)])

    def add_weight(self, x: Tensor, names: Iterable[str]) -> None:
        """Without a name, it counts as a constant, and its matmuls are not reported."""
        aliases = self._weights.get(x, frozenset()).union(names)
        self._weights[x] = self._weights[distributed.local_tensor(x)] = aliases

    def on_op(self, op: Any, inputs: Any, result: Any, gemm: WeightGemm | None) -> None:
        raise NotImplementedError

    def on_enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._stack.append(module)

    def on_exit(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self._stack.pop()

    @property
    def module(self) -> str:
        return self.names[self._stack[-1]]

    def source_weights(self, x: Tensor) -> frozenset[str] | None:
        """Return the FQNs of the parameters that `x` derives from, or None for an activation."""
        return self._weights.get(x)

    def site_of(self, weights: frozenset[str]) -> str:
        own = [name for name in weights if names.is_within(name, self.module)]
        return names.site_fqn(self.module, min(own or weights))

    @contextlib.contextmanager
    def observe(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in self.names:
                if isinstance(module, torch.jit.ScriptModule):  # these take no hooks
                    continue
                before = module.register_forward_pre_hook(self.on_enter, with_kwargs=True)
                stack.enter_context(before)
                after = module.register_forward_hook(self.on_exit, with_kwargs=True, prepend=True)
                stack.enter_context(after)
            stack.enter_context(self)
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "namespace", "") == "prim":  # queries, such as of a FakeTensor's device
            return result
        arguments = [*args, *(kwargs or {}).values()]
        inputs = tensors_in(arguments)
        sources = [self._weights.get(x) for x in inputs]
        for output in tensors_in(result):
            if None in sources:
                self._weights.pop(output, None)
            else:
                self._weights[output] = frozenset().union(*sources)
        self.on_op(func, arguments, result, self._weight_gemm(func, inputs, sources))
        return result

    def _weight_gemm(self, op: Any, inputs: list[Tensor], sources: list[Any]) -> WeightGemm | None:
        grouped = "grouped_mm" in str(op)
        if not grouped and getattr(op, "overloadpacket", None) not in GEMMS:
            return None
        factors = slice(2) if grouped else slice(-2, None)
        (a, b), (of_a, of_b) = inputs[factors], sources[factors]
        if bool(of_a) == bool(of_b):
            return None
        weights = of_a or of_b
        offs = inputs[2] if grouped and inputs[2:] else None
        return WeightGemm(self.site_of(weights), weights, (a, b), int(bool(of_b)), grouped, offs)
