"""Words with their times, and the formats that a transcript is written in."""

import html
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

_CUE_CHARACTERS = 84
_CUE_SECONDS = 7.0
_CUE_PAUSE_SECONDS = 0.8
_MIN_CUE_SECONDS = 0.02


@dataclass(frozen=True)
class Word:
    """A word, or a token of one, with its place in the audio."""

    text: str
    start: float = 0.0
    end: float = 0.0
    """In seconds, as ``start`` is."""


@dataclass(frozen=True)
class NBestEntry:
    """An entry of an n-best list."""

    words: tuple[Word, ...]
    score: float


def text_of(words: Iterable[Word]) -> str:
    """Join the words with spaces."""
    return " ".join(word.text for word in words)


def from_tokens(tokens: Iterable[Word]) -> list[Word]:
    """Join timed tokens into words. White space in the tokens' text separates the words."""
    words: list[Word] = []
    continues_word = False
    for token in tokens:
        if not token.text:
            continue
        if token.text[0].isspace():
            continues_word = False
        for part in token.text.split():
            if continues_word:
                words[-1] = Word(words[-1].text + part, words[-1].start, token.end)
            else:
                words.append(Word(part, token.start, token.end))
            continues_word = False
        continues_word = not token.text[-1].isspace()
    return words


def render(name: str, words: Sequence[Word], form: str) -> str:
    """Format a file's transcript as ``text``, ``words``, ``json``, ``srt`` or ``vtt``."""
    if form == "text":
        return f"{name}\t{text_of(words)}\n"
    if form == "words":
        return "".join(f"{name}\t{w.start:.2f}\t{w.end:.2f}\t{w.text}\n" for w in words)
    if form == "json":
        return _json_line(_as_json(name, words))
    if form == "vtt":
        return _vtt(words)
    return _srt(words)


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
    timed = [{"word": w.text, "start": round(w.start, 3), "end": round(w.end, 3)} for w in words]
    return {"path": name, "text": text_of(words), "words": timed}


def _json_line(value: dict[str, object]) -> str:
    return json.dumps(value, ensure_ascii=False) + "\n"


def _vtt(words: Sequence[Word]) -> str:
    blocks = ["WEBVTT\n\n"]
    for cue in _cues(words):
        text = html.escape(_cue_text(cue), quote=False)
        blocks.append(f"{_cue_times(cue)}\n{text}\n\n")
    return "".join(blocks)


def _srt(words: Sequence[Word]) -> str:
    blocks = []
    for number, cue in enumerate(_cues(words), 1):
        times = _cue_times(cue).replace(".", ",")
        text = _cue_text(cue).replace("-->", "->")  # which would read as a line of times
        blocks.append(f"{number}\n{times}\n{text}\n\n")
    return "".join(blocks)


def _cues(words: Sequence[Word]) -> Iterator[list[Word]]:
    """Group words into subtitles."""
    cue: list[Word] = []
    for word in words:
        if cue and _ends_before(cue, word):
            yield cue
            cue = []
        cue.append(word)
    if cue:
        yield cue


def _ends_before(cue: list[Word], word: Word) -> bool:
    """End a subtitle at a pause, when it is full, or at a sentence's end unless it is short."""
    if word.start - cue[-1].end > _CUE_PAUSE_SECONDS:
        return True
    if word.end - cue[0].start > _CUE_SECONDS or len(text_of([*cue, word])) > _CUE_CHARACTERS:
        return True
    return cue[-1].text[-1] in ".?!" and len(text_of(cue)) > _CUE_CHARACTERS / 4


def _cue_text(cue: list[Word]) -> str:
    """Return one line, or two of about equal length."""
    length = len(text_of(cue))
    if length <= _CUE_CHARACTERS / 2 or len(cue) < 2:
        return text_of(cue)

    def imbalance(word_count: int) -> float:
        return abs(len(text_of(cue[:word_count])) - length / 2)

    middle = min(range(1, len(cue)), key=imbalance)
    return f"{text_of(cue[:middle])}\n{text_of(cue[middle:])}"


def _cue_times(cue: list[Word]) -> str:
    start = cue[0].start
    end = max(cue[-1].end, start + _MIN_CUE_SECONDS)
    return f"{_timestamp(start)} --> {_timestamp(end)}"


def _timestamp(seconds: float) -> str:
    all_minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    hours, minutes = divmod(all_minutes, 60)
    return f"{hours:02d}:{minutes:02d}:{milliseconds / 1000:06.3f}"
