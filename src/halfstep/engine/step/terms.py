"""A loss's named terms, from the device to their means over micro-batches and processes."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.engine.loss import Loss, NamedTerms
from halfstep.runtime.errors import UsageError


class TermSum(NamedTuple):
    """A term summed over examples, and the number of things summed."""

    total: float
    weight: float


class DeviceTerms(NamedTuple):
    """One micro-batch's terms. They go to the host with the pass's other results."""

    is_mean: Mapping[str, bool]
    """By name, in the order of ``numbers``."""
    numbers: Tensor
    """Each term's value and then its count, ``[2 * terms]``."""

    @classmethod
    def of(cls, terms: NamedTerms, count: Tensor) -> "DeviceTerms":
        """Gather the terms of a loss that has this count."""
        is_mean = {}
        scalars = []
        for name, term in terms.items():
            if not isinstance(name, str):
                raise UsageError(f"The names of a loss's terms must be strings, not {name!r}.")
            is_mean[name] = not isinstance(term, Loss)
            pair = term if isinstance(term, Loss) else (term, count)
            scalars += [_scalar(name, value, like=count) for value in pair]
        return cls(is_mean, torch.stack(scalars))


def _scalar(name: str, value: object, like: Tensor) -> Tensor:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().reshape(()).to(like)
    if isinstance(value, Real):
        return like.new_full((), float(value))
    given = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    raise UsageError(
        f"The loss's term '{name}' must be a scalar tensor, a number or Loss(total, count), "
        f"not {given}."
    )


def sums_on_host(terms: Sequence[DeviceTerms], numbers: Iterable[float]) -> dict[str, TermSum]:
    """Add up the micro-batches' terms, given the host's copy of all their numbers in order."""
    remaining = iter(numbers)
    sums = []
    for micro_batch in terms:
        for name, is_mean in micro_batch.is_mean.items():
            value = next(remaining)
            count = next(remaining)
            if count > 0:  # the mean of nothing is NaN
                sums.append({name: TermSum(value * count if is_mean else value, count)})
    return added(sums)


def added(sums: Iterable[Mapping[str, TermSum]]) -> dict[str, TermSum]:
    """Add up sums by name. A name may be missing from some of them."""
    result: dict[str, TermSum] = {}
    for by_name in sums:
        for name, term in by_name.items():
            so_far = result.get(name, TermSum(0.0, 0.0))
            result[name] = TermSum(so_far.total + term.total, so_far.weight + term.weight)
    return result


def means(sums: Iterable[Mapping[str, TermSum]]) -> dict[str, float]:
    """Return each term's mean, from the sums of all processes."""
    return {name: term.total / term.weight for name, term in added(sums).items()}
