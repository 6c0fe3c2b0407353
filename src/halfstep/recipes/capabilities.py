"""What a trained model can do. Commands ask a model for these, and never for its recipe's name.

Audio is mono ``float32`` samples in [-1, 1]. A model may have several capabilities.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from torch import nn

from halfstep.recipes.store import saved
from halfstep.runtime.errors import unknown_name_error

if TYPE_CHECKING:
    from halfstep.data.features.mel_settings import MelSettings

Floats = NDArray[np.float32]


class LoadedModel(ABC):
    """A trained model in use: the network, with whatever else it needs, such as a vocabulary."""

    model: nn.Module
    """The network that the recipe trains. halfstep loads its weights and moves it to the device."""
    usual_format: ClassVar[str | None] = None
    """The ``--format`` of ``export`` that a finished run suggests."""

    @classmethod
    @abstractmethod
    def create(cls, folder: Path, options: Any) -> Self:
        """Make the model of a run, still without its weights.

        Args:
            folder: The run or model folder, which holds the recipe's ``Recipe.files``.
            options: Those that the run was trained with, and the ``device`` to use now.
        """

    @classmethod
    def load(cls, path: Path, options: Any) -> Self:
        """Open a run, a checkpoint or a model folder, in evaluation mode on ``options.device``."""
        stored = saved.read_model(path)
        trained_with = stored.config.options_as(type(options))
        loaded = cls.create(stored.folder, replace(trained_with, device=options.device))
        stored.load_into(loaded.model)
        loaded.model.to(options.device).eval()
        return loaded


class Recogniser(LoadedModel):
    """A model that ``halfstep transcribe``, ``evaluate`` and ``study`` take."""

    @abstractmethod
    def transcribe(self, samples: Floats, sample_rate: int) -> str:
        """Give the text of a recording, which comes at its own sample rate."""


class Synthesizer(LoadedModel):
    """A model that ``halfstep speak`` takes."""

    @abstractmethod
    def speak(self, text: str, seed: int) -> tuple[Floats, int]:
        """Give the speech of a text, and its sample rate."""


class Vocoder(LoadedModel):
    """A model that ``halfstep vocode`` and ``speak --vocoder`` take."""

    features: str = "nvidia"
    """The mel settings that it was trained on: ``nvidia``, ``fatchord`` or ``sv2tts``."""

    @abstractmethod
    def vocode(self, mels: Floats, seed: int) -> Floats:
        """Turn ``(frames, bands)`` mels into ``frames * hop`` samples."""

    @property
    def mel_settings(self) -> "MelSettings":
        """The settings that ``features`` names. Not public: built-in vocoders override it."""
        from halfstep.data.features.mel_settings import PUBLISHED

        if self.features not in PUBLISHED:
            raise unknown_name_error("set of mel features named", self.features, PUBLISHED)
        return PUBLISHED[self.features]

    def mels_of(self, samples: Floats) -> Floats:
        """Give the mels of a recording at the vocoder's sample rate. Not public."""
        return self.mel_settings(samples)


class Embedder(LoadedModel):
    """A model that ``halfstep embed`` takes."""

    @abstractmethod
    def embed(self, samples: Floats, sample_rate: int) -> Floats:
        """Give the embedding vector of a recording, which comes at its own sample rate."""


class Exporter(LoadedModel):
    """A model that ``halfstep export`` takes."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Write the model into an empty folder, for another program to load."""

    def export_hint(self, folder: Path) -> str:
        """Give the line that is printed once the model is in ``folder``."""
        return f"{folder} holds the exported model."
