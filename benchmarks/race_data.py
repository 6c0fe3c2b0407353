"""The process that prepares a race: its lists, its feature cache, and the peers' batches.

It writes ``list.csv``, ``valid.csv`` and ``work.npz`` into the race's folder.
"""

import csv
from dataclasses import asdict, replace
from pathlib import Path

import made_up_speech
import numpy as np
import soundfile
import torch
from peers import protocol
from race_entries import Entry
from workloads import FINE_TUNING_RECIPES, build_recipe

from halfstep import Recipe
from halfstep.data.audio.source import Source
from halfstep.data.batching.padding import pad_and_stack
from halfstep.data.corpus.layouts.splits import CorpusReader
from halfstep.data.corpus.records import Utterance

_JOINED_SECONDS = (24, 30)
"""The range of joined clips' limits. A clip ends up to a part's length short of its own."""


def build(entry: Entry, folder: Path, device: str, **options: object) -> Recipe:
    """Build an entry's recipe on the lists in ``folder``."""
    options = {**entry.options, **options}
    if "start_from" in options:
        options["start_from"] = Path(options["start_from"])
    # With a validation list of its own, nothing is held out from the training list.
    lists = {"data": (folder / "list.csv",), "valid": (folder / "valid.csv",)}
    return build_recipe(entry.recipe, device=device, **lists, **options)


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


def _hifigan_batch(recipe: Recipe, clips: list) -> dict:
    batch = recipe.data.collate(clips)
    return {"mels": batch.mels, "samples": recipe.model.recorded(batch.signal)[:, None]}


def _waveform_batch(_recipe: Recipe, clips: list) -> dict:
    return {
        "waves": pad_and_stack([clip.samples for clip in clips]),
        "lengths": [len(clip.samples) for clip in clips],
        "labels": pad_and_stack([clip.labels for clip in clips], torch.long),
        "label_lengths": [len(clip.labels) for clip in clips],
    }


def _tacotron2_batch(recipe: Recipe, clips: list) -> dict:
    """torchaudio wants the longest text first, and mels as ``(batch, bands, frames)``."""
    batch = recipe.data.collate(sorted(clips, key=lambda clip: len(clip.symbol_ids), reverse=True))
    last_frames = torch.tensor(batch.lengths)[:, None] - 1
    stops = torch.arange(batch.mels.shape[1]) >= last_frames
    return {
        "text": batch.text,
        "text_lengths": batch.text_lengths,
        "lengths": batch.lengths,
        "mels": batch.mels.mT.contiguous(),
        "stops": stops.float(),
    }


_PEER_BATCHES = {
    "conformer": _conformer_batch,
    "wav2vec2": _waveform_batch,
    "whisper": _waveform_batch,
    "tacotron2": _tacotron2_batch,
    "wavernn": _wavernn_batch,
    "hifigan": _hifigan_batch,
}
"""Each turns a batch's examples into the arrays that the recipe's peers need."""


def _spread_over_lengths(utterances: list[Utterance], clips: int, batches: int) -> list[Utterance]:
    """Pick the clips of up to ``batches`` batches, shortest first.

    They are evenly spaced among the batches of the whole corpus sorted by length, so that the peers
    pad little.
    """
    utterances.sort(key=lambda utterance: soundfile.info(utterance.audio.path).duration)
    available = len(utterances) // clips
    batches = min(batches, available)
    picked = []
    for number in range(batches):
        first = clips * int((number + 0.5) * available / batches)
        picked += utterances[first : first + clips]
    return picked


def _joined(utterances: list[Utterance], count: int, folder: Path) -> list[Utterance]:
    """Join clips into ``count`` longer ones, whose lengths are spread over ``_JOINED_SECONDS``."""
    remaining = iter(utterances)
    joined = []
    for number, limit in enumerate(np.linspace(*_JOINED_SECONDS, count)):
        parts = []
        texts = []
        for utterance in remaining:
            samples, rate = soundfile.read(utterance.audio.path)
            if sum(map(len, parts)) + len(samples) > limit * rate:
                break
            parts.append(samples)
            texts.append(utterance.text)
        path = folder / f"joined{number}.wav"
        soundfile.write(path, np.concatenate(parts), rate)
        joined.append(replace(utterance, audio=Source(path), text=" ".join(texts)))
    return joined


def _write_list(destination: Path, utterances: list[Utterance]) -> None:
    with destination.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("path", "text", "speaker"))
        for utterance in utterances:
            writer.writerow((utterance.audio.path.absolute(), utterance.text, utterance.speaker))


def peer_batch_indices(entry: Entry, seconds: np.ndarray) -> list[np.ndarray]:
    """Divide the first examples, which are sorted by length, into the peers' batches."""
    indices = np.arange(min(entry.clips * entry.batches, len(seconds)))
    if not entry.peers_batch_by_seconds:
        return np.array_split(indices, entry.batches)
    ends = np.cumsum(seconds[indices])
    limits = np.linspace(0, ends[-1], entry.batches + 1)[1:-1]
    return np.split(indices, np.searchsorted(ends, limits))


def _write_peer_batches(entry: Entry, folder: Path) -> float:
    """Write the peers' features and labels to ``work.npz``, and return their seconds of audio."""
    recipe = build(entry, folder, "cpu", no_augment=True)
    arrays = {"batches": entry.batches, "model": entry.options.get("start_from", "")}
    if entry.recipe == "conformer":
        arrays["classes"] = recipe.model.head.out_features
    audio_seconds = 0.0
    for number, indices in enumerate(peer_batch_indices(entry, recipe.data.lengths)):
        examples = [recipe.data.dataset[index] for index in indices.tolist()]
        audio_seconds += float(recipe.data.lengths[indices].sum())
        for name, values in _PEER_BATCHES[entry.recipe](recipe, examples).items():
            arrays[f"{name}{number}"] = np.asarray(values)
    np.savez(folder / "work.npz", **arrays)
    return audio_seconds


def prepare(entry: Entry, folder: Path, corpus: str | None, device: str) -> tuple[Entry, float]:
    """Return the entry as it is raced, and the seconds of audio in the peers' epoch.

    A corpus and a pretrained model are made up where none is given.
    """
    if corpus is None:
        count = entry.clips * entry.batches
        corpus = made_up_speech.write_corpus(
            folder / "corpus", count, entry.longest_seconds, entry.speakers
        )
    is_fine_tuned = entry.recipe in FINE_TUNING_RECIPES
    if is_fine_tuned and "start_from" not in entry.options:
        model = made_up_speech.save_pretrained(entry.recipe, folder / "model", device == "cuda")
        entry = replace(entry, options={**entry.options, "start_from": str(model)})

    utterances = CorpusReader().training([Path(corpus)])[0].utterances
    if entry.joins_clips:
        utterances = _joined(utterances, entry.clips * entry.batches, folder)
    utterances = _spread_over_lengths(utterances, entry.clips, entry.batches)
    _write_list(folder / "list.csv", utterances)
    _write_list(folder / "valid.csv", utterances[-1:])
    entry = replace(entry, batches=len(utterances) // entry.clips)

    if not is_fine_tuned:
        build(entry, folder, "cpu")  # which caches the features at each speed, for all runners
    return entry, _write_peer_batches(entry, folder) if entry.peers else 0.0


def main() -> None:
    """Answer one request."""
    protocol.connect()
    request = protocol.next_request()
    entry, audio_seconds = prepare(
        Entry(**request["entry"]), Path(request["folder"]), request["corpus"], request["device"]
    )
    protocol.answer(entry=asdict(entry), audio_seconds=audio_seconds)


if __name__ == "__main__":
    main()
