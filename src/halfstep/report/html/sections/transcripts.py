"""The worst transcripts of a validation, with their errors marked."""

import json
from pathlib import Path
from typing import Any

from halfstep.report.analysis import phrases
from halfstep.report.analysis.record import Record
from halfstep.report.html.markup import Html, card, tag
from halfstep.report.html.sections import samples

FILE = "transcripts.json"

_UNFOLDED, _MOST = 6, 20

Alignment = list[tuple[Any, Any]]
"""Each reference word with the word that was heard. One that is missing is ``None``."""


def section(run: Record) -> Html | None:
    # A validation that is being written has its folder before it has its file.
    for step, folder in reversed(samples.folders(run)[-2:]):
        if (found := _read(folder)) is not None:
            return _listing(step, found)
    return None


def _listing(step: int, found: list[tuple[str, Alignment]]) -> Html:
    wrong = [_utterance(name, pairs) for name, pairs in found if any(a != b for a, b in pairs)]
    if not wrong:
        return card(None, tag("p", f"At step {step:,}, no validation utterance had an error."))
    examples = [("said", "heard"), ("missed", None), (None, "added")]
    legend = tag("div.words", (_word(*pair) for pair in examples))
    rest = wrong[_UNFOLDED:]
    more = rest and tag("details.more", tag("summary", f"{len(rest)} more"), rest)
    title = f"The worst at step {step:,}"
    return card([title, legend], wrong[:_UNFOLDED], more, style="transcripts")


def _read(folder: Path) -> list[tuple[str, Alignment]] | None:
    try:
        entries = json.loads((folder / FILE).read_bytes())[:_MOST]
        return [(str(e["id"]), [(said, heard) for said, heard in e["alignment"]]) for e in entries]
    except (OSError, ValueError, TypeError, KeyError):
        return None


def _utterance(name: str, pairs: Alignment) -> Html:
    errors = phrases.counted(sum(said != heard for said, heard in pairs), "error")
    words = phrases.counted(sum(said is not None for said, _ in pairs), "word")
    about = tag("p.note", tag("code", name), tag("span", f"{errors} in {words}"))
    return tag(
        "div.utterance", about, tag("p.words", ((_word(*pair), " ") for pair in pairs), dir="auto")
    )


def _word(said: Any, heard: Any) -> Html:
    """What was heard stands under what was said, so that the upper row reads as the reference."""
    if said == heard:
        return tag("span", str(said))
    tone = "live" if said is None else "bad" if heard is None else "warn"
    above, below = ("" if word is None else str(word) for word in (said, heard))
    return tag(f"span.error.{tone}", tag("del", above), tag("ins", below))
