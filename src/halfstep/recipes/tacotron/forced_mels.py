"""Writing a Tacotron's teacher-forced mels, as the folder that ``common/forced_mels`` reads."""

import dataclasses
import io
import json
from pathlib import Path

import numpy as np

from halfstep.data.audio.source import Source
from halfstep.data.corpus.utterance import kind_of, say_problems
from halfstep.engine.options import RunOptions
from halfstep.recipes.common import corpora
from halfstep.recipes.common.forced_mels import LIST
from halfstep.recipes.speaker_encoder.encoder import Encoder
from halfstep.recipes.store import description
from halfstep.recipes.tacotron import scores
from halfstep.recipes.tacotron.clips import Clips
from halfstep.recipes.tacotron.voice import Voice
from halfstep.runtime.system.console import track


def write(voice: Voice, encoder: Encoder | None, options: RunOptions, folder: Path) -> None:
    """In evaluation mode, as the synthesizer is when it speaks."""
    corpus = corpora.reader(options).split(options.data, "all", or_all=True)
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
