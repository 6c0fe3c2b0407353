"""The best path of some words through some frames, which may leave out parts of both.

The path is in the text, where it follows CTC's rules, or in a *mismatch*, where it skips any
words and any speech. Costs are in nats, relative to each frame's likeliest class.

The recursion goes state by state, and not frame by frame. Staying in a state is then a cumulative
minimum over time, which is one NumPy call.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Costs = NDArray[np.float64]
Spellings = tuple[tuple[int, ...], ...]
"""The sequences of classes that give a word. There are none if the model cannot give it."""


class FrameCosts(NamedTuple):
    """What it costs to spend each frame in each kind of state."""

    classes: Costs
    """``(time, classes)``"""
    inside_word: Costs
    """``(time,)``: between two units of a word."""
    between_words: Costs
    mismatch: Costs
    edge: Costs
    """``(time + 1,)``: to start or end a mismatch before a frame."""


class TextCosts(NamedTuple):
    """The words, and what it costs to depart from them."""

    spellings: Sequence[Spellings]
    skip: Sequence[float]
    """To skip each word, within a mismatch."""
    edge: Sequence[float]
    """To start or end a mismatch before each word, and after the last."""


class Placed(NamedTuple):
    """A word on the path."""

    word: int
    start: int
    """The first frame of its first unit."""
    end: int
    """The frame after its last unit."""
    units: int
    cost: float
    """Of its own frames."""
    cost_after: float
    """Of the frames up to the next word, or up to a mismatch."""


class Path(NamedTuple):
    """The words that were found, and the mismatches among them."""

    placed: list[Placed]
    mismatches: set[int]
    """The words just before which a mismatch ends. The number of words stands for the end."""
    cost: float


class _State(NamedTuple):
    """A state's costs at each of the ``time + 1`` boundaries between frames."""

    entering: Costs
    """Less the state's cumulative cost, so that those of different times can be compared."""
    leaving: Costs
    min_frames: int

    def entered(self, left: int) -> int:
        """Give the time at which the best path came in, if it leaves at ``left``."""
        return int(self.entering[: left + 1 - self.min_frames].argmin())


def _pass_through(arriving: Costs, cumulative: Costs) -> _State:
    """Stay for any number of frames, or none."""
    entering = arriving - cumulative
    leaving = np.minimum.accumulate(entering)
    leaving += cumulative
    return _State(entering, leaving, min_frames=0)


def _stay(arriving: Costs, cumulative: Costs) -> _State:
    """Stay for at least one frame."""
    entering = arriving - cumulative
    leaving = np.empty_like(entering)
    leaving[0] = np.inf
    np.minimum.accumulate(entering[:-1], out=leaving[1:])
    leaving += cumulative
    return _State(entering, leaving, min_frames=1)


class _Junction(NamedTuple):
    """The states between two words."""

    pause: _State
    """After the word before."""
    mismatch: _State
    was_in_mismatch: NDArray[np.bool_]
    """At each time, whether ``mismatch`` is best entered by skipping the word before."""
    pause_after_mismatch: _State


def _cumulative(costs: Costs) -> Costs:
    """Sum along the first axis, from a first row of zeros."""
    sums = np.zeros((len(costs) + 1, *costs.shape[1:]))
    np.cumsum(costs, axis=0, out=sums[1:])
    return sums


class _Trellis:
    """All states of some words over some frames."""

    def __init__(self, frames: FrameCosts, text: TextCosts) -> None:
        used = {unit for word in text.spellings for spelling in word for unit in spelling}
        self._of_class = {unit: _cumulative(frames.classes[:, unit]) for unit in used}
        self._inside_word = _cumulative(frames.inside_word)
        self._between_words = _cumulative(frames.between_words)
        self._mismatch = _cumulative(frames.mismatch)
        self._edge = frames.edge
        self._text = text
        self._junctions: list[_Junction] = []
        self._words: list[list[list[_State]]] = []
        """The states of each spelling of each word."""

        never = np.full(len(frames.edge), np.inf)
        at_start = np.concatenate([[0.0], never[1:]])
        junction = self._add_junction(at_start, skipping=never)
        for spellings, skip_cost in zip(text.spellings, text.skip, strict=True):
            arriving = np.minimum(junction.pause.leaving, junction.pause_after_mismatch.leaving)
            chains = [self._chain(spelling, arriving) for spelling in spellings]
            self._words.append(chains)
            leaving = never
            for chain in chains:
                leaving = np.minimum(leaving, chain[-1].leaving)
            junction = self._add_junction(leaving, junction.mismatch.leaving + skip_cost)

    def _add_junction(self, after_word: Costs, skipping: Costs) -> _Junction:
        edge = self._edge + self._text.edge[len(self._junctions)]
        pause = _pass_through(after_word, self._between_words)
        starting = pause.leaving + edge
        mismatch = _pass_through(np.minimum(starting, skipping), self._mismatch)
        pause_after = _pass_through(mismatch.leaving + edge, self._between_words)
        self._junctions.append(_Junction(pause, mismatch, skipping < starting, pause_after))
        return self._junctions[-1]

    def _chain(self, spelling: Sequence[int], arriving: Costs) -> list[_State]:
        """Give a state for each unit, and one for the blanks between each two."""
        states = [_stay(arriving, self._of_class[spelling[0]])]
        for before, unit in itertools.pairwise(spelling):
            blanks = _stay if unit == before else _pass_through
            states.append(blanks(states[-1].leaving, self._inside_word))
            states.append(_stay(states[-1].leaving, self._of_class[unit]))
        return states

    def best_path(self) -> Path:
        """Trace the path back from the last word and the last frame."""
        last = self._junctions[-1]
        cost = min(last.pause.leaving[-1], last.pause_after_mismatch.leaving[-1])
        path = Path(placed=[], mismatches=set(), cost=float(cost))
        word = len(self._words)
        time = len(self._edge) - 1
        while True:
            junction = self._junctions[word]
            if junction.pause_after_mismatch.leaving[time] < junction.pause.leaving[time]:
                path.mismatches.add(word)
                time = junction.mismatch.entered(junction.pause_after_mismatch.entered(time))
                while junction.was_in_mismatch[time]:
                    word -= 1
                    junction = self._junctions[word]
                    time = junction.mismatch.entered(time)
            if word == 0:
                path.placed.reverse()
                return path
            word -= 1
            path.placed.append(self._trace_word(word, time))
            time = path.placed[-1].start

    def _trace_word(self, word: int, pause_end: int) -> Placed:
        """Place a word, given the time at which the pause after it ends."""
        end = self._junctions[word + 1].pause.entered(pause_end)
        chain = min(self._words[word], key=lambda states: states[-1].leaving[end])
        start = end
        for state in reversed(chain):
            start = state.entered(start)
        junction = self._junctions[word]
        before = min(junction.pause.leaving[start], junction.pause_after_mismatch.leaving[start])
        return Placed(
            word=word,
            start=start,
            end=end,
            units=(len(chain) + 1) // 2,
            cost=float(chain[-1].leaving[end] - before),
            cost_after=float(self._between_words[pause_end] - self._between_words[end]),
        )


def best_path(frames: FrameCosts, text: TextCosts) -> Path:
    """Align words with frames. Time and memory grow with the product of their numbers."""
    return _Trellis(frames, text).best_path()
