"""Scoring a WaveRNN: its loss while it trains, and the audio that it generates afterwards."""

from functools import partial

from halfstep.models.wavernn.model import WaveRnn
from halfstep.recipes.common import corpora, vocoder_scores
from halfstep.recipes.common.validation import LossSum
from halfstep.recipes.spec import Evaluation
from halfstep.recipes.wavernn.crops import Clips, Crop, collate
from halfstep.recipes.wavernn.options import WaveRnnOptions
from halfstep.recipes.wavernn.vocoder import WaveRnnVocoder

_VALIDATION_CROP_FRAMES = 3
_SAMPLE_SECONDS = 2.5


def validate(model: WaveRnn, clips: Clips) -> dict[str, float]:
    """Give the loss on crops that are spread evenly over the clips."""
    device = model.fc3.weight.device

    def batch_loss(crops: list[Crop]) -> LossSum:
        batch = collate(crops, clips.description.shape)
        nll = model.nll(batch.labels.to(device), batch.mels.to(device))
        return LossSum(nll.sum().item(), nll.numel())

    loss = vocoder_scores.mean_over_crops(batch_loss, model, clips, _VALIDATION_CROP_FRAMES)
    return {"loss": loss}


def illustrate(model: WaveRnn, clips: Clips) -> dict[str, bytes]:
    """Vocode the start of the first clip."""
    vocode = partial(WaveRnnVocoder(clips.description, model).vocode, shows_progress=False)
    return vocoder_scores.illustrate(vocode, clips, _SAMPLE_SECONDS)


def evaluate(
    vocoder: WaveRnnVocoder, options: WaveRnnOptions, evaluation: Evaluation
) -> dict[str, float]:
    """Give the scores that ``halfstep evaluate`` prints."""
    corpus = corpora.for_scoring(options, evaluation.split, needs_text=False)
    clips = Clips(corpus.utterances, vocoder.description, options)
    problems = corpora.report_unusable(clips, corpus)
    audio_scores = vocoder_scores.score_audio(vocoder.vocode, clips)
    loss = validate(vocoder.model, clips)
    return audio_scores | loss | {"utterances": len(clips), "left_out": len(problems)}
