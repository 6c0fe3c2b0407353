"""Corpora of STM transcripts, such as TED-LIUM, whose lines name their recordings."""

from collections.abc import Sequence
from pathlib import Path

from halfstep.data.audio.source import Source
from halfstep.data.corpus.locate import list_folders, locate
from halfstep.data.corpus.reading import Reading
from halfstep.data.corpus.records import Corpus, Utterance
from halfstep.data.corpus.subtitles import stm
from halfstep.data.corpus.subtitles.cues import Subtitles
from halfstep.data.text.textfile import TranscriptFiles

SUFFIX = stm.SUFFIX
STANDARD_SPLITS = "legacy"
"""The folder of TED-LIUM 3 on whose splits results are published. The others repeat its talks."""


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
        subtitles = Subtitles(path)
        for segment in stm.segments(files.read_lines(path), subtitles):
            cue = segment.cue
            audio = Source(locate(segment.recording, folders), cue.start, cue.end, cue.channel)
            corpus.append(Utterance(segment.id, audio, cue.text, cue.speaker))
        corpus.problems += subtitles.problems
    return corpus.read_as(Reading(source=str(root), layout="STM transcripts"))
