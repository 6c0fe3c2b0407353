"""A trained Tacotron in use: speaking, cloning a voice, and exporting mels for a vocoder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from halfstep.data import audio
from halfstep.data.audio import BadAudio, Floats
from halfstep.data.features.mel_settings import MelSettings
from halfstep.engine.options import RunOptions
from halfstep.precision.formats import FP32
from halfstep.recipes.common.synthesis import MAX_RECORDING_SECONDS, MelSynthesizer
from halfstep.recipes.speaker_encoder.encoder import Encoder
from halfstep.recipes.store import saved
from halfstep.recipes.tacotron import forced_mels
from halfstep.recipes.tacotron.options import SynthesisOptions, TacotronOptions
from halfstep.recipes.tacotron.voice import Description, Voice
from halfstep.runtime import seeding
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say, track


def encoder_of(folder: Path | None, options: SynthesisOptions) -> Encoder | None:
    """Open the speaker encoder that a model was trained with, or else that of ``--encoder``."""
    given = options.encoder if isinstance(options, TacotronOptions) else None
    path = given
    if folder and (folder / saved.ENCODER).is_dir():
        path = folder / saved.ENCODER
        if given and folder != options.out:
            raise UsageError(
                f"{folder} has the speaker encoder that it needs. Leave out --encoder."
            )
    encoder = None
    if path:
        saved.find(path, "speaker-encoder")
        encoder = Encoder.load(path, RunOptions(device=options.device))
    if folder is None:
        return encoder
    wanted_size = Description.read(folder).speaker
    if wanted_size == (encoder.model.shape.embedding if encoder else 0):
        return encoder
    if not wanted_size:
        raise UsageError(f"{folder} speaks in one voice only. Leave out --encoder.")
    raise UsageError(
        f"{folder} is conditioned on embeddings of size {wanted_size}. Give the speaker encoder "
        "that it was trained with, as --encoder MODEL."
    )


class TacotronSynthesizer(MelSynthesizer):
    """Either Tacotron, as the commands use it."""

    def __init__(self, folder: Path, options: SynthesisOptions) -> None:
        described = Description.read(folder)
        self.folder = folder
        self.options = options
        self.voice = Voice(described, described.model())
        self.model = self.voice.model
        self._speaker: Floats | None = None

    @classmethod
    def create(cls, folder: Path, options: SynthesisOptions) -> Self:
        """Make the model that the folder describes."""
        return cls(folder, options)

    @classmethod
    def load(cls, path: Path, options: SynthesisOptions) -> Self:
        """Open a model. ``--encoder`` is this command's, not the one that it trained with."""
        loaded = super().load(path, options)
        loaded.options = options
        return loaded

    @property
    def mel_settings(self) -> MelSettings:
        """The settings of the mels that it predicts."""
        return self.voice.described.mels

    @property
    def language(self) -> str:
        """The code of the language that it reads."""
        return self.voice.described.symbols.language

    def speaker_encoder(self) -> Encoder | None:
        """Open the speaker encoder that it is conditioned on, if there is one."""
        return encoder_of(self.folder, self.options)

    def use_voice(self, recordings: Sequence[Path]) -> None:
        """Speak in the voice of these recordings: the mean of their embeddings."""
        is_conditioned = bool(self.voice.described.speaker)
        if recordings and not is_conditioned:
            raise UsageError(
                f"{self.folder} speaks in one voice only. For --voice, train tacotron with "
                "--encoder."
            )
        if is_conditioned and not recordings:
            raise UsageError(
                f"{self.folder} speaks in any voice. Give a recording of one, with --voice FILE."
            )
        encoder = self.speaker_encoder()
        if encoder is None:
            return
        embeddings = []
        for path in recordings:
            try:
                embeddings.append(encoder.embed(*audio.read(path, MAX_RECORDING_SECONDS)))
            except BadAudio as cause:
                raise UsageError(f"Cannot take the voice from {path}: {cause}.") from None
        mean = np.mean(embeddings, axis=0)
        self._speaker = np.asarray(mean / np.linalg.norm(mean), np.float32)

    def predict_mels(self, text: str, seed: int) -> list[Floats]:
        """Give the ``(frames, bands)`` mels of each sentence of a text."""
        device = next(self.model.parameters()).device
        sentences = self.voice.sentences(text)
        mels = []
        for number, (cleaned, symbols) in enumerate(track(sentences, len(sentences), "Speaking")):
            sentence_seed = seeding.derive(seed, number)
            with seeding.seeded(sentence_seed, device), FP32.kernels(self.model, device):
                spoken = self.voice.say(cleaned, symbols, self._speaker)
            if not spoken.stopped:
                seconds = len(spoken.mels) / self.mel_settings.frames_per_second
                say(
                    f"The decoder failed to stop, and was cut off after {seconds:.1f} s, in: "
                    f"{cleaned[:80]!r}. Train it for longer, or try another --seed."
                )
            mels.append(spoken.mels)
        return mels

    def export_mels(self, options: RunOptions, folder: Path) -> None:
        """Write the teacher-forced mels of ``options.data``, for a vocoder to train on."""
        forced_mels.write(self.voice, self.speaker_encoder(), options, folder)
