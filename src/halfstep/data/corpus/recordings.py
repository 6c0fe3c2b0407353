"""Utterances with their cached features, and which of them can be used."""

import hashlib
from collections.abc import Mapping, Sequence

from halfstep.data.corpus.utterance import Problem, Utterance
from halfstep.data.features.cache import Features


class Recordings:
    """``rows`` are the utterances that are in use. A recipe's data set adds ``__getitem__``.

    ``texts`` are the transcripts as the model takes them, or ``None`` if it takes none.
    """

    def __init__(
        self, utterances: Sequence[Utterance], features: Features, texts: Sequence[str] | None
    ) -> None:
        self.utterances, self.features = utterances, features
        self.texts = [""] * len(utterances) if texts is None else texts
        self.rows, self.problems = list(range(len(utterances))), list[Problem]()
        causes = {row: f"{utterances[row].audio}: {why}" for row, why in features.problems.items()}
        empty = {row: "its transcript is empty" for row, text in enumerate(texts or ()) if not text}
        self.leave_out(empty | causes)

    def leave_out(self, causes: Mapping[int, str]) -> None:
        self.rows = [row for row in self.rows if row not in causes]
        self.problems += [Problem(self.utterances[row].id, causes[row]) for row in sorted(causes)]

    def frames(self, row: int, speed: int = 0) -> int:
        return int(self.features.frames[row, speed])

    def seconds_of(self, row: int) -> float:
        return self.frames(row) / self.features.settings.frames_per_second

    @property
    def seconds(self) -> list[float]:
        return [self.seconds_of(row) for row in self.rows]

    @property
    def identity(self) -> str:
        listed = "\n".join(f"{self.utterances[row].id}\t{self.texts[row]}" for row in self.rows)
        return hashlib.sha256(listed.encode(errors="replace")).hexdigest()

    def __len__(self) -> int:
        return len(self.rows)
