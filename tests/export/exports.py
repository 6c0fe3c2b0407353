"""Running what ``halfstep export`` prints, and the transcripts to compare that with."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from expect import succeed
from support import ROOT

QUICK = ["--precision=fp32", "--workers=0"]


def printed_lines(out, program, audio):
    """The block of an export's output that is for one program, with ``audio`` as its file."""
    [block] = [block for block in out.split("\n\n") if block.startswith(f"# In {program}")]
    return block.replace("AUDIO.wav", Path(audio).as_posix())


def run_printed(out, program, audio):
    """Run the Python that an export printed, and give the words that it prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(printed_lines(out, program, audio), {})
    return " ".join(printed.getvalue().split())


def transcripts(cli, model, *clips):
    out, _ = succeed(cli, "transcribe", model, *clips)
    return [line.rpartition("\t")[2] for line in out.splitlines()]


def in_transformers_4(code, *arguments):
    """Run a script with transformers 4, and give the JSON that it prints last."""
    folder = Path(os.environ.get("HALFSTEP_TRANSFORMERS_4") or ROOT / ".venv/transformers-4")
    if not (folder / "transformers").is_dir():
        pytest.skip("transformers 4 is missing. `make test-all` installs it.")
    script = f"import transformers\nassert transformers.__version__[0] == '4'\n{code}"
    ended = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout.splitlines()[-1])
