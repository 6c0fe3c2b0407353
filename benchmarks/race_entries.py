"""Each recipe's race: its peers, its batch size, and the arrays that the peers are given."""

from pathlib import Path

import torch
from race import Entry

from halfstep import Recipe
from halfstep.data.batching.padding import pad_and_stack
from halfstep.recipes.wav2vec2.recipe import DEFAULT_MODEL as DEFAULT_WAV2VEC2
from halfstep.recipes.whisper.recipe import DEFAULT_MODELS as DEFAULT_WHISPERS


def _conformer_batch(recipe: Recipe, clips: list) -> dict:
    batch = recipe.data.collate(clips)
    return {
        "features": batch.features,
        "lengths": batch.lengths,
        "labels": batch.labels,
        "label_lengths": batch.label_lengths,
    }


def _wavernn_batch(recipe: Recipe, clips: list) -> dict:
    batch = recipe.data.collate(clips)
    return {"mels": batch.mels, "labels": batch.labels}


def _waveform_batch(recipe: Recipe, clips: list) -> dict:
    prompt = recipe.loss.keywords.get("prompt", [])[1:]  # the Trainer adds the first token
    labels = [[*prompt, *clip.labels] for clip in clips]
    return {
        "waves": pad_and_stack([clip.samples for clip in clips]),
        "lengths": [len(clip.samples) for clip in clips],
        "labels": pad_and_stack(labels, torch.long),
        "label_lengths": [len(row) for row in labels],
    }


def _tacotron2_batch(recipe: Recipe, clips: list) -> dict:
    """torchaudio wants the longest text first, and mels as ``(batch, bands, frames)``."""
    batch = recipe.data.collate(sorted(clips, key=lambda clip: len(clip.text), reverse=True))
    last_frames = torch.tensor(batch.lengths)[:, None] - 1
    stops = torch.arange(batch.mels.shape[1]) >= last_frames
    return {
        "text": batch.text,
        "text_lengths": batch.text_lengths,
        "lengths": batch.lengths,
        "mels": batch.mels.mT.contiguous(),
        "stops": stops.float(),
    }


def fine_tuning_entry(recipe: str, model: str | Path, batches: int, **options: object) -> Entry:
    """Describe a race against the Hugging Face Trainer, from the same pretrained model."""
    return Entry(
        recipe=recipe,
        script="trainer",
        peers=("Trainer", "Trainer/defaults"),
        clips=8,
        batches=batches,
        peer_batch=_waveform_batch,
        peer_settings=lambda _recipe: {"model": str(model)},
        options={"start_from": model, **options},
    )


ENTRIES = {
    "conformer": Entry(
        recipe="conformer",
        script="conformer",
        peers=("torchaudio", "speechbrain"),
        clips=32,
        batches=2,
        peer_batch=_conformer_batch,
        peer_settings=lambda recipe: {"classes": recipe.model.head.out_features},
        options={"preset": "base"},
    ),
    "wav2vec2": fine_tuning_entry("wav2vec2", DEFAULT_WAV2VEC2, batches=4),
    "whisper": fine_tuning_entry("whisper", DEFAULT_WHISPERS["cpu"], batches=2, language="en"),
    "tacotron2": Entry(
        recipe="tacotron2",
        script="tacotron2",
        peers=("torchaudio", "torchaudio/fp32"),
        clips=16,
        batches=2,
        peer_batch=_tacotron2_batch,
        options={"preset": "base"},
        precisions=("auto", "fp32"),
        same_batches=True,
    ),
    "wavernn": Entry(
        recipe="wavernn",
        script="wavernn",
        peers=("torchaudio",),
        clips=32,
        batches=1,
        peer_batch=_wavernn_batch,
        options={"preset": "base", "mode": "raw"},
    ),
}
