"""Telling a recipe's examples which corpus and which shard each is from."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from halfstep.data.audio.members import MARK
from halfstep.data.batching.loader import Examples
from halfstep.data.batching.order import NONE, Integers, Order, lanes_for
from halfstep.data.corpus.columns import values_of
from halfstep.data.corpus.index.memory import IndexedUtterances, remembered
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.records import Utterance
from halfstep.engine.options import RunOptions
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import remote
from halfstep.runtime.system.console import say

_IN_SEQUENCE_FROM_SECONDS = 10 * 3600
"""A smaller local corpus stays in the system's page cache, and is shuffled as a whole."""
_MOST_ROWS_IN_A_STRETCH = 5000
"""A larger shard counts as several, or a corpus in a few files would hardly be shuffled."""


@runtime_checkable
class HasOrigins(Protocol):
    """A data set whose examples are made of recordings, but not one of each."""

    examples_name: str
    """What its examples are called, in the plural."""

    def origins(self) -> tuple[Recordings, Integers] | None:
        """Give the recordings, and a row of them for each example, or ``NONE``."""


def recordings_of(dataset: object) -> Recordings | None:
    """Give the recordings that a data set is, or makes its examples of."""
    if isinstance(dataset, Recordings):
        return dataset
    origins = dataset.origins() if isinstance(dataset, HasOrigins) else None
    return origins[0] if origins else None


def arrange(examples: Examples, options: RunOptions) -> None:
    """Have the examples mixed as ``--mix`` says, and read in sequence if their shards need it."""
    dataset = examples.dataset
    recordings = recordings_of(dataset)
    if recordings is None or examples.coupled:
        if options.mix:
            raise UsageError("This recipe draws its own examples, so it cannot take --mix.")
        return
    utterances = recordings.utterances
    origins = dataset.origins() if isinstance(dataset, HasOrigins) else None

    def of_examples(by_row: Integers) -> Integers:
        if origins:
            return np.where(origins[1] == NONE, NONE, by_row[origins[1]])
        return by_row if len(recordings) == len(by_row) else by_row[recordings.row_array]

    corpora = None
    if options.mix:
        corpora = of_examples(corpus_numbers(utterances))
        _require_all_corpora(corpora, options)
    by_row = shard_numbers(utterances)
    shards = of_examples(by_row) if len(by_row) else None
    if corpora is None and shards is None:
        return

    shares = tuple(weight / sum(options.mix) for weight in options.mix)
    examples.order = Order(corpora=corpora, shares=shares, shards=shards)
    examples.needs_sequence = shards is not None and (
        recordings.trusts_durations
        or examples.lengths.sum() >= _IN_SEQUENCE_FROM_SECONDS
        or remembered(utterances, "remote", (), lambda: _has_remote(utterances))
    )
    if corpora is not None:
        _say_shares(examples.order, examples.lengths, options)
    if shards is not None and examples.needs_sequence:
        lanes = lanes_for(int(shards.max()) + 1)
        say(f"Shards are read in sequence, up to {lanes} at a time, and shuffled as they come.")


def corpus_numbers(utterances: Sequence[Utterance]) -> Integers:
    """Give each utterance's place among the corpora of ``--mix``."""
    return remembered(
        utterances, "corpora", (), lambda: np.fromiter(values_of(utterances, "corpus"), np.int32)
    )


def shard_numbers(utterances: Sequence[Utterance]) -> Integers:
    """Give each utterance's shard, from 0, or ``NONE``. It is empty if none is in a shard."""

    def compute() -> Integers:
        numbers = np.full(len(utterances), NONE, np.int32)
        counts: Counter[str] = Counter()
        stretches: dict[tuple[str, int], int] = {}
        for row, path in enumerate(values_of(utterances, "path")):
            if MARK in path:
                shard = path.partition(MARK)[0]
                stretch = (shard, counts[shard] // _MOST_ROWS_IN_A_STRETCH)
                counts[shard] += 1
                numbers[row] = stretches.setdefault(stretch, len(stretches))
        return numbers if stretches else numbers[:0]

    if not isinstance(utterances, IndexedUtterances):  # as all training sets in shards are
        return np.zeros(0, np.int32)
    return remembered(utterances, "shards", (), compute)


def _has_remote(utterances: Sequence[Utterance]) -> bool:
    return any(map(remote.is_url, values_of(utterances, "path")))


def _require_all_corpora(corpora: Integers, options: RunOptions) -> None:
    counts = np.bincount(corpora + 1, minlength=len(options.mix) + 1)[1:]
    for source, count in zip(options.data, counts.tolist(), strict=True):
        if not count:
            raise UsageError(
                f"No utterance of {remote.url_of(source)} is left to train on, so it cannot have "
                "its share of --mix. 'halfstep check' says why."
            )


def _say_shares(order: Order, seconds: Any, options: RunOptions) -> None:
    assert order.corpora is not None
    hours = np.bincount(order.corpora + 1, seconds)[1:] / 3600
    say(f"An epoch is as long as all corpora together, {hours.sum():.2f} h, and is mixed from:")
    columns = (options.data, order.shares, hours, order.passes_per_epoch(seconds))
    for source, share, own_hours, passes in zip(*columns, strict=True):
        say(f"  {share:.1%} {remote.url_of(source)}: its {own_hours:.2f} h, {passes:.3g} times")
