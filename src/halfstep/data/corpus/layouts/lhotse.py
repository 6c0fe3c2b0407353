"""Lhotse's manifests: cuts, or recordings with supervisions.

They are read as plain JSON, because Lhotse's own readers run the shell commands in them.
Functions here return a ``str``, the cause, for an entry that cannot be used.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from halfstep.data.audio.source import Source
from halfstep.data.corpus.layouts import pipes
from halfstep.data.corpus.lists import cells, manifests
from halfstep.data.corpus.lists.manifests import Entry, JsonObject
from halfstep.data.corpus.locate import locate, manifest_folders
from halfstep.data.corpus.reading import Reading
from halfstep.data.corpus.records import BadRow, Corpus, Utterance
from halfstep.data.corpus.split_names import split_kind
from halfstep.data.text.textfile import read_lines
from halfstep.runtime.errors import UsageError

_KIND = re.compile("cuts|recordings|supervisions")
_TELLING_KEYS = {"supervisions", "recording_id", "sources", "tracks"}
_COVERED_BY = {"recordings": ("cuts", "supervisions"), "supervisions": ("cuts",), "cuts": ()}
_MAX_SECONDS = 1e9
_SAME_START_SECONDS = 0.05


def is_manifest(path: Path) -> bool:
    """Tell by its name and its first keys whether a file is one of Lhotse's manifests."""
    if not path.name.endswith((".json.gz", ".jsonl.gz", ".jsonl")) or not _KIND.search(path.name):
        return False
    return not _TELLING_KEYS.isdisjoint(manifests.leading_keys(path))


def split_in_name(path: Path) -> str | None:
    """Return ``dev-clean`` for ``librispeech_cuts_dev-clean.jsonl.gz``."""
    stem = path.name.partition(".json")[0]
    parts = [part.strip("_-.") for part in _KIND.split(stem)]
    return next((part for part in reversed(parts) if split_kind(part)), None)


def is_covered(path: Path, others: Sequence[Path]) -> bool:
    """Tell whether another manifest of the folder covers this one: cuts, or else supervisions."""
    kind = _KIND.search(path.name)
    if kind is None:
        return False
    return any(_sibling(path, covering) in others for covering in _COVERED_BY[kind[0]])


def recognises(entries: Iterable[Entry]) -> bool:
    """Tell whether the entries of a JSON file are Lhotse's."""
    first = _first_object(entries)
    is_supervision = "recording_id" in first and "start" in first
    return is_supervision or any(key in first for key in ("supervisions", "tracks", "sources"))


def read(path: Path, entries: list[Entry], encoding: str | None = None) -> Corpus:
    """Make a corpus of a manifest's entries, and of its sibling's if these are not cuts."""
    first = _first_object(entries)
    recording_entries = []
    if "sources" in first:
        recording_entries = entries
        entries = _read_sibling(path, "supervisions", encoding)
    elif "recording_id" in first:
        recording_entries = _read_sibling(path, "recordings", encoding)
    recordings = {
        str(recording.get("id")): recording
        for _, recording in recording_entries
        if isinstance(recording, dict)
    }

    corpus = Corpus()
    folders = manifest_folders(path)
    for where, content in entries:
        if isinstance(content, str):
            corpus.add_problem(where, content)
            continue
        try:
            results = _utterances(content, recordings, folders)
        except BadRow as cause:
            results = [str(cause)]
        except KeyError as missing:
            results = [f"it lacks {missing}"]
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            results = [f"it is not as Lhotse writes it ({error})"]
        for result in results:
            corpus.add_result(where, result)
    corpus.utterances = without_repeats(corpus.utterances)
    return corpus.read_as(Reading(source=str(path), layout="Lhotse's manifest"))


def without_repeats(utterances: Sequence[Utterance]) -> list[Utterance]:
    """Keep a supervision once, although it stands in every cut that it overlaps."""
    unique = []
    starts_of: defaultdict[object, list[float]] = defaultdict(list)
    for utterance in utterances:
        audio = utterance.audio
        place = (audio.path, audio.command, audio.channel, utterance.text)
        starts = starts_of[utterance.id, utterance.split, place]
        # A cut gives times from its own start, so their sums differ by rounding.
        if all(abs(audio.start - start) > _SAME_START_SECONDS for start in starts):
            starts.append(audio.start)
            unique.append(utterance)
    return unique


