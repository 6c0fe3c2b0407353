"""An exponential moving average (EMA) of a model's trained weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from halfstep.runtime import distributed, row_shards, torch_compat

_EARLY_STEPS = 10
"""The decay is at most ``(1 + step) / (10 + step)``, so a short run forgets its first weights."""


class WeightAverage:
    """Follows the weights of a run. Of a sharded model, each process has its own rows.

    It begins with the weights after the first step that it sees.
    """

    def __init__(
        self, model: nn.Module, trained: Callable[[], Iterable[Tensor]], decay: float
    ) -> None:
        """``trained`` gives the optimizers' parameters, which sharding may yet replace."""
        self._model = model
        self._trained = trained
        self._decay = decay
        self._step = 0
        self._parameters: dict[str, Tensor] = {}
        """By key of the state dict. A tied weight is there under each of its keys."""
        self._averages: dict[Tensor, Tensor] = {}

    @torch.no_grad()
    def follow(self, step: int) -> None:
        """Take in the weights after this step, unless that has been done."""
        if step == self._step:
            return
        self._step = step
        if not self._averages:
            self._begin()
            return
        decay = min(self._decay, (1 + step) / (_EARLY_STEPS + step))
        torch_compat.foreach_lerp_(list(self._averages.values()), self._weights(), 1 - decay)

    def tensors(self) -> dict[str, Tensor]:
        """Give the averages by key of the state dict, without copying them."""
        tensors = {}
        for key, parameter in self._parameters.items():
            average = self._averages[parameter]
            is_sharded = row_shards.is_sharded(parameter)
            tensors[key] = row_shards.from_rows(average, parameter) if is_sharded else average
        return tensors

    @torch.no_grad()
    def load(self, saved: Mapping[str, Tensor], step: int) -> None:
        """Go on from a checkpoint, whose weights the model has. It may have no averages."""
        self._step = step
        self._parameters = {}
        self._averages = {}
        if saved:
            self._begin()
        for key in self._parameters.keys() & saved.keys():
            parameter = self._parameters[key]
            is_sharded = row_shards.is_sharded(parameter)
            rows = row_shards.own_rows(saved[key], parameter) if is_sharded else saved[key]
            self._averages[parameter].copy_(rows)

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        """Give the model the averaged weights for the block. All processes must enter it."""
        world = distributed.current()
        weights = self._weights()
        originals = [weight.detach().to("cpu", copy=True) for weight in weights]
        try:
            _copy(weights, self._averages.values())
            world.barrier()  # COLLECTIVE. A sharded model is read from all processes' rows.
            yield
            world.barrier()  # COLLECTIVE
        finally:
            _copy(weights, originals)

    def _weights(self) -> list[Tensor]:
        return [row_shards.local(parameter) for parameter in self._averages]

    def _begin(self) -> None:
        trained = set(self._trained())
        state = self._model.state_dict(keep_vars=True)
        self._parameters = {
            key: value
            for key, value in state.items()
            if isinstance(value, Tensor) and value in trained
        }
        self._averages = {
            parameter: row_shards.local(parameter).detach().clone()
            for parameter in self._parameters.values()
        }


@torch.no_grad()
def _copy(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
