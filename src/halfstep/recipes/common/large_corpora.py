"""Deciding whether a run trusts its corpus's durations, or scans the audio before it trains."""

from dataclasses import replace

from halfstep.data.audio.members import MARK
from halfstep.data.corpus.holdout import choose_by_hash
from halfstep.data.corpus.index import durations
from halfstep.data.corpus.index.memory import IndexedUtterances, remembered
from halfstep.data.corpus.index.training_sets import TrainingSets
from halfstep.data.corpus.lists import headers
from halfstep.data.corpus.reading import Reading
from halfstep.engine.options import RunOptions
from halfstep.recipes.store import data_record, saved
from halfstep.recipes.store.data_record import DataRecord
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import remote

_MOST_VALIDATED = 2000
"""Of a trusted corpus's own development split, since those are scanned before the first step."""


def wants_trust(options: RunOptions) -> bool | None:
    """Give what ``--durations`` says, or else what a resumed run did. ``None`` leaves it open."""
    if options.durations:
        return options.durations == "trust"
    return _has_trusted(options) if saved.is_resumed(options) else None


def _has_trusted(options: RunOptions) -> bool:
    if options.out is None or not (options.out / data_record.FILE).is_file():
        return False
    path = options.out / data_record.FILE
    return DataRecord.parse(path.read_bytes(), path).training.trusts_durations


def settle(sets: TrainingSets, options: RunOptions, wanted: bool | None) -> list[str]:
    """Mark the training set as trusted if it is to be, and give the lines that say so."""
    utterances = sets.train.utterances
    if not isinstance(utterances, IndexedUtterances) or wanted is False:
        return []
    is_small = len(utterances) < durations.TRUSTED_FROM_UTTERANCES
    if wanted is None and is_small and not _has_remote_shards(utterances):
        return []
    # A run that has begun so goes on so, even if some of the sampled audio has gone since.
    reason = None if wanted and _has_trusted(options) else durations.reason_to_distrust(utterances)
    if reason and wanted:
        raise UsageError(
            f"The corpus's durations cannot be trusted: {reason}. Fix its list, or give "
            "--durations scan."
        )
    if reason:
        return [f"The corpus is scanned before training, since {reason}."]

    utterances.trusts_durations = True
    for corpus in (sets.train, sets.dev):
        corpus.readings = list(map(_using_durations, corpus.readings))
    lines = [
        f"The listed durations of the {len(utterances):,} training utterances are trusted, as by "
        f"default from {durations.TRUSTED_FROM_UTTERANCES:,} on and for remote shards, so each "
        "clip is checked only as it is read. --durations scan checks and caches them all first."
    ]
    dev = sets.dev.utterances
    if not options.valid and len(dev) > _MOST_VALIDATED:
        rows = remembered(utterances, "validated", (), lambda: _rows_to_validate(sets))
        sets.dev.utterances = [dev[row] for row in rows]
        lines.append(
            f"Validating on {len(rows):,} of the {len(dev):,} development utterances. --valid "
            "takes all that it is given."
        )
    return lines


def _has_remote_shards(utterances: IndexedUtterances) -> bool:
    return any(MARK in path and remote.is_url(path) for path in utterances.columns["path"])


def _rows_to_validate(sets: TrainingSets) -> list[int]:
    is_chosen = choose_by_hash(sets.dev.utterances, _MOST_VALIDATED)
    return [row for row, chosen in enumerate(is_chosen) if chosen]


def _using_durations(reading: Reading) -> Reading:
    """Stop calling a list's column of durations unused."""
    for role in ("duration", "duration_ms"):
        for index in headers.columns_named(role, reading.unused)[:1]:
            name = reading.unused[index]
            unused = tuple(other for other in reading.unused if other != name)
            notes = (*reading.notes, f"Column {name} gives the durations.")
            return replace(reading, unused=unused, notes=notes)
    return reading
