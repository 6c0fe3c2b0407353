"""Taking turns at a sharded model's collectives, so that no rank's pass depends on another's.

FSDP2 needs all ranks to gather and reduce the same units in the same order. Ours do not run the
same code: one has fewer micro-batches, drops other layers, raises, or replays alone to find a bad
example. So before each collective, all ranks say over gloo what they need, and all of them perform
the request that comes earliest in a pass. A rank that needs nothing serves the others, which it
does whenever it waits at one of ``World``'s collectives. In a healthy step all need the same.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from halfstep.runtime import torch_compat
from halfstep.runtime.distributed import World
from halfstep.runtime.errors import TrainingError, first_line


class Action(IntEnum):
    """What all ranks do in a turn."""

    NOTHING = 0
    GATHER = 1
    REDUCE = 2
    CHECK_WEIGHTS = 3


class Request(NamedTuple):
    """An action on one unit of one of the process's sharded models."""

    action: Action
    model: int = 0
    unit: int = 0


Perform = Callable[[Request, Any], Any]
"""Makes a request's collective calls. It gets this rank's payload, or ``None`` if it serves."""

_NO_REQUEST = Request(Action.NOTHING)
_NUMBERS_PER_RANK = 4  # the place in the pass, and the request


class Turns:
    """Agrees with the other ranks on each next collective, and has it performed."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._performers: list[weakref.WeakMethod[Perform]] = []
        self._is_busy = False
        self._failure: TrainingError | None = None

    @classmethod
    def of(cls, world: World) -> "Turns":
        """Return the world's turns, in which it takes part before each of its own collectives."""
        if not isinstance(world.server, Turns):
            world.server = cls(world)
        return world.server

    def register(self, perform: Perform) -> int:
        """Take a model's method, and return its number for requests. All ranks do so alike."""
        self._performers.append(weakref.WeakMethod(perform))
        return len(self._performers) - 1

    def ask(self, request: Request, place: int, payload: Any = True) -> Any:
        """Take part in turns until one is this request's, and return its result.

        Requests with a lower ``place`` go first, so that a rank which is behind catches up, and
        shares its later turns with the others. Any order would give the same results.
        """
        with self._communicating():
            while True:
                chosen = self._agree(request, place)
                if chosen == request:
                    return self._perform(chosen, payload)
                self._perform(chosen, None)

    def serve(self) -> None:
        """Take part in turns until no rank needs anything."""
        if self._is_busy:  # this is a turn's own use of the world
            return
        with self._communicating():
            while True:
                chosen = self._agree(_NO_REQUEST, place=0)
                if chosen == _NO_REQUEST:
                    return
                self._perform(chosen, None)

    def _agree(self, request: Request, place: int) -> Request:
        numbers = [0] * (_NUMBERS_PER_RANK * self._world.size)
        first = _NUMBERS_PER_RANK * self._world.rank
        numbers[first : first + _NUMBERS_PER_RANK] = [place, *request]
        summed = [int(number) for number in self._world.all_reduce_sum(numbers)]  # COLLECTIVE
        starts = range(0, len(summed), _NUMBERS_PER_RANK)
        by_rank = [summed[start : start + _NUMBERS_PER_RANK] for start in starts]
        waiting = [entry for entry in by_rank if entry[1] != Action.NOTHING]
        if not waiting:
            return _NO_REQUEST
        _place, action, model, unit = min(waiting)
        return Request(Action(action), model, unit)

    def _perform(self, request: Request, payload: Any) -> Any:
        perform = self._performers[request.model]()
        if perform is None:
            raise RuntimeError("another process uses a sharded model that this one has deleted")
        return perform(request, payload)

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        """Hide the turns from tracers and memory limits, which would fail on one rank only.

        A turn that does fail leaves the ranks out of step, so every later one fails too. That
        ends the job, also where a pass would take the error for its own and be replayed.
        """
        if self._failure:
            raise self._failure
        self._is_busy = True
        try:
            with (
                torch_compat.without_operator_hooks(),
                torch.inference_mode(False),
                torch.no_grad(),
            ):
                yield
        except TrainingError as error:
            self._failure = error
            raise
        except Exception as error:
            self._failure = TrainingError(
                f"Rank {self._world.rank} failed in an exchange of the model's shards "
                f'("{first_line(error)}"). Run the same command to resume from the last checkpoint.'
            )
            raise self._failure from error
        finally:
            self._is_busy = False
