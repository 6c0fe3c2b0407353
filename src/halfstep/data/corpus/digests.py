"""Short hashes of a set of utterances, one for each field, by which a resume says what changed."""

from collections.abc import Iterable
from pathlib import Path

from halfstep.data.audio import members
from halfstep.data.corpus.recordings import Recordings, digest_of_lines
from halfstep.runtime.system import content

_AUDIO_BLOCKS = 4


def of_fields(recordings: Recordings, *, reads_audio: bool) -> dict[str, str]:
    """Hash what is in use, by the names that a message gives the fields. Paths do not count.

    ``reads_audio`` adds a few blocks of each file, which is too slow for a large training set.
    """
    digests = recordings.remembered("digests", (), lambda: _of_columns(recordings))
    if reads_audio:
        utterances = sorted(recordings.in_use(recordings.utterances), key=lambda u: u.id)
        files = dict.fromkeys(u.audio.path for u in utterances if not u.audio.command)
        files = {path: None for path in files if not members.is_elsewhere(path.as_posix())}
        digests["audio files"] = _digest(map(_of_audio, files))
    return digests


def _of_columns(recordings: Recordings) -> dict[str, str]:
    columns: dict[str, Iterable[object]] = {
        "utterances": recordings.column("id"),
        "transcripts": recordings.in_use(recordings.texts),
        "speakers": recordings.column("speaker"),
        "languages": recordings.column("language"),
        "channels": recordings.column("channel"),
        "starts": map(float, recordings.column("start")),
        "lengths": recordings.features.frames[recordings.row_array, 0].tolist(),
    }
    if recordings.trusts_durations:  # where sorting would delay the first step by many seconds
        return {name: _digest(values) for name, values in columns.items()}
    ids = list(recordings.column("id"))
    order = sorted(range(len(ids)), key=ids.__getitem__)
    return {name: _digest(map(list(values).__getitem__, order)) for name, values in columns.items()}


def _of_audio(path: Path) -> str:
    return content.digest([path], blocks=_AUDIO_BLOCKS)


def _digest(values: Iterable[object]) -> str:
    return digest_of_lines(map(str, values))[:16]
