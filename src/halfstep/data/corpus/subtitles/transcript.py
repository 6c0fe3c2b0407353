"""Plain transcripts: telling what is said from the speakers' names, times and footnote marks."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from halfstep.data.corpus.subtitles import markup

_TIME = r"\d{1,2}(?::[0-5]\d){1,2}(?:[.,]\d{1,3})?"
_TIMES = rf"{_TIME}(?: ?(?:-->|[-\u2013]) ?{_TIME})?"
_UNREAD_MARK = re.compile(
    rf"^\[ ?{_TIMES} ?\]:?| ?\[ ?(?:{_TIMES}|\d{{1,3}}) ?\](?!\w)|(?<=[.,;:!?\u201d])[⁰¹²³⁴-⁹]+"
)
_LEADING_TIME = re.compile(rf"^(?:\({_TIMES}\)|{_TIMES})(?::| -)?(?: |$)")
_NAME_AND_TIME = re.compile(rf"^(?P<name>[^\W\d_][\w.'-]*+(?: [\w.'-]++){{0,3}}) {_TIME}$")
_MIN_HABIT_LINES = 3
_MIN_HABIT_SHARE = 0.05
"""It is low, since a turn may be wrapped over many lines."""
_NAMES_SHOWN = 5

_WORD = re.compile(r"[^\W\d_]+")
_BROKEN_WORD = re.compile(r"(?<![^\W\d_])([^\W\d_]{2,}+)[-\u2010\u00ad]\n([^\W\d_]++)(\S*+) ?")


@dataclass
class Transcript:
    """What a plain text has that is read aloud."""

    lines: list[str]
    """One for each of the file's."""
    speakers: dict[int, str | None] = field(default_factory=dict)
    """By line, from 1."""
    notes: list[str] = field(default_factory=list)
    """Sentences on what was decided."""

    def rewrite(self, lines: list[str], change: str) -> None:
        """Replace the lines, with a note that names the change and where it is."""
        pairs = enumerate(zip(self.lines, lines, strict=True), 1)
        altered = [number for number, (old, new) in pairs if old != new]
        if altered:
            self.notes.append(f"{change} in {len(altered)} line(s), first in line {altered[0]}.")
        self.lines = lines


def parse(lines: Sequence[str]) -> Transcript:
    """Read a transcript. Times and names that begin lines are taken off only if that is a habit."""
    transcript = Transcript([" ".join(line.split()) for line in lines])
    unmarked = [" ".join(_UNREAD_MARK.sub("", line).split()) for line in transcript.lines]
    transcript.rewrite(unmarked, "Footnote marks and times in brackets are taken off")
    _take_off_times(transcript)
    _take_off_names(transcript)
    transcript.rewrite(_with_whole_words(transcript.lines), "Words broken by a hyphen are joined")
    return transcript


def _take_off_times(transcript: Transcript) -> None:
    """Remove the times of ``0:42 Yes`` and of ``Ann Lee 0:42``, which becomes ``Ann Lee:``."""
    for pattern, replacement in ((_LEADING_TIME, ""), (_NAME_AND_TIME, r"\g<name>:")):
        lines = transcript.lines
        if _is_habit(sum(bool(pattern.match(line)) for line in lines), lines):
            untimed = [pattern.sub(replacement, line) for line in lines]
            transcript.rewrite(untimed, "Times are taken off")


def _take_off_names(transcript: Transcript) -> None:
    turns = [_turn(line) for line in transcript.lines]
    names = Counter(name for name, _ in turns if name)
    if not _is_habit(sum(count for count in names.values() if count > 1), transcript.lines):
        return
    transcript.lines = [said for _, said in turns]
    speaker = None
    for number, (name, _) in enumerate(turns, 1):
        speaker = name or speaker
        transcript.speakers[number] = speaker
    shown = ", ".join(name for name, _ in names.most_common(_NAMES_SHOWN))
    transcript.notes.append(f"Names that begin lines are taken as speakers, such as {shown}.")


def _turn(line: str) -> tuple[str | None, str]:
    """Split a line into its speaker's name, if it has one, and the rest. "He said" is no name."""
    name, said = markup.split_name(line)
    if name is None or any(word[0].islower() for word in name.split()):
        return None, line
    return name, said


def _is_habit(count: int, lines: Sequence[str]) -> bool:
    return count >= max(_MIN_HABIT_LINES, _MIN_HABIT_SHARE * sum(map(bool, lines)))


def _with_whole_words(lines: Sequence[str]) -> list[str]:
    """Put each word that a line's end has broken on its first line.

    Its hyphen stays if the text has its second part as a word elsewhere, and never the whole.
    """
    text = "\n".join(lines)
    known = set(_WORD.findall(_BROKEN_WORD.sub(" ", text).lower()))

    def joined(broken: re.Match[str]) -> str:
        head, tail, punctuation = broken.groups()
        if not tail[0].islower():
            return broken[0]
        is_compound = tail in known and (head + tail).lower() not in known
        return f"{head}{'-' if is_compound else ''}{tail}{punctuation}\n"

    return _BROKEN_WORD.sub(joined, text).split("\n")
