"""What every built-in recipe does with the user's data before it makes a model of it."""

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from halfstep.data.corpus import check
from halfstep.data.corpus.layouts.splits import Reader
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.utterance import Corpus, Problem, hold_out, say_problems
from halfstep.data.features.cache import FeatureCache
from halfstep.engine.options import RunOptions
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files, memory
from halfstep.runtime.system.console import say

LEFT_OUT = "left_out.jsonl"


def cache(options: RunOptions) -> FeatureCache:
    return _shared_cache(options, files.cache_dir())


@functools.lru_cache(maxsize=1)
def _shared_cache(options: RunOptions, _folder: Path) -> FeatureCache:
    """One for all sets of a run, or the validation set would evict the training set."""
    return FeatureCache(memory.parse_bytes(options.cache_size))


def reader(options: RunOptions, needs_text: bool = True) -> Reader:
    """Make the reader of the user's corpora that the options ask for."""
    return Reader(options.allow_commands, needs_text, options.encoding)


def for_training(
    options: RunOptions,
    needs_text: bool = True,
    hold_out: Callable[..., Any] = hold_out,
    quietly: bool = False,
) -> tuple[Corpus, Corpus]:
    """The training set, and the validation set: ``--valid``, the corpus's own, or one held out."""
    if not options.data:
        raise UsageError("Give the data to train on: a corpus folder, or a list.")
    corpus_reader = reader(options, needs_text)
    train, dev = corpus_reader.training(options.data)
    if options.valid:
        dev = corpus_reader.split(options.valid, "dev", "test", or_all=True)
    elif not dev.utterances:
        train.utterances, dev.utterances = hold_out(train.utterances)
        if not quietly:
            say(f"There is no development set, so {len(dev.utterances)} utterance(s) are held out.")
    return train, dev


def for_scoring(options: RunOptions, split: str | None, needs_text: bool = True) -> Corpus:
    return reader(options, needs_text).split(
        options.data, split or "test", or_all=split in (None, "test")
    )


def require_some(recordings: Recordings, corpus: Corpus, purpose: str = "train on") -> None:
    if not len(recordings):
        say_problems(corpus.problems + recordings.problems, "'halfstep check' lists them all.")
        raise UsageError(f"No utterance is left to {purpose}. Mend the problems named above.")


def account(
    corpora: Sequence[Corpus], train: Recordings, valid: Recordings, options: RunOptions
) -> dict[str, bytes]:
    """Say what was left out, and give the run folder's file that lists it."""
    require_some(train, corpora[0])
    problems = [*corpora[0].problems, *train.problems, *corpora[1].problems, *valid.problems]
    say_problems(problems, f"The run's {LEFT_OUT} lists them all.")
    if options.valid and not len(valid):
        raise UsageError("No utterance of --valid is usable. Mend the problems named above.")
    if not len(valid):
        say("No usable utterance is held out, so the run will have no scores. Give --valid some.")
    if shared := check.overlap(check.measured(train), check.measured(valid))["recordings"]:
        say(f"{shared} of the validation recordings are trained on too, which flatters its scores.")
    return {LEFT_OUT: b"".join(map(_json_line, problems))}


def _json_line(problem: Problem) -> bytes:
    return json.dumps(vars(problem)).encode() + b"\n"