def _first_object(entries: Iterable[Entry]) -> JsonObject:
    return next((content for _, content in entries if isinstance(content, dict)), {})


def _sibling(path: Path, kind: str) -> Path:
    return path.with_name(_KIND.sub(kind, path.name))


def _read_sibling(path: Path, kind: str, encoding: str | None) -> list[Entry]:
    sibling = _sibling(path, kind)
    if sibling == path or not sibling.is_file():
        raise UsageError(
            f"{path} needs its {kind} manifest beside it, named alike. Or give a manifest of cuts."
        )
    return list(manifests.parse_entries(sibling, read_lines(sibling, encoding)))


def _utterances(
    entry: JsonObject, recordings: Mapping[str, JsonObject], folders: Sequence[Path]
) -> list[Utterance | str]:
    """Return the utterance of a supervision, or those of a cut."""
    if "recording_id" in entry:
        recording = recordings.get(str(entry["recording_id"]))
        if recording is None:
            return [f"its recording '{entry['recording_id']}' is not in the recordings manifest"]
        return [_utterance(entry, recording, 0.0, folders)]
    if "tracks" in entry or "recording" not in entry:
        return ["it is a mixed cut, or has features only; give cuts of single recordings"]
    offset = entry["start"]
    # A cut of one channel holds only that one, whichever its supervisions were heard on.
    own_channel = {"channel": entry["channel"]} if isinstance(entry.get("channel"), int) else {}
    results = [
        _utterance(supervision | own_channel, entry["recording"], offset, folders)
        for supervision in entry["supervisions"]
    ]
    return results or ["the cut has no supervision"]


def _utterance(
    supervision: JsonObject, recording: JsonObject, offset: float, folders: Sequence[Path]
) -> Utterance | str:
    audio = _whole_recording(supervision, recording, folders)
    if isinstance(audio, str):
        return audio
    start = max(float(offset + supervision["start"]), 0)
    duration = float(supervision["duration"])
    if not (0 < duration < _MAX_SECONDS and start < _MAX_SECONDS):
        return f"its start and duration are {start:g} s and {duration:g} s"
    if start == 0 and abs(duration - recording["duration"]) < 0.001:
        audio = dataclasses.replace(audio, declared_seconds=duration)
    else:
        audio = dataclasses.replace(audio, start=start, end=start + duration)

    name = str(supervision["id"])
    given = {key: value for key, value in supervision.items() if value is not None}
    return Utterance(
        id=name,
        audio=audio,
        text=cells.transcript(given.get("text", ""), name),
        speaker=cells.label(given.get("speaker", ""), "speaker") or None,
        language=cells.label(given.get("language", ""), "language") or None,
    )


def _whole_recording(
    supervision: JsonObject, recording: JsonObject, folders: Sequence[Path]
) -> Source | str:
    """Return the file or command, and the channel in it, that a supervision refers to."""
    transforms = [transform["name"] for transform in recording.get("transforms") or ()]
    changes = [name for name in transforms if name != "Resample"]
    if changes:
        return f"its recording is changed by {changes[0]}; halfstep augments the original itself"

    channels = supervision.get("channel", 0)
    if not isinstance(channels, list):
        channels = [channels]
    origin = next((s for s in recording["sources"] if channels[0] in s["channels"]), None)
    if origin is None:
        return f"its recording has no channel {channels[0]}"
    if origin["type"] == "file":
        audio = Source(locate(origin["source"], folders))
    elif origin["type"] == "command":
        audio = pipes.source(origin["source"], folders)
    else:
        return f"its audio is of the type '{origin['type']}'; save it as a file"
    if len(origin["channels"]) > 1 and len(channels) == 1:
        return dataclasses.replace(audio, channel=origin["channels"].index(channels[0]))
    return audio
