"""Scoring what a model of any kind has kept: general speech, and its case and punctuation."""

import string
from collections.abc import Sequence

from halfstep.recipes.common.forgetting.check import ForgettingScorer
from halfstep.recipes.common.forgetting.punctuation import punctuated_share
from halfstep.recipes.common.forgetting.speech import Span, Speech
from halfstep.recipes.pretrained.recogniser import AnyRecogniser


class AnyScorer(ForgettingScorer):
    """Long recordings are split at their pauses, so there is no reading of them to lose."""

    recogniser: AnyRecogniser

    def __init__(self, recogniser: AnyRecogniser) -> None:
        """Note whether the model writes English, which must be done before its head grows."""
        super().__init__(recogniser)
        self._had_english = recogniser.kind.can_write(string.ascii_lowercase)

    @property
    def could_write_english(self) -> bool:
        """Whether the checkpoint came with a head, which has the English letters."""
        return self._had_english

    def transcribe(self, speech: Speech, spans: Sequence[Span]) -> list[str]:
        """Decode greedily. The user's clips are in the run's language, unless they name one."""
        clips = [
            self.recogniser.unlabelled_clip(
                speech.samples_of(span), "en" if speech.is_built_in else span.language
            )
            for span in spans
        ]
        return [transcript.text for transcript in self.recogniser.recognise(clips)]

    def style_scores(self, texts: Sequence[str]) -> dict[str, float]:
        """Give the share of the transcripts that have case and punctuation, if any could."""
        style = self.recogniser.kind.style
        return punctuated_share(texts) if style.case == "both" and style.marks != "" else {}
