"""Running a recogniser over long recordings. Its output is stored, so a kill loses one window."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from halfstep.data import audio
from halfstep.data.audio import Floats, pauses
from halfstep.data.audio.source import Source
from halfstep.decoding.alignment import frames
from halfstep.decoding.alignment.frames import Frames
from halfstep.decoding.words import Word
from halfstep.precision import inference
from halfstep.precision.formats import Numerics
from halfstep.recipes.aligning import store
from halfstep.recipes.common.ctc import CtcRecogniser
from halfstep.recipes.common.recognition import MAX_STREAMED_SECONDS, TimedRecogniser
from halfstep.recipes.store import tunings
from halfstep.runtime.system import content, files

T = TypeVar("T")

_MAX_WINDOW_SECONDS = 20.0
"""Attention costs less in short windows, and few models have been trained on longer ones."""


class Heard(NamedTuple):
    """What a recogniser writes for a stretch of sound."""

    start: float
    end: float
    sound_seconds: float
    """Without its pauses."""
    words: list[Word]
    """Timed from the recording's start."""


@dataclass(frozen=True)
class Listener:
    """A recogniser at work. Its methods raise ``BadAudio``."""

    recogniser: TimedRecogniser
    numerics: Numerics
    language: str | None = None
    """The one that the user has named."""
    on_progress: Callable[[float], None] = lambda _seconds: None
    """Is told how far into a recording the model has come."""

    def frames(self, source: Source) -> Frames:
        """Give a CTC model's output for a recording."""
        recogniser = self.recogniser
        assert isinstance(recogniser, CtcRecogniser)
        frame_seconds = recogniser.alphabet.frame_seconds
        path = self._stored(source, ".frames")
        if not path.exists():
            self._write_frames(source, path, hop=round(frame_seconds * recogniser.sample_rate))
        path.touch()
        return Frames(path, self._classes, frame_seconds, recogniser.silent_classes)

    def transcripts(self, source: Source, max_seconds: float) -> Iterator[Heard]:
        """Cut a recording in its pauses, and transcribe each stretch of sound on its own.

        A text then belongs to its stretch, however rough the recogniser's word times are.
        """
        rate = self.recogniser.sample_rate
        max_seconds = min(max_seconds, self.recogniser.window_seconds)
        path = self._stored(source, ".words", max_seconds, self.language)
        path.touch()
        whole_lines, newline, _ = path.read_bytes().rpartition(b"\n")
        stored = iter(whole_lines.splitlines())
        transcriber = None
        with path.open("r+b") as file:
            file.seek(len(whole_lines + newline))
            for first, samples in self._windows(source, max_seconds):
                for sound in pauses.sounds(samples, rate):
                    line = next(stored, None)
                    if line is None:
                        transcriber = transcriber or self._transcriber_for(source)
                        line = _as_json(self._run(transcriber, samples[sound.start : sound.end]))
                        file.write(line + b"\n")
                        file.flush()
                    start = (first + sound.start) / rate
                    end = (first + sound.end) / rate
                    words = [_shifted(Word(**each), start, end) for each in json.loads(line)]
                    yield Heard(start, end, sound.loud_samples / rate, words)

    def _transcriber_for(self, source: Source) -> Callable[[Floats], list[Word]]:
        return self._run(lambda: self.recogniser.transcriber_for(self._blocks(source)))

    def _blocks(self, source: Source) -> Iterator[Floats]:
        return audio.stream(source, self.recogniser.sample_rate, MAX_STREAMED_SECONDS)

    def _write_frames(self, source: Source, path: Path, hop: int) -> None:
        """Compute the windows that an earlier attempt has not stored whole."""
        record_bytes = frames.record_type(self._classes).itemsize
        partial_path = path.with_suffix(".partial")
        partial_path.touch()
        stored_samples = partial_path.stat().st_size // record_bytes * hop
        max_seconds = min(self.recogniser.window_seconds, _MAX_WINDOW_SECONDS)
        with partial_path.open("r+b") as file:
            for first, samples in self._windows(source, max_seconds, hop):
                if first + len(samples) > stored_samples:
                    file.seek(first // hop * record_bytes)
                    file.write(frames.records(self._log_probs(samples), samples, hop).tobytes())
                    file.flush()
        files.sync(partial_path)
        files.rename(partial_path, path)

    def _log_probs(self, samples: Floats) -> Floats:
        """Give ``(time, classes)`` for a window, which is made long enough for any model."""
        recogniser = self.recogniser
        assert isinstance(recogniser, CtcRecogniser)
        samples = np.pad(samples, (0, max(recogniser.sample_rate // 2 - len(samples), 0)))
        [emission] = self._run(recogniser.emissions, [recogniser.unlabelled_clip(samples)])
        return emission.log_probs

    @torch.no_grad()
    @inference.casting_weights_once()
    def _run(self, job: Callable[..., T], *arguments: object) -> T:
        return inference.run(partial(job, *arguments), self.recogniser.model, self.numerics)

    def _windows(
        self, source: Source, max_seconds: float, multiple: int = 1
    ) -> Iterator[tuple[int, Floats]]:
        """Split a recording in its pauses, and yield each window's first sample and its samples."""
        rate = self.recogniser.sample_rate
        for start, samples in pauses.windows(self._blocks(source), rate, max_seconds, multiple):
            yield round(start * rate), samples
            self.on_progress(start + len(samples) / rate)

    def _stored(self, source: Source, suffix: str, *settings: object) -> Path:
        model = (self._model_digest, self.numerics.precision)
        return store.path_for(
            suffix, model, content.digest([source.path]), source.channel, settings
        )

    @cached_property
    def _model_digest(self) -> str:
        return tunings.key_of(self.recogniser.model, []).model

    @cached_property
    def _classes(self) -> int:
        return int(self._log_probs(np.zeros(0, np.float32)).shape[1])


def _as_json(words: list[Word]) -> bytes:
    return json.dumps([dataclasses.asdict(word) for word in words]).encode()


def _shifted(word: Word, start: float, end: float) -> Word:
    """Move a word into the stretch that it was heard in."""
    return dataclasses.replace(
        word, start=min(start + word.start, end), end=min(start + word.end, end)
    )
