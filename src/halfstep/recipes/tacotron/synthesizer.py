"""A trained Tacotron in use: speaking, cloning a voice, and exporting mels for a vocoder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from halfstep.data import audio
from halfstep.data.audio import BadAudio, Floats
from halfstep.data.corpus.records import Utterance, say_readings
from halfstep.data.features.mel_settings import MelSettings
from halfstep.engine.options import RunOptions
from halfstep.models.tacotron.synthesizer import Synthesizer
from halfstep.precision.formats import FP32
from halfstep.recipes.common import corpora, forced_mels
from halfstep.recipes.common.synthesis import MAX_RECORDING_SECONDS, MelSynthesizer
from halfstep.recipes.tacotron import speakers, speaking, teacher_forcing
from halfstep.recipes.tacotron.clips import Clips
from halfstep.recipes.tacotron.description import Description
from halfstep.recipes.tacotron.options import SynthesisOptions
from halfstep.runtime import seeding
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import track, warn


class TacotronSynthesizer(MelSynthesizer):
    """Either Tacotron, as the commands use it."""

    model: Synthesizer

    def __init__(self, folder: Path, options: SynthesisOptions) -> None:
        self.description = Description.read(folder)
        self.model = self.description.make_model()
        self._folder = folder
        self._options = options
        self._speaker: Floats | None = None

    @classmethod
    def create(cls, folder: Path, options: SynthesisOptions) -> Self:
        """Make the model that the folder describes."""
        return cls(folder, options)

    @classmethod
    def load(cls, path: Path, options: SynthesisOptions) -> Self:
        """Open a model. ``--encoder`` and ``--language`` are this command's, not the run's."""
        synthesizer = super().load(path, options)
        synthesizer._options = options
        if options.language:
            symbols = replace(synthesizer.description.symbols, language=options.language)
            synthesizer.description = replace(synthesizer.description, symbols=symbols)
        return synthesizer

    @property
    def mel_settings(self) -> MelSettings:
        """The settings of the mels that it predicts."""
        return self.description.mels

    @property
    def language(self) -> str:
        """The code of the language that it reads."""
        return self.description.symbols.language

    def use_voice(self, recordings: Sequence[Path]) -> None:
        """Speak in the voice of these recordings: the mean of their embeddings."""
        is_conditioned = self.description.speaker_size > 0
        if recordings and not is_conditioned:
            raise UsageError(
                f"{self._folder} speaks in one voice only. For --voice, train tacotron with "
                "--encoder."
            )
        if is_conditioned and not recordings:
            raise UsageError(
                f"{self._folder} speaks in any voice. Give a recording of one, with --voice FILE."
            )
        embedder = speakers.load_embedder(self._folder, self._options)
        if embedder is None:
            return
        embeddings = []
        for path in recordings:
            try:
                samples, sample_rate = audio.read(path, MAX_RECORDING_SECONDS)
                embeddings.append(embedder.embed(samples, sample_rate))
            except BadAudio as cause:
                raise UsageError(f"Cannot take the voice from {path}: {cause}.") from None
        mean = np.mean(embeddings, axis=0)
        self._speaker = np.asarray(mean / np.linalg.norm(mean), np.float32)

    def predict_mels(self, text: str, seed: int) -> list[Floats]:
        """Give the ``(frames, bands)`` mels of each sentence of a text."""
        sentences = speaking.split_text(text, self.description)
        mels = []
        for number, sentence in enumerate(track(sentences, len(sentences), "Speaking")):
            mels.append(self._predict_sentence(sentence, seeding.derive(seed, number)))
        return mels

    def _predict_sentence(self, sentence: speaking.Sentence, seed: int) -> Floats:
        device = next(self.model.parameters()).device
        with seeding.seeded(seed, device), FP32.kernels(self.model, device):
            speech = speaking.generate(
                self.model, self.description, sentence.symbol_ids, self._speaker
            )
        if not speech.stopped:
            seconds = len(speech.mels) / self.mel_settings.frames_per_second
            warn(
                f"The decoder failed to stop, and was cut off after {seconds:.1f} s, in: "
                f"{sentence.text[:80]!r}. Train it for longer, or try another --seed."
            )
        return speech.mels

    def clips_of(self, utterances: Sequence[Utterance], options: RunOptions) -> Clips:
        """Prepare utterances as this model takes them."""
        embedder = speakers.load_embedder(self._folder, self._options)
        return Clips(utterances, corpora.cache(options), self.description, embedder)

    def export_mels(self, options: RunOptions, folder: Path) -> None:
        """Write the teacher-forced mels of ``options.data``, for a vocoder to train on.

        The model stays in evaluation mode, as it is when it speaks.
        """
        corpus = corpora.reader(options).split(options.data, "all", or_all=True)
        say_readings(corpus.readings)
        clips = self.clips_of(corpus.utterances, options)
        causes = {}
        for row in clips.rows:
            if not forced_mels.can_list(clips.utterances[row].audio):
                causes[row] = "it is a mel, one channel or a command, not an audio file"
        clips.leave_out(causes)
        corpora.report_unusable(clips, corpus, purpose="export")
        predictions = teacher_forcing.predict_all(self.model, clips)
        predictions_with_progress = track(predictions, len(clips), "Predicting mels")
        forced_mels.write(folder, self.mel_settings, predictions_with_progress)
