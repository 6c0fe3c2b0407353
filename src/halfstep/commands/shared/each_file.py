"""For commands that turn each of several files into another."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files
from halfstep.runtime.system.console import say


def for_each(names: Sequence[str], verb: str, use: Callable[[str], None]) -> None:
    """Call ``use`` on each audio file. A bad one is named and skipped, and makes the status 2."""
    from halfstep.data.audio import BadAudio

    any_failed = False
    for name in names:
        try:
            use(name)
        except BadAudio as cause:
            is_folder = os.path.isdir(name)  # noqa: PTH112 - Path raises for too long a name
            remedy = f" Give its files, as in {Path(name, '*.wav')}" if is_folder else ""
            say(f"halfstep: Cannot {verb} {name}: {cause}.{remedy}")
            any_failed = True
    if any_failed:
        sys.exit(2)


def output_paths(inputs: Sequence[str], out: Path, suffix: str) -> dict[str, Path]:
    """Give each input's output file. ``out`` is that file for one input, or else a folder."""
    if out.suffix.lower() != suffix:
        if out.suffix and not out.is_dir():
            raise UsageError(f"--out is a {suffix} file or a folder, not a {out.suffix} file.")
        return files.output_paths(out, inputs, suffix)
    if len(inputs) > 1:
        raise UsageError(f"Several inputs need a {suffix} file each. Give --out a folder.")
    if out.resolve() == Path(inputs[0]).resolve():
        raise UsageError(f"{out} is the input too. Give another --out.")
    files.require_writable(out)
    return {inputs[0]: out}
