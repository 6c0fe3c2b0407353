"""MLS and AISHELL: one file of ``id text`` lines, and the audio in a folder for each speaker."""

import re
from pathlib import Path

from halfstep.data.audio.source import Source
from halfstep.data.corpus.locate import has_audio_extension, refuse_archives
from halfstep.data.corpus.reading import Reading
from halfstep.data.corpus.records import Corpus, Utterance
from halfstep.data.corpus.split_names import split_kind
from halfstep.data.text.textfile import read_lines

_AISHELL_1 = "aishell_transcript_v0.8.txt"
_AISHELL_3 = "content.txt"
_MLS = "transcripts.txt"

# Each file's corpus, and the folder of its audio as seen from the file.
_LAYOUTS = {
    _AISHELL_1: ("AISHELL", "../wav"),
    _AISHELL_3: ("AISHELL-3", "wav"),
    _MLS: ("MLS", "audio"),
}
_FIRST_LINES = {
    _AISHELL_3: re.compile(rb"SSB\d+\.wav\t"),
    _MLS: re.compile(rb"\d+_\d+_\d+\t"),
}
_PINYIN = re.compile(r"\s*[a-z]+[1-5]\s*")


def transcripts_in(folder: Path) -> Path | None:
    """Find the file of transcripts, if ``folder`` is AISHELL's, or a split of MLS or AISHELL-3."""
    for above in (".", "transcript", "data_aishell/transcript"):
        if (folder / above / _AISHELL_1).is_file():
            return folder / above / _AISHELL_1
    for name, first_line in _FIRST_LINES.items():
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                if first_line.search(file.read(100)):
                    return folder / name
    return None


def transcripts_of_split(folder: Path) -> Path | None:
    """Find AISHELL's transcripts, if ``folder`` is the audio of one split, as ``wav/dev`` is."""
    folder = folder.resolve()
    transcripts = folder.parent.parent / "transcript" / _AISHELL_1
    is_split = folder.parent.name == "wav" and split_kind(folder.name)
    return transcripts if is_split and transcripts.is_file() else None


def read(transcripts: Path, encoding: str | None = None) -> Corpus:
    """Pair each audio file with its line. Its folders give its speaker, and perhaps its split."""
    layout, audio_folder = _LAYOUTS[transcripts.name]
    root = (transcripts.parent / audio_folder).resolve()
    texts = {}
    for line in read_lines(transcripts, encoding):
        if line.strip():
            name, *rest = line.split(maxsplit=1)
            texts[name.removesuffix(".wav")] = "".join(rest).strip()
    clips = sorted(path for path in root.rglob("[!.]*") if has_audio_extension(path.name))
    if not clips:
        refuse_archives(root)

    corpus = Corpus()
    for clip in clips:
        folders = list(clip.relative_to(root).parts[:-1])
        split = folders.pop(0) if folders and split_kind(folders[0]) else None
        text = texts.pop(clip.stem, None)
        if text is None:
            corpus.add_problem(clip.stem, f"it has no line in {transcripts}", split)
            continue
        if transcripts.name == _AISHELL_3:  # each character is followed by its sound
            text = _PINYIN.sub("", text)
        speaker = folders[0] if folders else None
        corpus.append(Utterance(clip.stem, Source(clip), text, speaker, split))
    for name in texts:
        corpus.add_problem(name, f"it has no audio file below {root}")
    return corpus.read_as(Reading(source=str(transcripts), layout=f"{layout}'s transcripts"))
