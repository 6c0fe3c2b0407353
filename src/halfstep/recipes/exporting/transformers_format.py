"""``--format transformers``: a folder for ``pipeline`` and ``from_pretrained``."""

import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from halfstep.recipes.capabilities import Floats
from halfstep.recipes.common.pretrained import PretrainedRecogniser
from halfstep.recipes.exporting import transformers_calls, whisper_settings
from halfstep.recipes.exporting.format import Consumer, Format, Usage, literal
from halfstep.recipes.pretrained.recogniser import AnyRecogniser
from halfstep.recipes.whisper.recogniser import WhisperRecogniser


class TransformersFormat(Format):
    """The whole model, with any adapters merged."""

    capability = PretrainedRecogniser
    library = "transformers"
    loaded: PretrainedRecogniser

    def __init__(self, loaded: PretrainedRecogniser, source: Path) -> None:
        super().__init__(loaded, source)
        if isinstance(loaded, WhisperRecogniser):
            whisper_settings.complete_generation_config(loaded)
        self.call = transformers_calls.call_for(loaded)

    def write(self, folder: Path) -> None:
        """Write the weights, the feature extractor and the tokenizer."""
        self.loaded.export(folder)

    def usage(self, folder: Path) -> list[Usage]:
        """Give the lines for ``pipeline``, or for the processor if the model needs its prompt."""
        versions = "5" if isinstance(self.loaded, AnyRecogniser) else "4 or 5"
        lines = self.call.lines_for_folder(literal(folder))
        is_pipeline = isinstance(self.call, transformers_calls.PipelineCall)
        return [Usage(f"transformers {versions}", lines, is_pipeline=is_pipeline)]

    def notes(self) -> list[str]:
        """Say what halfstep does for a decoder, and transformers does not."""
        if not isinstance(self.loaded, AnyRecogniser) or not self.loaded.kind.writes_freely:
            return []
        seconds = self.loaded.window_seconds
        notes = [f"transformers does not split a recording. Give it about {seconds:g} s at most."]
        if isinstance(self.call, transformers_calls.ProcessorCall):
            notes.append("Use the processor as shown, since a pipeline would leave out the prompt.")
        return notes

    def consumers(self, folder: Path) -> list[Consumer]:
        """Give the transformers that halfstep itself uses."""
        consumer = Consumer(
            name=self.library,
            run=partial(self._transcribe, folder),
            reference=self.call.reference,
            known_difference=self.call.known_difference,
        )
        return [consumer]

    def _load(self, folder: Path) -> Any:
        return self.call.load(str(folder))

    def _transcribe(self, folder: Path, clips: Sequence[Floats]) -> list[str]:
        with warnings.catch_warnings(action="ignore"):
            recogniser = self._load(folder)
            return [self.call.transcribe(recogniser, samples) for samples in clips]
