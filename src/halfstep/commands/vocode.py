"""``halfstep vocode``."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from halfstep.commands.shared.command import Invocation, ModelCommand, SeedFlag, require
from halfstep.commands.shared.each_file import for_each, output_paths
from halfstep.runtime.flags import argument, flag
from halfstep.runtime.system import files
from halfstep.runtime.system.console import printable

if TYPE_CHECKING:
    from halfstep.recipes.capabilities import Floats, Vocoder


@dataclass(frozen=True, kw_only=True)
class Vocode(SeedFlag, ModelCommand):
    """Turn mels, or audio by way of its mels, into WAV files, with a vocoder."""

    name = "vocode"
    run_flags = ("device",)

    audio: tuple[str, ...] = argument("FILE...", help="Audio files, or .npy files of mels.")
    out: Path = flag(help="A WAV file, or a folder.")

    def run(self, invocation: Invocation) -> None:
        """Vocode each file, and print the path and length of its result."""
        import torch

        from halfstep.data.audio.writing import wav_bytes
        from halfstep.recipes import loading
        from halfstep.recipes.capabilities import Vocoder

        require(self.audio, "at least one audio or .npy file")
        outputs = output_paths(self.audio, self.out, ".wav")
        vocoder = loading.load(self.model, Vocoder, invocation.run_options(), self.recipe)
        sample_rate = vocoder.mel_settings.sample_rate

        def vocode(name: str) -> None:
            with torch.no_grad():
                samples = self._vocoded(vocoder, Path(name))
            files.write_output(outputs[name], wav_bytes(samples, sample_rate))
            print(f"{printable(outputs[name])}\t{len(samples) / sample_rate:.2f} s", flush=True)

        for_each(self.audio, "vocode", vocode)

    def _vocoded(self, vocoder: "Vocoder", path: Path) -> "Floats":
        from halfstep.data import audio
        from halfstep.recipes.common.synthesis import MAX_RECORDING_SECONDS

        settings = vocoder.mel_settings
        if path.suffix.lower() == ".npy":
            return vocoder.vocode(settings.load(path), self.seed)
        samples, sample_rate = audio.read(path, MAX_RECORDING_SECONDS)
        samples = audio.resample(samples, sample_rate, settings.sample_rate)
        return vocoder.vocode(vocoder.mels_of(samples), self.seed)[: len(samples)]
