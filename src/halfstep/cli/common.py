"""What the commands share. They import what they need when run, to keep --help quick."""

import dataclasses
import json
import sys
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro
from tyro.conf import Positional

from halfstep.engine.options import Options
from halfstep.runtime.console import is_first_process, say
from halfstep.runtime.errors import UsageError

Paths = Annotated[Positional[tuple[Path, ...]], tyro.conf.arg(metavar="DATA...")]
Model = Annotated[Positional[Path], tyro.conf.arg(metavar="MODEL")]
Audio = Annotated[Positional[tuple[str, ...]], tyro.conf.arg(metavar="AUDIO...")]
From = Annotated[Path | None, tyro.conf.arg(name="from", metavar="MODEL")]

_PERCENTAGES = ("wer", "cer", "eer")


@dataclass(frozen=True, kw_only=True)
class OnDevice:
    device: str | None = None
    """cpu, cuda or cuda:N. By default a GPU if there is one."""


def print_scores(scores: Mapping[str, Any], as_json: bool = False) -> None:
    from halfstep.report.journal import strict

    if not is_first_process():
        return
    if as_json:
        print(json.dumps(strict(dict(scores))))
        return
    for name, value in scores.items():
        if name in _PERCENTAGES:
            before = scores.get(f"{name}_before")
            then = "" if before is None else f" ({before:.2f}% before training)"
            print(f"{name.upper()} {value:.2f}%{then}")
        elif not name.endswith("_before"):
            print(f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}")


def require(values: Sized, what: str) -> None:
    if not values:
        raise UsageError(f"Give {what}.")


def options_of(command: Any) -> Options:
    names = {field.name for field in dataclasses.fields(Options)}
    return Options(**{name: value for name, value in vars(command).items() if name in names})


def for_each(names: Sequence[str], verb: str, use: Callable[[str], None]) -> None:
    """Go on past a bad file, and exit with status 2 at the end if there was one."""
    from halfstep.data.source import BadAudio

    failed = False
    for name in names:
        try:
            use(name)
        except BadAudio as cause:
            say(f"halfstep: Cannot {verb} {name}: {cause}.")
            failed = True
    if failed:
        sys.exit(2)
