"""The error of ``halfstep align``'s word times, against the phone times of festvox-ru."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import alignment
import long_recordings
import numpy as np
from long_recordings import Clip
from timing import Row

from halfstep.data.audio.source import Source
from halfstep.data.text import written
from halfstep.decoding.words import Word

INSTALLED = Path("/usr/share/festival/voices/russian/msu_ru_nsh_clunits")
TRAINING = slice(0, 500)
TEST = slice(560, 620)
"""The clips in between served to choose how words are timed."""
EPOCHS = 8

# The phones that each letter can be said as, by their first letters. "ch", "sh" and "zh" are whole.
_SOUNDS = dict(
    zip(
        "абвгдеёжзийклмнопрстуфхцчшщъыьэюя",
        (
            *("a i y e", "b p", "v f", "g k v h", "d t c", "e i y a o", "o", "zh sh", "z s zh sh"),
            *("i y e a", "j", "k g", "l", "m", "n", "o a", "p b", "r", "s z sh sch", "t d c ch"),
            *("u", "f v", "h", "c", "ch sh", "sh", "sch", "j", "y i a", "j", "e i y a", "u"),
            "a i e",
        ),
        strict=True,
    )
)
_STARTS_WITH_J = "еёюя"


class Phone(NamedTuple):
    """A line of a label file."""

    sound: str
    start: float
    end: float


def errors(voice: Path, run: Path | None) -> list[Row]:
    """Train a Conformer on most of the voice, and time the words of a recording of the rest."""
    if not voice.is_dir():
        return [
            Row("word boundaries", "not run: install Debian's festvox-ru, or give --festvox-ru")
        ]
    clips = read_clips(voice)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run = run or folder / "run"
        if not run.exists():
            _train(clips[TRAINING], folder / "list.tsv", run)
        listener = alignment.listener_of(run)
        joined = long_recordings.join(clips[TEST], folder / "joined.wav")
        frames = listener.frames(Source(folder / "joined.wav"))
    outcome = alignment.align([clip.text for clip in joined], frames, listener)
    found = [word for segment in outcome.segments for word in segment.words]
    true_words = [word for clip in joined for word in reference(clip)]
    milliseconds = 1000 * np.abs(differences(found, true_words))
    result = (
        f"mean {milliseconds.mean():.1f} ms, median {np.median(milliseconds):.0f} ms, "
        f"{np.mean(milliseconds <= 50):.0%} within 50 ms; {len(found)} of {len(true_words)} words"
    )
    return [Row("align, error of word boundaries on festvox-ru", result)]


def read_clips(voice: Path) -> list[Clip]:
    """Read the prompts, without their marks of stress."""
    prompts = re.findall(r'\( (\S+) "(.*)" \)', (voice / "etc/txt.done.data").read_text("utf-8"))
    return [Clip(voice / "wav" / f"{name}.wav", text.replace("+", "")) for name, text in prompts]


def reference(clip: Clip) -> list[Word]:
    """Time a clip's words. The labels have only phones, so those are matched with letters."""
    words = [word.bare for word in written.of_transcript([clip.text])]
    letters = [
        (index, letter)
        for index, word in enumerate(words)
        for letter in word.lower()
        if letter in _SOUNDS
    ]
    phones = _read_phones(clip.path.parent.with_name("lab") / f"{clip.path.stem}.lab")
    phones_by_word: list[list[Phone]] = [[] for _ in words]
    for phone, letter in zip(
        phones, _match([letter for _, letter in letters], phones), strict=True
    ):
        phones_by_word[letters[letter][0]].append(phone)
    return [
        Word(word, clip.start + own[0].start, clip.start + own[-1].end)
        for word, own in zip(words, phones_by_word, strict=True)
        if own
    ]


def differences(found: Sequence[Word], true_words: Sequence[Word]) -> np.ndarray:
    """Give ``(words, 2)``: by how much each start and end is later than the nearest true word's."""
    rows = []
    for word in found:
        same = [true for true in true_words if true.text == word.text]
        if same:
            nearest = min(same, key=lambda true: abs(true.start - word.start))
            rows.append((word.start - nearest.start, word.end - nearest.end))
    return np.array(rows)


def _train(clips: Sequence[Clip], list_path: Path, run: Path) -> None:
    rows = "".join(f"{clip.path.absolute()}\t{clip.text}\n" for clip in clips)
    list_path.write_text(f"path\ttext\n{rows}", encoding="utf-8")
    command = [sys.executable, "-m", "halfstep", "train", "conformer", list_path, "--out", run]
    flags = ["--units=chars", f"--epochs={EPOCHS}"]
    subprocess.run([*command, *flags], stdout=sys.stderr, check=True)


def _read_phones(path: Path) -> list[Phone]:
    """Read a label file, in which each line has a phone's end, without the pauses."""
    phones = []
    start = 0.0
    for line in path.read_text().splitlines()[1:]:
        end, _, name = line.split()
        if name != "pau":
            sound = name if name in ("ch", "sh", "zh", "sch") else name[0]
            phones.append(Phone(sound, start, float(end)))
        start = float(end)
    return phones


def _match(letters: Sequence[str], phones: Sequence[Phone]) -> list[int]:
    """Give the letter of each phone, by the fewest edits."""
    # Each cell has the cost and the letters of the phones so far.
    row = [(0.0, [])] + [(np.inf, [])] * len(phones)
    for index, letter in enumerate(letters):
        silence = 0.0 if letter in "ъь" else 1.0
        above = row
        row = [(above[0][0] + silence, [])]
        for column, phone in enumerate(phones):
            wrong = 0.0 if phone.sound in _SOUNDS[letter].split() else 1.5
            options = [
                (above[column + 1][0] + silence, above[column + 1][1]),
                (above[column][0] + wrong, [*above[column][1], index]),
                (row[column][0] + 1, [*row[column][1], index]),
            ]
            if letter in _STARTS_WITH_J and column and phones[column - 1].sound == "j":
                cost, earlier = above[column - 1]
                options.append((cost + wrong, [*earlier, index, index]))
            row.append(min(options, key=lambda option: option[0]))
    return row[-1][1]
