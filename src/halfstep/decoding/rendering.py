"""The formats that ``halfstep transcribe`` writes a transcript in."""

import json
from collections.abc import Sequence

from halfstep.decoding import subtitles
from halfstep.decoding.words import NBestEntry, Word, confidence_of, text_of


def render(name: str, words: Sequence[Word], form: str) -> str:
    """Format a file's transcript as ``text``, ``words``, ``json``, ``srt`` or ``vtt``."""
    if form == "text":
        return f"{name}\t{text_of(words)}\n"
    if form == "words":
        return "".join(f"{name}\t{w.start:.2f}\t{w.end:.2f}\t{w.text}\n" for w in words)
    if form == "json":
        return _json_line(_as_json(name, words))
    if form == "vtt":
        return subtitles.vtt(words)
    return subtitles.srt(words)


def render_nbest(name: str, guesses: Sequence[NBestEntry], form: str) -> str:
    """Format an n-best list as ``text``, with a line for each entry, or as ``json``."""
    if form == "text":
        return "".join(
            f"{name}\t{rank}\t{guess.score:.3f}\t{text_of(guess.words)}\n"
            for rank, guess in enumerate(guesses, 1)
        )
    nbest = [{"text": text_of(guess.words), "score": round(guess.score, 3)} for guess in guesses]
    return _json_line(_as_json(name, guesses[0].words) | {"nbest": nbest})


def _as_json(name: str, words: Sequence[Word]) -> dict[str, object]:
    return {
        "path": name,
        "text": text_of(words),
        "words": [{"word": word.text, **_span([word])} for word in words],
        "segments": [{"text": text_of(cue), **_span(cue)} for cue in subtitles.cues(words)],
        "confidence": round(confidence_of(words), 3),
    }


def _span(words: Sequence[Word]) -> dict[str, float]:
    return {
        "start": round(words[0].start, 3),
        "end": round(words[-1].end, 3),
        "confidence": round(confidence_of(words), 3),
    }


def _json_line(value: dict[str, object]) -> str:
    return json.dumps(value, ensure_ascii=False) + "\n"
