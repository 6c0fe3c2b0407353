"""``--format ctranslate2``: a folder for faster-whisper."""

import shutil
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from halfstep.recipes.capabilities import Floats
from halfstep.recipes.exporting import whisper_settings
from halfstep.recipes.exporting.format import (
    AUDIO,
    Consumer,
    Format,
    Usage,
    how_to_install,
    literal,
)
from halfstep.recipes.whisper.recogniser import WhisperRecogniser
from halfstep.runtime.system import files

_PROGRAM = "faster-whisper"
_COPIED = ["tokenizer.json", "preprocessor_config.json"]
"""Without these, faster-whisper would download whisper-tiny's tokenizer, and assume 80 bands."""
_SETTINGS = "transcribe.json"


class CTranslate2Format(Format):
    """Whisper in fp32, which CTranslate2 quantises as it loads if it is asked to."""

    capability = WhisperRecogniser
    library = "ctranslate2"
    packages = ("ctranslate2",)
    loaded: WhisperRecogniser

    def __init__(self, loaded: WhisperRecogniser, source: Path) -> None:
        super().__init__(loaded, source)
        whisper_settings.require_published_shape(loaded, source, _PROGRAM)
        whisper_settings.complete_generation_config(loaded)

    def write(self, folder: Path) -> None:
        """Convert a transformers folder with CTranslate2's own converter."""
        from ctranslate2.converters import TransformersConverter

        # Beside the output, since the usual temporary folder may be too small for the weights.
        with tempfile.TemporaryDirectory(dir=folder) as work:
            original = Path(work, "transformers")
            converted = Path(work, "converted")
            self.loaded.export(original)
            TransformersConverter(str(original), copy_files=_COPIED).convert(str(converted))
            for path in converted.iterdir():
                shutil.move(path, folder)
        (folder / _SETTINGS).write_bytes(files.json_bytes(self._settings()))

    def usage(self, folder: Path) -> list[Usage]:
        """Give the lines for faster-whisper."""
        lines = [
            "import json, faster_whisper",
            f"model = faster_whisper.WhisperModel({literal(folder)})",
            f"settings = json.load(open({literal(folder / _SETTINGS)}))",
            f"segments, _ = model.transcribe({AUDIO!r}, **settings)",
            "print(''.join(segment.text for segment in segments))",
        ]
        return [Usage(_PROGRAM, lines)]

    def notes(self) -> list[str]:
        """Say what the settings are for."""
        return [
            f"{_PROGRAM} takes the language, the task and the forbidden tokens from its caller, "
            f"so pass it those in {_SETTINGS}."
        ]

    def consumers(self, folder: Path) -> list[Consumer]:
        """Give faster-whisper."""
        consumer = Consumer(
            name=_PROGRAM,
            run=partial(self._transcribe, folder),
            reference=self.loaded.transcribe_window,
            how_to_install=how_to_install("faster_whisper", _PROGRAM),
        )
        return [consumer]

    def _settings(self) -> dict[str, Any]:
        """Give the arguments with which ``transcribe`` decodes as the run does."""
        return {
            "language": self.loaded.prompt.language,
            "task": self.loaded.prompt.task,
            "suppress_tokens": self.loaded.hf_model.generation_config.suppress_tokens,
        }

    def _transcribe(self, folder: Path, clips: Sequence[Floats]) -> list[str]:
        from faster_whisper import WhisperModel

        model = WhisperModel(str(folder), device="cpu", cpu_threads=torch.get_num_threads())
        texts = []
        for samples in clips:
            # It would fill the window with other features than silence's, so hear another input.
            window = np.pad(samples, (0, self.loaded.extractor.n_samples - len(samples)))
            segments, _ = model.transcribe(
                window,
                beam_size=1,
                temperature=0,
                without_timestamps=True,
                no_speech_threshold=None,
                max_new_tokens=self.loaded.most_tokens(len(samples)),
                **files.read_json(folder / _SETTINGS),
            )
            texts.append("".join(segment.text for segment in segments))
        return texts
