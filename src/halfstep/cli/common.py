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
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import is_first_process, say, table

Paths = Annotated[Positional[tuple[Path, ...]], tyro.conf.arg(metavar="DATA...")]
Model = Annotated[Positional[Path], tyro.conf.arg(metavar="MODEL")]
Audio = Annotated[Positional[tuple[str, ...]], tyro.conf.arg(metavar="AUDIO...")]
From = Annotated[Path | None, tyro.conf.arg(name="from", metavar="MODEL")]

_PERCENTAGES = ("wer", "cer", "eer")
_SPEAKERS_SHOWN = 40


@dataclass(frozen=True, kw_only=True)
class OnDevice:
    device: str | None = None
    """cpu, cuda, mps or cuda:N. By default a CUDA GPU if there is one."""


def print_scores(scores: Mapping[str, Any], as_json: bool = False) -> None:
    from halfstep.logs.journal import strict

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
        elif name in _DETAILS:
            print(_DETAILS[name](value))
        elif not name.endswith("_before"):
            print(f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}")


def _speakers(found: Mapping[str, Mapping[str, Any]]) -> str:
    counts = ("utterances", "words", "insertions", "deletions", "substitutions")
    worst_first = sorted(found.items(), key=lambda item: -item[1]["wer"])
    rows = [
        [" ".join(who.split()), f"{own['wer']:.2f}%", *(str(own[name]) for name in counts)]
        for who, own in worst_first[:_SPEAKERS_SHOWN]
    ]
    rest = f"\n--json gives all {len(found)} speakers." * (len(found) > _SPEAKERS_SHOWN)
    return f"\n{table([['speaker', 'errors', *counts], *rows])}{rest}"


def _comparison(found: Mapping[str, Any]) -> str:
    (low, high), gap = found["difference_interval"], found["difference"]
    verdict = f"the first model is {'better' if gap < 0 else 'worse'}"
    return (
        f"\n{found['model']} has a WER of {found['wer']:.2f}%. The difference is {gap:+.2f} points "
        f"(95% interval {low:+.2f} to {high:+.2f}, p = {found['p']:.2g}): "
        f"{verdict if found['p'] < 0.05 else 'this data cannot tell them apart'}."
    )


_DETAILS: dict[str, Callable[[Any], str]] = {
    "wer_interval": lambda bounds: "95% interval of the WER: {:.2f}% to {:.2f}%".format(*bounds),
    "oracle_wer": "oracle WER {:.2f}%".format,
    "speakers": lambda found: _speakers(found) if isinstance(found, dict) else f"speakers {found}",
    "against": _comparison,
}


def require(values: Sized, what: str) -> None:
    if not values:
        raise UsageError(f"Give {what}.")


def options_of(command: Any) -> Options:
    names = {field.name for field in dataclasses.fields(Options)}
    return Options(**{name: value for name, value in vars(command).items() if name in names})


def for_each(names: Sequence[str], verb: str, use: Callable[[str], None]) -> None:
    """Go on past a bad file, and exit with status 2 at the end if there was one."""
    from halfstep.data.audio.source import BadAudio

    failed = False
    for name in names:
        try:
            use(name)
        except BadAudio as cause:
            say(f"halfstep: Cannot {verb} {name}: {cause}.")
            failed = True
    if failed:
        sys.exit(2)
