"""A rank's connections to the others: waiting on them, and ending them when one is lost."""

import datetime
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist

from halfstep.runtime import joining, lost_ranks, torch_compat
from halfstep.runtime.errors import RankLost, TrainingError, UsageError, first_line
from halfstep.runtime.system import signals
from halfstep.runtime.system.console import warn

ErrorT = TypeVar("ErrorT", bound=Exception)

_DEFAULT_TIMEOUT_SECONDS = 1800
_MOST_TIMEOUT_SECONDS = 10**9
_WAIT_SLICE = datetime.timedelta(seconds=1)
_NCCL_POLL_SECONDS = 5e-5
_JOINT_SECONDS = 5


def timeout() -> datetime.timedelta:
    """Return how long a rank may be silent before the others give it up."""
    text = os.environ.get("HALFSTEP_TIMEOUT_SECONDS") or _DEFAULT_TIMEOUT_SECONDS
    with suppress(ValueError):
        seconds = float(text)
        if 0 < seconds <= _MOST_TIMEOUT_SECONDS:
            return datetime.timedelta(seconds=seconds)
    raise UsageError(
        f"HALFSTEP_TIMEOUT_SECONDS is '{text}'. Set it to a number of seconds that is more than 0 "
        f"and at most {_MOST_TIMEOUT_SECONDS}, or unset it for {_DEFAULT_TIMEOUT_SECONDS}."
    )


class Server(Protocol):
    """Something that other ranks may need of this one, as a sharded model's weights."""

    def serve(self) -> None:
        """Answer their requests, until all ranks have come here."""


class Connections:
    """One rank's process groups, and what has gone wrong with them. ``World`` adds collectives."""

    def __init__(
        self,
        rank: int,
        size: int,
        host_group: "dist.ProcessGroup | None",
        long_wait_group: "dist.ProcessGroup | None",
        branches: Sequence[joining.Branch],
    ) -> None:
        self.rank = rank
        self.size = size
        self.server: Server | None = None
        """It serves before each collective, so that no rank waits for one that is waiting too."""
        self.failure: Exception | None = None
        """What has put the ranks out of step, for good."""
        self.patience_after_sigterm = math.inf
        """For how many seconds after SIGTERM a collective is still waited for."""
        self._has_left_a_note = False
        self._joint_call = ""
        self._host_group = host_group
        self._long_wait_group = long_wait_group
        self._branches = branches

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, the main process, which writes the run's files."""
        return self.rank == 0

    def _groups(self) -> list["dist.ProcessGroup"]:
        branches = [branch.group for branch in self._branches]
        groups = dict.fromkeys([self._host_group, self._long_wait_group, *branches])
        return [group for group in groups if group]

    def close(self) -> None:
        """End gloo's threads, which happens when the last reference to their group goes.

        A thread drops a message's tensors after the caller has been woken, and takes the GIL for
        that. If the interpreter is shutting down by then, the process aborts. PyTorch keeps
        references to the default group, so nothing of ours goes over gloo on that one.
        """
        # The order in which references go matters here, so no variable holds a single group.
        groups = self._groups()
        self._branches = ()
        self._host_group = None
        self._long_wait_group = None
        # The backends must go last. They let go of the GIL while they wait for the threads, and in
        # torch 2.6 a group does not.
        backends = [torch_compat.cpu_backend(group) for group in groups]
        while groups:
            with suppress(ValueError):  # The caller has destroyed all groups.
                dist.destroy_process_group(groups.pop())
        backends.clear()

    def explain_exit(self, error: BaseException | None) -> None:
        """Leave word of the error that may end this rank, if any, for the others' messages."""
        if self.size > 1 and self.failure is None and not self._has_left_a_note:
            self._has_left_a_note = True
            note = "has come to the end of its program before the others"
            if error is not None:
                note = f"failed with {type(error).__name__}: {first_line(error)}"
            lost_ranks.leave_note(self.rank, note)

    @contextmanager
    def reporting_lost_ranks(self) -> Iterator[None]:
        """Turn the failure of a collective into an error that names its cause.

        The ranks are out of step from then on, so every later collective fails at once.
        """
        if self.failure:
            raise self.failure
        if self._has_left_a_note:  # the program has caught the error
            self._has_left_a_note = False
            lost_ranks.leave_note(self.rank, "")
        if self.server:
            self.server.serve()
        try:
            yield
        except Exception as error:
            if self.failure:
                raise
            if lost_ranks.is_broken_connection(error):
                raise self.give_up(error) from None
            self.explain_exit(error)
            cause = f"A collective failed on rank {self.rank}: {first_line(error)}."
            failure = self._end_with(TrainingError(cause))
            if isinstance(error, torch.OutOfMemoryError) or not isinstance(error, RuntimeError):
                raise
            raise failure from error

    def give_up(self, seen: BaseException) -> RankLost:
        """End the job after a broken connection, and return the error that names the lost ranks."""
        self.hang_up()
        roll_call = lost_ranks.RollCall.take(self.rank, self.size)
        lost = ", ".join(f"rank {rank}" for rank in roll_call.absent) or "another process"
        silent = f"silent for {timeout().total_seconds():g} s (HALFSTEP_TIMEOUT_SECONDS)"
        saw = f"Rank {self.rank} saw: {lost_ranks.brief(seen)}."
        if roll_call.notes:
            rank, note = min(roll_call.notes.items())
            message = f"Rank {rank} {note}."
        elif self._joint_call:
            message = f"Rank {self.rank} waited for {lost}, which has ended or was {silent}. {saw}"
        else:
            message = f"Lost {lost}: it died, or was {silent}. {saw}"
        if self._joint_call:
            message = f"Not all processes came to {self._joint_call}, as they must. {message}"
        lost_error = RankLost(message, roll_call.absent)
        self.failure = lost_error
        return lost_error

    def hang_up(self) -> None:
        """Make every collective fail that another rank is waiting in, or will come to."""
        groups: list[dist.ProcessGroup | None] = [*self._groups()]
        if dist.is_initialized() and dist.get_backend() == "gloo":
            groups.append(dist.group.WORLD)  # for the program's own collectives
        for group in filter(None, groups):
            lost_ranks.hang_up(group)

    def _end_with(self, failure: ErrorT) -> ErrorT:
        self.hang_up()
        self.failure = failure
        return failure

    def _wait(self, work: "dist.Work | None", is_over_gloo: bool = True) -> None:
        """Wait for a collective a little at a time, so that signals are handled."""
        assert work is not None
        start = time.monotonic()
        has_warned = False
        patience = self.patience_after_sigterm
        if is_over_gloo and not joining.spans_hosts(self.size):
            patience = math.inf  # on one host, a rank's death closes its connections
        while not work.is_completed():
            if is_over_gloo:
                with suppress(RuntimeError):  # a true failure is raised below
                    work.wait(_WAIT_SLICE)
            else:  # NCCL's ``wait`` would tie the GPU's stream to a rank that may be dead
                time.sleep(_NCCL_POLL_SECONDS)
            waited = time.monotonic() - start
            after_sigterm = min(waited, signals.seconds_since_sigterm())
            if work.is_completed():
                break
            if waited > timeout().total_seconds() or after_sigterm > patience:
                raise self.give_up(TimeoutError(f"no answer in {waited:.0f} s"))
            if self._joint_call and self.is_main and waited > _JOINT_SECONDS and not has_warned:
                has_warned = True
                warn(f"Rank 0 is waiting in {self._joint_call}, which every process must call.")
        work.wait()
