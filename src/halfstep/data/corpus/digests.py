"""Short hashes of a set of utterances, one for each field, by which a resume says what changed."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from halfstep.data.corpus.recordings import Recordings
from halfstep.runtime.system import content

_AUDIO_BLOCKS = 4


def of_fields(recordings: Recordings, *, reads_audio: bool) -> dict[str, str]:
    """Hash what is in use, by the names that a message gives the fields. Paths do not count.

    ``reads_audio`` adds a few blocks of each file, which is too slow for a large training set.
    """
    rows = sorted(recordings.rows, key=lambda row: recordings.utterances[row].id)
    utterances = [recordings.utterances[row] for row in rows]
    digests = {
        "utterances": _digest(u.id for u in utterances),
        "transcripts": _digest(recordings.texts[row] for row in rows),
        "speakers": _digest(u.speaker for u in utterances),
        "languages": _digest(u.language for u in utterances),
        "channels": _digest(u.audio.channel for u in utterances),
        "starts": _digest(float(u.audio.start) for u in utterances),
        "lengths": _digest(map(recordings.frames, rows)),
    }
    if reads_audio:
        files = dict.fromkeys(u.audio.path for u in utterances if not u.audio.command)
        digests["audio files"] = _digest(map(_of_audio, files))
    return digests


def _of_audio(path: Path) -> str:
    return content.digest([path], blocks=_AUDIO_BLOCKS)


def _digest(values: Iterable[object]) -> str:
    listed = "\n".join(map(str, values))
    return hashlib.sha256(listed.encode(errors="replace")).hexdigest()[:16]
