"""Utterances with their cached features, and which of them can be used."""

import hashlib
from collections.abc import Mapping, Sequence

from halfstep.data.corpus.records import Problem, Utterance
from halfstep.data.features.cache import Features
from halfstep.data.text import tags


class Recordings:
    """The base of every recipe's data set, which adds ``__getitem__``.

    Attributes:
        utterances: All that were given. A row is an index into them.
        features: Their cached features, by row.
        texts: The transcripts as the model takes them. Give ``None`` if it takes none.
        rows: The utterances that are in use.
        problems: Why the others are left out. An empty text is a cause, unless ``keeps_empty``.
    """

    def __init__(
        self,
        utterances: Sequence[Utterance],
        features: Features,
        texts: Sequence[str] | None,
        keeps_empty: bool = False,
    ) -> None:
        self.utterances = utterances
        self.features = features
        self.texts = [""] * len(utterances) if texts is None else texts
        self.rows = list(range(len(utterances)))
        self.problems: list[Problem] = []

        causes = {}
        for row, text in enumerate(texts or ()):
            if not text and not keeps_empty:
                causes[row] = "its transcript is empty"
                if tags.count([utterances[row].text]):
                    causes[row] += " but for tags"
        for row, cause in features.problems.items():
            causes[row] = f"{utterances[row].audio}: {cause}"
        self.leave_out(causes)

    def leave_out(self, causes: Mapping[int, str]) -> None:
        """Stop using some rows, and note the cause of each as a problem."""
        self.rows = [row for row in self.rows if row not in causes]
        self.problems += [Problem(self.utterances[row].id, causes[row]) for row in sorted(causes)]

    def frames(self, row: int, speed: int = 0) -> int:
        """Return a row's number of frames. ``speed`` is an index into the features' speeds."""
        return int(self.features.frames[row, speed])

    def seconds_of(self, row: int) -> float:
        """Return a row's duration at the first speed."""
        return self.frames(row) / self.features.settings.frames_per_second

    @property
    def seconds(self) -> list[float]:
        """The duration of each row in use."""
        return [self.seconds_of(row) for row in self.rows]

    @property
    def identity(self) -> str:
        """A hash of the ids and transcripts in use, by which a resume notices changed data.

        A recipe that trains on other labels, such as speakers, must add those to it.
        """
        listed = "\n".join(f"{self.utterances[row].id}\t{self.texts[row]}" for row in self.rows)
        return hashlib.sha256(listed.encode(errors="replace")).hexdigest()

    def __len__(self) -> int:
        return len(self.rows)
