"""Scoring a synthesizer: under teacher forcing while it trains, and speaking freely afterwards."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from halfstep.data.batching.plan import MicroBatcher
from halfstep.data.features.waveform import wav_bytes
from halfstep.data.text.units import normalise
from halfstep.decoding import scoring
from halfstep.decoding.distances import warped_distance
from halfstep.models.tacotron import losses
from halfstep.models.tacotron.synthesizer import Spoken, Synthesizer
from halfstep.recipes.capabilities import Recogniser
from halfstep.recipes.tacotron.clips import Batch, Clips, collate
from halfstep.recipes.tacotron.voice import Voice
from halfstep.report import pictures
from halfstep.runtime import distributed, seeding, trees
from halfstep.runtime.system.console import track

_SCORING_SECONDS = 100.0
_FLAT_AFTER_STEPS = (50, 20_000)
_FLAT_BELOW = 0.1


def forced(model: Synthesizer, batch: Batch) -> Spoken:
    spoken: Spoken = model(
        batch.text, batch.text_lengths, batch.mels, batch.lengths, batch.speakers
    )
    return spoken


def forced_batches(model: Synthesizer, clips: Clips) -> Iterator[tuple[list[int], Batch, Spoken]]:
    """This process's share, with the clips' indices. The batches do not depend on the processes."""
    everyone, device = distributed.current(), model.frames.weight.device
    batches = MicroBatcher(_SCORING_SECONDS)(np.arange(len(clips)), np.array(clips.seconds))
    for indices in batches[everyone.rank :: everyone.size]:
        batch = collate([clips[index] for index in indices], model.silence)
        batch = trees.map_tensors(lambda x: x.to(device), batch)
        with seeding.seeded(int(indices[0]), device):  # for the prenet's dropout
            spoken = forced(model, batch)
        yield indices.tolist(), batch, spoken


def validate(model: Synthesizer, clips: Clips) -> dict[str, float]:
    sums, alignments = [], []
    for _, batch, spoken in forced_batches(model, clips):
        total, count = losses.reconstruction(model, spoken, batch.mels, batch.lengths)
        sums.append((total.item(), count))
        sizes = zip(spoken.attention.cpu(), batch.lengths, batch.text_lengths, strict=True)
        alignments += [losses.alignment(a[: -(-n // model.r), :symbols]) for a, n, symbols in sizes]
    shards = distributed.current().gather((sums, alignments))
    total, count = np.sum(sorted(pair for shard, _ in shards for pair in shard), axis=0)
    alignment = np.mean(sorted(score for _, shard in shards for score in shard))
    return {"loss": float(total / count), "alignment": float(alignment), "r": model.r}


def flat_alarm(scores: Mapping[str, float], step: int, total: int) -> str | None:
    """The loss falls without any attention, since a frame is much like the one before."""
    if step < np.clip(0.4 * total, *_FLAT_AFTER_STEPS) or scores["alignment"] >= _FLAT_BELOW:
        return None
    return (
        f"The attention has not aligned: its score is {scores['alignment']:.2f} of 1, whatever the "
        "loss says. Likely causes: transcripts that do not match their audio, long silences, too "
        "few steps, or too small a reduction factor or batch. See the pictures in 'samples'."
    )


def illustrate(voice: Voice, clips: Clips) -> dict[str, bytes]:
    clip, settings = clips[0], voice.described.mels
    said = voice.say("", list(clip.text), clip.speaker)
    panels = {
        "Attention while speaking: symbols over steps": said.attention,
        "Spoken" if said.stopped else "Spoken, without stopping": said.mels,
        "Recorded": voice.described.from_model(clip.mels),
    }
    samples = settings.griffin_lim(said.mels)
    return {
        "attention.png": pictures.heat_maps(panels),
        "speech.wav": wav_bytes(samples, settings.sample_rate),
    }


def speak_freely(voice: Voice, clips: Clips, recogniser: Recogniser | None) -> dict[str, float]:
    """The decoder's failed stops, the distance from the recordings, and what a recogniser hears."""
    settings, stops, distances, pairs = voice.described.mels, [], [], []
    for index in track(range(len(clips)), len(clips), "Speaking"):
        clip, text = clips[index], clips.texts[clips.rows[index]]
        with seeding.seeded(index, voice.model.frames.weight.device):
            said = voice.say(text, list(clip.text), clip.speaker)
        stops.append(said.stopped)
        recorded = voice.described.from_model(clip.mels)
        distances.append(warped_distance(*map(settings.decibels, (said.mels, recorded))))
        if recogniser:
            samples = settings.griffin_lim(said.mels)
            with torch.no_grad():
                heard = recogniser.transcribe(samples, settings.sample_rate)
            texts = (voice.described.symbols.clean(one) for one in (text, heard))
            pairs.append(tuple(normalise(one.replace("-", " "), "lower") for one in texts))
    rates = scoring.error_rates(scoring.count_errors((a, b) for a, b in pairs)) if pairs else {}
    return rates | {
        "utterances": len(clips),
        "mel_distance_db": float(np.mean(distances)),
        "failed_stops": 1 - float(np.mean(stops)),
    }
