"""The worst transcripts of a validation, with their errors marked."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from halfstep.report.analysis.record import Record
from halfstep.report.html.sections.samples import sample_folders

FILE = "transcripts.json"

_MAX_UTTERANCES = 20


class AlignedWord(NamedTuple):
    """A word of the reference with the hypothesis's word for it. One that is missing is None."""

    reference: str | None
    hypothesis: str | None

    @property
    def is_error(self) -> bool:
        """Whether this is a substitution, a deletion or an insertion."""
        return self.reference != self.hypothesis


@dataclass(frozen=True)
class Utterance:
    """A reference transcript, aligned with the model's hypothesis."""

    id: str
    words: list[AlignedWord]

    @property
    def errors(self) -> int:
        """How many words are wrong, missing or added."""
        return sum(1 for word in self.words if word.is_error)

    @property
    def reference_length(self) -> int:
        """How many words the reference has."""
        return sum(1 for word in self.words if word.reference is not None)


class TranscriptsView(NamedTuple):
    """The section "Transcripts"."""

    step: int
    utterances: list[Utterance]
    """Those with an error, the worst first."""


def view(run: Record) -> TranscriptsView | None:
    """Return the transcripts of the best or newest validation, if the recipe writes any."""
    # A validation that is being written has its folder before it has its file.
    for folder in reversed(sample_folders(run)[-2:]):
        utterances = _read(folder.path / FILE)
        if utterances is not None:
            with_errors = [utterance for utterance in utterances if utterance.errors]
            return TranscriptsView(step=folder.step, utterances=with_errors)
    return None


def _read(path: Path) -> list[Utterance] | None:
    """Return the file's utterances, or ``None`` if it is missing or damaged."""
    utterances = []
    try:
        for entry in json.loads(path.read_bytes())[:_MAX_UTTERANCES]:
            words = [
                AlignedWord(reference=_as_word(reference), hypothesis=_as_word(hypothesis))
                for reference, hypothesis in entry["alignment"]
            ]
            utterances.append(Utterance(id=str(entry["id"]), words=words))
    except (OSError, ValueError, TypeError, KeyError):
        return None
    return utterances


def _as_word(value: object) -> str | None:
    return None if value is None else str(value)
