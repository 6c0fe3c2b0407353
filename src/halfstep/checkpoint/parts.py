"""A bundle that several processes write together, each its own files.

All write into one hidden folder, and leave a receipt with their files' checksums. Rank 0 waits for
every receipt, adds ``state.json`` and gives the folder its name. So a checkpoint that has a name is
complete. Receipts are files, since the writers are threads, which must make no collective call.
"""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfstep.checkpoint import bundle
from halfstep.checkpoint.codec import Tensors
from halfstep.runtime.system.files import json_bytes, write_atomically

_POLL_SECONDS = 0.02


@dataclass
class Patience:
    """How long rank 0's writer waits for the other parts. Another thread may shorten it."""

    deadline: float
    """By ``time.monotonic``."""
    reason: str | None = None
    """Why a part will not come, if that is known."""

    def end_within(self, seconds: float, reason: str | None = None) -> None:
        """Wait no longer than this from now."""
        self.reason = reason
        self.deadline = min(self.deadline, time.monotonic() + seconds)


def write_part(folder: Path, rank: int, tensors: dict[str, Tensors]) -> None:
    """Write this process's files of the bundle ``folder``, by their stems, and then its receipt."""
    partial = bundle.partial_folder(folder)
    partial.mkdir(parents=True, exist_ok=True)  # a shared file system may not show rank 0's yet
    checksums = bundle.write_tensor_files(partial, tensors)
    write_atomically(partial / _receipt_name(rank), json_bytes(checksums))


def complete(folder: Path, state: dict[str, Any], ranks: int, patience: Patience) -> None:
    """Wait for the parts of all ranks, and commit the bundle. It raises ``OSError`` on failure."""
    partial = bundle.partial_folder(folder)
    while missing := _missing_ranks(partial, ranks):
        if time.monotonic() > patience.deadline:
            raise OSError(patience.reason or f"the part of rank {missing[0]} did not arrive")
        time.sleep(_POLL_SECONDS)

    checksums: dict[str, str] = {}
    for rank in range(ranks):
        receipt = partial / _receipt_name(rank)
        checksums |= json.loads(receipt.read_bytes())
        receipt.unlink()
    bundle.commit(folder, state, checksums)


def _missing_ranks(partial: Path, ranks: int) -> list[int]:
    # A listing, since NFS remembers that a file which was asked for was not there.
    names = {path.name for path in partial.iterdir()}
    return [rank for rank in range(ranks) if _receipt_name(rank) not in names]


def _receipt_name(rank: int) -> str:
    return f"receipt-{rank}.json"
