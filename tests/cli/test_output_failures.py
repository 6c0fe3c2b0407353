"""Standard output that cannot be written ends the command without a traceback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FULL_DISK = Path("/dev/full")


def run_into(output, *arguments):
    command = [sys.executable, "-m", "halfstep", *arguments]
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    return subprocess.run(
        command, stdout=output, stderr=subprocess.PIPE, text=True, env=environment
    )


@pytest.mark.skipif(not FULL_DISK.exists(), reason="there is no device that is always full")
@pytest.mark.parametrize("arguments", [["--version"], ["average", "--help"]])
def test_a_full_disk_gives_one_message(arguments):
    with FULL_DISK.open("w") as output:
        result = run_into(output, *arguments)
    assert result.returncode == 2
    [message] = result.stderr.splitlines()
    assert "No space left on device" in message


@pytest.mark.skipif(sys.platform == "win32", reason="Windows reports it as an invalid argument")
def test_a_closed_pipe_gives_the_status_of_its_signal():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as output:
        result = run_into(output, "--version")
    assert (result.returncode, result.stderr) == (141, "")
