"""A corpus with a synthesizer's teacher-forced mels, on which a vocoder learns its errors.

The folder has ``metadata.jsonl``, which lists the original audio, ``mels/ID.npy``, and a
``model.json`` with the mel settings.
"""

import dataclasses
import io
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from halfstep.data.audio.source import Source
from halfstep.data.corpus.layouts.detect import read_corpus
from halfstep.data.corpus.layouts.splits import Reader
from halfstep.data.corpus.utterance import kind_of, say_problems
from halfstep.data.features.mel_settings import MelSettings
from halfstep.engine.options import Options
from halfstep.recipes.common import corpora, mels
from halfstep.recipes.store import description
from halfstep.recipes.tacotron import recipe, scores
from halfstep.recipes.tacotron.clips import Clips
from halfstep.recipes.tacotron.voice import Voice
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import track

LIST = "metadata.jsonl"


def write(voice: Voice, options: Options, folder: Path) -> None:
    """In evaluation mode, as the synthesizer is when it speaks."""
    corpus = Reader(options.allow_commands).split(options.data, "all", or_all=True)
    encoder = recipe.encoder_of(voice.folder, options)
    clips = Clips(corpus.utterances, corpora.cache(options), voice.described, encoder)
    indirect = [r for r in clips.rows if not _is_plain(corpus.utterances[r].audio)]
    clips.leave_out(
        dict.fromkeys(indirect, "it is a mel, one channel or a command, not an audio file")
    )
    corpora.require_some(clips, corpus, "export")
    say_problems(corpus.problems + clips.problems, "'halfstep check' lists them all.")
    (folder / "mels").mkdir(parents=True)
    batches, lines = scores.forced_batches(voice.model, clips), {}
    found = (
        p
        for ids, batch, spoken in batches
        for p in zip(ids, batch.lengths, spoken.mels.cpu(), strict=True)
    )
    for index, length, predicted in track(found, len(clips), "Predicting mels"):
        utterance, name = clips.utterances[clips.rows[index]], f"{index:07d}"
        np.save(
            content := io.BytesIO(),
            voice.described.from_model(predicted[:length].numpy()).astype(np.float16),
        )
        (folder / "mels" / f"{name}.npy").write_bytes(content.getvalue())
        audio = utterance.audio
        line = {"id": name, "path": str(audio.path.absolute()), "text": utterance.text}
        times = {"start": audio.start, "end": audio.end} if audio.is_part else {}
        lines[index] = (
            line | times | {"speaker": utterance.speaker, "split": kind_of(utterance.split)}
        )
    (folder / LIST).write_text("".join(json.dumps(lines[index]) + "\n" for index in sorted(lines)))
    for name, settings in description.file(mels=dataclasses.asdict(voice.described.mels)).items():
        (folder / name).write_bytes(settings)


def _is_plain(audio: Source) -> bool:
    return audio.path.suffix != ".npy" and audio.channel is None and not audio.command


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
