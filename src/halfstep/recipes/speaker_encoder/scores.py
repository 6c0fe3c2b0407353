"""Scoring a speaker encoder by its equal error rate: over a list of trials, or over all pairs."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from halfstep.data.audio import Floats
from halfstep.data.corpus.recordings import Recordings
from halfstep.decoding.distances import equal_error_rate
from halfstep.models.ge2e import SpeakerEncoder
from halfstep.recipes.common import corpora, validation
from halfstep.recipes.speaker_encoder import speakers
from halfstep.recipes.speaker_encoder.embedder import SpeakerEmbedder, voice_recordings
from halfstep.recipes.speaker_encoder.options import SpeakerEncoderOptions
from halfstep.recipes.speaker_encoder.trials import Trial, find_trials, read_trials
from halfstep.recipes.spec import Evaluation
from halfstep.report import pictures
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say

_CLIPS_PER_BATCH = 32
_MAX_PAIRED_CLIPS = 3000
_MAX_PICTURED_SPEAKERS = 20
_MAX_PICTURED_CLIPS = 400


class _Pairs(NamedTuple):
    """The cosine similarity of each pair of recordings, and whether one person made both."""

    similarities: Floats
    is_same_speaker: NDArray[np.bool_]


def can_validate(voices: Recordings) -> bool:
    """Tell whether the recordings give pairs of one speaker, and pairs of two."""
    labels = speakers.labels_of(voices)
    return 1 < len(set(labels)) < len(labels)


def validate(model: SpeakerEncoder, voices: Recordings) -> dict[str, float]:
    """Score all pairs of recordings. ``score`` picks the best checkpoint."""
    scores = _verify(SpeakerEmbedder(model), voices, trials=None)
    # The separation still tells checkpoints apart when the equal error rate has reached 0.
    return scores | {"score": scores["eer"] - scores["separation"]}


def illustrate(model: SpeakerEncoder, voices: Recordings) -> dict[str, bytes]:
    """Give a picture of some speakers' embeddings, with a colour for each speaker."""
    labels = speakers.labels_of(voices)
    names = sorted(set(labels))[:_MAX_PICTURED_SPEAKERS]
    indices = [index for index, label in enumerate(labels) if label in names]
    indices = indices[:: len(indices) // _MAX_PICTURED_CLIPS + 1]
    rows = [voices.rows[index] for index in indices]
    colours = [names.index(labels[index]) for index in indices]
    embeddings = SpeakerEmbedder(model).embed_rows(voices, rows)
    return {"embeddings.png": pictures.clusters(embeddings, colours)}


def evaluate(
    embedder: SpeakerEmbedder, options: SpeakerEncoderOptions, evaluation: Evaluation
) -> dict[str, float]:
    """Give the scores that ``halfstep evaluate`` prints."""
    corpus = corpora.for_scoring(options, evaluation.split, needs_text=False)
    trials_file = evaluation.trials or find_trials(options.data, evaluation.split or "test")
    if trials_file:
        say(f"Scoring the trials of {trials_file}.")
        voices = voice_recordings(corpus.utterances, corpora.cache(options))
    else:
        voices = speakers.labelled_recordings(corpus.utterances, options)
    problems = corpora.report_unusable(voices, corpus)
    trials = read_trials(trials_file, voices, options.encoding) if trials_file else None
    scores = _verify(embedder, voices, trials)
    return scores | {"utterances": len(voices), "left_out": len(problems)}


def _verify(
    embedder: SpeakerEmbedder, voices: Recordings, trials: Sequence[Trial] | None
) -> dict[str, float]:
    """Give the equal error rate of the trials, or without any of all pairs.

    ``separation`` is how much more similar the pairs of one speaker are than the others, in
    standard deviations.
    """
    embeddings = _embed(embedder, voices)
    if trials is None:
        similarities, is_same = _all_pairs(embeddings, speakers.labels_of(voices))
    else:
        similarities, is_same = _listed_pairs(embeddings, trials)
    if is_same.all() or not is_same.any():
        raise UsageError("An equal error rate needs pairs of one speaker, and pairs of two.")
    gap = similarities[is_same].mean() - similarities[~is_same].mean()
    return {
        "eer": equal_error_rate(similarities, is_same),
        "separation": float(gap / (similarities.std() + 1e-9)),
        "trials": len(similarities),
    }


def _embed(embedder: SpeakerEmbedder, voices: Recordings) -> Floats:
    """Give the ``(rows, embedding)`` embeddings, with the work shared among the processes."""
    starts = range(0, len(voices), _CLIPS_PER_BATCH)
    batches = [voices.rows[start : start + _CLIPS_PER_BATCH] for start in starts]
    embeddings = validation.map_over_processes(partial(embedder.embed_rows, voices), batches)
    return np.concatenate(embeddings)


def _all_pairs(embeddings: Floats, labels: Sequence[str]) -> _Pairs:
    """Pair each recording with each other one, in a fixed random sample if there are many."""
    _, speaker_ids = np.unique(labels, return_inverse=True)
    chosen = np.random.default_rng(0).permutation(len(labels))[:_MAX_PAIRED_CLIPS]
    above_diagonal = np.triu(np.ones((len(chosen), len(chosen)), bool), 1)
    similarities = embeddings[chosen] @ embeddings[chosen].T
    is_same_speaker = speaker_ids[chosen, None] == speaker_ids[chosen]
    return _Pairs(similarities[above_diagonal], is_same_speaker[above_diagonal])


def _listed_pairs(embeddings: Floats, trials: Sequence[Trial]) -> _Pairs:
    similarities = [embeddings[trial.first] @ embeddings[trial.second] for trial in trials]
    is_same_speaker = [trial.is_same_speaker for trial in trials]
    return _Pairs(np.array(similarities), np.array(is_same_speaker, bool))
