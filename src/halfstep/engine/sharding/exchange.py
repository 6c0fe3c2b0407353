"""A sharded model's collectives, each of which one process can ask for alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.engine.sharding.turns import Action, Request, Turns
from halfstep.engine.sharding.units import Unit
from halfstep.engine.step.trainable import are_finite
from halfstep.runtime import row_shards
from halfstep.runtime.distributed import World

_COPIES_IN_A_TURN = 2
"""A turn allocates at most this many times its unit: FSDP2's flat buffer, and the tensors."""


class Exchange:
    """Gathers weights and reduces gradients in turns. ``place`` is as for ``Turns.ask``."""

    def __init__(
        self,
        units: Mapping[int, Unit],
        parameters: Sequence[Sequence[Tensor]],
        world: World,
        device: torch.device,
    ) -> None:
        """``parameters`` are the model's, by unit."""
        self.working_bytes = _COPIES_IN_A_TURN * max(unit.whole_bytes for unit in units.values())
        self.reductions = 0
        """How many this process has taken part in, for itself or for others."""
        self._units = units
        self._parameters = parameters
        self._world = world
        self._device = device
        self._turns = Turns.of(world)
        self._number = self._turns.register(self._perform)

    def gather(self, unit: int, place: int, device: torch.device) -> list[Tensor]:
        """Return copies of a unit's whole weights."""
        weights = self._ask(Action.GATHER, unit, place)
        try:
            return [weight.to(device, copy=True) for weight in weights]
        finally:
            self._units[unit].release()

    def reduce(self, unit: int, place: int, gradients: list[Tensor | None]) -> None:
        """Add whole gradients, divided by the number of processes, to all shards' ``.grad``."""
        self._ask(Action.REDUCE, unit, place, gradients)

    def weights_are_finite(self) -> bool:
        """Have every process check its rows."""
        return bool(self._turns.ask(Request(Action.CHECK_WEIGHTS, self._number), place=0))

    def serve(self) -> None:
        """Take part in the others' turns, until no process needs anything."""
        self._turns.serve()

    def _ask(self, action: Action, unit: int, place: int, payload: Any = True) -> Any:
        if self._device.type == "cuda":
            # If there is no room, this rank's pass fails here, where that strands nobody.
            torch.empty(self.working_bytes, dtype=torch.uint8, device=self._device)
        return self._turns.ask(Request(action, self._number, unit), place, payload)

    def _perform(self, request: Request, payload: Any) -> Any:
        """Make a turn's collective calls, for this process's request or for another's."""
        if request.action == Action.CHECK_WEIGHTS:
            own_rows = [row_shards.local(p) for of_unit in self._parameters for p in of_unit]
            [failures] = self._world.all_reduce_sum([not are_finite(own_rows)])  # COLLECTIVE
            return not failures
        if request.action == Action.REDUCE:
            self._perform_reduction(request.unit, payload)
            return None

        unit = self._units[request.unit]
        with self._world.reporting_lost_ranks():
            weights = unit.gather()  # COLLECTIVE
        if payload is None:
            unit.release()
        return weights

    def _perform_reduction(self, unit: int, gradients: list[Tensor | None] | None) -> None:
        self.reductions += 1
        parameters = self._parameters[unit]
        gradients = gradients or [None] * len(parameters)
        users = self._world.all_reduce_sum([g is not None for g in gradients])  # COLLECTIVE
        is_used = [count > 0 for count in users]
        with self._world.reporting_lost_ranks():
            reduced = self._units[unit].reduce(gradients, is_used)  # COLLECTIVE
        for parameter, rows in zip(parameters, reduced, strict=True):
            if rows is not None and parameter.grad is None:
                parameter.grad = row_shards.from_rows(rows, parameter)
            elif rows is not None:
                row_shards.local(parameter.grad).add_(rows)
