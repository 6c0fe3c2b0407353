"""Scoring a Tacotron: under teacher forcing while it trains, and speaking freely afterwards."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from halfstep.data.audio import Floats
from halfstep.data.audio.writing import wav_bytes
from halfstep.decoding.distances import warped_distance
from halfstep.models.tacotron import layouts, losses
from halfstep.models.tacotron.synthesizer import Synthesizer
from halfstep.recipes.capabilities import Recogniser
from halfstep.recipes.common import corpora, reading_text, synthesis, validation
from halfstep.recipes.common.validation import LossSum
from halfstep.recipes.spec import Evaluation
from halfstep.recipes.tacotron import speaking, teacher_forcing
from halfstep.recipes.tacotron.clips import Clips
from halfstep.recipes.tacotron.description import Description
from halfstep.recipes.tacotron.options import SynthesisOptions
from halfstep.recipes.tacotron.synthesizer import TacotronSynthesizer
from halfstep.report import pictures
from halfstep.runtime import seeding
from halfstep.runtime.system.console import track

# The attention should have aligned after this share of the run, kept within this range of steps.
_ALIGNED_BY_SHARE = 0.4
_ALIGNED_BY_STEPS_RANGE = (50, 20_000)
_MIN_ALIGNMENT = 0.1


class _BatchScores(NamedTuple):
    """The teacher-forced loss of a batch, and the alignment score of each of its clips."""

    loss: LossSum
    alignments: list[float]


def validate(model: Synthesizer, clips: Clips) -> dict[str, float]:
    """Give the teacher-forced loss, the mean alignment score, and the reduction factor."""
    batches = teacher_forcing.plan_batches(clips, validation.batch_factor(model))
    results = validation.map_over_processes(partial(_score_batch, model, clips), batches)
    alignments = []
    for result in results:
        alignments += result.alignments
    return {
        "loss": validation.mean_loss(result.loss for result in results),
        "alignment": float(np.mean(sorted(alignments))),
        "r": model.r,
    }


def _score_batch(
    model: Synthesizer, clips: Clips, indices: teacher_forcing.Indices
) -> _BatchScores:
    batch, output = teacher_forcing.run_batch(model, clips, indices)
    total, frames = losses.reconstruction_loss(model, output, batch.mels, batch.lengths)
    step_counts = layouts.divided(batch.lengths, model.r)
    alignments = []
    for attention, steps, symbols in zip(
        output.attention.float().cpu(), step_counts, batch.text_lengths, strict=True
    ):
        alignments.append(losses.alignment_score(attention[:steps, :symbols]))
    return _BatchScores(LossSum(total.item(), int(frames)), alignments)


def alignment_alarm(scores: Mapping[str, float], step: int, total_steps: int) -> str | None:
    """Give a warning if the attention has not aligned by the time that it should have.

    The loss does not show that: it falls without any attention, since a frame is much like the
    one before.
    """
    due_step = np.clip(_ALIGNED_BY_SHARE * total_steps, *_ALIGNED_BY_STEPS_RANGE)
    if step < due_step or scores["alignment"] >= _MIN_ALIGNMENT:
        return None
    return (
        f"The attention has not aligned: its score is {scores['alignment']:.2f} of 1, whatever the "
        "loss says. Likely causes: transcripts that do not match their audio, long silences, too "
        "few steps, or too small a reduction factor or batch. See the pictures in 'samples'."
    )


def illustrate(model: Synthesizer, clips: Clips) -> dict[str, bytes]:
    """Speak the first clip's text, and give the audio and a picture of the attention and mels."""
    description = clips.description
    clip = clips[0]
    speech = speaking.generate(model, description, clip.symbol_ids, clip.speaker)
    mels_title = "Spoken" if speech.stopped else "Spoken, without stopping"
    panels = {
        "Attention while speaking: symbols over steps": speech.attention,
        mels_title: speech.mels,
        "Recorded": description.from_model_scale(clip.mels),
    }
    samples = description.mels.griffin_lim(speech.mels)
    return {
        "attention.png": pictures.heat_maps(panels),
        "speech.wav": wav_bytes(samples, description.mels.sample_rate),
    }


def evaluate(
    synthesizer: TacotronSynthesizer, options: SynthesisOptions, evaluation: Evaluation
) -> dict[str, float]:
    """Give the scores that ``halfstep evaluate`` prints."""
    corpus = corpora.for_scoring(options, evaluation.split)
    clips = synthesizer.clips_of(corpus.utterances, options)
    problems = corpora.report_unusable(clips, corpus)
    synthesis.warn_about_missing(clips.description.symbols.missing(clips.in_use(clips.spellings)))
    free_scores = _score_free_speech(synthesizer.model, clips, evaluation.recogniser)
    forced_scores = validate(synthesizer.model, clips)
    return free_scores | forced_scores | {"left_out": len(problems)}


def _score_free_speech(
    model: Synthesizer, clips: Clips, recogniser: Recogniser | None
) -> dict[str, float]:
    """Speak each text, for the distance from its recording, the failed stops and error rates."""
    description = clips.description
    decibels = description.mels.decibels
    stopped = []
    distances = []
    text_pairs = []
    for index in track(range(len(clips)), len(clips), "Speaking"):
        clip = clips[index]
        with seeding.seeded(index, model.frames.weight.device):
            speech = speaking.generate(model, description, clip.symbol_ids, clip.speaker)
        stopped.append(speech.stopped)
        recorded = description.from_model_scale(clip.mels)
        distances.append(warped_distance(decibels(speech.mels), decibels(recorded)))
        if recogniser:
            heard = _transcribe(recogniser, speech.mels, description)
            text_pairs.append((clips.texts[clips.rows[index]], heard))
    return reading_text.error_rates(text_pairs, description.symbols) | {
        "utterances": len(clips),
        "mel_distance_db": float(np.mean(distances)),
        "failed_stops": 1 - float(np.mean(stopped)),
    }


@torch.no_grad()
def _transcribe(recogniser: Recogniser, mels: Floats, description: Description) -> str:
    samples = description.mels.griffin_lim(mels)
    return recogniser.transcribe(samples, description.mels.sample_rate)
