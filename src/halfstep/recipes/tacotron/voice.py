"""A Tacotron with its symbols and mel settings: what a run folder stands for."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from halfstep.data.audio import Floats
from halfstep.data.features.mel_settings import MelSettings
from halfstep.data.text import symbols as text
from halfstep.data.text.symbols import Symbols
from halfstep.models.tacotron.synthesizer import Synthesizer
from halfstep.models.tacotron.tacotron1 import Tacotron, TacotronConfig
from halfstep.models.tacotron.tacotron2 import Tacotron2, Tacotron2Config
from halfstep.recipes.common.synthesis import MAX_TEXT_CHARACTERS
from halfstep.recipes.store import description
from halfstep.recipes.tacotron.presets import Shape
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say

_SHAPES: dict[str, Any] = {"tacotron2": Tacotron2Config, "tacotron": TacotronConfig}


@dataclass(frozen=True)
class Description:
    shape: Shape
    mels: MelSettings
    symbols: Symbols
    seconds_per_symbol: float = 0.15
    """Slow speech. Twice that means that the decoder has failed to stop."""
    most_characters: int = 200
    """The longest text that it knows, and is given at once."""

    def file(self) -> dict[str, bytes]:
        kind = next(name for name, shape in _SHAPES.items() if isinstance(self.shape, shape))
        return description.file(kind=kind, **dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "Description":
        def parse(saved: dict[str, Any]) -> Description:
            kinds = {"shape": _SHAPES[saved.pop("kind")], "mels": MelSettings, "symbols": Symbols}
            return cls(**saved | {k: description.rebuilt(kinds[k], saved[k]) for k in kinds})

        return description.read(folder, parse)

    def model(self) -> Synthesizer:
        sizes = len(self.symbols.table), self.mels.bands
        if isinstance(self.shape, Tacotron2Config):
            return Tacotron2(self.shape, *sizes)
        return Tacotron(self.shape, *sizes)

    @property
    def speaker(self) -> int:
        return getattr(self.shape, "speaker", 0)

    def to_model(self, mels: Floats) -> Floats:
        """fatchord's mels are stored in [0, 1], and modelled in [-4, 4]."""
        return np.asarray(8 * mels - 4, np.float32) if self.mels.scale == "unit" else mels

    def from_model(self, mels: Floats) -> Floats:
        if self.mels.scale == "log":
            return mels
        mels = np.clip(mels, -4, 4)
        return np.asarray((mels + 4) / 8, np.float32) if self.mels.scale == "unit" else mels


@dataclass(frozen=True)
class Sentence:
    text: str
    mels: Floats
    attention: Floats
    stopped: bool


@dataclass
class Voice:
    described: Description
    model: Synthesizer

    def say(self, cleaned: str, numbers: list[int], speaker: Floats | None) -> Sentence:
        known, device = self.described, self.model.frames.weight.device
        most = (2 * known.seconds_per_symbol * len(numbers) + 1) * known.mels.frames_per_second
        vector = None if speaker is None else torch.from_numpy(speaker).to(device)
        spoken, stopped = self.model.speak(torch.tensor(numbers, device=device), vector, int(most))
        mels = known.from_model(spoken.mels[0].cpu().numpy())
        return Sentence(cleaned, mels, spoken.attention[0].cpu().numpy(), stopped)

    def sentences(self, written: str) -> list[tuple[str, list[int]]]:
        """The parts that a text is spoken in. A blank line ends one too."""
        if len(written) > MAX_TEXT_CHARACTERS:
            raise UsageError(f"The text is over the limit of {MAX_TEXT_CHARACTERS:,} characters.")
        symbols, most = self.described.symbols, self.described.most_characters
        cleaned = [s for p in _paragraphs(written) for s in text.sentences(symbols.clean(p), most)]
        spelled = symbols.spell(cleaned)
        missing = symbols.missing(spelled)
        if unspoken := list(filter(text.is_spoken, missing)):
            say(f"The model has no symbol for {' '.join(unspoken[:40])}, so those are not spoken.")
        pairs = zip(cleaned, spelled, strict=True)
        found = [
            (c, symbols.encode(s)) for c, s in pairs if any(map(text.is_spoken, {*s} - {*missing}))
        ]
        if not found:
            raise UsageError("The text holds nothing that this model can speak.")
        return found


def _paragraphs(written: str) -> Iterator[str]:
    lines = ("\n" if not line.strip() else f" {line}" for line in written.splitlines())
    return filter(str.strip, "".join(lines).split("\n"))
