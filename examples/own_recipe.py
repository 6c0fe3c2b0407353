"""A recipe of your own: ``halfstep train examples/own_recipe.py:build LIST.csv --out run``.

A small recurrent recogniser on a list with ``path`` and ``text`` columns. It gets healing, exact
resume, several devices and every command, as a built-in recipe does.
"""

import csv
from pathlib import Path

import soundfile
import torch
import torch.nn.functional as F
from torch import nn

from halfstep import Examples, Loss, Options, Recipe

LETTERS = "_ abcdefghijklmnopqrstuvwxyz'"


def features(samples) -> torch.Tensor:
    window = torch.hann_window(400)
    spectrum = torch.stft(torch.as_tensor(samples), 400, 320, window=window, return_complex=True)
    return spectrum.abs().T.log1p()


class Clips:
    def __init__(self, lists: tuple[Path, ...]) -> None:
        self.rows = [
            (path.parent / row["path"], row["text"].lower())
            for path in lists
            for row in csv.DictReader(path.read_text(encoding="utf-8").splitlines())
        ]
        self.seconds = [soundfile.info(audio).duration for audio, _ in self.rows]

    def __getitem__(self, index: int) -> tuple[str, torch.Tensor, torch.Tensor]:
        audio, text = self.rows[index]
        labels = torch.tensor([LETTERS.index(letter) for letter in text])
        return audio.name, features(soundfile.read(audio, dtype="float32")[0]), labels


def collate(clips: list) -> dict:
    ids, frames, labels = zip(*clips, strict=True)
    return {
        "ids": list(ids),
        "features": nn.utils.rnn.pad_sequence(frames, batch_first=True),
        "lengths": [len(x) for x in frames],
        "labels": nn.utils.rnn.pad_sequence(labels, batch_first=True),
        "label_lengths": [len(y) for y in labels],
    }


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(201, 64, batch_first=True), nn.Linear(64, len(LETTERS))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(x.to(self.head.weight.device))[0]).log_softmax(-1)


def loss(model: Model, batch: dict) -> Loss:
    log_probs, counts = model(batch["features"]).transpose(0, 1), batch["label_lengths"]
    labels = batch["labels"].to(log_probs.device)
    return Loss(
        F.ctc_loss(log_probs, labels, batch["lengths"], counts, reduction="sum"), sum(counts)
    )


def transcribe(model: Model, samples, sample_rate: int) -> str:
    best = model(features(samples)[None])[0].argmax(-1).unique_consecutive()
    return "".join(LETTERS[i] for i in best if i)


def build(options: Options) -> Recipe:
    train, valid = Clips(options.data), Clips(options.valid)
    model = Model().to(options.device)

    def evaluate(model: Model) -> dict[str, float]:
        losses = [loss(model, collate([clip])) for clip in valid]
        return {"loss": sum(x.total.item() for x in losses) / sum(x.count for x in losses)}

    return Recipe(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), options.lr or 1e-2),
        loss=loss,
        data=Examples(train, train.seconds, collate),
        evaluate=evaluate if options.valid else None,
        transcribe=transcribe,
        batch_seconds=10,
    )
