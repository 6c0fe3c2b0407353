"""``halfstep speak``."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from halfstep.commands.shared.command import Invocation, ModelCommand, SeedFlag
from halfstep.engine.options import RunOptions
from halfstep.runtime.errors import UsageError
from halfstep.runtime.flags import argument, flag
from halfstep.runtime.system import files

if TYPE_CHECKING:
    from halfstep.recipes.common.synthesis import MelSynthesizer

_MOST_BYTES_A_CHARACTER = 4


@dataclass(frozen=True, kw_only=True)
class Speak(SeedFlag, ModelCommand):
    """Turn text into a WAV file, with a synthesizer."""

    name = "speak"
    run_flags = ("encoding", "device")

    text: str = argument(
        "TEXT",
        help="What to say, of any length, or - for standard input. Write phones in {braces}, "
        "or IPA for an end-to-end voice in [[brackets]].",
    )
    out: Path = flag(help="The WAV file.")
    vocoder: Path | None = flag(
        None, help="A trained vocoder. Without one, Griffin-Lim makes the audio.", metavar="MODEL"
    )
    voice: tuple[Path, ...] = flag(
        (),
        help="Recordings of the voice to speak in, used with its owner's consent.",
        metavar="AUDIO...",
    )
    speaker: str | None = flag(
        None,
        help="End-to-end voices: a speaker's name or number. By default the first.",
        metavar="NAME",
    )
    speed: float | None = flag(
        None, help="End-to-end voices: 1.2 speaks a fifth faster.", at_least=0.2, at_most=5
    )
    noise_scale: float | None = flag(
        None,
        help="End-to-end voices: how much the sound varies. By default the voice's own.",
        at_least=0,
        at_most=2,
    )
    duration_noise: float | None = flag(
        None,
        help="End-to-end voices: how much the rhythm varies. By default the voice's own.",
        at_least=0,
        at_most=2,
    )

    def run(self, invocation: Invocation) -> None:
        """Speak the text, write the file, and print its path and length."""
        import torch

        from halfstep.data.audio.writing import wav_bytes
        from halfstep.recipes import loading
        from halfstep.recipes.capabilities import Synthesizer
        from halfstep.recipes.common.synthesis import (
            AdjustableSynthesizer,
            Delivery,
            MelSynthesizer,
        )

        self._require_usable_output()
        text = self._read_text(invocation.run_options().encoding)
        recipe = loading.recipe_of(self.model, self.recipe)
        loading.require(self.model, recipe, Synthesizer)
        options = invocation.options_for(recipe)
        synthesizer = loading.load(self.model, Synthesizer, options, recipe)
        if isinstance(synthesizer, MelSynthesizer):
            self._attach_vocoder(synthesizer, options.device)
            synthesizer.use_voice(self.voice)
        elif self.vocoder or self.voice:
            raise UsageError(f"{recipe} makes its audio itself. Leave out --vocoder and --voice.")
        delivery = Delivery(
            speaker=self.speaker,
            speed=self.speed,
            noise_scale=self.noise_scale,
            duration_noise=self.duration_noise,
        )
        if isinstance(synthesizer, AdjustableSynthesizer):
            synthesizer.adjust(delivery)
        elif delivery != Delivery():
            raise UsageError(
                f"A model of {recipe} takes no --speaker, --speed, --noise-scale or "
                "--duration-noise. Leave those out."
            )

        with torch.no_grad():
            samples, sample_rate = synthesizer.speak(text, self.seed)
        files.write_output(self.out, wav_bytes(samples, sample_rate))
        print(f"{self.out}\t{len(samples) / sample_rate:.2f} s")

    def _require_usable_output(self) -> None:
        if self.out.suffix.lower() != ".wav":
            raise UsageError(f"--out names a WAV file, so it ends in .wav, unlike {self.out}.")
        if self.out.resolve() in [path.resolve() for path in self.voice]:
            raise UsageError(f"{self.out} is the voice's recording too. Give another --out.")
        files.require_writable(self.out)

    def _read_text(self, encoding: str | None) -> str:
        from halfstep.data.text.textfile import decode
        from halfstep.recipes.common.synthesis import MAX_TEXT_CHARACTERS

        if self.text != "-":
            return self.text
        if sys.stdin is None:
            raise UsageError("Standard input is closed. Give the text itself in place of -.")
        # Room for a byte-order mark, and for one character more, which shows a text to be too long.
        most_bytes = _MOST_BYTES_A_CHARACTER * (MAX_TEXT_CHARACTERS + 2)
        return decode(sys.stdin.buffer.read(most_bytes), "Standard input", encoding)

    def _attach_vocoder(self, synthesizer: "MelSynthesizer", device: str | None) -> None:
        from halfstep.recipes import loading
        from halfstep.recipes.capabilities import Vocoder
        from halfstep.recipes.common import mels

        if self.vocoder is None:
            return
        vocoder = loading.load(self.vocoder, Vocoder, RunOptions(device=device))
        mels.require_same_settings(
            synthesizer.mel_settings,
            vocoder.mel_settings,
            names=f"{self.model} and {self.vocoder}",
            remedy=f"Train a vocoder with --features {self.model}.",
        )
        synthesizer.vocoder = vocoder
