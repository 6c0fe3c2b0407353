"""``halfstep export``."""

from dataclasses import dataclass, replace
from pathlib import Path

from halfstep.commands.shared.command import Invocation, ModelCommand
from halfstep.recipes import registry
from halfstep.runtime.errors import UsageError
from halfstep.runtime.flags import flag
from halfstep.runtime.system import files


@dataclass(frozen=True, kw_only=True)
class Export(ModelCommand):
    """Write a fine-tuned model for transformers, or a synthesizer's mels for a vocoder."""

    name = "export"
    run_flags = ("columns", "encoding", "device")

    out: Path = flag(help="A new folder.")
    mels_of: tuple[Path, ...] = flag(
        (),
        help="For a synthesizer: a corpus, whose teacher-forced mels a vocoder can then train on.",
        metavar="DATA...",
    )

    def run(self, invocation: Invocation) -> None:
        """Write the folder whole or not at all, and print how to use it."""
        import torch

        from halfstep.recipes import loading
        from halfstep.recipes.capabilities import Exporter
        from halfstep.recipes.common import forced_mels
        from halfstep.recipes.common.synthesis import MelSynthesizer
        from halfstep.recipes.store import saved

        saved.require_new_folder(self.out)
        recipe = loading.recipe_of(self.model, self.recipe)
        if not registry.spec(recipe).offers(MelSynthesizer if self.mels_of else Exporter):
            raise UsageError(
                f"{self.model} is a model of {recipe}. Those of "
                f"{' and '.join(registry.offering(Exporter))} are exported as they are, and those "
                f"of {' and '.join(registry.offering(MelSynthesizer))} with --mels-of DATA. Any "
                f"PyTorch program reads {saved.WEIGHTS}."
            )
        options = invocation.options_for(recipe)

        if self.mels_of:
            synthesizer = loading.load(self.model, MelSynthesizer, options, recipe)
            in_fp32 = loading.in_fp32(synthesizer.model)
            with files.new_folder(self.out) as folder, torch.no_grad(), in_fp32:
                synthesizer.export_mels(replace(options, data=self.mels_of), folder)
            print(forced_mels.training_command(self.out))
        else:
            exporter = loading.load(self.model, Exporter, options, recipe)
            in_fp32 = loading.in_fp32(exporter.model)
            with files.new_folder(self.out) as folder, torch.no_grad(), in_fp32:
                folder.mkdir(parents=True)
                exporter.export(folder)
            print(exporter.export_hint(self.out))
