"""``--format transformers``: a folder for ``pipeline`` and ``from_pretrained``."""

import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from halfstep.recipes.capabilities import Floats
from halfstep.recipes.common import hugging_face
from halfstep.recipes.common.pretrained import PretrainedRecogniser
from halfstep.recipes.exporting import whisper_settings
from halfstep.recipes.exporting.format import AUDIO, Consumer, Format, Usage, literal
from halfstep.recipes.whisper.recogniser import WhisperRecogniser

TASK = "automatic-speech-recognition"


class TransformersFormat(Format):
    """The whole model, with any adapters merged."""

    capability = PretrainedRecogniser
    library = "transformers"
    loaded: PretrainedRecogniser

    def __init__(self, loaded: PretrainedRecogniser, source: Path) -> None:
        super().__init__(loaded, source)
        if isinstance(loaded, WhisperRecogniser):
            whisper_settings.complete_generation_config(loaded)

    def write(self, folder: Path) -> None:
        """Write the weights, the feature extractor and the tokenizer."""
        self.loaded.export(folder)

    def usage(self, folder: Path) -> list[Usage]:
        """Give the lines for ``pipeline``."""
        lines = [
            "from transformers import pipeline",
            f"recognise = pipeline({TASK!r}, model={literal(folder)})",
            self._transcribing_line(),
        ]
        return [Usage("transformers 4 or 5", lines)]

    def consumers(self, folder: Path) -> list[Consumer]:
        """Give the transformers that halfstep itself uses."""
        if isinstance(self.loaded, WhisperRecogniser):
            reference = self.loaded.transcribe_window
            difference = ""
        else:
            reference = partial(self.loaded.transcribe, sample_rate=self.sample_rate)
            difference = "It writes tokens such as <unk>, which halfstep leaves out."
        run = partial(self._transcribe, folder)
        return [
            Consumer(name=self.library, run=run, reference=reference, known_difference=difference)
        ]

    def _transcribing_line(self) -> str:
        """Give the call of the pipeline that takes a recording of any length."""
        is_whisper = isinstance(self.loaded, WhisperRecogniser)
        for_any_length = "return_timestamps=True" if is_whisper else "chunk_length_s=30"
        return f"print(recognise({AUDIO!r}, {for_any_length})['text'])"

    def _pipeline(self, folder: Path) -> Any:
        return hugging_face.import_transformers().pipeline(TASK, model=str(folder), device="cpu")

    def _transcribe(self, folder: Path, clips: Sequence[Floats]) -> list[str]:
        texts = []
        with warnings.catch_warnings(action="ignore"):
            pipeline = self._pipeline(folder)
            for samples in clips:
                settings = {}
                if isinstance(self.loaded, WhisperRecogniser):
                    most_tokens = self.loaded.most_tokens(len(samples))
                    settings["generate_kwargs"] = {"max_new_tokens": most_tokens, "num_beams": 1}
                texts.append(pipeline(samples, **settings)["text"])
        return texts
