"""Starting a job's ranks by forking, which takes no time once this process has imported torch."""

import multiprocessing
import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch


def free_port() -> int:
    """Ask the system for a port that is free on this host."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class ForkedJob:
    """Calls ``work(rank)`` in several processes. Rank 0 holds the store, which dies with it.

    What rank N prints on standard error is added to ``rank-N.txt`` in the folder ``messages``.
    """

    def __init__(self, size: int, work: Callable[[int], object], messages: Path) -> None:
        torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports PyTorch's compiler
        messages.mkdir(parents=True, exist_ok=True)
        port = free_port()
        fork = multiprocessing.get_context("fork")
        self.ranks = [
            fork.Process(target=_run_rank, args=(work, rank, size, port, messages))
            for rank in range(size)
        ]
        for process in self.ranks:
            process.start()

    def wait(self, seconds: float) -> bool:
        """Return whether all ranks end in that time. Those that do not are killed."""
        deadline = time.monotonic() + seconds
        for process in self.ranks:
            process.join(max(deadline - time.monotonic(), 0))
        stuck = [process for process in self.ranks if process.is_alive()]
        for process in stuck:
            process.kill()
            process.join()
        return not stuck


def _run_rank(
    work: Callable[[int], object], rank: int, size: int, port: int, messages: Path
) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    with (messages / f"rank-{rank}.txt").open("a") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    torch.set_num_threads(1)
    work(rank)
