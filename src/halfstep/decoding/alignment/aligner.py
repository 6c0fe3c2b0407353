"""Aligning a text of any length: split it at anchors, and search each piece on its own."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from halfstep.data.text.written import Break
from halfstep.decoding.alignment import anchors, viterbi
from halfstep.decoding.alignment.frames import Frames
from halfstep.decoding.alignment.viterbi import FrameCosts, Placed, Spellings, TextCosts

_PIECE_SECONDS = 8.0
"""Shorter pieces are no quicker, since NumPy's calls then cost more than their work."""
_MAX_PIECE_SECONDS = 60.0
_MAX_PIECE_UNITS = 1200
_MAX_ANCHOR_ROUNDS = 4

# The costs, in nats.
MAX_FRAME_COST = 6.0
"""A model that is sure of a wrong letter has mostly met an accent, a name or a noise."""
_MISMATCH_UNIT = 2.0
"""For each unit that is heard in a mismatch."""
_SKIPPED_UNIT = 1.3
_PAUSE_INSIDE_WORD_PER_SECOND = 14.0
_EDGE_IN_SPEECH = 12.0
"""A passage seldom starts or ends without a pause."""
_EDGE_BY_BREAK = {Break.NONE: 10.0, Break.CLAUSE: 7.0, Break.SENTENCE: 2.0, Break.CUE: 2.0}
_FULL_PAUSE_SECONDS = 0.6


class Piece(NamedTuple):
    """Some words and the frames that they must be in. Both ends are exclusive."""

    first_word: int
    end_word: int
    first_frame: int
    end_frame: int


