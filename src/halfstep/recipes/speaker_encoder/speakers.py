"""A corpus by its speakers: which utterances are usable, and which are held out."""

import hashlib
from collections import Counter
from collections.abc import Sequence

from halfstep.data.corpus.holdout import hold_out as hold_out_utterances
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.records import Corpus, Utterance
from halfstep.engine.options import RunOptions
from halfstep.recipes.common import corpora
from halfstep.recipes.speaker_encoder.embedder import voice_recordings
from halfstep.runtime.errors import UsageError

_MIN_FRAMES = 10

# For holding out whole speakers.
_MIN_SPEAKERS = 30
_MAX_HELD_OUT_SPEAKERS = 60
_MAX_HELD_OUT_UTTERANCES = 2000

# For holding out some utterances of each speaker.
_MIN_UTTERANCES_OF_SPEAKER = 4
_MAX_HELD_OUT_OF_SPEAKER = 50


def labelled_recordings(
    utterances: Sequence[Utterance], options: RunOptions, speeds: Sequence[float] = (1.0,)
) -> Recordings:
    """Give the recordings, leaving out those without a speaker label or with too little speech."""
    voices = voice_recordings(utterances, corpora.cache(options), speeds)
    unlabelled = [row for row in voices.rows if not utterances[row].speaker]
    voices.leave_out(dict.fromkeys(unlabelled, "it has no speaker label"))
    too_short = [row for row in voices.rows if voices.frames(row) < _MIN_FRAMES]
    voices.leave_out(dict.fromkeys(too_short, "it holds under 0.1 s of speech"))
    return voices


def labels_of(voices: Recordings) -> list[str]:
    """Give the speaker of each usable recording."""
    return [voices.utterances[row].speaker or "" for row in voices.rows]


def require_two(corpus: Corpus) -> None:
    """Refuse a corpus with fewer than two speakers."""
    count = len({utterance.speaker for utterance in corpus.utterances if utterance.speaker})
    if count < 2:
        raise UsageError(
            f"A speaker encoder needs at least two speakers, and the data names {count}. Give the "
            "list a column 'speaker', or put each speaker's audio in a folder of its own."
        )


def require_two_usable(voices: Recordings) -> None:
    """Refuse recordings of which only one speaker's are left, who has no one to be told from."""
    names = set(labels_of(voices))
    if len(names) < 2:
        raise UsageError(
            f"A speaker encoder needs at least two speakers, and only {names.pop()!r} has usable "
            "audio. Fix the problems named above."
        )


def hold_out(utterances: Sequence[Utterance]) -> tuple[list[Utterance], list[Utterance]]:
    """Split utterances into a training set and a validation set.

    A tenth of the speakers are held out if there are many, and otherwise some utterances of each.
    """
    utterances = list(utterances)  # columns would give new objects at each look
    counts = Counter(utterance.speaker for utterance in utterances if utterance.speaker)
    speakers = sorted((speaker for speaker in counts if counts[speaker] > 1), key=_shuffle_key)
    if len(speakers) >= _MIN_SPEAKERS:
        count = min(len(speakers) // 10, _MAX_HELD_OUT_SPEAKERS)
        return _hold_out_speakers(utterances, set(speakers[:count]))

    dev = []
    for speaker in speakers:
        if counts[speaker] >= _MIN_UTTERANCES_OF_SPEAKER:
            dev += _at_least_two([each for each in utterances if each.speaker == speaker])
    held_out = {id(utterance) for utterance in dev}
    train = [utterance for utterance in utterances if id(utterance) not in held_out]
    return train, dev


def _shuffle_key(speaker: str) -> bytes:
    """Give a sort key that is random, but the same in every run."""
    return hashlib.sha256(ascii(speaker).encode()).digest()


def _hold_out_speakers(
    utterances: Sequence[Utterance], speakers: set[str]
) -> tuple[list[Utterance], list[Utterance]]:
    train = [utterance for utterance in utterances if utterance.speaker not in speakers]
    dev = [utterance for utterance in utterances if utterance.speaker in speakers]
    stride = len(dev) // _MAX_HELD_OUT_UTTERANCES + 1
    return train, dev[::stride]


def _at_least_two(utterances: Sequence[Utterance]) -> list[Utterance]:
    """Choose the utterances to hold out of one speaker's. It takes two to make a trial."""
    rest, chosen = hold_out_utterances(utterances)
    if len(chosen) > 1:
        return chosen[:_MAX_HELD_OUT_OF_SPEAKER]
    _, more = hold_out_utterances(rest)
    return [*chosen, *more]
