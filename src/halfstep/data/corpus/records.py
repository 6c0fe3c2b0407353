"""What every layout is read into: a corpus of utterances, and the problems met on the way."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from halfstep.data.corpus import columns
from halfstep.data.corpus.columns import UtteranceColumns
from halfstep.data.corpus.reading import Reading
from halfstep.data.corpus.split_names import split_kind
from halfstep.data.corpus.utterance import Utterance as Utterance
from halfstep.runtime.system.console import say, warn

_PROBLEMS_SHOWN = 20


class BadRow(Exception):
    """A row of a list gives no utterance. The message is the cause."""


@dataclass(frozen=True)
class Problem:
    """A file or a line that was left out."""

    id: str
    cause: str
    split: str | None = None


@dataclass
class Corpus:
    """The usable utterances of some data, and the problems with the rest."""

    utterances: Sequence[Utterance] = field(default_factory=list)
    """A list, or ``UtteranceColumns`` if there are many."""
    problems: list[Problem] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)

    def add(self, other: "Corpus") -> None:
        """Append the utterances, problems and readings of another corpus."""
        if isinstance(self.utterances, list) and isinstance(other.utterances, list):
            self.utterances += other.utterances
        else:
            self.utterances = columns.joined(self.utterances, other.utterances)
        self.problems += other.problems
        self.readings += [reading for reading in other.readings if reading not in self.readings]

    def append(self, utterance: Utterance) -> None:
        """Add one utterance."""
        if not isinstance(self.utterances, list):
            self.utterances = list(self.utterances)
        self.utterances.append(utterance)

    def read_as(self, reading: Reading) -> "Corpus":
        """Return a copy with that one reading, to which it adds its splits and a sample."""
        splits = tuple(dict.fromkeys(columns.values_of(self.utterances, "split"))) or (None,)
        sample = _sample(self.utterances[0]) if self.utterances else {}
        return replace(self, readings=[replace(reading, splits=splits, sample=sample)])

    def add_problem(self, where: str, cause: str, split: str | None = None) -> None:
        """Note why the file, line or id ``where`` is left out."""
        self.problems.append(Problem(where, cause, split))

    def add_result(self, where: str, result: Utterance | str) -> None:
        """Add an utterance, or the reason why the line at ``where`` gives none."""
        if isinstance(result, Utterance):
            self.append(result)
        else:
            self.add_problem(where, result)

    def as_split(self, split: str | None) -> "Corpus":
        """Return a copy in which whatever has no split of its own belongs to ``split``."""
        utterances: Sequence[Utterance]
        if isinstance(self.utterances, UtteranceColumns):
            splits = [own or split for own in columns.values_of(self.utterances, "split")]
            utterances = UtteranceColumns({**self.utterances.columns, "split": splits})
        else:
            utterances = [u if u.split else replace(u, split=split) for u in self.utterances]
        return Corpus(
            utterances,
            [p if p.split else replace(p, split=split) for p in self.problems],
            [replace(r, splits=tuple(own or split for own in r.splits)) for r in self.readings],
        )

    def numbered(self, number: int) -> "Corpus":
        """Return a copy whose utterances have this ``corpus``."""
        if isinstance(self.utterances, UtteranceColumns):
            numbers = {"corpus": [number] * len(self.utterances)}
            return replace(
                self, utterances=UtteranceColumns({**self.utterances.columns, **numbers})
            )
        return replace(self, utterances=[replace(u, corpus=number) for u in self.utterances])

    @property
    def splits(self) -> list[str]:
        """The sorted names of the splits that have utterances."""
        return sorted(filter(None, set(columns.values_of(self.utterances, "split"))))

    def select(self, split: str | None) -> "Corpus":
        """Return a split by its name, or all of a kind: ``test`` takes ``test-clean`` too.

        ``None`` selects what belongs to no split.
        """

        def is_selected(name: str | None) -> bool:
            return name == split or (split is not None and split_kind(name) == split)

        splits = columns.values_of(self.utterances, "split")
        selected = set(filter(is_selected, set(splits)))
        return Corpus(
            columns.where(self.utterances, [name in selected for name in splits]),
            [p for p in self.problems if is_selected(p.split)],
            [r for r in self.readings if any(map(is_selected, r.splits))],
        )


def concatenate(parts: Iterable[Corpus]) -> Corpus:
    """Join several corpora into one, in order."""
    whole = Corpus()
    for part in parts:
        whole.add(part)
    return whole


def say_readings(readings: Iterable[Reading]) -> None:
    """Say in a line for each list or folder how it was read."""
    for reading in readings:
        say(reading.line())


def say_problems(problems: Iterable[Problem], rest: str) -> None:
    """Name the first problems and count them all. ``rest`` says where the others are listed."""
    listed = list(problems)
    for problem in listed[:_PROBLEMS_SHOWN]:
        warn(f"Left out {problem.id}: {problem.cause}.", "left_out", examples=[problem.id])
    if len(listed) > _PROBLEMS_SHOWN:
        warn(f"Left out {len(listed)} in all. {rest}", "left_out", count=len(listed))
    elif listed:
        warn(f"Left out {len(listed)} in all.", "left_out", count=len(listed))


def _sample(utterance: Utterance) -> dict[str, str]:
    source = utterance.audio
    fields = {
        "audio": str(replace(source, path=Path(source.path.name), channel=None)),
        "channel": "" if source.channel is None else f"number {source.channel + 1}",
        "text": utterance.text,
        "speaker": utterance.speaker,
        "language": utterance.language,
        "task": utterance.task,
    }
    return {name: value for name, value in fields.items() if value}
