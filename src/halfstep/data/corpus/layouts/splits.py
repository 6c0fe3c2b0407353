"""Choosing the splits of users' corpora for a purpose."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from halfstep.data.corpus.layouts.detect import read_corpus
from halfstep.data.corpus.utterance import Corpus
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say


@dataclass(frozen=True)
class Reader:
    allow_commands: bool = False
    needs_text: bool = True
    encoding: str | None = None

    def training(self, sources: Sequence[Path]) -> tuple[Corpus, Corpus]:
        """The training and development splits. What belongs to no split is for training."""
        train, dev = Corpus(), Corpus()
        for source in sources:
            corpus = read_corpus(source, self.allow_commands, self.needs_text, self.encoding)
            lacks = f"{source} has no training split, only {', '.join(corpus.splits)}"
            has_some = corpus.select("train").utterances or corpus.select(None).utterances
            if has_some or not corpus.utterances:
                train.add(corpus.select("train"))
                train.add(corpus.select(None))
                dev.add(corpus.select("dev"))
            elif len(corpus.splits) == 1:
                say(f"{lacks}, so that is trained on. Scores on it will mean little.")
                train.add(corpus)
            else:
                raise UsageError(f"{lacks}. To train on one of those, name its own folder or list.")
        return train, dev

    def split(self, sources: Sequence[Path], *preferred: str, or_all: bool) -> Corpus:
        """From each source the first ``preferred`` split that it has, or all if it has none."""
        chosen = Corpus()
        for source in sources:
            corpus = read_corpus(source, self.allow_commands, self.needs_text, self.encoding)
            parts = (corpus.select(split) for split in preferred)
            part = next((part for part in parts if part.utterances), None)
            if part is None and preferred != ("all",) and (len(corpus.splits) > 1 or not or_all):
                raise UsageError(
                    f"{source} has no split '{preferred[0]}'. Its splits are: "
                    f"{', '.join([*corpus.splits, 'all'])}."
                )
            chosen.add(part or corpus)
        return chosen
