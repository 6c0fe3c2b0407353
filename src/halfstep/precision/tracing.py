"""Tracing every operator of a pass: where values stop being finite, and how near they come."""

import math
import string
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep.precision.cpu_matmul import MATMUL_OPERANDS
from halfstep.precision.formats import TOP_LEVEL
from halfstep.runtime import torch_compat, trees
from halfstep.runtime.patching import wrapping_forwards
from halfstep.runtime.torch_compat import Operator

FP16_MAX = 65504.0

# How far from finite a tensor is. Minus infinity is the lesser fault, since a mask may mean it.
FINITE = 0
MINUS_INFINITY = 1
NAN_OR_INFINITY = 2

_NEAR_UNDERFLOW = 2.0**-20
"""Below this, an fp16 number has fewer than four significant bits left."""

_ELEMENTS_SAMPLED_IN_FULL = 2**15


@dataclass(frozen=True)
class Site:
    """An operation, the innermost module that holds it, and the pass that it ran in."""

    module: str
    operation: str
    backward: bool


class _NodeRange(NamedTuple):
    """The autograd nodes from this number up to the next range's were made by this module."""

    first_number: int
    module: str


class Tracer(torch_compat.OperatorHook):
    """Calls ``before`` and ``after`` around each operator that computes, forward and backward."""

    def __init__(self) -> None:
        super().__init__(torch_compat.TRACING)
        self.raised_at: Site | None = None
        self._running_modules = [TOP_LEVEL]  # their names, innermost last
        # Autograd numbers its nodes as it makes them, which ties each to the module then running.
        self._node_ranges: list[_NodeRange] = []

    def before(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Look at an operator's inputs, which an in-place operator is about to overwrite."""

    def after(self, operator: Operator, args: Sequence[Any], outputs: list[Tensor]) -> None:
        """Look at an operator's floating-point outputs."""

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        """Trace the code inside the block, and keep track of which of the model's modules runs."""
        if not torch_compat.TRACING.check():
            yield
            return
        wrappers = [
            (module, partial(self._run_module, name))
            for name, module in model.named_modules()
            if name != TOP_LEVEL
        ]
        with wrapping_forwards(wrappers), self:
            yield

    def on_operator(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run the operator between ``before`` and ``after``, and note where it raises."""
        # A view has no values of its own, and those of an empty tensor are arbitrary.
        if operator.is_view or "empty" in operator.__name__:
            return operator(*args, **kwargs)
        self.before(operator, args, kwargs)
        try:
            result = operator(*args, **kwargs)
        except Exception:
            self.raised_at = self.site(operator)
            raise
        self.after(operator, args, _float_tensors(result))
        return result

    def site(self, operator: Operator) -> Site:
        """Return the site of the operator that is running."""
        node = torch_compat.current_autograd_node()
        # Activation checkpointing runs a module's forward code during the backward pass.
        is_inside_module = len(self._running_modules) > 1
        if node is None or is_inside_module:
            name = operator.overloadpacket.__name__.strip("_")
            operation = "cast" if name == "to_copy" else name
            return Site(self._running_modules[-1], operation, backward=False)
        # From "torch::autograd::AccumulateGrad" or "MulBackward0", say.
        operation = node.name().split("::")[-1].rstrip(string.digits)
        return Site(self._module_that_made(node), operation, backward=True)

    def _module_that_made(self, node: torch.autograd.graph.Node) -> str:
        number = torch_compat.autograd_node_number(node)
        if number is not None:
            for node_range in reversed(self._node_ranges):
                if node_range.first_number <= number:
                    return node_range.module
        return TOP_LEVEL

    def _run_module(
        self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        self._running_modules.append(name)
        self._start_node_range()
        try:
            return forward(*args, **kwargs)
        except Exception:
            if self.raised_at is None:
                self.raised_at = Site(name, "forward", backward=False)
            raise
        finally:
            self._running_modules.pop()
            self._start_node_range()

    def _start_node_range(self) -> None:
        if _in_forward_pass():
            first_number = torch_compat.next_autograd_node_number()
            self._node_ranges.append(_NodeRange(first_number, self._running_modules[-1]))


def _in_forward_pass() -> bool:
    return torch_compat.current_autograd_node() is None


def _float_tensors(tree: Any) -> list[Tensor]:
    """Return the tree's floating-point tensors that are dense and not empty."""
    dense = (x for x in trees.tensors(tree) if x.layout == torch.strided)
    return [x for x in dense if x.is_floating_point() and x.numel() > 0]


def _severity(tensors: list[Tensor]) -> int:
    """Return ``FINITE``, ``MINUS_INFINITY`` or ``NAN_OR_INFINITY``, for the worst element."""
    worst = FINITE
    for tensor in tensors:
        lowest, highest = (value.item() for value in torch.aminmax(tensor))
        if math.isnan(highest) or highest == math.inf:
            worst = NAN_OR_INFINITY
        elif lowest == -math.inf:
            worst = max(worst, MINUS_INFINITY)
    return worst


class FaultTracer(Tracer):
    """Lists, in order, the operations whose output is less finite than their input."""

    def __init__(self) -> None:
        super().__init__()
        self.suspects: dict[Site, int] = {}
        """The worst output of each: ``MINUS_INFINITY`` or ``NAN_OR_INFINITY``."""
        self._input_severity = FINITE

    def before(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Note how far from finite the inputs are already."""
        overwrites_first = operator.overloadpacket.__name__ in ("copy_", "fill_", "zero_")
        read_args = args[1:] if overwrites_first else args
        self._input_severity = _severity(_float_tensors((read_args, kwargs)))
        # As in masked_fill(mask, -inf), where the caller asks for it.
        if any(isinstance(arg, float) and math.isinf(arg) for arg in args):
            self._input_severity = max(self._input_severity, MINUS_INFINITY)

    def after(self, operator: Operator, args: Sequence[Any], outputs: list[Tensor]) -> None:
        """List the operation if its outputs are worse than its inputs."""
        if self._input_severity == NAN_OR_INFINITY:
            return
        severity = _severity(outputs)
        if severity > self._input_severity:
            site = self.site(operator)
            self.suspects[site] = max(severity, self.suspects.get(site, FINITE))


class _Peak(NamedTuple):
    """The largest value in one fp16 output of a module's operator, as a scalar on the device."""

    module: str
    value: Tensor


class RangeTracer(Tracer):
    """Measures how much of fp16's range a pass uses, without waiting for the device."""

    def __init__(self) -> None:
        super().__init__()
        self._peaks: list[_Peak] = []
        # For each sample of a gradient: how many entries are near underflow, and how many not zero.
        self._gradient_counts: list[Tensor] = []

    def after(self, operator: Operator, args: Sequence[Any], outputs: list[Tensor]) -> None:
        """Record the peaks of fp16 activations, and how small fp16 gradients are."""
        fp16_outputs = [x for x in outputs if x.dtype == torch.float16]
        if not fp16_outputs:
            return
        if _in_forward_pass():
            # Masks are large and negative on purpose, so the minimum counts only without one.
            minimum_counts = _is_matmul_without_mask(operator, args)
            for x in fp16_outputs:
                peak = x.abs().amax() if minimum_counts else x.amax()
                self._peaks.append(_Peak(self._running_modules[-1], peak))
        elif operator in MATMUL_OPERANDS:
            for x in fp16_outputs:  # these show the entries that were nearly flushed to zero
                self._count_small_entries(x)
        elif torch_compat.is_cast(operator):
            self._count_small_entries(args[0])  # its input also shows those that it flushed

    def _count_small_entries(self, gradient: Tensor) -> None:
        # An odd stride, so that a sample does not keep to a few columns.
        stride = 1 + 2 * (gradient.numel() // _ELEMENTS_SAMPLED_IN_FULL)
        magnitudes = gradient.flatten()[::stride].abs()
        near_underflow = (magnitudes > 0) & (magnitudes < _NEAR_UNDERFLOW)
        self._gradient_counts.append(torch.stack([near_underflow.sum(), (magnitudes > 0).sum()]))

    def peaks(self) -> dict[str, float]:
        """Return the largest fp16 magnitude that each module's own operations gave. NaN is inf."""
        if not self._peaks:
            return {}
        device = self._peaks[0].value.device
        values = torch.stack([peak.value.to(device) for peak in self._peaks]).tolist()
        largest: dict[str, float] = {}
        for peak, value in zip(self._peaks, values, strict=True):
            magnitude = math.inf if math.isnan(value) else value
            largest[peak.module] = max(largest.get(peak.module, 0.0), magnitude)
        return largest

    def underflow_share(self) -> float:
        """Return the share of the sampled non-zero fp16 gradient entries that is near underflow."""
        if not self._gradient_counts:
            return 0.0
        totals = sum(self._gradient_counts, start=torch.zeros(()))
        near_underflow, non_zero = totals.tolist()
        return float(near_underflow / max(non_zero, 1))


def _is_matmul_without_mask(operator: Operator, args: Sequence[Any]) -> bool:
    """Return whether it is a matmul to which at most a bias vector is added."""
    if operator not in MATMUL_OPERANDS:
        return False
    first_argument_is_added = 0 not in MATMUL_OPERANDS[operator]
    return not first_argument_is_added or args[0].ndim == 1
