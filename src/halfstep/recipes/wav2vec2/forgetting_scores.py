"""Scoring what wav2vec2 has kept: general speech."""

import string
from collections.abc import Sequence

from halfstep.recipes.common.forgetting.check import ForgettingScorer
from halfstep.recipes.common.forgetting.speech import Span, Speech
from halfstep.recipes.wav2vec2.recogniser import Wav2Vec2Recogniser


class Wav2Vec2Scorer(ForgettingScorer):
    """A CTC model has no case, timestamps or window to lose, so only its words are scored."""

    recogniser: Wav2Vec2Recogniser

    @property
    def could_write_english(self) -> bool:
        """Whether the checkpoint came with a head, which has the English letters."""
        vocabulary = self.recogniser.vocabulary
        if not self.recogniser.came_with_head or vocabulary.has_phones:
            return False
        letters = {text.lower() for text in vocabulary.class_texts}
        return letters.issuperset(string.ascii_lowercase)

    def transcribe(self, speech: Speech, spans: Sequence[Span]) -> list[str]:
        """Decode greedily."""
        clips = [self.recogniser.unlabelled_clip(speech.samples_of(span)) for span in spans]
        return [transcript.text for transcript in self.recogniser.recognise(clips)]
