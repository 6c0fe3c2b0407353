"""Reading the user's data for a built-in recipe, and reporting what had to be left out."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path

from halfstep.data.corpus import check, digests
from halfstep.data.corpus.columns import MANY_UTTERANCES
from halfstep.data.corpus.holdout import hold_out
from halfstep.data.corpus.index import training_sets
from halfstep.data.corpus.index.training_sets import TrainingSets
from halfstep.data.corpus.layouts.splits import CorpusReader
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.records import (
    Corpus,
    Problem,
    Utterance,
    concatenate,
    say_problems,
    say_readings,
)
from halfstep.data.features.cache import FeatureCache
from halfstep.data.features.folder import default_folder, remember_budget, usual_budget
from halfstep.engine.options import RunOptions
from halfstep.engine.run import left_out
from halfstep.recipes.common import large_corpora
from halfstep.recipes.store import saved
from halfstep.recipes.store.data_record import DataRecord, SetRecord
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files, memory, witnesses
from halfstep.runtime.system.console import say, warn

LEFT_OUT = left_out.FILE
NO_DEVELOPMENT_SET = "There is no development set"
"""Begins the note by which a run's events tell that its validation set was held out."""

HoldOut = Callable[[Sequence[Utterance]], tuple[Sequence[Utterance], Sequence[Utterance]]]
"""Divides utterances into a training set and a development set."""


def cache(options: RunOptions) -> FeatureCache:
    """Give the run's feature cache."""
    return _shared_cache(options, files.cache_dir())


@functools.lru_cache(maxsize=1)
def _shared_cache(options: RunOptions, _folder: Path) -> FeatureCache:
    """Make one cache for all sets of a run, or the validation set would evict the training set."""
    budget_bytes = memory.parse_bytes(options.cache_size)
    if options.cache_size == RunOptions().cache_size:
        return FeatureCache(usual_budget(default_folder(), budget_bytes))
    remember_budget(default_folder(), budget_bytes)
    return FeatureCache(budget_bytes)


def reader(options: RunOptions, needs_text: bool = True) -> CorpusReader:
    """Make the reader of the user's corpora that the options ask for."""
    return CorpusReader(
        allow_commands=options.allow_commands,
        needs_text=needs_text,
        encoding=options.encoding,
        columns=options.columns,
        numbers_corpora=bool(options.mix),
    )


def for_training(
    options: RunOptions,
    needs_text: bool = True,
    hold_out: HoldOut = hold_out,
    quietly: bool = False,
    may_trust: bool = False,
) -> tuple[Corpus, Corpus]:
    """Read the training set and the validation set.

    The validation set is ``--valid``, or else the corpus's development split, or else held out.

    Args:
        options: The run's.
        needs_text: Whether a list without transcripts is refused. The spec must say the same.
        hold_out: Divides utterances into training and validation ones. The default holds out whole
            speakers if there are many, which does not suit a classifier of speakers.
        quietly: Do not say how the data is read, or that utterances are held out.
        may_trust: Whether the recipe can do with listed durations, as ``features_of`` gives them.
    """
    if not options.data:
        raise UsageError("Give the data to train on: a corpus folder, or a list.")
    if options.mix and len(options.mix) != len(options.data):
        raise UsageError(
            f"--mix has {len(options.mix)} weight(s) for {len(options.data)} DATA. Give one for "
            "each, in their order, and put a pattern of shards in quotes."
        )
    if options.durations == "trust" and not may_trust and not quietly:
        raise UsageError("This recipe needs the clips' exact lengths. Leave out --durations trust.")
    wants_trust = may_trust and large_corpora.wants_trust(options)
    sets = read_training_sets(options, needs_text, hold_out, is_indexed=bool(wants_trust))
    lines = large_corpora.settle(sets, options, wants_trust)
    train, dev, is_held_out = sets
    dev.utterances = list(dev.utterances)
    if quietly:
        return train, dev

    say_readings(concatenate(Corpus(readings=part.readings) for part in (train, dev)).readings)
    if is_held_out:
        say(f"{NO_DEVELOPMENT_SET}, so {len(dev.utterances)} utterance(s) are held out.")
    for line in lines:
        say(line)
    return train, dev


