"""A corpus with a synthesizer's teacher-forced mels, on which a vocoder learns its errors.

The folder has ``metadata.jsonl``, which lists the original audio, ``mels/ID.npy``, and a
``model.json`` with the mel settings.
"""

from collections.abc import Sequence
from pathlib import Path

from halfstep.data.audio.source import Source
from halfstep.data.corpus.layouts.detect import read_corpus
from halfstep.data.features.mel_settings import MelSettings
from halfstep.recipes.common import mels
from halfstep.recipes.store import description
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import shell

LIST = "metadata.jsonl"


def training_command(folder: Path) -> str:
    """Give the command that trains a vocoder on such a folder."""
    return shell.command("halfstep", "train", "wavernn", folder, "--out", "vocoder")


def _folders(sources: Sequence[Path]) -> list[Path]:
    folders = (source.parent if source.name == LIST else source for source in sources)
    return [f for f in folders if (f / description.FILE).is_file() and (f / LIST).is_file()]


def settings_in(sources: Sequence[Path]) -> dict[Path, MelSettings]:
    return {folder: mels.of_model(folder) for folder in _folders(sources)}


def files_in(sources: Sequence[Path]) -> dict[tuple[str, Source], Path]:
    found = {}
    for folder in _folders(sources):
        if not (folder / "mels").is_dir():
            raise UsageError(f"{folder} has lost its folder 'mels'. Export it again.")
        for utterance in read_corpus(folder / LIST, needs_text=False).utterances:
            found[utterance.id, utterance.audio] = folder / "mels" / f"{utterance.id}.npy"
    return found
