"""Scoring a HiFi-GAN: its mel loss while it trains, and the audio that it generates afterwards."""

from halfstep.recipes.common import corpora, vocoder_scores
from halfstep.recipes.common.validation import LossSum
from halfstep.recipes.hifigan.crops import Clips, Crop, collate
from halfstep.recipes.hifigan.model import HiFiGan
from halfstep.recipes.hifigan.options import HiFiGanOptions
from halfstep.recipes.hifigan.vocoder import HiFiGanVocoder
from halfstep.recipes.spec import Evaluation

_VALIDATION_CROP_FRAMES = 32
_SAMPLE_SECONDS = 5.0


def validate(model: HiFiGan, clips: Clips) -> dict[str, float]:
    """Give the mel loss on crops that are spread evenly over the clips."""
    device = model.log_mels.bank.device

    def batch_loss(crops: list[Crop]) -> LossSum:
        batch = collate(crops)
        fake = model.judged(model.generator(batch.mels.to(device)))
        distance = model.log_mels.distance(model.recorded(batch.signal.to(device)), fake)
        return LossSum(distance.item() * len(crops), len(crops))

    loss = vocoder_scores.mean_over_crops(batch_loss, model, clips, _VALIDATION_CROP_FRAMES)
    return {"mel_loss": loss}


def illustrate(model: HiFiGan, clips: Clips) -> dict[str, bytes]:
    """Vocode the start of the first clip."""
    vocoder = HiFiGanVocoder(clips.description, model)
    return vocoder_scores.illustrate(vocoder.vocode_in_step, clips, _SAMPLE_SECONDS)


def evaluate(
    vocoder: HiFiGanVocoder, options: HiFiGanOptions, evaluation: Evaluation
) -> dict[str, float]:
    """Give the scores that ``halfstep evaluate`` prints."""
    corpus = corpora.for_scoring(options, evaluation.split, needs_text=False)
    clips = Clips(corpus.utterances, vocoder.description, options)
    problems = corpora.report_unusable(clips, corpus)
    scores = vocoder_scores.score_audio(vocoder.vocode_in_step, clips)
    return scores | {"utterances": len(clips), "left_out": len(problems)}
