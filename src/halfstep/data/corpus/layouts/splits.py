"""Choosing the splits of users' corpora for a purpose."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from halfstep.data.corpus.layouts.detect import read_corpus
from halfstep.data.corpus.records import Corpus, concatenate
from halfstep.data.corpus.sharded.arguments import corpora_in
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say, warn


@dataclass(frozen=True)
class CorpusReader:
    """Reads the splits that a command needs from corpora in any layout."""

    allow_commands: bool = False
    """Whether to keep the utterances whose audio comes from a shell command."""
    needs_text: bool = True
    """Whether an utterance without a transcript is a problem."""
    encoding: str | None = None
    """Of the text files that are not Unicode. Without one, it is guessed."""
    columns: str | None = None
    """The value of ``--columns``, which holds for every list."""
    numbers_corpora: bool = False
    """Whether each training utterance gets the place of its source, for ``--mix``."""

    def training(self, sources: Sequence[Path]) -> tuple[Corpus, Corpus]:
        """Read the training and development splits. What belongs to no split is for training."""
        train = Corpus()
        dev = Corpus()
        corpora = self._read_all(sources)
        if self.numbers_corpora:  # each argument has a weight of its own
            corpora = ((source, self._read(source)) for source in sources)
        for number, (source, corpus) in enumerate(corpora):
            if self.numbers_corpora:
                corpus = corpus.numbered(number)
            for_training = corpus.select("train")
            has_training_split = _exists(for_training)
            for_training.add(corpus.select(None))
            if has_training_split or for_training.utterances or not corpus.utterances:
                train.add(for_training)
                dev.add(corpus.select("dev"))
                continue
            problem = f"{source} has no training split, only {', '.join(corpus.splits)}"
            if len(corpus.splits) != 1:
                raise UsageError(
                    f"{problem}. To train on one of those, name its own folder or list."
                )
            warn(f"{problem}, so that is trained on. Scores on it will mean little.")
            train.add(corpus)
        return train, dev

    def split(self, sources: Sequence[Path], *preferred: str, or_all: bool) -> Corpus:
        """Read from each source the first of the ``preferred`` splits that it has.

        The name ``all`` takes a whole source. With ``or_all``, a source that has none of the
        splits is taken whole too, unless it has several others.
        """
        chosen = Corpus()
        for source, corpus in self._read_all(sources):
            candidates = (corpus.select(split) for split in preferred)
            selected = next(filter(_exists, candidates), None)
            if selected is not None:
                chosen.add(selected)
                if any(reading.columns for reading in selected.readings):
                    # A list's malformed line may belong to any split.
                    chosen.problems += corpus.select(None).problems
            elif preferred == ("all",) or (or_all and len(corpus.splits) <= 1):
                chosen.add(corpus)
            else:
                raise UsageError(
                    f"{source} has no split '{preferred[0]}'. Its splits are: "
                    f"{', '.join([*corpus.splits, 'all'])}."
                )
        return chosen

    def _read_all(self, sources: Sequence[Path]) -> Iterator[tuple[Path, Corpus]]:
        """Yield each corpus with its first argument. Shards may make one of several."""
        for parts in corpora_in(sources):
            first = next(iter(parts))
            if len(parts) == 1:
                yield first, self._read(first)
                continue
            corpus = concatenate(self._read(part).as_split(split) for part, split in parts.items())
            say(f"The shards are taken as one corpus, with the splits {', '.join(corpus.splits)}.")
            yield first, corpus

    def _read(self, source: Path) -> Corpus:
        return read_corpus(
            source,
            allow_commands=self.allow_commands,
            needs_text=self.needs_text,
            encoding=self.encoding,
            columns=self.columns,
        )


def _exists(split: Corpus) -> bool:
    """Tell whether a corpus has a split. No other may stand in for one that cannot be read."""
    return bool(split.utterances or split.problems)
