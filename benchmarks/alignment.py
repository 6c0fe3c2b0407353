"""How right ``halfstep align``'s segments are, and what a recording of 10 hours costs it.

Each public function returns rows of the table. Memory is read from Linux's ``/proc``.
"""

import functools
import json
import multiprocessing
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import long_recordings
import numpy as np
from long_recordings import Clip, Line
from timing import Row

from halfstep.commands.align import Align
from halfstep.data.audio.source import Source
from halfstep.data.text import written
from halfstep.decoding.alignment import viterbi, with_text
from halfstep.decoding.alignment.frames import Frames
from halfstep.decoding.alignment.outcome import Outcome
from halfstep.engine.options import RunOptions
from halfstep.recipes import loading
from halfstep.recipes.aligning import cutting
from halfstep.recipes.aligning.listener import Listener
from halfstep.recipes.capabilities import Recogniser
from halfstep.recipes.common.options import DEFAULT_RECOGNISER

TEXTS = 5
"""How many loose transcripts each recording is aligned with."""

_PEER = Path(__file__).parent / "peers" / "ctc_segmentation_peer.py"
_NEVER = 1e6


class Cut(NamedTuple):
    """A segment of either aligner."""

    start: float
    end: float
    text: str
    confidence: float


@dataclass
class Tally:
    """Segments, and the words that are both spoken and written."""

    segments: int = 0
    right_segments: int = 0
    words: int = 0
    kept_words: int = 0
    """Those in right segments."""

    def __str__(self) -> str:
        return (
            f"{self.right_segments:,} of {self.segments:,} segments right "
            f"({self.right_segments / self.segments:.1%}), "
            f"with {self.kept_words / self.words:.1%} of the words"
        )


class Truth:
    """When each word of a joined recording is said: each clip is aligned with its own true text."""

    def __init__(self, clips: Sequence[Clip], frames: Frames, listener: Listener) -> None:
        self.words: list[str] = []
        spans = []
        for clip in clips:
            words = written.of_transcript([clip.text])
            self.words += [_plain(word.text) for word in words]
            spans += _force(clip, cutting.spell(words, listener), frames)
        self._starts, self._ends = np.array(spans).T

    def is_right(self, cut: Cut) -> bool:
        """Tell whether a segment holds all of its words and no part of another, within a frame."""
        touched = np.flatnonzero((self._ends > cut.start + 0.02) & (self._starts < cut.end - 0.02))
        is_whole = (self._starts[touched] > cut.start - 0.02) & (
            self._ends[touched] < cut.end + 0.02
        )
        said = "".join(self.words[index] for index in touched)
        return bool(is_whole.all()) and said == _plain(cut.text)

    def count(self, cuts: Iterable[Cut], lines: Sequence[Line], tally: Tally) -> None:
        """Add the segments that were made with one transcript."""
        tally.words += sum(len(line.text.split()) for line in lines if line.clip is not None)
        for cut in cuts:
            tally.segments += 1
            if self.is_right(cut):
                tally.right_segments += 1
                tally.kept_words += len(cut.text.split())


def segments(corpora: Path, peers_python: str) -> list[Row]:
    """Align recordings joined from each corpus with loose transcripts, and do so with the peer."""
    rows = []
    listener = listener_of(DEFAULT_RECOGNISER)
    for corpus in ("kathleen", "speechocean"):
        clips, frames = _recording(corpora, corpus)
        truth = Truth(clips, frames, listener)
        others = long_recordings.read_list(corpora / corpus / "train.tsv")
        texts = [long_recordings.loosen(clips, others, seed) for seed in range(TEXTS)]
        name = f"{corpus}, {frames.seconds / 60:.0f} min"
        ours = _tally(texts, truth, frames, listener)
        rows.append(Row(f"align, {name}", str(ours)))
        harder_texts = {
            "on one line": [[_one_line(lines)] for lines in texts],
            "with wrong words": [long_recordings.with_wrong_words(lines, 0) for lines in texts],
        }
        for label, harder in harder_texts.items():
            tally = replace(_tally(harder, truth, frames, listener), words=ours.words)
            rows.append(Row(f"align, text {label}, {name}", str(tally)))

        peers_cuts = [_run_peer(peers_python, lines, frames, listener) for lines in texts]
        # Its confidence is a filter whose threshold is the user's. Here it keeps as many as ours.
        ranked = sorted((cut.confidence for cuts in peers_cuts for cut in cuts), reverse=True)
        thresholds = {"all": -np.inf, "filtered": ranked[: ours.segments][-1]}
        for label, threshold in thresholds.items():
            theirs = Tally()
            for lines, cuts in zip(texts, peers_cuts, strict=True):
                truth.count([cut for cut in cuts if cut.confidence >= threshold], lines, theirs)
            rows.append(Row(f"ctc-segmentation, {label}, {name}", str(theirs)))
    return rows


def hours(corpora: Path) -> list[Row]:
    """Align 2.5 and 10 hours from stored outputs, each in a new process."""
    clips, frames = _recording(corpora, "kathleen")
    others = long_recordings.read_list(corpora / "kathleen" / "train.tsv")
    rows = []
    for length in (2.5, 10):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            result = pool.apply(_measure_hours, (length, clips, others, frames))
        rows.append(Row(f"align, {length:g} hours from stored outputs", result))
    return rows


