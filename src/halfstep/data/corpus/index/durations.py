"""Whether a run trusts the durations that its corpus lists, instead of scanning the audio first."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfstep.data import audio
from halfstep.data.audio.source import SLACK_SECONDS, BadShard, Source
from halfstep.data.corpus.columns import values_of
from halfstep.data.corpus.holdout import in_few_shards
from halfstep.data.corpus.index.memory import IndexedUtterances, remembered
from halfstep.data.corpus.records import Utterance
from halfstep.data.features.extraction import MAX_UTTERANCE_SECONDS
from halfstep.data.features.scanning import in_threads

TRUSTED_FROM_UTTERANCES = 50_000
"""A smaller corpus is scanned in minutes, and then trains faster from the cache."""

_LEAST_LISTED_SHARE = 0.9
_SAMPLED_CLIPS = 32
_MOST_WRONG_SHARE = 0.25
_TOLERANCE = 0.05


def agrees(seconds: float, listed: float) -> bool:
    """Tell whether a clip is as long as its list says. Codecs pad, and lists round."""
    return abs(seconds - listed) <= max(_TOLERANCE * listed, SLACK_SECONDS)


def listed_seconds(utterances: Sequence[Utterance]) -> NDArray[np.float64]:
    """Give each utterance's duration by its corpus, or NaN if it has none that can be right."""

    def column(name: str) -> NDArray[Any]:
        if isinstance(utterances, IndexedUtterances) and name not in utterances.columns:
            return np.full(len(utterances), np.nan)
        return np.array(list(values_of(utterances, name)), np.float64)

    starts = np.nan_to_num(column("start"))
    seconds: NDArray[np.float64] = column("end") - starts
    for name in ("declared_seconds", "listed_seconds"):
        seconds = np.where(np.isnan(seconds) & (starts == 0), column(name), seconds)
    seconds[(seconds <= 0) | (seconds > MAX_UTTERANCE_SECONDS)] = np.nan
    return seconds


def reason_to_distrust(utterances: IndexedUtterances) -> str | None:
    """Say why the listed durations will not do, if too few are there or a sample belies them."""

    def sample() -> list[tuple[int, float]] | None:
        seconds = listed_seconds(utterances)
        rows = np.flatnonzero(~np.isnan(seconds))
        if len(rows) < _LEAST_LISTED_SHARE * len(seconds):
            return None
        is_candidate = np.array(in_few_shards(utterances, least=_SAMPLED_CLIPS))
        if is_candidate[rows].any():
            rows = rows[is_candidate[rows]]
        chosen = np.random.default_rng(0).choice(rows, min(_SAMPLED_CLIPS, len(rows)), False)
        return list(zip(chosen.tolist(), seconds[chosen].tolist(), strict=True))

    sampled = remembered(utterances, "sample", (), sample)
    if sampled is None:
        return f"fewer than {_LEAST_LISTED_SHARE:.0%} of its utterances are listed with a duration"
    sources = [utterances[row].audio for row, _ in sampled]
    results = in_threads(_measure, sources)
    faults = []
    judged = len(sampled)
    for source, (_, listed), found in zip(sources, sampled, results, strict=True):
        if isinstance(found, BadShard):  # which says nothing of the other shards' durations
            judged -= 1
        elif isinstance(found, audio.BadAudio):
            faults.append(f"{source}: {found}")
        elif not agrees(found, listed):
            faults.append(f"{source} is listed with {listed:g} s, and holds {found:.2f} s")
    if len(faults) <= _MOST_WRONG_SHARE * judged:
        return None
    return f"{len(faults)} of {len(sampled)} sampled clips are not as listed ({faults[0]})"


def _measure(source: Source) -> float | audio.BadAudio:
    """Give a clip's seconds, or the reason why it cannot be read."""
    try:
        clip = audio.load(replace(source, declared_seconds=None), MAX_UTTERANCE_SECONDS)
    except audio.BadAudio as cause:
        return cause
    return len(clip.samples) / clip.sample_rate
