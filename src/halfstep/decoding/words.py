"""Words with their times, and the formats that a transcript is written in."""

import html
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

_CUE_CHARACTERS = 84
_CUE_SECONDS = 7.0
_CUE_PAUSE_SECONDS = 0.8


@dataclass(frozen=True)
class Word:
    text: str
    start: float = 0.0
    end: float = 0.0
    """In seconds, as ``start`` is."""


@dataclass(frozen=True)
class Guess:
    """An entry of an n-best list."""

    words: tuple[Word, ...]
    score: float


def text_of(words: Iterable[Word]) -> str:
    return " ".join(word.text for word in words)


def from_pieces(pieces: Iterable[Word]) -> list[Word]:
    """Join timed pieces of text, in which white space separates words."""
    words, is_open = list[Word](), False
    for piece in pieces:
        is_open &= not piece.text[:1].isspace()
        for part in piece.text.split():
            if is_open:
                words[-1] = Word(words[-1].text + part, words[-1].start, piece.end)
            else:
                words.append(Word(part, piece.start, piece.end))
            is_open = False
        if piece.text:
            is_open = not piece.text[-1].isspace()
    return words


def render(name: str, words: Sequence[Word], form: str) -> str:
    """The transcript of the file ``name`` as ``text``, ``words``, ``json``, ``srt`` or ``vtt``."""
    if form == "text":
        return f"{name}\t{text_of(words)}\n"
    if form == "words":
        return "".join(f"{name}\t{w.start:.2f}\t{w.end:.2f}\t{w.text}\n" for w in words)
    if form == "json":
        timed = [
            {"word": w.text, "start": round(w.start, 3), "end": round(w.end, 3)} for w in words
        ]
        line = {"path": name, "text": text_of(words), "words": timed}
        return json.dumps(line, ensure_ascii=False) + "\n"
    blocks = ["WEBVTT\n\n"] if form == "vtt" else []
    for number, cue in enumerate(_cues(words), 1):
        start, end = _clock(cue[0].start), _clock(max(cue[-1].end, cue[0].start + 0.02))
        if form == "vtt":
            blocks.append(f"{start} --> {end}\n{html.escape(_wrapped(cue), quote=False)}\n\n")
        else:
            times = f"{start} --> {end}".replace(".", ",")
            blocks.append(f"{number}\n{times}\n{_wrapped(cue).replace('-->', '->')}\n\n")
    return "".join(blocks)


def render_guesses(name: str, guesses: Sequence[Guess], form: str) -> str:
    """An n-best list as ``text``, with a line for each guess, or as ``json``."""
    if form == "text":
        ranked = enumerate(guesses, 1)
        return "".join(f"{name}\t{n}\t{g.score:.3f}\t{text_of(g.words)}\n" for n, g in ranked)
    line = json.loads(render(name, guesses[0].words, form))
    line["nbest"] = [{"text": text_of(g.words), "score": round(g.score, 3)} for g in guesses]
    return json.dumps(line, ensure_ascii=False) + "\n"


def _cues(words: Sequence[Word]) -> Iterator[list[Word]]:
    """A subtitle ends at a pause or a sentence's end, or when it is full."""
    cue: list[Word] = []
    for word in words:
        if cue and (
            word.start - cue[-1].end > _CUE_PAUSE_SECONDS
            or word.end - cue[0].start > _CUE_SECONDS
            or len(text_of([*cue, word])) > _CUE_CHARACTERS
            or (cue[-1].text[-1] in ".?!" and len(text_of(cue)) > _CUE_CHARACTERS / 4)
        ):
            yield cue
            cue = []
        cue.append(word)
    if cue:
        yield cue


def _wrapped(cue: list[Word]) -> str:
    """One line, or two of about equal length."""
    length = len(text_of(cue))
    if length <= _CUE_CHARACTERS / 2 or len(cue) < 2:
        return text_of(cue)
    at = min(range(1, len(cue)), key=lambda at: abs(len(text_of(cue[:at])) - length / 2))
    return f"{text_of(cue[:at])}\n{text_of(cue[at:])}"


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02d}:{minutes % 60:02d}:{milliseconds / 1000:06.3f}"
