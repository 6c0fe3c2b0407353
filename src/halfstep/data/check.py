"""``halfstep check``: what a corpus holds, and what is wrong with it."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfstep.data import audio
from halfstep.data.cache import MAX_UTTERANCE_SECONDS
from halfstep.data.corpus import Problem, Utterance
from halfstep.data.layouts.detect import read_split
from halfstep.data.units import normalise
from halfstep.runtime.console import track


@dataclass(frozen=True)
class Checked:
    usable: list[tuple[Utterance, float]]
    """With the seconds of audio that each really holds."""
    problems: list[Problem]

    def listing(self) -> list[dict[str, Any]]:
        return [
            {"id": u.id, "text": u.text, "speaker": u.speaker, "seconds": seconds, "split": u.split}
            for u, seconds in self.usable
        ]

    def summary(self) -> dict[str, Any]:
        return {
            "utterances": len(self.usable),
            "seconds": sum(seconds for _, seconds in self.usable),
            "speakers": len({u.speaker for u, _ in self.usable if u.speaker}),
            "problems": [{"id": problem.id, "cause": problem.cause} for problem in self.problems],
        }


def _seconds_or_cause(utterance: Utterance) -> float | str:
    try:
        samples, rate = audio.read(utterance.path, MAX_UTTERANCE_SECONDS)
    except audio.BadAudio as cause:
        return f"{utterance.path}: {cause}"
    return len(samples) / rate if normalise(utterance.text, "lower") else "its transcript is empty"


def check(sources: Sequence[Path]) -> Checked:
    """Decode every file of every split."""
    corpus = read_split(sources, "all", or_all=True)
    checked = Checked([], corpus.problems)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        results = pool.map(_seconds_or_cause, corpus.utterances)
        results = track(results, len(corpus.utterances), "Reading audio")
        for utterance, result in zip(corpus.utterances, results, strict=True):
            if isinstance(result, str):
                checked.problems.append(Problem(utterance.id, result))
            else:
                checked.usable.append((utterance, result))
    return checked
