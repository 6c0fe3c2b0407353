"""Lists whose fields have only spaces between them, so that the text must be the last."""

import re
from collections.abc import Sequence

from halfstep.data.corpus.locate import has_audio_extension
from halfstep.data.corpus.reading import quote
from halfstep.runtime.errors import UsageError

_FESTIVAL_PROMPT = re.compile(r'\( *(\S+) +"(.*)" *\)')
_DECIMAL = re.compile(r"\d+\.\d+")
_MAX_FIELDS = 8
_ROWS_TO_SHOW_A_COLUMN = 3
"""In fewer, every transcript may happen to start with a number."""


def split(line: str, fields_before_text: int) -> list[str]:
    """Split a line into that many words and the rest. Festival's ``( id "text" )`` has two."""
    prompt = _FESTIVAL_PROMPT.fullmatch(line.strip())
    if prompt:
        return [prompt[1], prompt[2].replace('\\"', '"')]
    return line.split(maxsplit=fields_before_text) or [""]


def fields_up_to_audio(line: str) -> int:
    """Count the words up to an audio file's name, which is the first or follows an id."""
    words = line.split(maxsplit=2)
    has_id_first = len(words) > 1 and has_audio_extension(words[1])
    return 2 if has_id_first else 1


def fields_before_text(lines: Sequence[str], up_to_audio: int) -> int:
    """Count the fields after the audio's too, in which every row has a number or a code."""
    rows = [line.split(maxsplit=_MAX_FIELDS) for line in lines]
    count = up_to_audio
    while count < _MAX_FIELDS:
        words = [row[count] for row in rows if len(row) > count + 1]
        have_digits = all(re.search(r"\d", word) for word in words)
        is_sure = len(words) >= _ROWS_TO_SHOW_A_COLUMN or all(map(_DECIMAL.fullmatch, words))
        if len(words) <= len(rows) / 2 or not have_digits or not is_sure:
            break
        count += 1
    return count


def refuse_names_before_text(lines: Sequence[str], up_to_audio: int, count: int) -> None:
    """Raise ``UsageError`` if each text's first word is in its audio's path, as a speaker's is."""
    rows = [line.split(maxsplit=count + 2) for line in lines]
    rows = [row for row in rows if len(row) > count + 1]
    if len(rows) < _ROWS_TO_SHOW_A_COLUMN:
        return
    for row in rows:
        in_path = re.split(r"[\W_]+", row[up_to_audio - 1].casefold())
        is_named_by_its_text = row[count + 1].casefold() in in_path
        if row[count].casefold() not in in_path or is_named_by_its_text:
            return
    raise UsageError(
        f"In each row the word before the rest, such as {quote(rows[0][count])}, is in the audio's "
        f"path too. If it is a speaker, give --columns text={count + 2}. If it is spoken, give "
        f"--columns text={count + 1}."
    )
