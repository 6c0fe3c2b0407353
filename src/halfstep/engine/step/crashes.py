"""Remembering which fast paths were on when a pass killed its process, for the restart.

After an illegal memory access a process cannot use its GPU again, so no replay can find the cause.
Often it does not even get an exception: PyTorch aborts when it next frees a tensor. So each process
keeps a file in the run's ``crashes`` folder, whose first line names the paths under suspicion. An
exception is added to that line, and at an abort ``faulthandler`` appends the stack. A kill or a
pre-emption adds neither, and its file counts for nothing.
"""

import faulthandler
import json
import re
import time
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

from halfstep.runtime.cuda import fatal_errors
from halfstep.runtime.errors import TrainingError

FOLDER = "crashes"

_FATAL_SIGNAL = re.compile(r"(?:Fatal Python error|Windows fatal exception): (.+)")
_INSIDE_A_PASS = re.compile(
    r'(runner\.py", line \d+ in attempt|replayed_step\.py", line \d+ in replay_step)$',
    re.MULTILINE,
)
"""A line of the stack while ``Runner.attempt`` or ``replay_step`` runs."""


class Crash(NamedTuple):
    """A process that died in a pass."""

    paths: list[str]
    """The fast paths under suspicion."""
    error: str
    file: Path


def read_all(folder: Path) -> list[Crash]:
    """List the crashes that count against fast paths, oldest first, and tidy the folder."""
    crashes: list[Crash] = []
    for file in sorted(folder.glob("*.txt")):
        crash = _read(file)
        if crash is None:
            with suppress(OSError):
                file.unlink()
        elif crash.paths:
            crashes.append(crash)
        else:
            crashes = []  # it happens without fast paths too, so they were not the cause
    return crashes


def _read(file: Path) -> Crash | None:
    with suppress(OSError, ValueError, KeyError, TypeError):  # damaged
        first_line, _, stack = file.read_text(errors="replace").partition("\n")
        note = json.loads(first_line)
        paths = [str(name) for name in note["paths"]]
        if "error" in note:
            return Crash(paths, str(note["error"]), file)
        signal = _FATAL_SIGNAL.search(stack)
        # Outside a pass it may be NCCL, which aborts when another rank is lost.
        if signal and _INSIDE_A_PASS.search(stack):
            return Crash(paths, signal[1], file)
    return None


class CrashWatch:
    """Follows the passes of one process, and leaves a note if one of them is its end."""

    def __init__(self, device: torch.device) -> None:
        self.earlier: list[Crash] = []
        """The run's crashes before this process started. They are the same on all ranks."""
        self._device = device
        self._path: Path | None = None
        self._file: BinaryIO | None = None
        self._cleanup = ExitStack()
        self._suspects: frozenset[str] = frozenset()
        self._survivors: frozenset[str] = frozenset()
        self._failure: TrainingError | None = None
        weakref.finalize(self, self._cleanup.close)

    @property
    def banned_paths(self) -> list[str]:
        """The paths that the earlier crashes rule out."""
        return sorted({name for crash in self.earlier for name in crash.paths})

    def keep_notes(self, folder: Path, rank: int, earlier: list[Crash]) -> None:
        """Leave this process's note in a folder, from which ``earlier`` was read."""
        self._path = folder / f"{time.time_ns()}-rank-{rank}.txt"
        self.earlier = earlier

    def begin_pass(self, paths: frozenset[str]) -> None:
        """Suspect the paths that have never got through a pass, as in a trial, or else all."""
        suspects = paths - self._survivors or paths
        is_first_after_a_crash = self.earlier and self._file is None
        if suspects != self._suspects or is_first_after_a_crash:
            self._suspects = suspects
            self._write({})

    def end_pass(self) -> None:
        """Note that the device has finished the pass."""
        self._survivors |= self._suspects

    def raise_if_fatal(self, error: BaseException) -> None:
        """If the device is lost, write the note, and raise the error that says what to do."""
        if self._failure is not None:  # whatever cleans up after it fails too
            raise self._failure
        fault = fatal_errors.kernel_fault(error, self._device)
        if fault is not None:
            self._write({"error": fault})
            self._failure = TrainingError(self._explain(fault))
            raise self._failure from error

    def close(self) -> None:
        """Stop watching, and remove the file unless it tells of a crash."""
        self._cleanup.close()
        if self._file and self._path and self._failure is None:
            with suppress(OSError):
                self._path.unlink()
                self._path.parent.rmdir()
        self._file = None
        self._path = None

    def _write(self, note: dict[str, str]) -> None:
        if self._path is None:
            return
        line = json.dumps({"paths": sorted(self._suspects), **note}) + "\n"
        with suppress(OSError):  # a full disk must not end the run
            file = self._file or self._open(self._path)
            file.seek(0)
            file.write(line.encode())
            file.truncate()

    def _open(self, path: Path) -> BinaryIO:
        path.parent.mkdir(exist_ok=True)
        self._file = self._cleanup.enter_context(path.open("wb", buffering=0))
        if not faulthandler.is_enabled():  # it has one file, and the user's choice stands
            faulthandler.enable(self._file)
            self._cleanup.callback(faulthandler.disable)
        return self._file

    def _explain(self, fault: str) -> str:
        failure = f'The GPU failed ("{fault}"), and this process cannot use it again.'
        if not self._suspects:
            return (
                f"{failure} No fast path was on, so look for a fault in the model or the data, "
                "such as an index that is out of range. CUDA_LAUNCH_BLOCKING=1 shows where."
            )
        suspects = ", ".join(sorted(self._suspects))
        if self._file is None:
            remedy = "Set HALFSTEP_FAST_PATHS=off to run without any."
        else:
            remedy = "Run the same command again, and the run goes on without them."
        return f"{failure} These fast paths may be at fault: {suspects}. {remedy}"
