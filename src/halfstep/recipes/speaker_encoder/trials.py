"""Finding and reading a corpus's list of speaker verification trials."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.split_names import split_kind
from halfstep.data.text.textfile import read_lines
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import warn

_FILE_PATTERNS = ("*.trials", "trials", "trials.txt", "veri_test*.txt")
_IS_SAME_SPEAKER = {"1": True, "target": True, "0": False, "nontarget": False}
_MAX_PATH_PARTS = 5

_IndexByName = dict[str, int | None]


class Trial(NamedTuple):
    """Two recordings, by their indices among the usable ones, and whether one person made both."""

    is_same_speaker: bool
    first: int
    second: int


def find_trials(sources: Sequence[Path], split: str) -> Path | None:
    """Find a split's list in the corpus folders. One whose name tells no split is the test's."""
    for source in sources:
        if not source.is_dir():
            continue
        folders = (source, source / "etc", source / split)
        for folder, pattern in itertools.product(folders, _FILE_PATTERNS):
            for path in sorted(folder.glob(pattern)):
                split_of_list = split_kind(path.stem) or "test"
                if path.is_file() and split_of_list == split_kind(split):
                    return path
    return None


def read_trials(path: Path, voices: Recordings, encoding: str | None) -> list[Trial]:
    """Read lines of VoxCeleb's form ``1 file file``, or of Kaldi's ``id id target``.

    A file is named by the end of its path. Trials that name no usable recording are skipped.
    """
    index_by_name = _index_by_name(voices)
    trials = []
    skipped_lines = []
    for number, line in enumerate(read_lines(path, encoding), 1):
        words = line.replace(",", " ").split()
        if not words or words[0].startswith("#"):
            continue
        is_label_first = words[0] in _IS_SAME_SPEAKER and not words[-1].endswith("target")
        if not is_label_first:
            words.reverse()
        label, *names = words
        if label not in _IS_SAME_SPEAKER or len(names) != 2:
            raise UsageError(f"{path} line {number} is neither '1 file file' nor 'id id target'.")
        first = _look_up(names[0], index_by_name)
        second = _look_up(names[1], index_by_name)
        if first is None or second is None:
            skipped_lines.append(number)
        else:
            trials.append(Trial(_IS_SAME_SPEAKER[label], first, second))
    if skipped_lines:
        warn(
            f"{len(skipped_lines)} trials of {path}, such as line {skipped_lines[0]}, name no "
            "usable recording."
        )
    return trials


def _index_by_name(voices: Recordings) -> _IndexByName:
    """Index the recordings by id and by the ends of their paths. Ambiguous names get ``None``."""
    index_by_name: _IndexByName = {}
    for index, row in enumerate(voices.rows):
        utterance = voices.utterances[row]
        parts = utterance.audio.path.with_suffix("").parts
        path_ends = {"/".join(parts[-count:]) for count in range(1, _MAX_PATH_PARTS + 1)}
        for name in {utterance.id, *path_ends}:
            index_by_name[name] = None if name in index_by_name else index
    return index_by_name


def _look_up(name: str, index_by_name: _IndexByName) -> int | None:
    name = name.replace("\\", "/")
    if name in index_by_name:
        return index_by_name[name]
    without_suffix, _, _ = name.rpartition(".")
    return index_by_name.get(without_suffix)
