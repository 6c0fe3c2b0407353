"""The usual names of a list's columns, and a row as an utterance, whatever the file's format."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from halfstep.data import audio
from halfstep.data.audio.source import Source
from halfstep.data.corpus.layouts.locate import exists, locate
from halfstep.data.corpus.utterance import Corpus, Utterance, kind_of
from halfstep.data.text.encodings import UNDECODABLE
from halfstep.runtime.errors import UsageError

HEADER_WITHIN_ROWS = 50

Row = dict[str, str]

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
    "startms": "startms starttimems beginms",
    "endms": "endms endtimems",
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
    if "path" in found and "text" not in found:  # as in "Transcription (final)"
        bare = (_plain(re.sub(r"\(.*\)\s*$", "", name)) for name in names)
        if (
            len(texts := [at for at, name in enumerate(bare) if name in _NAMES["text"].split()])
            == 1
        ):
            found["text"] = texts[0]
    return found


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def header(names: Sequence[str], where: str, needs_text: bool = True) -> dict[str, int] | None:
    """The roles, if this row is a header: it names the audio, and the text if that is needed."""
    found = roles(names)
    is_plain = "path" in found and _plain(names[found["path"]]) in ("path", "filename", "file")
    has_labels = "text" in found or (not needs_text and ("speaker" in found or is_plain))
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
    parts = [
        float(part) for part in unicodedata.normalize("NFKC", text).replace(",", ".").split(":")
    ]
    if len(parts) > 3 or not all(0 <= part < math.inf for part in parts):
        raise ValueError(text)
    return float(sum(part * 60**place for place, part in enumerate(reversed(parts))))


def _times(row: Row) -> dict[str, float] | str:
    """The row's times in seconds by their roles, or which of them is none."""
    times = {}
    for role in filter(row.get, ("start", "end", "startms", "endms", "stop", "duration")):
        try:
            times[role.removesuffix("ms")] = seconds(row[role]) / (1000 if "ms" in role else 1)
        except ValueError:
            return f"its {role}, '{row[role][:40]}', is not a time in seconds"
    return times


def _part(path: Path, times: dict[str, float]) -> Source | str:
    start, duration = times.get("start", 0.0), times.get("duration")
    if duration and times.get("stop", 0) - start > 100 * duration:  # SpeechBrain counts samples
        start *= duration / (times.pop("stop") - start)
    end = times.get("end", times.get("stop", None if duration is None else start + duration))
    if end is not None and end <= start:
        return f"it ends at {end:g} s, which is not after its start at {start:g} s"
    return Source(path, start, end)


def _source(path: Path, row: Row, is_manifest: bool, is_repeated: bool) -> Source | str:
    """A list may give a clip's old times in the recording that it was cut from. So for a file that
    it names only once, times count only if they lie within the file."""
    has_times = any(map(row.get, ("start", "end", "startms", "endms")))
    if not (has_times or is_manifest):
        return Source(path)
    if isinstance(times := _times(row), str):
        return times if is_manifest or is_repeated else Source(path)
    if not has_times:
        return Source(path, declared_seconds=times.get("duration"))
    part = "its start is empty" if row.get("start") == "" else _part(path, times)
    if is_manifest or is_repeated:
        return part
    fits = isinstance(part, Source) and part.end and audio.reaches(path, part.end)
    return part if fits else Source(path)


def _utterance(
    row: Row, folders: Sequence[Path], is_manifest: bool, is_repeated: bool
) -> Utterance | str:
    if not row.get("path"):
        return "it names no audio file"
    if UNDECODABLE in row.get("text", ""):
        return f"the text of {row['path']} has bytes that are not text in UTF-8"
    path, split = locate(row["path"], folders), row.get("split", "").lower()
    if split and not kind_of(split):
        return f"its split '{split}' is none of train, dev and test"
    if isinstance(source := _source(path, row, is_manifest, is_repeated), str):
        return source
    name = path.stem if exists(path) or path.suffix else path.name
    name = row.get("id") or (f"{name}-{source.start:g}" if source.start and is_repeated else name)
    speaker = unicodedata.normalize("NFC", row.get("speaker", ""))
    return Utterance(name, source, row.get("text", ""), speaker or None, split or None)


def corpus(
    rows: Iterable[tuple[str, Row | str]], folders: Sequence[Path], is_manifest: bool = False
) -> Corpus:
    """From each row's place, and its fields by role or why it has none."""
    tidy = [
        (where, row if isinstance(row, str) else {role: v.strip() for role, v in row.items()})
        for where, row in rows
    ]
    found, counts = Corpus(), Counter(row.get("path") for _, row in tidy if isinstance(row, dict))
    for where, row in tidy:
        if isinstance(row, str):
            found.take(row, where)
        else:
            found.take(_utterance(row, folders, is_manifest, counts[row.get("path")] > 1), where)
    return found
