"""Scoring a VITS: on recordings while it trains, and speaking freely afterwards."""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from halfstep.data.audio import Floats
from halfstep.data.audio.writing import wav_bytes
from halfstep.data.batching.plan import MicroBatcher
from halfstep.decoding.distances import warped_distance
from halfstep.models.vits import Vits
from halfstep.recipes.common import adversarial, corpora, reading_text, synthesis, validation
from halfstep.recipes.spec import Evaluation
from halfstep.recipes.vits import losses
from halfstep.recipes.vits.batches import Batch, Clip, collate
from halfstep.recipes.vits.clips import Clips
from halfstep.recipes.vits.options import VitsOptions
from halfstep.recipes.vits.stages import Training
from halfstep.recipes.vits.synthesizer import VitsSynthesizer
from halfstep.recipes.vits.trainee import Trainee
from halfstep.report import pictures
from halfstep.runtime import seeding, trees
from halfstep.runtime.system.console import track

_VALIDATED_CLIPS = 24
_BATCH_SECONDS = 24.0
_MIDDLE = 0.5


def validate(model: Trainee, clips: Clips) -> dict[str, float]:
    """Give the loss without the discriminators' terms, and its parts, on some of the clips."""
    factor = validation.batch_factor(model)
    chosen = np.unique(np.linspace(0, len(clips) - 1, _VALIDATED_CLIPS * factor).astype(np.int64))
    batches = MicroBatcher(_BATCH_SECONDS * factor)(chosen, np.array(clips.seconds))
    sums = validation.map_over_processes(partial(_summed_scores, model, clips), batches)
    return {name: sum(scores[name] for scores in sums) / len(chosen) for name in sums[0]}


def _summed_scores(model: Trainee, clips: Clips, indices: NDArray[np.int64]) -> dict[str, float]:
    batch = _batch_of(model, clips, indices.tolist())
    with seeding.seeded(int(indices[0]), model.stage.device):
        terms = losses.reconstruction_terms(model, losses.generate(model, batch))
    scores = {"loss": adversarial.weighted_sum(terms)} | terms
    return {name: mean.item() * len(indices) for name, mean in scores.items()}


def _batch_of(model: Trainee, clips: Clips, indices: list[int]) -> Batch:
    """Load clips onto the model's device, with the same slices each time."""
    chosen = [clips.clip(index, place=_MIDDLE) for index in indices]
    batch = collate(chosen, clips.description.mels)
    on_device: Batch = trees.map_tensors(lambda tensor: tensor.to(model.stage.device), batch)
    return on_device


def illustrate(model: Trainee, clips: Clips) -> dict[str, bytes]:
    """Give the first clip as recorded, as reconstructed and as spoken from its text."""
    settings = clips.description.mels
    clip = clips.clip(0, place=_MIDDLE)
    encoded = losses.encode(model, _batch_of(model, clips, [0]))
    reconstruction = model.dec(encoded.latents[:, :, : clip.frames], encoded.speaker)
    sounds = {
        "recording": clip.samples,
        "reconstruction": reconstruction[0].cpu().numpy(),
        "speech": _speak(model, clips, clip, seed=0),
    }
    panels = {
        "Alignment: symbols over frames": encoded.path[0, :, : clip.frames].T.cpu().numpy(),
        "Spoken": settings(sounds["speech"]),
        "Recorded": settings(clip.samples),
    }
    files = {f"{name}.wav": wav_bytes(x, settings.sample_rate) for name, x in sounds.items()}
    return files | {"alignment.png": pictures.heat_maps(panels)}


def _speak(model: Vits, clips: Clips, clip: Clip, seed: int) -> Floats:
    """Speak a clip's text as its speaker, with the voice's usual noise."""
    description = clips.description
    device = model.enc_p.emb.weight.device
    speaker = torch.tensor([clip.speaker], device=device)
    latents = model.latents(
        torch.tensor([clip.symbol_ids], device=device),
        torch.tensor([len(clip.symbol_ids)], device=device),
        speaker,
        noise_scale=description.noise_scale,
        length_scale=description.length_scale,
        duration_noise=description.duration_noise,
        generator=torch.Generator().manual_seed(seed),
    )
    [samples] = model.decode(latents, speaker)
    return samples.cpu().numpy()


def evaluate(
    synthesizer: VitsSynthesizer, options: VitsOptions, evaluation: Evaluation
) -> dict[str, float]:
    """Speak each text, for its distance from the recording, its length and its error rates."""
    corpus = corpora.for_scoring(options, evaluation.split)
    description = synthesizer.description
    settings = description.mels
    clips = Clips(corpus.utterances, corpora.cache(options), description, Training.slice_frames)
    clips.leave_out_unknown_speakers()
    problems = corpora.report_unusable(clips, corpus)
    synthesis.warn_about_missing(description.front_end.missing(clips.in_use(clips.spellings)))

    distances = []
    spoken_samples = 0
    text_pairs = []
    for index in track(range(len(clips)), len(clips), "Speaking"):
        clip = clips.clip(index, place=_MIDDLE)
        samples = _speak(synthesizer.model, clips, clip, seed=index)
        spoken_samples += len(samples)
        spoken, recorded = (settings.decibels(settings(x)) for x in (samples, clip.samples))
        distances.append(warped_distance(spoken, recorded))
        if evaluation.recogniser:
            heard = evaluation.recogniser.transcribe(samples, settings.sample_rate)
            text_pairs.append((clips.texts[clips.rows[index]], heard))
    return reading_text.error_rates(text_pairs, description.front_end.rules) | {
        "utterances": len(clips),
        "mel_distance_db": float(np.mean(distances)),
        "length_ratio": spoken_samples / settings.sample_rate / clips.total_seconds,
        "left_out": len(problems),
    }