@functools.cache
def listener_of(model: Path) -> Listener:
    """Open a model on the CPU, in bf16 if the processor has that, to save time."""
    recogniser = loading.load(model, Recogniser, RunOptions(device="cpu"))
    precision = "bf16" if "_bf16" in Path("/proc/cpuinfo").read_text() else "fp32"
    return Listener(recogniser, loading.numerics_for(model, recogniser.model, precision))


def align(lines: Sequence[str], frames: Frames, listener: Listener) -> Outcome:
    """Do all that the command does with a transcript once it has the model's output."""
    words = written.of_transcript(lines)
    spellings = cutting.spell(words, listener)
    return with_text.align(
        frames, words, spellings, Align.max_seconds, cutting.MIN_ALIGNED_CONFIDENCE
    )


@functools.cache
def _recording(corpora: Path, corpus: str) -> tuple[list[Clip], Frames]:
    """Join clips that the aligner's costs were not chosen on, and run the model on them."""
    clips = long_recordings.read_list(corpora / corpus / "test.tsv")
    if corpus == "kathleen":  # whose test split is under four minutes
        clips += long_recordings.read_list(corpora / corpus / "train.tsv")[-140:]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "joined.wav")
        clips = long_recordings.join(clips, path)
        return clips, listener_of(DEFAULT_RECOGNISER).frames(Source(path))


def _tally(
    texts: Iterable[Sequence[Line]], truth: Truth, frames: Frames, listener: Listener
) -> Tally:
    tally = Tally()
    for lines in texts:
        outcome = align([line.text for line in lines], frames, listener)
        cuts = [Cut(each.start, each.end, each.text, each.confidence) for each in outcome.segments]
        truth.count(cuts, lines, tally)
    return tally


def _one_line(lines: Sequence[Line]) -> Line:
    return Line(" ".join(line.text for line in lines), clip=None)


def _plain(text: str) -> str:
    return re.sub(r"\W", "", text.lower())


def _force(
    clip: Clip, spellings: Sequence[viterbi.Spellings], frames: Frames
) -> list[tuple[float, float]]:
    """Give the times of each word's units in a clip, on a path that may leave nothing out."""
    first = frames.frames_in(clip.start)
    log_probs = frames.log_probs(first, min(frames.frames_in(clip.end), len(frames)))
    costs = log_probs.max(axis=1, keepdims=True) - log_probs
    silent = costs[:, frames.silent_classes].min(axis=1)
    spelled = [word or ((frames.silent_classes[0],),) for word in spellings]
    path = viterbi.best_path(
        viterbi.FrameCosts(costs, silent, silent, silent, edge=np.full(len(costs) + 1, _NEVER)),
        viterbi.TextCosts(spelled, skip=[0] * len(spelled), edge=[0] * (len(spelled) + 1)),
    )
    seconds = frames.frame_seconds
    return [((first + word.start) * seconds, (first + word.end) * seconds) for word in path.placed]


def _run_peer(python: str, lines: Sequence[Line], frames: Frames, listener: Listener) -> list[Cut]:
    """Have ctc-segmentation place each line, on the same outputs and with the same spellings."""
    recogniser = listener.recogniser
    words = written.of_transcript([line.text for line in lines])
    classes: list[list[int]] = [[] for _ in lines]
    for word, spellings in zip(words, cutting.spell(words, listener), strict=True):
        if spellings:
            classes[word.line - 1] += [*spellings[0], recogniser.alphabet.gap]
    # Each line ends with a space. Without one, the peer cuts off the last letter of many.
    job = {"lines": classes, "frame_seconds": frames.frame_seconds}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log_probs.npy")
        np.save(path, frames.log_probs(0, len(frames)))
        output = subprocess.run(
            [python, _PEER, path],
            input=json.dumps(job),
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
    placed = zip(lines, json.loads(output.stdout), strict=True)
    return [Cut(start, end, line.text, confidence) for line, (start, end, confidence) in placed]


def _measure_hours(length: float, clips: list[Clip], others: list[Clip], frames: Frames) -> str:
    """Repeat a recording's outputs up to a length, with a text that is loose in new ways."""
    listener = listener_of(DEFAULT_RECOGNISER)
    repeats = round(length * 3600 / (len(frames) * frames.frame_seconds))
    lines = long_recordings.loosen(clips * repeats, others, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        long_frames = replace(frames, path=Path(folder, "frames"))
        with long_frames.path.open("wb") as file:
            for _ in range(repeats):
                with frames.path.open("rb") as part:
                    shutil.copyfileobj(part, file)

        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading the model
        idle_mb = _memory_mb("VmRSS")
        start = time.process_time()
        outcome = align([line.text for line in lines], long_frames, listener)
        seconds = time.process_time() - start
    kept = sum(len(segment.text.split()) for segment in outcome.segments)
    spoken = sum(len(line.text.split()) for line in lines if line.clip is not None)
    return (
        f"{seconds:.1f} s of one core, {_memory_mb('VmHWM') - idle_mb:.0f} MB above the idle "
        f"process, {kept / spoken:.1%} of the words kept"
    )


def _memory_mb(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024