def read_training_sets(
    options: RunOptions, needs_text: bool, hold_out: HoldOut = hold_out, is_indexed: bool = False
) -> TrainingSets:
    """Read a run's data, by its index if it is large or if it ``is_indexed`` at any size."""
    corpus_reader = reader(options, needs_text)

    def read() -> TrainingSets:
        train, dev = corpus_reader.training(options.data)
        if options.valid:
            dev = corpus_reader.split(options.valid, "dev", "test", or_all=True)
        is_held_out = not options.valid and not dev.utterances
        if is_held_out:
            train.utterances, dev.utterances = hold_out(train.utterances)
            dev.readings = train.readings
        return TrainingSets(train, dev, is_held_out)

    least = 1 if is_indexed else MANY_UTTERANCES
    settings = (corpus_reader, len(options.data), hold_out.__module__, hold_out.__qualname__)
    with witnesses.going_on(saved.is_resumed(options) and not options.accept_changes):
        return training_sets.fetch([*options.data, *options.valid], settings, read, least)


def for_scoring(options: RunOptions, split: str | None, needs_text: bool = True) -> Corpus:
    """Read a split of the data: by default the test split, or all of a corpus that has none."""
    split = split or "test"
    corpus = reader(options, needs_text).split(options.data, split, or_all=split == "test")
    say_readings(corpus.readings)
    return corpus


def say_left_out(problems: Sequence[Problem]) -> None:
    """Name the first of the utterances that were left out, and say how to see the rest."""
    say_problems(problems, "'halfstep check' lists them all.")


def require_usable(recordings: Recordings, corpus: Corpus, purpose: str = "train on") -> None:
    """Refuse a corpus of which no utterance is usable, and name its problems."""
    if len(recordings):
        return
    say_left_out(corpus.problems + recordings.problems)
    raise UsageError(f"No utterance is left to {purpose}. Fix the problems named above.")


def report_unusable(
    recordings: Recordings, corpus: Corpus, purpose: str = "score"
) -> list[Problem]:
    """Name the utterances that are left out, and give their problems. Refuse if that is all."""
    require_usable(recordings, corpus, purpose)
    problems = corpus.problems + recordings.problems
    say_left_out(problems)
    return problems


def report_left_out(
    corpora: tuple[Corpus, Corpus], train: Recordings, valid: Recordings, options: RunOptions
) -> dict[str, bytes]:
    """Say what a run leaves out, and give the entries of ``Recipe.files`` that describe its data.

    Args:
        corpora: What ``for_training`` gave.
        train: The recordings that were made of the first.
        valid: Those made of the second.
        options: The run's.
    """
    train_corpus, dev_corpus = corpora
    require_usable(train, train_corpus)
    problems = [*train_corpus.problems, *train.problems, *dev_corpus.problems, *valid.problems]
    say_problems(problems, f"The run's {LEFT_OUT} lists them all.")

    if options.valid and not len(valid):
        raise UsageError("No utterance of --valid is usable. Fix the problems named above.")
    if not len(valid):
        warn("No usable utterance is held out, so the run will have no scores. Give --valid some.")
    in_both = check.shared_recordings(train, valid)
    if in_both:
        warn(
            f"{in_both} of the validation recordings are trained on too, which flatters its "
            "scores.",
            recordings=in_both,
        )

    lines = [json.dumps(dataclasses.asdict(problem)) + "\n" for problem in problems]
    if train.checks_on_read and options.out:
        lines += left_out.found_in_training(options.out)
    record = DataRecord(
        training=_record_of(train, train_corpus, reads_audio=False),
        validation=_record_of(valid, dev_corpus, reads_audio=True),
    )
    return {LEFT_OUT: "".join(lines).encode()} | record.as_files()


def _record_of(recordings: Recordings, corpus: Corpus, *, reads_audio: bool) -> SetRecord:
    """Record the utterances that are in use. ``reads_audio`` also hashes their files."""
    by_field = digests.of_fields(recordings, reads_audio=reads_audio)
    return SetRecord(
        utterances=len(recordings),
        digests=by_field,
        readings=corpus.readings,
        trusts_durations=recordings.trusts_durations,
    )
