"""The commands of synthesis and voice cloning."""

import io
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro
from tyro.conf import Positional

from halfstep.cli.common import Audio, Model, OnDevice, for_each, options_of, require
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.files import outputs_in, require_writable, write_output


def _targets(inputs: Sequence[str], out: Path, suffix: str) -> dict[str, Path]:
    """``out`` is the file itself for one input, and otherwise a folder."""
    if out.suffix.lower() != suffix:
        if out.suffix and not out.is_dir():
            raise UsageError(f"--out is a {suffix} file or a folder, not a {out.suffix} file.")
        return outputs_in(out, inputs, suffix)
    if len(inputs) > 1:
        raise UsageError(f"Several inputs need a {suffix} file each. Give --out a folder.")
    if out.resolve() == Path(inputs[0]).resolve():
        raise UsageError(f"{out} is the input too. Give another --out.")
    require_writable(out)
    return {inputs[0]: out}


@dataclass(frozen=True)
class Speak(OnDevice):
    """Turn text into a WAV file."""

    model: Model
    """A tacotron2 or tacotron model."""
    text: Annotated[Positional[str], tyro.conf.arg(metavar="TEXT")]
    """What to say, of any length, or - for standard input. Phones may stand in {braces}."""
    out: Path
    """The WAV file."""
    vocoder: Path | None = None
    """A wavernn model. Without one, Griffin-Lim makes the audio."""
    voice: tuple[Path, ...] = ()
    """Recordings of the voice to speak in, used with its owner's consent."""
    encoder: Path | None = None
    """The speaker encoder, for an imported synthesizer that has none of its own."""
    seed: int = 0
    """The same seed gives the same audio."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.data.features.waveform import wav_bytes
        from halfstep.data.text.textfile import decode
        from halfstep.recipes.speaking import speak
        from halfstep.recipes.tacotron.voice import MAX_TEXT_CHARACTERS

        if self.out.suffix.lower() != ".wav":
            raise UsageError(f"--out names a WAV file, so it ends in .wav, unlike {self.out}.")
        if self.out.resolve() in [path.resolve() for path in self.voice]:
            raise UsageError(f"{self.out} is the voice's recording too. Give another --out.")
        require_writable(self.out)
        text = self.text
        if text == "-":
            text = decode(sys.stdin.buffer.read(4 * MAX_TEXT_CHARACTERS + 8), "Standard input")
        samples, rate = speak(self.model, text, self.vocoder, self.voice, options_of(self))
        write_output(self.out, wav_bytes(samples, rate))
        print(f"{self.out}\t{len(samples) / rate:.2f} s")


@dataclass(frozen=True)
class Vocode(OnDevice):
    """Turn mels, or audio by way of its mels, into WAV files."""

    model: Model
    """A wavernn model."""
    audio: Annotated[Positional[tuple[str, ...]], tyro.conf.arg(metavar="FILE...")]
    """Audio files, or .npy files of mels."""
    out: Path
    """A WAV file, or a folder."""
    seed: int = 0
    """The same seed gives the same audio."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.data.features.waveform import wav_bytes
        from halfstep.recipes.speaking import resynthesizer

        require(self.audio, "at least one audio or .npy file")
        targets = _targets(self.audio, self.out, ".wav")
        vocode = resynthesizer(self.model, options_of(self))

        def write(name: str) -> None:
            samples, rate = vocode(Path(name))
            write_output(targets[name], wav_bytes(samples, rate))
            print(f"{targets[name]}\t{len(samples) / rate:.2f} s", flush=True)

        for_each(self.audio, "vocode", write)


@dataclass(frozen=True)
class Embed(OnDevice):
    """Print a JSON line with each recording's speaker embedding, or write .npy files."""

    model: Model
    """A speaker-encoder model."""
    audio: Audio
    """Audio files."""
    out: Path | None = None
    """A .npy file, which gets a row for each of several recordings, or a folder."""

    def run(self, _: Sequence[str]) -> None:
        import numpy as np

        from halfstep.recipes import speaking, using

        require(self.audio, "at least one audio file")
        is_table = len(self.audio) > 1 and self.out is not None and self.out.suffix == ".npy"
        targets = _targets(self.audio, self.out, ".npy") if self.out and not is_table else {}
        if is_table and self.out:
            require_writable(self.out)
        encoder, rows = using.load(self.model, options_of(self), ("speaker-encoder",)), []

        def save(path: Path, array: Any) -> None:
            np.save(content := io.BytesIO(), array)
            write_output(path, content.getvalue())
            print(path, flush=True)

        def embed(name: str) -> None:
            rows.append(speaking.embed(encoder, Path(name)))
            if targets:
                save(targets[name], rows[-1])
            elif not self.out:
                print(json.dumps({"path": name, "embedding": rows[-1].tolist()}), flush=True)

        for_each(self.audio, "embed", embed)
        if is_table and self.out:
            save(self.out, np.stack(rows))


@dataclass(frozen=True)
class Import:
    """Make a model folder of a checkpoint of NVIDIA's, fatchord's or SV2TTS's code."""

    file: Annotated[Positional[Path], tyro.conf.arg(metavar="FILE")]
    """The checkpoint. Nothing that is pickled in it is run."""
    out: Path
    """A new folder for the model."""
    features: str | None = None
    """nvidia, fatchord or sv2tts, if its mel settings are another project's."""
    sample_rate: int | None = None
    """If it was not its project's default."""
    hop: int | None = None
    """If it was not its project's default."""
    linear: bool = False
    """A RAW vocoder that was trained without mu-law."""
    symbols: Path | None = None
    """A JSON list of a synthesizer's symbols, if its table was changed."""
    encoder: Path | None = None
    """An imported speaker encoder, to keep with SV2TTS's synthesizer."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.recipes.importing.convert import convert

        print("\n".join(convert(self.file, self.out, options_of(self), self.linear, self.symbols)))
