"""A recipe of your own: ``halfstep train examples/own_recipe.py:build LIST.csv --out run``.

A small recurrent recogniser on a list with ``path`` and ``text`` columns. It gets mixed precision,
recovery from NaN, exact resume, several devices and the report, as a built-in recipe does.
``own_recipe_with_flags.py`` adds flags and more commands.
"""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr
import torch
import torch.nn.functional as F
from torch import nn

from halfstep import Examples, Loss, Options, Recipe

LETTERS = "_ abcdefghijklmnopqrstuvwxyz'"  # the first is CTC's blank
SAMPLE_RATE = 16000
WINDOW = 400
HOP = 320
BINS = WINDOW // 2 + 1


def features(samples: np.ndarray) -> torch.Tensor:
    """Give the ``(time, bins)`` log spectrogram of audio at ``SAMPLE_RATE``."""
    window = torch.hann_window(WINDOW)
    spectrum = torch.stft(torch.as_tensor(samples), WINDOW, HOP, window=window, return_complex=True)
    return spectrum.abs().T.log1p()


class Clip(NamedTuple):
    """One utterance."""

    id: str
    features: torch.Tensor
    labels: torch.Tensor


class Clips:
    """The utterances of some lists, with their lengths in ``seconds``."""

    def __init__(self, lists: tuple[Path, ...]) -> None:
        self.paths = []
        self.texts = []
        for list_path in lists:
            for row in csv.DictReader(list_path.read_text(encoding="utf-8").splitlines()):
                self.paths.append(list_path.parent / row["path"])
                self.texts.append(row["text"].lower())
        self.seconds = [soundfile.info(path).duration for path in self.paths]

    def __getitem__(self, index: int) -> Clip:
        samples, sample_rate = soundfile.read(self.paths[index], dtype="float32")
        samples = soxr.resample(samples, sample_rate, SAMPLE_RATE)
        labels = torch.tensor([LETTERS.index(letter) for letter in self.texts[index]])
        return Clip(self.paths[index].name, features(samples), labels)

    def mean_loss(self, model: nn.Module) -> dict[str, float]:
        """Give the model's loss for each letter, as a validation's scores."""
        losses = [loss(model, collate([clip])) for clip in self]
        total = sum(one.total.item() for one in losses)
        return {"loss": total / sum(one.count for one in losses)}


def collate(clips: list[Clip]) -> dict:
    """Pad clips into a batch. halfstep names a bad example by the field ``ids``."""
    return {
        "ids": [clip.id for clip in clips],
        "features": nn.utils.rnn.pad_sequence([clip.features for clip in clips], batch_first=True),
        "lengths": [len(clip.features) for clip in clips],
        "labels": nn.utils.rnn.pad_sequence([clip.labels for clip in clips], batch_first=True),
        "label_lengths": [len(clip.labels) for clip in clips],
    }


class Model(nn.Module):
    """An LSTM with a CTC head."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(BINS, 64, batch_first=True)
        self.head = nn.Linear(64, len(LETTERS))

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        """Turn ``(batch, time, bins)`` frames into ``(batch, time, letters)`` log-probabilities."""
        states, _ = self.lstm(frames.to(self.head.weight.device))
        return self.head(states).log_softmax(-1)


def loss(model: nn.Module, batch: dict) -> Loss:
    """Give the CTC loss as a sum with its count, which lets halfstep split the batch."""
    log_probs = model(batch["features"]).transpose(0, 1)
    labels = batch["labels"].to(log_probs.device)
    total = F.ctc_loss(log_probs, labels, batch["lengths"], batch["label_lengths"], reduction="sum")
    return Loss(total, count=sum(batch["label_lengths"]))


def transcribe(model: nn.Module, samples: np.ndarray, sample_rate: int) -> str:
    """Decode a recording greedily."""
    samples = soxr.resample(samples, sample_rate, SAMPLE_RATE)
    [log_probs] = model(features(samples)[None])
    path = log_probs.argmax(-1).unique_consecutive()
    return "".join(LETTERS[letter] for letter in path if letter != 0)


def build(options: Options) -> Recipe:
    """Make all that a run trains with."""
    train = Clips(options.data)
    valid = Clips(options.valid)
    model = Model().to(options.device)
    return Recipe(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), options.lr or 1e-2),
        loss=loss,
        data=Examples(train, train.seconds, collate),
        evaluate=valid.mean_loss if options.valid else None,
        transcribe=transcribe,
        batch_seconds=10,
    )
