"""Lhotse's manifests: cuts, or recordings with supervisions.

They are read as plain JSON, because Lhotse's own readers run the shell commands in them.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from halfstep.data.audio.source import Source
from halfstep.data.corpus.layouts import manifests, pipes
from halfstep.data.corpus.layouts.locate import above, locate
from halfstep.data.corpus.layouts.manifests import Entry
from halfstep.data.corpus.utterance import Corpus, Utterance, kind_of
from halfstep.runtime.errors import UsageError

_ROLE = re.compile("cuts|recordings|supervisions")


def is_manifest(path: Path) -> bool:
    is_packed = path.name.endswith((".json.gz", ".jsonl.gz", ".jsonl"))
    marks = {"supervisions", "recording_id", "sources", "tracks"}
    return is_packed and bool(_ROLE.search(path.name) and marks & {*manifests.keys_in(path)})


def split_in(path: Path) -> str | None:
    """``dev-clean`` for ``librispeech_cuts_dev-clean.jsonl.gz``."""
    parts = (part.strip("_-.") for part in _ROLE.split(path.name.partition(".json")[0])[::-1])
    return next(filter(kind_of, parts), None)


def is_partner(path: Path, others: Sequence[Path]) -> bool:
    """Whether another manifest of the folder covers this one: cuts, or else supervisions."""
    covering = {"recordings": ("cuts", "supervisions"), "supervisions": ("cuts",)}
    found = _ROLE.search(path.name)
    return any(
        _sibling(path, role) in others for role in covering.get(found[0] if found else "", ())
    )


def _sibling(path: Path, role: str) -> Path:
    return path.with_name(_ROLE.sub(role, path.name))


def recognises(found: Sequence[Entry]) -> bool:
    first = next((entry for _, entry in found if isinstance(entry, dict)), {})
    return bool(first.keys() & {"supervisions", "tracks", "sources"}) or (
        "recording_id" in first and "start" in first
    )


def read(path: Path, found: list[Entry], encoding: str | None = None) -> Corpus:
    first = next(entry for _, entry in found if isinstance(entry, dict))
    recordings: list[Entry] = []
    if "sources" in first:
        recordings, found = found, _partner(path, "supervisions", encoding)
    elif "recording_id" in first:
        recordings = _partner(path, "recordings", encoding)
    corpus, folders = Corpus(), above(path)
    by_id = {str(entry.get("id")): entry for _, entry in recordings if isinstance(entry, dict)}
    for where, entry in found:
        try:
            taken = [entry] if isinstance(entry, str) else _utterances(entry, by_id, folders)
        except KeyError as missing:
            taken = [f"it lacks {missing}"]
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            taken = [f"it is not as Lhotse writes it ({error})"]
        for utterance in taken:
            corpus.take(utterance, where)
    return corpus


def _partner(path: Path, role: str, encoding: str | None) -> list[Entry]:
    if (other := _sibling(path, role)) == path or not other.is_file():
        raise UsageError(
            f"{path} needs its {role} manifest beside it, named alike. Or give a manifest of cuts."
        )
    return list(manifests.entries(other, encoding))


def _utterances(
    entry: dict[str, Any], recordings: Mapping[str, Any], folders: Sequence[Path]
) -> list[Utterance | str]:
    if "recording_id" in entry:
        if (recording := recordings.get(str(entry["recording_id"]))) is None:
            return [f"its recording '{entry['recording_id']}' is not in the recordings manifest"]
        return [_utterance(entry, recording, 0.0, folders)]
    if "tracks" in entry or "recording" not in entry:
        return ["it is a mixed cut, or has features only; give cuts of single recordings"]
    recording, offset = entry["recording"], entry["start"]
    found = [_utterance(part, recording, offset, folders) for part in entry["supervisions"]]
    return found or ["the cut has no supervision"]


def _utterance(
    supervision: dict[str, Any], recording: dict[str, Any], offset: float, folders: Sequence[Path]
) -> Utterance | str:
    if changes := [t["name"] for t in recording.get("transforms") or () if t["name"] != "Resample"]:
        return f"its recording is changed by {changes[0]}; halfstep augments the original itself"
    channels = supervision.get("channel", 0)
    channels = channels if isinstance(channels, list) else [channels]
    origin = next((s for s in recording["sources"] if channels[0] in s["channels"]), None)
    if origin is None:
        return f"its recording has no channel {channels[0]}"
    if origin["type"] not in ("file", "command"):
        return f"its audio is of the type '{origin['type']}'; save it as a file"
    named = origin["source"]
    is_file = origin["type"] == "file"
    audio = Source(locate(named, folders)) if is_file else pipes.source(named, folders)
    if len(origin["channels"]) > 1 and len(channels) == 1:
        audio = dataclasses.replace(audio, channel=origin["channels"].index(channels[0]))
    start, duration = max(float(offset + supervision["start"]), 0), float(supervision["duration"])
    if not 0 < duration < 1e9 or not start < 1e9:
        return f"its start and duration are {start:g} s and {duration:g} s"
    if start == 0 and abs(duration - recording["duration"]) < 0.001:
        audio = dataclasses.replace(audio, declared_seconds=duration)
    else:
        audio = dataclasses.replace(audio, start=start, end=start + duration)
    speaker = supervision.get("speaker")
    text = str(supervision.get("text") or "")
    return Utterance(str(supervision["id"]), audio, text, speaker and str(speaker))
