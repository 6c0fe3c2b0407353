"""The export of a VITS as a Piper voice."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from halfstep.engine.options import RunOptions
from halfstep.recipes.capabilities import Floats
from halfstep.recipes.common import corpora
from halfstep.recipes.exporting.clips import Clips
from halfstep.recipes.exporting.format import Consumer, Format, Usage, how_to_install, literal
from halfstep.recipes.vits.piper import graph, runtime, settings
from halfstep.recipes.vits.synthesizer import VitsSynthesizer, split_text
from halfstep.runtime.system import files, shell

MODEL = "model.onnx"
SETTINGS = f"{MODEL}.json"

Ids: TypeAlias = NDArray[Any]

_TEXT = "Hello there."
_SENTENCES = 3
_LENGTHS_TRIED = (1, 12, 60)
"""In symbols."""


class PiperFormat(Format):
    """``model.onnx`` and ``model.onnx.json``."""

    capability = VitsSynthesizer
    library = "piper"
    packages = ("onnx",)
    loaded: VitsSynthesizer

    def write(self, folder: Path) -> None:
        """Write the graph and its settings."""
        graph.write(self.loaded.model, folder / MODEL)
        (folder / SETTINGS).write_bytes(files.json_bytes(settings.of(self.loaded.description)))

    def usage(self, folder: Path) -> list[Usage]:
        """Give the lines for Piper's command and for its Python package."""
        words = ["piper", "--model", (folder / MODEL).as_posix(), "--output-file", "hello.wav"]
        if self.loaded.description.config.speakers > 1:
            words += ["--speaker", "0"]
        python = [
            "import piper, wave",
            f"voice = piper.PiperVoice.load({literal(folder / MODEL)})",
            f"with wave.open('hello.wav', 'wb') as file: voice.synthesize_wav({_TEXT!r}, file)",
        ]
        return [
            Usage("Piper", [f"echo '{_TEXT}' | {shell.command(*words)}"], "sh"),
            Usage("Python with piper-tts", python),
        ]

    def notes(self) -> list[str]:
        """Say what Piper does not do to a text, though halfstep does."""
        front_end = self.loaded.description.front_end
        if front_end.espeak or not front_end.normalise:
            return []
        return [
            "This voice reads letters, and Piper spells nothing out. Give it numbers and "
            "abbreviations in words."
        ]

    def sentences_to_try(self, compare_on: Sequence[Path], options: RunOptions) -> Clips:
        """Take the ids of the first transcripts in ``--compare-on``, or else make some up."""
        front_end = self.loaded.description.front_end
        if compare_on:
            corpus = corpora.for_scoring(replace(options, data=tuple(compare_on)), "all")
            text = "\n\n".join(utterance.text for utterance in corpus.utterances[:_SENTENCES])
            sentences = split_text(text, front_end)
            origin = "that were given"
        else:
            sentences = [runtime.made_up_ids(front_end, length) for length in _LENGTHS_TRIED]
            origin = "made of its symbols"
        return Clips([np.array(ids) for ids in sentences], origin, unit="sentence")

    def consumers(self, folder: Path) -> list[Consumer]:
        """Give ONNX Runtime, in which Piper runs a voice. The noise is off."""
        consumer = Consumer(
            name="ONNX Runtime",
            run=partial(self._run, folder),
            reference=self._own_speech,
            how_to_install=how_to_install("onnxruntime", "onnxruntime"),
        )
        return [consumer]

    @property
    def _last_speaker(self) -> int:
        return self.loaded.description.config.speakers - 1

    def _own_speech(self, ids: Ids) -> Floats:
        return self.loaded.speak_ids(ids.tolist(), self._last_speaker)

    def _run(self, folder: Path, sentences: Sequence[Ids]) -> list[Floats]:
        session = runtime.Session(folder / MODEL)
        return [session.speak(ids.tolist(), self._last_speaker) for ids in sentences]
