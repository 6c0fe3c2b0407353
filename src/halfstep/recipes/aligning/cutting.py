"""Cutting one track into segments, in the way that suits its text."""

from collections.abc import Sequence

from halfstep.data.text import languages
from halfstep.data.text.written import WrittenWord
from halfstep.decoding.alignment import with_text
from halfstep.decoding.alignment.outcome import NoMatch, Outcome
from halfstep.decoding.alignment.viterbi import Spellings
from halfstep.recipes.aligning import without_text
from halfstep.recipes.aligning.listener import Listener
from halfstep.recipes.aligning.recordings import Track
from halfstep.recipes.aligning.spelling import Speller
from halfstep.recipes.common.ctc import CtcRecogniser

MIN_ALIGNED_CONFIDENCE = 0.05
"""It is low, since a model that is poor on a speaker still places that speaker's words well."""
MIN_WRITTEN_CONFIDENCE = 0.75

_MAX_UNSPELLED_SHARE = 0.3
_WORDS_SHOWN = 3


def cut(
    track: Track, listener: Listener, max_seconds: float, min_confidence: float | None
) -> Outcome:
    """Give a track's segments. This raises ``BadAudio`` and ``NoMatch``."""
    if track.origin == "model-labelled":
        if min_confidence is None:
            min_confidence = MIN_WRITTEN_CONFIDENCE
        return without_text.label(listener.transcripts(track.source, max_seconds), min_confidence)

    if min_confidence is None:
        min_confidence = MIN_ALIGNED_CONFIDENCE
    spellings = spell(track.words, listener)  # first, since the model may take hours
    frames = listener.frames(track.source)
    return with_text.align(frames, track.words, spellings, max_seconds, min_confidence)


def spell(words: Sequence[WrittenWord], listener: Listener) -> list[Spellings]:
    """Spell a text in the model's classes, or raise ``NoMatch`` if too little of it can be."""
    if not words:
        raise NoMatch("its text has no words. Without that file, the model writes one")
    recogniser = listener.recogniser
    assert isinstance(recogniser, CtcRecogniser)
    language = listener.language or recogniser.normaliser.language
    language = language or languages.guess([word.bare for word in words])

    # A loanword can do without its accents, but a whole language cannot.
    exact_speller = Speller(recogniser, language, drops_accents=False)
    unspelled = [word.bare for word in words if not exact_speller(word.bare)]
    if len(unspelled) > _MAX_UNSPELLED_SHARE * len(words):
        examples = ", ".join(f"'{word}'" for word in unspelled[:_WORDS_SHOWN])
        raise NoMatch(
            f"the model cannot spell {len(unspelled) / len(words):.0%} of its words, such as "
            f"{examples}. Give --model a CTC model of their language"
        )
    speller = Speller(recogniser, language)
    return [exact_speller(word.bare) or speller(word.bare) for word in words]
