"""What calls of a ``training_step`` logged and returned, kept until it is known which count.

A step may be replayed, and run on parts of its batch. Lightning must hear of it once.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.runtime import trees
from halfstep.runtime.errors import UsageError

_REDUCTIONS: dict[str, Callable[[Any], Any]] = {"sum": sum, "max": max, "min": min}


class LogCall(NamedTuple):
    """A call of ``self.log`` that has not been made yet."""

    log: Callable[..., None]
    arguments: dict[str, Any]

    def send(self) -> None:
        """Make the call."""
        self.log(**self.arguments)


@dataclass
class StepCall:
    """One call of ``training_step``. Once that has returned, it holds no graph."""

    rows: int
    logs: list[LogCall] = field(default_factory=list)
    output: Any = None
    loss: Tensor | None = None
    is_skip: bool = False
    """Whether it returned ``None``, which tells Lightning to skip the batch."""

    def keep_log(self, log: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Note a call of ``self.log``."""
        names = _parameter_names(getattr(log, "__func__", log))
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        value = arguments.get("value")
        if isinstance(value, Tensor):  # it may be added to in place afterwards
            arguments["value"] = value.detach().clone()
        self.logs.append(LogCall(log, arguments))

    def keep_output(self, output: Any) -> Tensor | None:
        """Note what the step returned, and return the loss in it."""
        if output is None:
            self.is_skip = True
            return None
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, Tensor):
            raise UsageError("training_step must return a loss, a dict with the key loss, or None.")
        self.loss = loss.detach()
        self.output = trees.map_tensors(Tensor.detach, output)
        return loss


def merge_logs(calls: list[StepCall], loss: Tensor) -> list[LogCall]:
    """Make one list of ``self.log`` calls of those for a batch's parts. ``loss`` is the batch's."""
    if len(calls) == 1:
        return calls[0].logs
    by_name: dict[Any, list[tuple[StepCall, LogCall]]] = {}
    for call in calls:
        for log in call.logs:
            by_name.setdefault((log.log, log.arguments["name"]), []).append((call, log))
    return [_merge_log(pairs, loss) for pairs in by_name.values()]


def _merge_log(pairs: list[tuple[StepCall, LogCall]], loss: Tensor) -> LogCall:
    _, last = pairs[-1]
    merged = dict(last.arguments)
    values = [log.arguments["value"] for _, log in pairs]
    weights = [log.arguments.get("batch_size") or call.rows for call, log in pairs]
    if merged.get("batch_size") is not None:
        merged["batch_size"] = sum(weights)
    reduce_fx = merged.get("reduce_fx", "mean")
    reduction = str(getattr(reduce_fx, "__name__", reduce_fx))

    if all(_is_the_loss(log.arguments["value"], call) for call, log in pairs):
        merged["value"] = loss  # which may be a sum, or a mean over tokens
    elif all(isinstance(value, Tensor | Number) for value in values):  # a Metric sums by itself
        reduce = _REDUCTIONS.get(reduction)
        merged["value"] = reduce(values) if reduce else _weighted_mean(values, weights)
    return LogCall(last.log, merged)


def merge_outputs(calls: list[StepCall], loss: Tensor) -> Any:
    """Make one output of those for a batch's parts, with this loss in it."""
    outputs = [call.output for call in calls]
    if not outputs or not isinstance(outputs[0], Mapping):
        return loss
    if len(outputs) == 1:
        return {**outputs[0], "loss": loss}
    rows = [call.rows for call in calls]
    shared_keys = [key for key in outputs[0] if all(key in output for output in outputs)]
    merged = {key: _merge_values([output[key] for output in outputs], rows) for key in shared_keys}
    return {**outputs[0], **merged, "loss": loss}


def _merge_values(values: list[Any], rows: list[int]) -> Any:
    """Join what has an entry for each example, and average scalars. Of the rest, take the first."""
    if all(isinstance(value, list) for value in values):
        return [entry for value in values for entry in value]
    if all(isinstance(value, float) for value in values):
        return _weighted_mean(values, rows)
    if not all(isinstance(value, Tensor) for value in values):
        return values[0]
    if all(value.ndim == 0 for value in values):
        return _weighted_mean(values, rows) if values[0].is_floating_point() else sum(values)
    if [value.shape[:1] for value in values] != [(count,) for count in rows]:
        return values[0]
    # The parts may have been trimmed to their own lengths.
    sizes = [max(sizes) for sizes in zip(*(value.shape[1:] for value in values), strict=False)]
    return torch.cat([_padded(value, sizes) for value in values])


def _padded(value: Tensor, sizes: list[int]) -> Tensor:
    padded = value.new_zeros(len(value), *sizes)
    padded[tuple(slice(size) for size in value.shape)] = value
    return padded


def _weighted_mean(values: list[Any], weights: list[int]) -> Any:
    total = sum(value * weight for value, weight in zip(values, weights, strict=True))
    return total / sum(weights)


def _is_the_loss(value: object, call: StepCall) -> bool:
    return call.loss is not None and isinstance(value, Tensor | float) and bool(value == call.loss)


@cache
def _parameter_names(function: Callable[..., None]) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name != "self"]
