"""A recipe of your own, with its own flags and a model that several commands take.

    halfstep train examples/own_recipe_with_flags.py:SPEC --help
    halfstep train examples/own_recipe_with_flags.py:SPEC LIST.csv --hidden-size 96 --out run
    halfstep evaluate run TEST.csv
    halfstep transcribe run recording.wav
    halfstep embed run recording.wav
    halfstep export run --out exported

It trains on the data and the loss of ``own_recipe.py``, which is the shorter way to start.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
import own_recipe
import soxr
import torch
from safetensors.torch import save_file
from torch import nn

from halfstep import Embedder, Examples, Exporter, Recipe, RecipeSpec, Recogniser, RunOptions, flag


@dataclass(frozen=True, kw_only=True)
class RnnOptions(RunOptions):
    """Each field is a flag. The run stores it, and ``on_resume`` says whether it may change."""

    hidden_size: int = flag(64, help="The recurrent layer's width.", on_resume="fixed", above=0)
    cell: Literal["lstm", "gru"] = flag("lstm", help="The kind of cell.", on_resume="fixed")
    weight_decay: float = flag(0.01, help="AdamW's weight decay.", on_resume="guarded", at_least=0)


class Network(nn.Module):
    """A recurrent layer over spectrogram frames, with a CTC head."""

    def __init__(self, options: RnnOptions) -> None:
        super().__init__()
        layer = nn.LSTM if options.cell == "lstm" else nn.GRU
        self.rnn = layer(own_recipe.BINS, options.hidden_size, batch_first=True)
        self.head = nn.Linear(options.hidden_size, len(own_recipe.LETTERS))

    def encode(self, frames: torch.Tensor) -> torch.Tensor:
        """Turn ``(batch, time, bins)`` frames into ``(batch, time, hidden_size)`` states."""
        states, _ = self.rnn(frames.to(self.head.weight.device))
        return states

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        """Give ``(batch, time, letters)`` log-probabilities."""
        return self.head(self.encode(frames)).log_softmax(-1)


def build(options: RnnOptions) -> Recipe:
    """Make all that a run trains with."""
    train = own_recipe.Clips(options.data)
    valid = own_recipe.Clips(options.valid)
    model = Network(options).to(options.device)
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=options.lr or 1e-2, weight_decay=options.weight_decay
    )
    return Recipe(
        model=model,
        optimizer=optimizer,
        loss=own_recipe.loss,
        data=Examples(train, train.seconds, own_recipe.collate),
        evaluate=valid.mean_loss if options.valid else None,
        batch_seconds=10,
    )


class TrainedRnn(Recogniser, Embedder, Exporter):
    """The model in use. Each base class is a capability, which brings its commands."""

    def __init__(self, model: Network) -> None:
        self.model = model

    @classmethod
    def create(cls, folder: Path, options: RnnOptions) -> Self:
        """Make the network with the run's own options. halfstep then loads its weights."""
        return cls(Network(options))

    def transcribe(self, samples: np.ndarray, sample_rate: int) -> str:
        """For ``transcribe``, ``evaluate`` and ``study``."""
        return own_recipe.transcribe(self.model, samples, sample_rate)

    def embed(self, samples: np.ndarray, sample_rate: int) -> np.ndarray:
        """For ``embed``: the mean of the states over time."""
        samples = soxr.resample(samples, sample_rate, own_recipe.SAMPLE_RATE)
        [states] = self.model.encode(own_recipe.features(samples)[None])
        return states.mean(0).cpu().numpy()

    def export(self, folder: Path) -> None:
        """For ``export``: the weights and the alphabet."""
        save_file(self.model.cpu().state_dict(), folder / "weights.safetensors")
        (folder / "letters.txt").write_text(own_recipe.LETTERS)


SPEC = RecipeSpec(options=RnnOptions, build=build, loaded=TrainedRnn)
