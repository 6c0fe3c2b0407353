"""NIST's STM transcripts, as in TED-LIUM: ``recording channel speaker start end <labels> text``."""

import re
from collections.abc import Sequence
from pathlib import Path

from halfstep.data.audio.source import Source
from halfstep.data.corpus.lists.times import parse_seconds
from halfstep.data.corpus.locate import list_folders, locate
from halfstep.data.corpus.reading import Reading, quote
from halfstep.data.corpus.records import BadRow, Corpus, Utterance
from halfstep.data.text.textfile import TranscriptFiles

SUFFIX = ".stm"
STANDARD_SPLITS = "legacy"
"""The folder of TED-LIUM 3 on whose splits results are published. The others repeat its talks."""

_CHANNELS = {"1": 0, "A": 0, "2": 1, "B": 1}
_NOT_SPEECH = "ignore_time_segment_in_scoring"
_LABELS = re.compile(r"^<[^ >,]*+,[^ >]*+>|^<[oO]>")
# TED-LIUM 1 and 2 number a word's pronunciation, and end a line with the segment's name.
_ALIGNMENT_MARKS = re.compile(r"(?<=\S)\(\d\)|\([^ ()]++\)$(?<=\d\))")
_SPACE_BEFORE_SUFFIX = re.compile(r" (?='(?:s|t|re|ve|ll|d|m)\b)")  # as in "it 's"


def is_ted_lium_3(folder: Path) -> bool:
    """Tell whether ``folder`` is the one that TED-LIUM 3 unpacks to."""
    return any(folder.glob(f"{STANDARD_SPLITS}/*/stm"))


def files_in(folder: Path) -> list[Path]:
    """Find the STM files in a folder, or in its subfolder ``stm``."""
    return sorted(folder.glob(f"[!.]*{SUFFIX}")) or sorted(folder.glob(f"stm/[!.]*{SUFFIX}"))


def read(paths: Sequence[Path], root: Path, encoding: str | None = None) -> Corpus:
    """Read the segments of STM files, but not the gaps between them. ``root`` is for messages."""
    files = TranscriptFiles(paths, root, encoding)
    corpus = Corpus()
    for path in paths:
        beside = path.absolute().parent.parent
        folders = [beside / "sph", path.parent / "sph", *list_folders(path), beside / "wav"]
        for number, line in enumerate(files.read_lines(path), 1):
            if not line.strip() or line.startswith(";;") or _NOT_SPEECH in line.lower():
                continue
            try:
                corpus.utterances.append(_utterance(line, folders))
            except BadRow as cause:
                corpus.add_problem(f"{path} line {number}", str(cause))
    return corpus.read_as(Reading(source=str(root), layout="STM transcripts"))


def _utterance(line: str, folders: Sequence[Path]) -> Utterance:
    try:
        recording, channel, speaker, start_field, end_field, *words = line.split()
        start = parse_seconds(start_field)
        end = parse_seconds(end_field)
    except ValueError:
        raise BadRow(f"it is not 'recording channel speaker start end': {quote(line)}") from None
    if end <= start:
        raise BadRow(f"it ends at {end:g} s, which is not after its start at {start:g} s")

    text = _ALIGNMENT_MARKS.sub("", _LABELS.sub("", " ".join(words)))
    text = _SPACE_BEFORE_SUFFIX.sub("", text).strip()
    audio = Source(locate(recording, folders), start, end, _CHANNELS.get(channel))
    side = f"-{channel}" if audio.channel else ""
    return Utterance(f"{recording}{side}-{start_field}", audio, text, speaker)
