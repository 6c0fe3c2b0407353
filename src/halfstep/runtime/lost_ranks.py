"""Finding out why a collective failed, and letting the other ranks know.

The ranks cannot use a collective for that, so they leave notes in the rendezvous store.
"""

import datetime
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from halfstep.runtime import torch_compat
from halfstep.runtime.errors import first_line

_ROLL_CALL_SECONDS = 5.0
_POLL_SECONDS = 0.05
_UNUSED_TAG = 0x4A17

_BROKEN_CONNECTION = re.compile(
    r"gloo/transport|Connection (closed|reset) by|pair closure|Operation timed out"
    r"|remote process exited"
)
_GLOO_EXTRAS = re.compile(r"^\[\S+\] |\. This is typically.*")


def is_broken_connection(error: BaseException) -> bool:
    """Return whether a collective's error means that another rank has gone, or is silent."""
    return isinstance(error, RuntimeError) and bool(_BROKEN_CONNECTION.search(str(error)))


def brief(error: BaseException) -> str:
    """Return a connection error's message without gloo's source line and general advice."""
    return _GLOO_EXTRAS.sub("", first_line(error))


def hang_up(group: "dist.ProcessGroup") -> None:
    """Close a gloo group's connections, so that no rank goes on waiting for this one.

    In a ring only a dead rank's neighbours notice. gloo has no call for this, but closes all of a
    group's connections when a receive times out.
    """
    with suppress(RuntimeError, ValueError):
        receive = dist.irecv(torch.zeros(1), group=group, tag=_UNUSED_TAG)
        if receive:
            receive.wait(datetime.timedelta(milliseconds=1))


def leave_note(rank: int, note: str) -> None:
    """Say why this rank is about to end, as in ``"has finished"``. An empty note takes it back."""
    with suppress(RuntimeError, ValueError):  # the store may have gone with another rank
        store = torch_compat.rendezvous_store()
        if store is not None:
            store.set(f"halfstep/note/{rank}", note)


@dataclass
class RollCall:
    """Which ranks have not come to report a failed collective. Empty if there is no telling."""

    absent: list[int] = field(default_factory=list)
    notes: dict[int, str] = field(default_factory=dict)
    """What any of those has left."""

    @classmethod
    def take(cls, rank: int, size: int) -> "RollCall":
        """Sign in, and wait a few seconds for the others to do the same."""
        roll_call = cls()
        # In a thread, since a store whose host has vanished does not answer.
        thread = threading.Thread(target=roll_call._ask, args=(rank, size), daemon=True)
        thread.start()
        thread.join(_ROLL_CALL_SECONDS + 1)
        return roll_call

    def _ask(self, rank: int, size: int) -> None:
        with suppress(RuntimeError, ValueError):
            store = torch_compat.rendezvous_store()
            if store is None:
                return
            store.set(f"halfstep/present/{rank}", "")
            deadline = time.monotonic() + _ROLL_CALL_SECONDS
            absent = list(range(size))
            while len(absent) > 1 and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                absent = [one for one in absent if not store.check([f"halfstep/present/{one}"])]
            self.absent = absent
            for one in absent:
                key = f"halfstep/note/{one}"
                note = store.get(key).decode() if store.check([key]) else ""
                if note:
                    self.notes[one] = note
