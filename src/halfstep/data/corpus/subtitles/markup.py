"""Telling what is said in a subtitle from its markup, its speakers' names and its sounds."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass

_VOICE = re.compile(r"<v(?:\.[^\s<>]*+)?\s([^<>]*+)>")
_LINE_BREAK = re.compile(r"<br ?/?>|\\N", re.IGNORECASE)
_RUBY_TEXT = re.compile(r"<rt>[^<]*+")
_MARKUP = re.compile(
    r"< ?/? ?(?:[ibuscv]|em|strong|font|span|lang|ruby|rt)(?:[.\s][^<>]*+)?>"
    r"|<[\d:.]++>"  # the time of the next word
    r"|\{(?:\\[^{}]*+|/?[ibu]|[yY]:[ibu]++)\}",  # SubStation's and MicroDVD's, left by converters
    re.IGNORECASE,
)
_ENTITY = re.compile(r"&(?:amp;)*#?\w++;")
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069]")

_NEW_TURN = re.compile(r"^(?:>{2,3}|[-\u2010\u2013\u2014](?![-\d]))\s*|(?<=\s)>>\s")
_NAME = re.compile(
    r"\[(?P<bracketed>[^\[\]]{1,40})\]:\s*"
    r"|(?P<plain>[^\W\d_][\w.'#-]*+(?: [\w.'#-]++){0,3})(?: \([^()]*+\))?:(?:\s+|$)"
)
_SOUND = re.compile(
    r"\[[^\[\]]*+\]|【[^【】]*+】"
    # Parentheses inside a sentence are often spoken.
    r"|(?:^|(?<=[.!?。\uff01\uff1f)\]]))\s?(?:[(\uff08][^()\uff08\uff09]*+[)\uff09]|\*[^*]++\*)(?![,.;])"
    r"|\((?i:laugh|applau|music|sigh|cough|chuckl|inaudible|crosstalk)[^()]*+\)"
    r"|[♩♪♫♬🎵🎶]"
)


@dataclass(frozen=True)
class Speech:
    """What one cue says."""

    text: str
    """Empty if it has no words."""
    speaker: str | None
    """``None`` if it names nobody, or several."""


def plain_lines(lines: Sequence[str]) -> list[str]:
    """Return a cue's lines without markup and entities, and without the empty ones."""
    text = _LINE_BREAK.sub("\n", "\n".join(lines)).replace("\\h", " ")
    text = _MARKUP.sub("", _RUBY_TEXT.sub("", text))
    text = _INVISIBLE.sub("", _unescape(text))
    return [" ".join(line.split()) for line in text.split("\n") if line.strip()]


def voices(lines: Sequence[str]) -> list[str]:
    """Return the names in WebVTT's voice tags, such as ``<v Ann>``."""
    return [_unescape(name).strip() for name in _VOICE.findall(" ".join(lines))]


def split_name(line: str) -> tuple[str | None, str]:
    """Split a plain line into what could be its speaker's name, and the rest: ``Ann Lee: Yes``."""
    turn = _NEW_TURN.sub("", line)
    match = _NAME.match(turn)
    return (match["bracketed"] or match["plain"], turn[match.end() :]) if match else (None, line)


def speech(lines: Sequence[str], tagged: Sequence[str], names_are_usual: bool) -> Speech:
    """Keep what is said in a cue's plain lines.

    Args:
        lines: From ``plain_lines``.
        tagged: The names in its voice tags.
        names_are_usual: Whether most cues of the file begin with a name. If not, only a name in
            capitals or in brackets is one, since ``Note: ...`` may be spoken.
    """
    names = set(tagged)
    said = []
    for number, line in enumerate(lines):
        line = _NEW_TURN.sub("", line)
        match = _NAME.match(line)
        if match and (_is_marked_as_name(match) or (names_are_usual and number == 0)):
            names.add(match["bracketed"] or match["plain"])
            line = line[match.end() :]
        said.append(line)
    text = " ".join(_SOUND.sub(" ", " ".join(said)).split())
    has_words = any(map(str.isalnum, text))
    return Speech(text if has_words else "", names.pop() if len(names) == 1 else None)


def _is_marked_as_name(match: re.Match[str]) -> bool:
    return bool(match["bracketed"]) or match["plain"].isupper()


def _unescape(text: str) -> str:
    # html.unescape alone would also change "this&notthat". YouTube escapes some twice.
    return _ENTITY.sub(lambda match: html.unescape(html.unescape(match[0])), text)
