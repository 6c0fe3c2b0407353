"""One export: load the model, write it, try it in its consumers, and describe it."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from halfstep.engine.options import RunOptions
from halfstep.recipes import loading
from halfstep.recipes.capabilities import LoadedModel, Recogniser
from halfstep.recipes.common.recognition import TimedRecogniser
from halfstep.recipes.exporting import card, clips
from halfstep.recipes.exporting.comparison import Comparison, compare
from halfstep.recipes.exporting.format import Format, Usage
from halfstep.recipes.exporting.piper_format import PiperFormat
from halfstep.recipes.registry import spec
from halfstep.runtime.system import extras, files
from halfstep.runtime.system.console import say


@dataclass(frozen=True, kw_only=True)
class Job:
    """What ``halfstep export`` was asked for."""

    model: Path
    recipe: str
    format: type[Format]
    out: Path
    options: RunOptions
    compare_on: Sequence[Path]
    arguments: Sequence[str]
    """The command line after ``halfstep``, for the model card."""

    def run(self) -> tuple[list[Usage], list[Comparison]]:
        """Write the folder whole or not at all. Give the lines that load it, and how it did."""
        for package in self.format.packages:
            extras.require(package, "This format", package)
        export = self.format(self._load(), self.model)
        some_clips = self._clips_for(export)

        in_fp32 = loading.in_fp32(export.loaded.model)
        with files.new_folder(self.out) as folder, torch.no_grad(), in_fp32:
            folder.mkdir(parents=True)
            export.write(folder)
            export.refer_to(folder, self.out)
            comparisons = [compare(consumer, some_clips) for consumer in export.consumers(folder)]
            text = card.text(export, self.out.resolve().name, self.arguments, comparisons)
            (folder / card.FILE).write_bytes(text.encode(errors="backslashreplace"))
            _give_usual_permissions(folder)
        for note in export.notes():
            say(note)
        return export.usage(self.out), comparisons

    def _clips_for(self, export: Format) -> clips.Clips:
        if isinstance(export, PiperFormat):
            return export.sentences_to_try(self.compare_on, self.options)
        rate = export.sample_rate
        if self.compare_on:
            chosen = clips.given(self.compare_on, self.options, rate)
        else:
            chosen = clips.found(self.model, rate)
        if isinstance(export.loaded, TimedRecogniser):
            return chosen.cut_to(int(export.loaded.window_seconds * rate))
        return chosen

    def _load(self) -> LoadedModel:
        """Open a recogniser as ``transcribe`` does, with the search that it comes with."""
        if spec(self.recipe).offers(Recogniser):
            return loading.load_recogniser(self.model, self.options, recipe=self.recipe)
        return loading.load(self.model, self.format.capability, self.options, self.recipe)


def _give_usual_permissions(folder: Path) -> None:
    """Make every file as open as the card is. safetensors lets only the owner read its files."""
    for path in folder.rglob("*"):
        if path.is_file():
            with suppress(OSError):  # a file system without permissions
                shutil.copymode(folder / card.FILE, path)
