"""``halfstep import``."""

from dataclasses import dataclass
from pathlib import Path

from halfstep.commands.shared.command import Command, Invocation
from halfstep.runtime.flags import argument, flag


@dataclass(frozen=True, kw_only=True)
class Import(Command):
    """Convert a Piper voice, or another project's checkpoint, into a model folder.

    NVIDIA's, fatchord's and SV2TTS's checkpoints record no mel settings, so their projects'
    defaults are assumed, unless flags say otherwise. HiFi-GAN's g_STEP brings the config.json and
    the do_STEP that are beside it.
    """

    name = "import"
    run_flags = ("encoding",)

    file: Path = argument(
        "FILE",
        help="The checkpoint. Nothing that is pickled in it is run. Or a Piper voice: its ONNX "
        "file, or a name such as en_US-ljspeech-medium.",
    )
    out: Path = flag(help="A new folder for the model.")
    linear: bool = flag(False, help="For a RAW vocoder that was trained without mu-law.")
    symbols: Path | None = flag(
        None,
        help="A JSON list of a synthesizer's symbols, if its table was changed. For Piper, the "
        "voice's JSON, if that is not beside it.",
        metavar="FILE",
    )

    def run(self, invocation: Invocation) -> None:
        """Convert the checkpoint, and print what was found in it and what was assumed."""
        from halfstep.recipes.importing.convert import convert

        lines = convert(self.file, self.out, invocation.values, self.linear, self.symbols)
        print("\n".join(lines))
