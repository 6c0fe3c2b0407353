"""What the peers' whole training runs share: their flags, their lists, and their log of WERs."""

import argparse
import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import torch

from halfstep.data import audio
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding import scoring

SAMPLE_RATE = 16_000
IGNORED_LABEL = -100


class Clip(NamedTuple):
    """An utterance, in memory."""

    samples: np.ndarray
    text: str


def parse_arguments(description: str, lr: float, epochs: int) -> argparse.Namespace:
    """Read the flags, which are named as those of ``halfstep train``."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="a TSV list with the columns path and text")
    parser.add_argument("--valid", type=Path, help="another such list")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--lr", type=float, default=lr)
    parser.add_argument("--epochs", type=int, default=epochs)
    return parser.parse_args()


def read_clips(listing: Path | None) -> list[Clip]:
    """Read a list and its audio. Without a list there are no clips."""
    if listing is None:
        return []
    clips = []
    with listing.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
            samples, rate = soundfile.read(listing.parent / row["path"], dtype="float32")
            clips.append(Clip(audio.resample(samples, rate, SAMPLE_RATE), row["text"]))
    return clips


def has_bf16() -> bool:
    """Tell whether the processor multiplies in bf16."""
    return torch.cpu.get_capabilities().get("avx512_bf16", False)


def log_wer(out: Path, references: Sequence[str], hypotheses: Sequence[str]) -> float:
    """Score texts as halfstep does, and add the WER to a log like halfstep's."""
    normalise = Normaliser(language="en").for_scoring
    pairs = zip(map(normalise, references), map(normalise, hypotheses), strict=True)
    wer = scoring.error_rates(scoring.count_errors(pairs))["wer"]
    with (out / "metrics.jsonl").open("a") as log:
        print(json.dumps({"valid_wer": wer}), file=log)
    return wer
