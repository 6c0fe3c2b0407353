"""``halfstep export``."""

import itertools
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from halfstep.commands.shared.command import Invocation, ModelCommand
from halfstep.engine.options import RunOptions
from halfstep.recipes import registry
from halfstep.runtime.errors import UsageError
from halfstep.runtime.flags import flag
from halfstep.runtime.system import files
from halfstep.runtime.system.console import printable, say

_MODEL_FILE_SUFFIXES = (".onnx", ".bin", ".gguf", ".safetensors", ".pt", ".pth", ".ckpt")


@dataclass(frozen=True, kw_only=True)
class Export(ModelCommand):
    """Write a model for the program that will run it, or a synthesizer's mels for a vocoder."""

    name = "export"
    run_flags = ("columns", "encoding", "device")

    out: Path = flag(help="A new folder.")
    format: Literal["transformers", "ctranslate2", "ggml", "onnx", "piper"] | None = flag(
        None,
        help="transformers, which is the default for a fine-tuned model; ctranslate2 for "
        "faster-whisper; ggml for whisper.cpp; onnx for ONNX Runtime and sherpa-onnx; piper "
        "for an end-to-end voice.",
    )
    adapter: bool = flag(False, help="Write only the adapters of a run with --lora, for peft.")
    compare_on: tuple[Path, ...] = flag(
        (),
        help="Audio files or a corpus, on which the export is compared with the model. By default "
        "a few clips of the run's data.",
        metavar="DATA...",
    )
    mels_of: tuple[Path, ...] = flag(
        (),
        help="For a synthesizer: a corpus, whose teacher-forced mels a vocoder can then train on.",
        metavar="DATA...",
    )

    def run(self, invocation: Invocation) -> None:
        """Write the folder whole or not at all, and print how to use it."""
        from halfstep.recipes import loading
        from halfstep.recipes.capabilities import Exporter
        from halfstep.recipes.common.synthesis import MelSynthesizer
        from halfstep.recipes.exporting import formats
        from halfstep.recipes.store import saved

        if self.out.suffix.lower() in _MODEL_FILE_SUFFIXES:
            raise UsageError(
                "An export is a folder of several files, which you can rename afterwards. Give "
                f"--out {self.out.with_suffix('')}, without {self.out.suffix}."
            )
        saved.require_new_folder(self.out)
        recipe = loading.recipe_of(self.model, self.recipe)
        spec = registry.spec(recipe)
        name = self.format or formats.DEFAULT
        if self.mels_of:
            if self._asks_for_a_format:
                raise UsageError("With --mels-of, leave out --format, --adapter and --compare-on.")
            if not spec.offers(MelSynthesizer):
                raise formats.unsuitable_error(self.model, recipe, "with --mels-of")
            self._write_mels(recipe, invocation.options_for(recipe))
        elif name in formats.classes_for(self.model, recipe):
            self._write_format(name, recipe, invocation)
        elif spec.offers(Exporter) and not self._asks_for_a_format:
            self._write_as_recipe_says(recipe, invocation.options_for(recipe))
        else:
            raise formats.unsuitable_error(self.model, recipe, f"as {name}")

    @property
    def _asks_for_a_format(self) -> bool:
        return bool(self.format or self.adapter or self.compare_on)

    def _write_format(self, name: str, recipe: str, invocation: Invocation) -> None:
        from halfstep.recipes.exporting import adapter_format, formats
        from halfstep.recipes.exporting.job import Job

        if self.adapter and name != formats.DEFAULT:
            raise UsageError(f"{name} has no place for an adapter. Without --adapter it is merged.")
        if self.adapter:
            adapter_format.require_lora(self.model)
        writer = formats.classes_for(self.model, recipe)[name]
        job = Job(
            model=self.model,
            recipe=recipe,
            format=adapter_format.AdapterFormat if self.adapter else writer,
            out=self.out,
            options=invocation.options_for(recipe),
            compare_on=self.compare_on,
            arguments=invocation.arguments,
        )
        usages, comparisons = job.run()
        blocks = [[f"# In {usage.program}:", *usage.lines] for usage in usages]
        if not self._asks_for_a_format and usages[0].is_pipeline:
            # Scripts rely on this one line, and on status 0 once the folder is written.
            for line in itertools.chain.from_iterable(blocks):
                say(line)
            print(f"pipeline('automatic-speech-recognition', model={str(self.out)!r}) loads it.")
            return
        print("\n\n".join("\n".join(map(printable, lines)) for lines in blocks))
        if any(comparison.outcome == "fails" for comparison in comparisons):
            sys.exit(1)

    def _write_as_recipe_says(self, recipe: str, options: RunOptions) -> None:
        import torch

        from halfstep.recipes import loading
        from halfstep.recipes.capabilities import Exporter

        exporter = loading.load(self.model, Exporter, options, recipe)
        in_fp32 = loading.in_fp32(exporter.model)
        with files.new_folder(self.out) as folder, torch.no_grad(), in_fp32:
            folder.mkdir(parents=True)
            exporter.export(folder)
        print(exporter.export_hint(self.out))

    def _write_mels(self, recipe: str, options: RunOptions) -> None:
        import torch

        from halfstep.recipes import loading
        from halfstep.recipes.common import forced_mels
        from halfstep.recipes.common.synthesis import MelSynthesizer

        synthesizer = loading.load(self.model, MelSynthesizer, options, recipe)
        in_fp32 = loading.in_fp32(synthesizer.model)
        with files.new_folder(self.out) as folder, torch.no_grad(), in_fp32:
            synthesizer.export_mels(replace(options, data=self.mels_of), folder)
        print(forced_mels.training_command(self.out))
