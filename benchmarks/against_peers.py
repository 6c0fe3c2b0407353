"""Each recipe's race: its peers, its batch, and what the peers are given."""

import torch
from race import Entry

from halfstep.data.batching.padding import stacked
from halfstep.recipes.wav2vec2.recipe import DEFAULT as WAV2VEC2
from halfstep.recipes.whisper.recipe import DEFAULTS as WHISPERS


def _fields(*names: str):
    return lambda recipe, clips: {n: getattr(recipe.data.collate(clips), n) for n in names}


def _waves(recipe, clips: list) -> dict:
    prompt = recipe.loss.keywords.get("prompt", [])[1:]  # the Trainer adds the first token
    labels = [[*prompt, *clip.labels] for clip in clips]
    return {
        "waves": stacked([clip.samples for clip in clips]),
        "lengths": [len(clip.samples) for clip in clips],
        "labels": stacked(labels, torch.long),
        "label_lengths": list(map(len, labels)),
    }


def _sentences(recipe, clips: list) -> dict:
    batch = recipe.data.collate(sorted(clips, key=lambda clip: -len(clip.text)))
    stops = torch.arange(batch.mels.shape[1]) >= torch.tensor(batch.lengths)[:, None] - 1
    own = {name: getattr(batch, name) for name in ("text", "text_lengths", "lengths")}
    return own | {"mels": batch.mels.mT.contiguous(), "stops": stops.float()}


def fine_tuning(recipe: str, model, batches: int, **options) -> Entry:
    peers, options = ("Trainer", "Trainer/defaults"), {"start_from": model, **options}
    return Entry(
        recipe, "trainer", peers, 8, batches, _waves, lambda _: {"model": str(model)}, options
    )


ENTRIES = {
    "conformer": Entry(
        "conformer",
        "conformer",
        ("torchaudio", "speechbrain"),
        clips=32,
        batches=2,
        arrays=_fields("features", "lengths", "labels", "label_lengths"),
        facts=lambda recipe: {"classes": recipe.model.head.out_features},
        options={"preset": "base"},
    ),
    "wav2vec2": fine_tuning("wav2vec2", WAV2VEC2, batches=4),
    "whisper": fine_tuning("whisper", WHISPERS["cpu"], batches=2, language="en"),
    "tacotron2": Entry(
        "tacotron2",
        "tacotron2",
        ("torchaudio", "torchaudio/fp32"),
        clips=16,
        batches=2,
        arrays=_sentences,
        options={"preset": "base"},
        precisions=("auto", "fp32"),
        same_batches=True,
    ),
    "wavernn": Entry(
        "wavernn",
        "wavernn",
        ("torchaudio",),
        clips=32,
        batches=1,
        arrays=_fields("mels", "labels"),
        options={"preset": "base", "mode": "raw"},
    ),
}