class Aligner:
    """Aligns one text with one recording, in time and memory that grow linearly with them."""

    def __init__(
        self, frames: Frames, spellings: Sequence[Spellings], breaks: Sequence[Break]
    ) -> None:
        """Take each word's spellings, and the break after it."""
        self._frames = frames
        self._spellings = spellings
        self._edge_costs = [_EDGE_BY_BREAK[each] for each in (Break.SENTENCE, *breaks)]

        likeliest = [word[0] if word else () for word in spellings]
        self._written = np.fromiter(itertools.chain.from_iterable(likeliest), np.int64)
        self._word_starts = np.cumsum([0, *map(len, likeliest)])

        path = frames.best_path()
        self.is_speech = path >= 0
        """Whether the model hears a unit in each frame."""
        self.heard_frames = np.flatnonzero(self.is_speech & (np.diff(path, prepend=-1) != 0))
        """The first frame of each unit that it hears."""
        self._heard = path[self.heard_frames].astype(np.int64)

    def passages(self) -> list[list[Placed]]:
        """Give the runs of words that follow each other in both the text and the audio."""
        passages: list[list[Placed]] = [[]]
        whole = Piece(0, len(self._spellings), 0, len(self.is_speech))
        for piece in self._split(whole, _MAX_ANCHOR_ROUNDS):
            path = self._search(piece)
            for placed in path.placed:
                if placed.word in path.mismatches:
                    passages.append([])
                passages[-1].append(placed)
            if piece.end_word in path.mismatches:
                passages.append([])
        return [passage for passage in passages if passage]

    def _fits(self, piece: Piece) -> bool:
        units = self._word_starts[piece.end_word] - self._word_starts[piece.first_word]
        frames = piece.end_frame - piece.first_frame
        size = max(units, piece.end_word - piece.first_word)
        return bool(size <= _MAX_PIECE_UNITS) and frames <= self._frames.frames_in(
            _MAX_PIECE_SECONDS
        )

    def _split(self, piece: Piece, rounds: int) -> Iterator[Piece]:
        """Split at anchors until the parts fit. In a smaller part, shorter runs are anchors."""
        if self._fits(piece) or not rounds:
            yield piece
            return
        cuts = self._anchors(piece)
        if not cuts:
            yield piece
            return
        cuts.append((piece.end_word, piece.end_frame))
        word = piece.first_word
        frame = piece.first_frame
        usual_frames = self._frames.frames_in(_PIECE_SECONDS)
        for (end_word, end_frame), (next_word, next_frame) in itertools.pairwise(cuts):
            longer = Piece(word, next_word, frame, next_frame)
            if next_frame - frame > usual_frames or not self._fits(longer):
                yield from self._split(Piece(word, end_word, frame, end_frame), rounds - 1)
                word = end_word
                frame = end_frame
        yield from self._split(Piece(word, piece.end_word, frame, piece.end_frame), rounds - 1)

    def _anchors(self, piece: Piece) -> list[tuple[int, int]]:
        """Give words of a piece with the frames at which they surely start."""
        starts = self._word_starts[piece.first_word : piece.end_word + 1]
        spelled = np.flatnonzero(np.diff(starts))
        first, end = np.searchsorted(self.heard_frames, [piece.first_frame, piece.end_frame])
        found = anchors.find(
            written=self._written[starts[0] : starts[-1]],
            word_starts=starts[spelled] - starts[0],
            heard=self._heard[first:end],
        )
        words = piece.first_word + spelled[found.words]
        frames = self.heard_frames[first + found.heard]
        return list(zip(words.tolist(), frames.tolist(), strict=True))

    def _search(self, piece: Piece) -> viterbi.Path:
        """Align a piece. One that is too large has no anchor, so its middle is a mismatch."""
        words = self._words_near_ends(piece)
        spans = self._frames_near_ends(piece)
        frame_costs = self._frame_costs(spans)
        spellings = [self._spellings[word] for word in words]
        for index, (word, next_word) in enumerate(itertools.pairwise(words)):
            if next_word > word + 1:
                spellings[index] = ()
        text_costs = TextCosts(
            spellings,
            skip=[_SKIPPED_UNIT * len(word[0]) if word else 0.0 for word in spellings],
            edge=[self._edge_costs[word] for word in (*words, piece.end_word)],
        )
        path = viterbi.best_path(frame_costs, text_costs)

        frames = np.concatenate([np.arange(*span) for span in spans]).tolist()
        placed = [
            each._replace(
                word=words[each.word], start=frames[each.start], end=frames[each.end - 1] + 1
            )
            for each in path.placed
        ]
        words.append(piece.end_word)
        return viterbi.Path(placed, {words[word] for word in path.mismatches}, path.cost)

    def _words_near_ends(self, piece: Piece) -> list[int]:
        words = np.arange(piece.first_word, piece.end_word)
        sizes = np.maximum(np.diff(self._word_starts[piece.first_word : piece.end_word + 1]), 1)
        from_start = np.cumsum(sizes) - sizes
        from_end = sizes.sum() - np.cumsum(sizes)
        near: list[int] = words[np.minimum(from_start, from_end) <= _MAX_PIECE_UNITS // 2].tolist()
        return near

    def _frames_near_ends(self, piece: Piece) -> list[tuple[int, int]]:
        """Give the first and the last speech of a piece, or all of it if it is short enough."""
        first = piece.first_frame
        end = piece.end_frame
        half = self._frames.frames_in(_MAX_PIECE_SECONDS / 2)
        if end - first <= 2 * half:
            return [(first, end)]
        return [(first, first + half), (end - half, end)]

    def _frame_costs(self, spans: Sequence[tuple[int, int]]) -> FrameCosts:
        log_probs = np.concatenate([self._frames.log_probs(*span) for span in spans])
        is_speech = np.concatenate([self.is_speech[slice(*span)] for span in spans])
        classes = np.minimum(log_probs.max(axis=1, keepdims=True) - log_probs, MAX_FRAME_COST)
        silent = classes[:, self._frames.silent_classes].min(axis=1)
        best = log_probs.argmax(axis=1)
        starts_unit = is_speech & (np.diff(best, prepend=-1) != 0)

        pause = self._pause_shares(is_speech)
        frame_cost = _PAUSE_INSIDE_WORD_PER_SECOND * self._frames.frame_seconds
        pause_cost = frame_cost * np.maximum(2 * pause - 1, 0)  # a short one is a slow syllable
        edge_pause = np.maximum(np.append(pause, 0), np.append(0, pause))
        costs = FrameCosts(
            classes=classes,
            inside_word=silent + pause_cost,
            between_words=silent,
            mismatch=np.where(starts_unit, _MISMATCH_UNIT, 0.0),
            edge=_EDGE_IN_SPEECH * (1 - edge_pause),
        )
        if spans[0][0] == 0:
            costs.edge[0] = 0
        if spans[-1][1] == len(self.is_speech):
            costs.edge[-1] = 0
        if len(spans) > 1 and self.is_speech[spans[0][1] : spans[1][0]].any():
            # Only a mismatch can cross speech that was not looked at.
            joint = len(is_speech) // 2
            for of_state in (costs.classes, costs.inside_word, costs.between_words):
                of_state[joint] = 1e6
        return costs

    def _pause_shares(self, is_speech: NDArray[np.bool_]) -> NDArray[np.float64]:
        """Give the length of the pause that each frame is in, as a share of a full pause."""
        pause_numbers = np.cumsum(is_speech)
        lengths = np.bincount(pause_numbers, weights=~is_speech)[pause_numbers]
        shares = np.minimum(lengths * self._frames.frame_seconds / _FULL_PAUSE_SECONDS, 1)
        return np.where(is_speech, 0.0, shares)
