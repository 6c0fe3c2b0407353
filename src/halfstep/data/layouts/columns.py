"""The usual names of a list's columns, and a row as an utterance, whatever the file's format."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

from halfstep.data.corpus import Utterance, kind_of
from halfstep.data.layouts.locate import exists, locate
from halfstep.data.source import Source
from halfstep.data.textfile import UNDECODABLE
from halfstep.runtime.errors import UsageError

HEADER_WITHIN_ROWS = 50

# Each role's column names, without case or punctuation, the preferred first.
_NAMES = {
    "path": "path audiofilepath audiopath filepath wavpath wavfilename audiofilename audiofile "
    "filename wavfile audio wav file clip recording",
    "text": "text transcript transcription sentence normalizedtext normalisedtext words wrd label",
    "id": "id uttid utteranceid utt key",
    "speaker": "speaker speakerid spk spkid speakername clientid",
    "split": "split subset set partition",
    "start": "start starttime startseconds starts begin begintime offset",
    "end": "end endtime endseconds ends",
    "stop": "stop",
    "duration": "duration",
}


def roles(names: Sequence[str]) -> dict[str, int]:
    """The column of each role that these names fill."""
    plain = [_plain(name) for name in names]
    found = {}
    for role, known in _NAMES.items():
        if name := next((name for name in known.split() if name in plain), None):
            found[role] = plain.index(name)
    return found


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def header(names: Sequence[str], where: str, needs_text: bool = True) -> dict[str, int] | None:
    """The roles, if this row is a header: it names the audio, and the text if that is needed."""
    found = roles(names)
    has_labels = "text" in found or ("speaker" in found and not needs_text)
    if not (has_labels and found.keys() & {"path", "id"}):
        return None
    found.setdefault("path", found.get("id", 0))
    plain = [_plain(name) for name in names]
    for name in (plain[found[role]] for role in ("path", "text") if role in found):
        if plain.count(name) > 1:
            raise UsageError(
                f"{where} has two columns named '{name}'. Rename the one that is not meant."
            )
    return found


def no_transcripts(path: Path, where: str) -> UsageError:
    return UsageError(
        f"The header of {path} ({where}) has no column of transcripts. Name that one 'text'."
    )


def seconds(text: str) -> float:
    """``1.5``, ``1,5`` or ``00:01:02.5``. Raises ``ValueError``."""
    parts = [float(part) for part in text.replace(",", ".").split(":")]
    if len(parts) > 3 or not all(0 <= part < math.inf for part in parts):
        raise ValueError(text)
    return float(sum(part * 60**place for place, part in enumerate(reversed(parts))))


def _source(path: Path, row: Mapping[str, str], checks_duration: bool) -> Source | str:
    wanted = ("start", "end", "stop", "duration") if row.get("start") or row.get("end") else ()
    times = {}
    for role in filter(row.get, wanted or ("duration",) * checks_duration):
        try:
            times[role] = seconds(row[role])
        except ValueError:
            return f"its {role}, '{row[role][:40]}', is not a time in seconds"
    if not wanted:
        return Source(path, declared_seconds=times.get("duration"))
    start, duration = times.get("start", 0.0), times.get("duration")
    if duration and times.get("stop", 0) - start > 100 * duration:  # SpeechBrain counts samples
        start *= duration / (times.pop("stop") - start)
    end = times.get("end", times.get("stop", None if duration is None else start + duration))
    if end is not None and end <= start:
        return f"it ends at {end:g} s, which is not after its start at {start:g} s"
    return Source(path, start, end)


def utterance(
    row: Mapping[str, str], folders: Sequence[Path], checks_duration: bool = False
) -> Utterance | str:
    """The utterance of a row that is keyed by role, or why it has none."""
    row = {role: value.strip() for role, value in row.items()}
    if not row.get("path"):
        return "it names no audio file"
    if UNDECODABLE in row.get("text", ""):
        return f"the text of {row['path']} has bytes that are not text in UTF-8"
    path, split = locate(row["path"], folders), row.get("split", "").lower()
    if split and not kind_of(split):
        return f"its split '{split}' is none of train, dev and test"
    if isinstance(audio := _source(path, row, checks_duration), str):
        return audio
    name = path.stem if exists(path) or path.suffix else path.name
    name = row.get("id") or (f"{name}-{audio.start:g}" if audio.start else name)
    speaker = unicodedata.normalize("NFC", row.get("speaker", ""))
    return Utterance(name, audio, row.get("text", ""), speaker or None, split or None)
