"""The equal error rate: over a corpus's list of trials, or over pairs of its utterances."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from halfstep.data.audio import Floats
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.utterance import kind_of
from halfstep.data.text.textfile import read_lines
from halfstep.decoding.distances import equal_error_rate
from halfstep.recipes.speaker_encoder.encoder import Encoder
from halfstep.runtime import distributed
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say

_MOST_PAIRED = 3000
_CLIPS_A_SHARD = 32
_LABELS = {"1": True, "target": True, "0": False, "nontarget": False}
_PATTERNS = ("*.trials", "trials", "trials.txt", "veri_test*.txt")

Trials = list[tuple[bool, int, int]]
"""Whether the two are one speaker, and their places among the usable recordings."""


def find_trials(sources: Sequence[Path], split: str) -> Path | None:
    folders = [f for s in sources if s.is_dir() for f in (s, s / "etc", s / split)]
    found = [p for folder in folders for pattern in _PATTERNS for p in sorted(folder.glob(pattern))]
    suiting = (p for p in found if p.is_file() and (kind_of(p.stem) or "test") == kind_of(split))
    return next(suiting, None)


def read_trials(path: Path, voices: Recordings) -> Trials:
    """VoxCeleb's ``1 file file``, or Kaldi's ``id id target``. A file is its path's end."""
    places: dict[str, int | None] = {}
    for at, row in enumerate(voices.rows):
        utterance = voices.utterances[row]
        parts = utterance.audio.path.with_suffix("").parts
        for key in {utterance.id, *("/".join(parts[-count:]) for count in range(1, 6))}:
            places[key] = None if key in places else at

    def place(name: str) -> int | None:
        name = name.replace("\\", "/")
        return places.get(name, places.get(name.rpartition(".")[0]))

    trials, lost = Trials(), []
    for number, line in enumerate(read_lines(path), 1):
        if not (words := line.replace(",", " ").split()) or words[0].startswith("#"):
            continue
        label, *names = words if words[0] in _LABELS and words[-1][-6:] != "target" else words[::-1]
        if label not in _LABELS or len(names) != 2:
            raise UsageError(f"{path} line {number} is neither '1 file file' nor 'id id target'.")
        if (first := place(names[0])) is None or (second := place(names[1])) is None:
            lost.append(number)
        else:
            trials.append((_LABELS[label], first, second))
    if lost:
        say(f"{len(lost)} trials of {path}, such as line {lost[0]}, name no usable recording.")
    return trials


def embed_in_shares(encoder: Encoder, voices: Recordings) -> Floats:
    """Every process does a part. The parts do not depend on their number."""
    everyone = distributed.current()
    shards = [voices.rows[at : at + _CLIPS_A_SHARD] for at in range(0, len(voices), _CLIPS_A_SHARD)]
    mine = [
        encoder.embed_features(map(voices.features.get, s))
        for s in shards[everyone.rank :: everyone.size]
    ]
    found = everyone.gather(mine)
    return np.concatenate(
        [found[at % everyone.size][at // everyone.size] for at in range(len(shards))]
    )


def can_pair(voices: Recordings) -> bool:
    speakers = [voices.utterances[row].speaker for row in voices.rows]
    return 1 < len(set(speakers)) < len(speakers)


def verify(encoder: Encoder, voices: Recordings, trials: Trials | None = None) -> dict[str, float]:
    embeddings = embed_in_shares(encoder, voices)
    if trials is None:
        names = np.unique(
            [voices.utterances[row].speaker or "" for row in voices.rows], return_inverse=True
        )[1]
        chosen = np.random.default_rng(0).permutation(len(names))[:_MOST_PAIRED]
        upper = np.triu(np.ones((len(chosen),) * 2, bool), 1)
        scores = (embeddings[chosen] @ embeddings[chosen].T)[upper]
        is_same = (names[chosen, None] == names[chosen])[upper]
    else:
        is_same = np.array([same for same, _, _ in trials], bool)
        scores = np.array([embeddings[first] @ embeddings[second] for _, first, second in trials])
    if is_same.all() or not is_same.any():
        raise UsageError("An equal error rate needs pairs of one speaker, and pairs of two.")
    apart = (scores[is_same].mean() - scores[~is_same].mean()) / (scores.std() + 1e-9)
    return {
        "eer": equal_error_rate(scores, is_same),
        "separation": float(apart),
        "trials": len(scores),
    }
