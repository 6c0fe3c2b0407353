"""Running the shell commands that write a recording to standard output."""

import functools
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from halfstep.data.audio.source import BadAudio

MAX_COMMAND_BYTES = 2 << 30

_LOCKS = [threading.Lock() for _ in range(64)]
_CHUNK_BYTES = 1 << 20


def output_of(command: str, folder: Path) -> bytes:
    """Run ``command`` in ``folder`` and return its output, or raise ``BadAudio``."""
    # Threads that read segments of the same recording wait for one run, and share it.
    with _LOCKS[hash(command) % len(_LOCKS)]:
        return _run(command, folder)


@functools.lru_cache(maxsize=2)  # a recording's segments come one after another
def _run(command: str, folder: Path) -> bytes:
    with tempfile.TemporaryFile() as stderr:
        with subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            shell=True,
            cwd=folder,
        ) as process:
            assert process.stdout is not None
            output = b"".join(_chunks_until_over(process.stdout, MAX_COMMAND_BYTES))
        stderr.seek(0)
        messages = stderr.read(4096).decode(errors="replace").strip().splitlines()
    if len(output) > MAX_COMMAND_BYTES:
        raise BadAudio(f"the command writes over the limit of {MAX_COMMAND_BYTES >> 30} GiB")
    if process.returncode or not output:
        outcome = f"status {process.returncode}, {len(output)} bytes written"
        raise BadAudio(f"the command failed ({messages[-1] if messages else outcome})")
    return output


def _chunks_until_over(pipe: IO[bytes], limit: int) -> Iterator[bytes]:
    while limit >= 0 and (chunk := pipe.read(_CHUNK_BYTES)):
        limit -= len(chunk)
        yield chunk
