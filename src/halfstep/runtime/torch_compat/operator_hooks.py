"""Hooks that see every operator, below autograd, and what they can ask about one."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch

from halfstep.runtime.torch_compat.lookup import Feature, find, say_going_on_without
from halfstep.runtime.torch_compat.operators import Operator

_DISPATCH_MODE = "torch.utils._python_dispatch:TorchDispatchMode"
_DISABLE_DISPATCH_MODES = "torch.utils._python_dispatch:_disable_current_modes"
_CURRENT_NODE = "torch:_C._current_autograd_node"
_NEXT_NODE_NUMBER = "torch:_C._autograd._get_sequence_nr"
_CAST = "torch:ops.aten._to_copy.default"

TRACING = Feature(
    "operator tracing, which watches fp16's range and finds hidden overflows",
    (_DISPATCH_MODE, _DISABLE_DISPATCH_MODES, _CURRENT_NODE, _NEXT_NODE_NUMBER, _CAST),
)
HALF_WEIGHTS = Feature("half-precision weights", (_DISPATCH_MODE, _CAST))
GRAPH_CHECKS = Feature("checking that a pass can be a CUDA graph", (_DISPATCH_MODE, _CAST))
MEMORY_COUNTING = Feature(
    "measuring or limiting memory on a CPU",
    (_DISPATCH_MODE, _DISABLE_DISPATCH_MODES, "torch:ops.aten.add.Tensor._schema"),
)


class OperatorHook:
    """A context manager inside which every operator is run by ``on_operator``.

    It does the work of a ``TorchDispatchMode``, without needing that class at import time. If its
    ``feature`` is not available, operators run as usual and the hook sees none.
    """

    def __init__(self, feature: Feature) -> None:
        self._feature = feature
        self._entered: list[AbstractContextManager[object]] = []

    def on_operator(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run the operator and return its result."""
        return operator(*args, **kwargs)

    def __enter__(self) -> Self:
        mode = _dispatch_mode_class()(self) if self._feature.check() else nullcontext()
        mode.__enter__()
        self._entered.append(mode)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._entered.pop().__exit__(*exception)


@functools.cache
def _dispatch_mode_class() -> Callable[[OperatorHook], AbstractContextManager[object]]:
    base_class = find(_DISPATCH_MODE)

    class HookMode(base_class):  # type: ignore[misc,valid-type]
        """Hands every operator to a hook."""

        def __init__(self, hook: OperatorHook) -> None:
            super().__init__()
            self._on_operator = hook.on_operator

        def __torch_dispatch__(
            self, func: Operator, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return self._on_operator(func, args, kwargs or {})

    return HookMode


def without_operator_hooks() -> AbstractContextManager[object]:
    """Return a context in which no ``OperatorHook`` or other dispatch mode sees the operators."""
    disable = find(_DISABLE_DISPATCH_MODES)
    if disable is None:
        return nullcontext()  # no hook of ours is ever active then
    context: AbstractContextManager[object] = disable()
    return context


def is_in_place(operator: Operator) -> bool:
    """Return whether the operator writes to an argument. Needs ``MEMORY_COUNTING``."""
    return bool(operator._schema.is_mutable)


def is_cast(operator: Operator) -> bool:
    """Return whether it is the operator behind ``Tensor.to``. Needs ``TRACING``."""
    return operator is find(_CAST)


def is_read_as_a_number(operator: Operator) -> bool:
    """Return whether it is the operator behind ``Tensor.item`` and ``bool(tensor)``."""
    return operator is find("torch:ops.aten._local_scalar_dense.default")


def current_autograd_node() -> torch.autograd.graph.Node | None:
    """Return the node whose backward is running, or ``None`` outside one. Needs ``TRACING``."""
    node: torch.autograd.graph.Node | None = find(_CURRENT_NODE)()
    return node


def next_autograd_node_number() -> int:
    """Return the number that autograd will give the next node that it makes. Needs ``TRACING``."""
    return int(find(_NEXT_NODE_NUMBER)())


def autograd_node_number(node: torch.autograd.graph.Node) -> int | None:
    """Return the number that autograd gave the node, if PyTorch tells."""
    number = getattr(node, "_sequence_nr", None)
    if number is None:
        say_going_on_without("module names for faults in the backward pass", "Node._sequence_nr")
        return None
    return int(number())
