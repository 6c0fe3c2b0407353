"""Half-precision copies of the weights, all made by one call, in place of a cast at each use.

Autocast launches a kernel for each weight that a matmul reads, and another for its gradient. Here
one call makes all the copies before the pass, and one widens all their gradients after it. The
numbers are autocast's own.

A weight gets a copy only if its one use in a pass is that cast. So a weight of an unrolled cell
still sums its gradient in fp32, and the weights of norms and of pinned modules stay as they are.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep.runtime import torch_compat, trees
from halfstep.runtime.cuda.transfer import copy_together
from halfstep.runtime.fast_paths import FastPath

HALF_WEIGHTS = FastPath("half-precision weights")


class _Slot(NamedTuple):
    """A place in the model for a weight that the pass does nothing with but cast."""

    module: nn.Module
    name: str
    is_cast_once: bool
    """If not, a copy will do only while the weight is frozen."""


@dataclass(frozen=True)
class HalfWeights:
    """The weights of one pass that can be replaced by copies."""

    dtype: torch.dtype
    slots: Sequence[_Slot]

    @classmethod
    def find(
        cls, model: nn.Module, dtype: torch.dtype, forward: Callable[[], object]
    ) -> "HalfWeights":
        """Watch what ``forward`` does with each of the model's weights."""
        with _CastWatcher(model, dtype) as watcher:
            forward()
        slots = []
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
                if watcher.is_only_cast(weight):
                    slots.append(_Slot(module, name, watcher.is_cast_once(weight)))
        return cls(dtype, slots)

    @contextmanager
    def in_place_of_the_weights(self, gradient_buffers: Mapping[Tensor, Tensor]) -> Iterator[None]:
        """Let the model hold fresh copies for a forward and a backward pass.

        A weight that is in ``gradient_buffers`` has its gradient widened into that memory.
        """
        weights = {}
        for slot in self.slots:
            weight = torch_compat.get_parameter(slot.module, slot.name)
            if weight is not None and (slot.is_cast_once or not weight.requires_grad):
                weights[slot] = weight
        copies = self._copies(list(dict.fromkeys(weights.values())), gradient_buffers)
        try:
            for slot, weight in weights.items():
                torch_compat.set_parameter(slot.module, slot.name, copies[weight])
            yield
        finally:
            for slot, weight in weights.items():
                torch_compat.set_parameter(slot.module, slot.name, weight)

    def _copies(
        self, weights: list[Tensor], gradient_buffers: Mapping[Tensor, Tensor]
    ) -> dict[Tensor, Tensor]:
        trained = [weight for weight in weights if weight.requires_grad]
        frozen = [weight for weight in weights if not weight.requires_grad]
        copies = _cast_all(frozen, self.dtype)
        if trained:
            copies += _CastAll.apply(self.dtype, gradient_buffers, *trained)  # type: ignore[no-untyped-call]
        return dict(zip([*frozen, *trained], copies, strict=True))


def _cast_all(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(weight, dtype=dtype) for weight in weights]
    copy_together(copies, weights)
    return copies


class _CastAll(torch.autograd.Function):
    """Casts many weights at once, and widens their gradients at once."""

    @staticmethod
    def forward(
        ctx: Any, dtype: torch.dtype, gradient_buffers: Mapping[Tensor, Tensor], *weights: Tensor
    ) -> tuple[Tensor, ...]:
        """Return a copy of each weight."""
        ctx.set_materialize_grads(False)  # a zero gradient would move an unused weight
        ctx.weights = weights
        ctx.gradient_buffers = gradient_buffers
        return tuple(_cast_all(weights, dtype))

    @staticmethod
    def backward(ctx: Any, *half_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        """Return each weight's gradient in the weight's own dtype."""
        gradients: list[Tensor | None] = []
        for weight, half_gradient in zip(ctx.weights, half_gradients, strict=True):
            if half_gradient is None:
                gradients.append(None)
            elif weight in ctx.gradient_buffers:
                # Autograd takes a tensor that nobody else holds for ``.grad``, without a copy.
                gradients.append(ctx.gradient_buffers[weight].detach())
            else:
                gradients.append(torch.empty_like(weight))
        copy_together(_present(gradients), _present(half_gradients))
        return None, None, *gradients


def weights_cast_by(node: Any) -> Sequence[Tensor]:
    """Return the weights, in the order of their copies, if this autograd node has made those."""
    return node.weights if type(node).__name__ == f"{_CastAll.__name__}Backward" else ()


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


class _CastWatcher(torch_compat.OperatorHook):
    """Counts the operators that read each fp32 weight, and the casts among them."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__(torch_compat.HALF_WEIGHTS)
        self._dtype = dtype
        self._weights = {weight for weight in model.parameters() if weight.dtype == torch.float32}
        self._uses: Counter[Tensor] = Counter()
        self._casts: Counter[Tensor] = Counter()
        self._cast_outside_autograd: set[Tensor] = set()

    def on_operator(
        self, operator: torch_compat.Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Count the operator for the weights among its arguments, and run it."""
        is_cast = torch_compat.is_cast(operator) and kwargs.get("dtype") == self._dtype
        for tensor in trees.tensors((args, kwargs)):
            if tensor not in self._weights:
                continue
            self._uses[tensor] += 1
            if is_cast:
                self._casts[tensor] += 1
            if not torch.is_grad_enabled():
                self._cast_outside_autograd.add(tensor)
        return operator(*args, **kwargs)

    def is_only_cast(self, weight: Tensor) -> bool:
        """Return whether the pass used the weight, and only by casting it."""
        return 0 < self._uses[weight] == self._casts[weight]

    def is_cast_once(self, weight: Tensor) -> bool:
        """Return whether the weight's whole gradient comes through one cast.

        A custom autograd function that casts a weight by itself may sum its gradient in fp32.
        """
        return self._casts[weight] == 1 and weight not in self._cast_outside_autograd
