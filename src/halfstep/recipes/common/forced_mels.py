"""A corpus with a synthesizer's teacher-forced mels, on which a vocoder learns its errors.

The folder has ``metadata.jsonl``, which lists the original audio, ``mels/ID.npy``, and a
``model.json`` with the mel settings.
"""

import dataclasses
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from halfstep.data.audio import Floats
from halfstep.data.audio.source import Source
from halfstep.data.corpus.layouts.detect import read_corpus
from halfstep.data.corpus.records import Utterance
from halfstep.data.corpus.split_names import split_kind
from halfstep.data.features.mel_settings import MelSettings
from halfstep.recipes import registry
from halfstep.recipes.capabilities import Vocoder
from halfstep.recipes.common import mels
from halfstep.recipes.store import description
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import remote, shell

_LIST_FILE = "metadata.jsonl"
_MELS_FOLDER = "mels"

MelFiles = dict[tuple[str, Source], Path]
"""The ``.npy`` file of each utterance, by its id and audio. Ids alone repeat between folders."""


class Prediction(NamedTuple):
    """The mels that a synthesizer predicted for one utterance."""

    number: int
    """Its place in the list, which also gives its id."""
    utterance: Utterance
    mels: Floats
    """``(frames, bands)``"""


def can_list(audio: Source) -> bool:
    """Tell whether the list can refer to this audio: a whole file, or a time span of one."""
    return audio.path.suffix != ".npy" and audio.channel is None and not audio.command


def write(folder: Path, settings: MelSettings, predictions: Iterable[Prediction]) -> None:
    """Write the folder. The predictions may come in any order."""
    (folder / _MELS_FOLDER).mkdir(parents=True)
    lines = {}
    for prediction in predictions:
        name = f"{prediction.number:07d}"
        content = io.BytesIO()
        np.save(content, _as_stored(prediction.mels, settings))
        _mel_file(folder, name).write_bytes(content.getvalue())
        lines[prediction.number] = _list_line(name, prediction.utterance)
    (folder / _LIST_FILE).write_text("".join(lines[number] for number in sorted(lines)))
    for name, document in description.file(mels=dataclasses.asdict(settings)).items():
        (folder / name).write_bytes(document)


def _as_stored(frames: Floats, settings: MelSettings) -> NDArray[np.float16]:
    """Give ``(frames, bands)`` in the order of axes in which ``MelSettings.load`` reads them back.

    Its shape does not tell a square mel's axes apart, so that one is read as the original project
    of these settings stores it.
    """
    is_read_bands_first = len(frames) == settings.bands and settings.scale != "symmetric"
    return (frames.T if is_read_bands_first else frames).astype(np.float16)


def training_command(folder: Path) -> str:
    """Give the command that trains a vocoder on such a folder."""
    recipe = registry.offering(Vocoder)[0]
    return shell.command("halfstep", "train", recipe, folder, "--out", "vocoder")


def settings_in(sources: Sequence[Path]) -> dict[Path, MelSettings]:
    """Give the mel settings of each such folder among a run's data."""
    return {folder: mels.of_model(folder) for folder in _folders_among(sources)}


def files_in(sources: Sequence[Path], encoding: str | None) -> MelFiles:
    """Give the mel files of all such folders among a run's data."""
    mel_files = {}
    for folder in _folders_among(sources):
        if not (folder / _MELS_FOLDER).is_dir():
            raise UsageError(f"{folder} has lost its folder '{_MELS_FOLDER}'. Export it again.")
        corpus = read_corpus(folder / _LIST_FILE, needs_text=False, encoding=encoding)
        for utterance in corpus.utterances:
            mel_files[utterance.id, utterance.audio] = _mel_file(folder, utterance.id)
    return mel_files


def _folders_among(sources: Sequence[Path]) -> list[Path]:
    folders = []
    for source in sources:
        folder = source.parent if source.name == _LIST_FILE else source
        if (folder / description.FILE).is_file() and (folder / _LIST_FILE).is_file():
            folders.append(folder)
    return folders


def _mel_file(folder: Path, name: str) -> Path:
    return folder / _MELS_FOLDER / f"{name}.npy"


def _list_line(name: str, utterance: Utterance) -> str:
    audio = utterance.audio
    fields: dict[str, object] = {
        "id": name,
        "path": remote.url_of(audio.path if remote.is_url(audio.path) else audio.path.absolute()),
        "text": utterance.text,
    }
    if audio.is_part:
        fields["start"] = audio.start
        fields["end"] = audio.end
    fields["speaker"] = utterance.speaker
    fields["split"] = split_kind(utterance.split)
    return json.dumps(fields) + "\n"
