"""The worst transcripts of a validation, with their errors marked."""

import json
from pathlib import Path
from typing import Any

from halfstep.report import phrases
from halfstep.report.markup import Html, card, tag
from halfstep.report.record import Record
from halfstep.report.sections import samples

FILE = "transcripts.json"

_UNFOLDED, _MOST = 6, 20

Alignment = list[tuple[Any, Any]]
"""Each reference word with the word that was heard. One that is missing is ``None``."""


def section(run: Record) -> Html | None:
    # A validation that is being written has its folder before it has its file.
    newest = [(step, found) for step, path in samples.folders(run)[-2:] if (found := _read(path))]
    if not newest:
        return None
    step, found = newest[-1]
    wrong = [_utterance(name, pairs) for name, pairs in found if any(a != b for a, b in pairs)]
    title = f"The worst at step {step:,}"
    if not wrong:
        return card(title, tag("p", "Every validation utterance was transcribed without an error."))
    examples = [("said", "heard"), ("missed", None), (None, "added")]
    legend = tag("div.legend", (_word(*pair) for pair in examples))
    rest = wrong[_UNFOLDED:]
    more = rest and tag("details.more", tag("summary", f"{len(rest)} more"), rest)
    return card([title, legend], wrong[:_UNFOLDED], more, style="transcripts")


def _read(folder: Path) -> list[tuple[str, Alignment]]:
    try:
        entries = json.loads((folder / FILE).read_bytes())[:_MOST]
        return [(str(e["id"]), [(said, heard) for said, heard in e["alignment"]]) for e in entries]
    except (OSError, ValueError, TypeError, KeyError):
        return []


def _utterance(name: str, pairs: Alignment) -> Html:
    errors = phrases.counted(sum(said != heard for said, heard in pairs), "error")
    words = phrases.counted(sum(said is not None for said, _ in pairs), "word")
    about = tag("p.note", tag("code", name), tag("span", f"{errors} in {words}"))
    return tag(
        "div.utterance", about, tag("p", ((_word(*pair), " ") for pair in pairs), dir="auto")
    )


def _word(said: Any, heard: Any) -> str:
    if said == heard:
        return str(said)
    missed = None if said is None else tag("del", str(said))
    return tag("span.error", missed, None if heard is None else tag("ins", str(heard)))
