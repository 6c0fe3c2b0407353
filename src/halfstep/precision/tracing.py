"""Looking at every operation of a pass: where values stop being finite, and how near they are."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from halfstep.precision.cpu_matmul import PRODUCTS
from halfstep.precision.formats import TOP
from halfstep.runtime import trees
from halfstep.runtime.patching import wrapped

FP16_MAX = 65504.0
_FOUR_BITS_LEFT = 2.0**-20


@dataclass(frozen=True)
class Site:
    """An operation, and the innermost module that holds it."""

    module: str
    operation: str
    backward: bool


class Tracer(TorchDispatchMode):
    """Calls ``observe`` after each operation that computes something, forward and backward."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.raised_at: Site | None = None
        self._stack = [TOP]
        # Autograd numbers its nodes as it makes them, which ties each to the module then running.
        self._owners: list[tuple[int, str]] = []

    def observe(self, func: Any, args: Any, outputs: list[Tensor]) -> None:
        """What a subclass does with each operation."""

    def before(self, func: Any, args: Any, kwargs: Any) -> None:
        """A look at the inputs, which an in-place operation is about to overwrite."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or "empty" in func.__name__:
            return func(*args, **kwargs)
        self.before(func, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.raised_at = self.site(func)
            raise
        self.observe(func, args, _floats(result))
        return result

    def site(self, func: Any) -> Site:
        node = torch._C._current_autograd_node()
        if node is None or len(self._stack) > 1:  # checkpointing runs forward code in backward
            name = func.overloadpacket.__name__.strip("_")
            return Site(self._stack[-1], "cast" if name == "to_copy" else name, False)
        number = node._sequence_nr()
        owner = next((name for first, name in reversed(self._owners) if first <= number), TOP)
        return Site(owner, node.name().split("::")[-1].rstrip("0123456789"), True)

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        modules = [(m, partial(self._inside, name)) for name, m in model.named_modules() if name]
        with wrapped(modules), self:
            yield

    def _inside(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._stack.append(name)
        self._mark()
        try:
            return forward(*args, **kwargs)
        except Exception:
            self.raised_at = self.raised_at or Site(name, "forward", False)
            raise
        finally:
            self._stack.pop()
            self._mark()

    def _mark(self) -> None:
        if torch._C._current_autograd_node() is None:
            self._owners.append((torch._C._autograd._get_sequence_nr(), self._stack[-1]))


def _floats(tree: Any) -> list[Tensor]:
    dense = (x for x in trees.tensors(tree) if x.layout == torch.strided)
    return [x for x in dense if x.is_floating_point() and x.numel()]


def _badness(tensors: list[Tensor]) -> int:
    """0 if all is finite, 1 for minus infinity, which a mask may mean, 2 for the rest."""
    worst = 0
    for tensor in tensors:
        low, high = (value.item() for value in torch.aminmax(tensor))
        worst = max(worst, 2 if not high < math.inf else int(low == -math.inf))
    return worst


class FaultTracer(Tracer):
    """Lists, in order, the operations whose output is less finite than their input."""

    def __init__(self) -> None:
        super().__init__()
        self.suspects: dict[Site, int] = {}
        self._inputs = 0

    def before(self, func: Any, args: Any, kwargs: Any) -> None:
        asked_for = any(isinstance(arg, float) and math.isinf(arg) for arg in args)
        overwrites = func.overloadpacket.__name__ in ("copy_", "fill_", "zero_")
        inputs = _floats((args[1:] if overwrites else args, kwargs))
        self._inputs = max(_badness(inputs), int(asked_for))

    def observe(self, func: Any, args: Any, outputs: list[Tensor]) -> None:
        if self._inputs < 2 and (badness := _badness(outputs)) > self._inputs:
            site = self.site(func)
            self.suspects[site] = max(badness, self.suspects.get(site, 0))


class RangeTracer(Tracer):
    """Measures how much of fp16's range a pass uses, without waiting for the device."""

    def __init__(self) -> None:
        super().__init__()
        self._peaks: list[tuple[str, Tensor]] = []
        self._gradient_counts: list[Tensor] = []

    def observe(self, func: Any, args: Any, outputs: list[Tensor]) -> None:
        halves = [x for x in outputs if x.dtype == torch.float16]
        if not halves:
            return
        if torch._C._current_autograd_node() is None:
            # Masks are large and negative on purpose, so only a pure product's minimum counts.
            signed = func in PRODUCTS and (PRODUCTS[func][0] == 0 or args[0].ndim == 1)
            for x in halves:
                self._peaks.append((self._stack[-1], x.abs().amax() if signed else x.amax()))
        elif func in PRODUCTS or func is torch.ops.aten._to_copy.default:
            # A cast shows which entries it flushed to zero. A product shows those nearly flushed.
            for x in halves if func in PRODUCTS else args[:1]:
                size = x.flatten()[:: 1 + 2 * (x.numel() >> 15)].abs()
                tiny = (size > 0) & (size < _FOUR_BITS_LEFT)
                self._gradient_counts.append(torch.stack([tiny.sum(), (size > 0).sum()]))

    def peaks(self) -> dict[str, float]:
        """The largest fp16 magnitude that each module's own operations gave."""
        found: dict[str, float] = {}
        if not self._peaks:
            return found
        device = self._peaks[0][1].device
        values = torch.stack([peak.to(device) for _, peak in self._peaks]).tolist()
        for (name, _), value in zip(self._peaks, values, strict=True):
            found[name] = max(found.get(name, 0.0), math.inf if math.isnan(value) else value)
        return found

    def underflow_share(self) -> float:
        """Of the non-zero fp16 gradient entries sampled, the share with under 4 bits left."""
        tiny, seen = sum(self._gradient_counts, torch.zeros(())).expand(2).tolist()
        return float(tiny / max(seen, 1))
