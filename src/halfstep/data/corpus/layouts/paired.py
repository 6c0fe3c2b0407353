"""Folders of audio files, each with its transcript or its subtitles in a file of the same name."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from halfstep.data import audio
from halfstep.data.audio import EXTENSIONS
from halfstep.data.audio.reading import VIDEO_EXTENSIONS
from halfstep.data.audio.source import Source
from halfstep.data.corpus.layouts import subtitled
from halfstep.data.corpus.read_options import ReadOptions
from halfstep.data.corpus.reading import Reading
from halfstep.data.corpus.records import Corpus, Utterance
from halfstep.data.corpus.subtitles.files import SubtitleFinder, is_subtitles
from halfstep.data.text.textfile import TranscriptFiles
from halfstep.data.walking import files_below
from halfstep.runtime.errors import UsageError

MAX_FILES = 20_000_000

_TRANSCRIPT_ENDINGS = (".normalized.txt", ".txt", ".lab", ".original.txt")  # the preferred first
_LONGEST_CLIP_SECONDS = 30.0
"""Of a recording that has both, a longer one is read by its subtitles and not its transcript."""
_NOT_SPEAKERS = ("wav", "wavs", "audio", "clips", "flac", "data", "recordings")

_TextsByStem = dict[str, list[Path]]


class NoTranscripts(UsageError):
    """A folder holds audio, and no text files of the same names."""


def read(folder: Path, options: ReadOptions) -> Corpus:
    """Read all audio below ``folder``. The first folder below it names the speaker.

    A transcript or subtitles lie beside their audio, or anywhere else if no other has its name.
    """
    corpus = Corpus()
    clips, texts, finder = _find_files(folder, corpus)
    stems_are_unique = len({clip.stem for clip in clips}) == len(clips)
    has_text = (
        _texts_of_stem(clip, texts) or finder.candidates(clip, anywhere=True) for clip in clips
    )
    if options.needs_text and clips and not any(has_text):
        raise NoTranscripts(
            f"{folder} holds audio, but no transcripts. Put a .txt file or subtitles beside each "
            "audio file, or give a list with the columns 'path' and 'text'. 'halfstep align AUDIO "
            "--out list.tsv' has a recogniser write such a list. Only vocoders and speaker "
            "encoders need none."
        )
    transcripts = [_find_transcript(clip, texts, stems_are_unique) for clip in clips]
    files = TranscriptFiles([path for path in transcripts if path], folder, options.encoding)

    with_subtitles = []
    for clip, transcript in zip(clips, transcripts, strict=True):
        relative = clip.relative_to(folder)
        name = clip.stem if stems_are_unique else relative.with_suffix("").as_posix()
        speaker = _libritts_speaker(clip) or _speaker(relative.parts[:-1])
        if not options.needs_text:
            corpus.append(Utterance(name, Source(clip), "", speaker))
            continue
        try:
            subtitles = _subtitles_to_read(clip, transcript, finder, stems_are_unique)
            if subtitles:
                with_subtitles.append(subtitled.Recording(name, clip, subtitles, speaker))
            else:
                text = _read_transcript(clip, transcript, files)
                corpus.append(Utterance(name, Source(clip), text, speaker))
        except UsageError as error:
            corpus.add_problem(name, str(error).rstrip("."))

    if corpus.utterances or not with_subtitles:
        layout = "audio beside transcripts" if options.needs_text else "a folder of audio"
        corpus = corpus.read_as(Reading(source=str(folder), layout=layout))
    if with_subtitles:
        corpus.add(subtitled.read(with_subtitles, folder, options))
    return corpus


def _find_files(folder: Path, corpus: Corpus) -> tuple[list[Path], _TextsByStem, SubtitleFinder]:
    """Return the audio files, the text files and the subtitles below ``folder``."""
    clips = []
    texts: _TextsByStem = defaultdict(list)
    subtitles = []
    for path in _walk(folder, corpus):
        ending = _transcript_ending(path)
        if path.suffix.lower() in EXTENSIONS:
            clips.append(path)
        elif ending:
            texts[path.name[: -len(ending)]].append(path)
        elif is_subtitles(path):
            subtitles.append(path)
    return _without_extracted_videos(clips), texts, SubtitleFinder(subtitles)


def _subtitles_to_read(
    clip: Path, transcript: Path | None, finder: SubtitleFinder, anywhere: bool
) -> Path | None:
    if not finder.candidates(clip, anywhere):
        return None
    if transcript and not audio.reaches(clip, _LONGEST_CLIP_SECONDS):
        return None
    return finder.find(clip, anywhere)


def _without_extracted_videos(clips: list[Path]) -> list[Path]:
    """Drop each video whose name an audio file has too, or it would be trained on twice."""
    videos = {clip for clip in clips if clip.suffix.lower() in VIDEO_EXTENSIONS}
    audio_stems = {clip.stem for clip in clips if clip not in videos}
    return [clip for clip in clips if clip not in videos or clip.stem not in audio_stems]


def _walk(folder: Path, corpus: Corpus) -> Iterator[Path]:
    """Yield the files that are not hidden. Unreadable folders become problems of ``corpus``."""

    def note_unreadable(error: OSError) -> None:
        corpus.add_problem(error.filename, f"the folder cannot be read ({error.strerror})")

    for count, path in enumerate(files_below(folder, note_unreadable), 1):
        if count > MAX_FILES:
            raise UsageError(f"{folder} holds over the limit of {MAX_FILES:,} files. Give a list.")
        yield path


def _libritts_speaker(clip: Path) -> str | None:
    """Return the speaker of ``SPEAKER/CHAPTER/SPEAKER_CHAPTER_...``, from whichever folder."""
    speaker = clip.parent.parent.name
    is_libritts = speaker.isdecimal() and clip.name.startswith(f"{speaker}_{clip.parent.name}_")
    return speaker if is_libritts else None


def _speaker(folder_names: Sequence[str]) -> str | None:
    """Return the first name that is not generic, as ``wav48_trimmed`` is."""
    for name in folder_names:
        if name.lower().partition("_")[0].rstrip("0123456789") not in _NOT_SPEAKERS:
            return name
    return None


def _transcript_ending(path: Path) -> str:
    name = path.name.lower()
    return next((ending for ending in _TRANSCRIPT_ENDINGS if name.endswith(ending)), "")


def _texts_of_stem(clip: Path, texts: _TextsByStem) -> list[Path]:
    without_microphone = clip.stem.removesuffix("_mic1").removesuffix("_mic2")  # as in VCTK
    return texts.get(clip.stem) or texts.get(without_microphone) or texts.get(clip.name, [])


def _find_transcript(clip: Path, texts: _TextsByStem, stems_are_unique: bool) -> Path | None:
    namesakes = _texts_of_stem(clip, texts)
    candidates = [path for path in namesakes if path.parent == clip.parent]
    if not candidates and stems_are_unique and len({path.parent for path in namesakes}) == 1:
        candidates = namesakes
    if not candidates:
        return None
    return min(candidates, key=lambda path: _TRANSCRIPT_ENDINGS.index(_transcript_ending(path)))


def _read_transcript(clip: Path, path: Path | None, files: TranscriptFiles) -> str:
    if path is None:
        raise UsageError(f"{clip} has no transcript {clip.stem}.txt")
    return files.read_transcript(path)
