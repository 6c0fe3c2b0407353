"""Finding a recording's subtitles, and reading them in whichever format they are."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from halfstep.data.corpus.subtitles import srt_vtt, stm, textgrid
from halfstep.data.corpus.subtitles.cues import Subtitles
from halfstep.data.text.textfile import TranscriptFiles
from halfstep.runtime.errors import UsageError

SUFFIXES = (textgrid.SUFFIX, stm.SUFFIX, *srt_vtt.SUFFIXES)
"""In lower case. Of several files for one recording, the first format here is read."""

# As in talk.en.vtt, talk.pt-BR.srt, talk.en-orig.vtt, talk.eng.sdh.srt and talk.English.srt.
_LANGUAGE = re.compile(
    r"\.(?P<language>[a-z]{2,3}(?:[-_]\w{2,12}){0,2}|[A-Z]{2,3}|[A-Z][a-z]{3,})"
    r"(?:\.(?:sdh|cc|hi|auto|default))?$"
)


def is_subtitles(path: Path) -> bool:
    """Tell whether a file is named as subtitles are, and is not hidden."""
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


class SubtitleFinder:
    """Pairs recordings with the subtitles of their names, among some files."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._by_stem: defaultdict[str, list[Path]] = defaultdict(list)
        self._by_stem_before_language: defaultdict[str, list[Path]] = defaultdict(list)
        for path in filter(is_subtitles, files):
            self._by_stem[path.stem].append(path)
            self._by_stem_before_language[_LANGUAGE.sub("", path.stem)].append(path)

    def candidates(self, recording: Path, anywhere: bool = False) -> list[Path]:
        """Return the subtitles in a recording's folder. Those without a language come alone.

        With ``anywhere``, those of the only other folder that has some will do too.
        """
        groups = [
            index.get(stem, [])
            for index in (self._by_stem, self._by_stem_before_language)
            for stem in (recording.stem, recording.name)
        ]
        folders = {path.parent for group in groups for path in group}
        folder = folders.pop() if anywhere and len(folders) == 1 else recording.parent
        in_folder = ([path for path in group if path.parent == folder] for group in groups)
        return next(filter(None, in_folder), [])

    def find(self, recording: Path, anywhere: bool = False) -> Path | None:
        """Return a recording's subtitles, or raise ``UsageError`` if they differ in language."""
        candidates = self.candidates(recording, anywhere)
        if len({_language(path) for path in candidates}) > 1:
            names = ", ".join(sorted(path.name for path in candidates))
            raise UsageError(
                f"{recording} has subtitles in several languages ({names}). Name the spoken one "
                f"{recording.stem}{candidates[0].suffix}, or move the others away."
            )
        return min(candidates, key=_preference, default=None)


def read(path: Path, recording: Path, files: TranscriptFiles, tier: str | None = None) -> Subtitles:
    """Read a recording's cues that have words, in the order of their starts.

    ``tier`` names the tier of a TextGrid that has the text. A file that cannot be read at all
    raises ``UsageError``.
    """
    suffix = path.suffix.lower()
    if suffix == textgrid.SUFFIX and _is_binary_textgrid(path):
        raise UsageError(f"{path} is a binary TextGrid. {textgrid.RESAVE}")
    lines = files.read_lines(path)
    if suffix == textgrid.SUFFIX:
        return textgrid.parse(path, lines, tier)
    if suffix == stm.SUFFIX:
        return stm.parse(path, lines, recording)
    return srt_vtt.parse(path, lines)


def _language(path: Path) -> str:
    match = _LANGUAGE.search(path.stem)
    return re.split("[-_]", match["language"].lower())[0] if match else ""


def _preference(path: Path) -> tuple[int, int, str]:
    return SUFFIXES.index(path.suffix.lower()), len(path.name), path.name


def _is_binary_textgrid(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(12) == b"ooBinaryFile"
    except OSError:
        return False  # reading it as text names the cause
