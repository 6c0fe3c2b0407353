"""Paths through the lattice of a transformers transducer: the greedy one, and the sum of all."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halfstep.decoding.words import Word
from halfstep.precision import inference
from halfstep.recipes.common.hugging_face import HfModel


class Token(NamedTuple):
    """A class other than the blank, where it was written."""

    number: int
    frame: int
    duration: int
    """The frames that decoding then moved on by."""
    probability: float

    def timed(self, frame_seconds: float) -> tuple[int, Word]:
        """Give the class with its times. One that took no time is given its frame."""
        start = self.frame * frame_seconds
        end = start + max(self.duration, 1) * frame_seconds
        return self.number, Word("", start, end, confidence=self.probability)


class _Predictor:
    """The predictor's output for each row of a batch, after the tokens that it has been fed."""

    def __init__(self, decoder: HfModel, blanks: Tensor) -> None:
        self._decoder = decoder
        self.output, self._state = self._run(blanks, None)

    def feed(self, tokens: Tensor, is_fed: Tensor) -> None:
        """Move on by ``tokens (rows,)``, in those rows only for which ``is_fed`` holds."""
        output, state = self._run(tokens, self._state)
        is_fed = is_fed[:, None]
        self.output = torch.where(is_fed, output, self.output)
        pairs = zip(state, self._state, strict=True)
        self._state = tuple(torch.where(is_fed, new, old) for new, old in pairs)

    def _run(
        self, tokens: Tensor, state: tuple[Tensor, ...] | None
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        hidden, new_state = self._decoder.lstm(self._decoder.embedding(tokens[:, None]), state)
        return self._decoder.decoder_projector(hidden[:, 0]), new_state


def greedy(
    model: HfModel, encoded: Tensor, frames: Tensor, most_steps: Tensor, durations: Sequence[int]
) -> list[list[Token]]:
    """Decode all rows of ``encoded (rows, time, width)`` together, by the rules of ``generate``.

    ``frames`` and ``most_steps`` end each row. Without ``durations`` the model is an RNN-T.
    """
    config = model.config
    rows = torch.arange(len(encoded), device=encoded.device)
    frames_of_duration = torch.tensor(durations, dtype=torch.long, device=encoded.device)
    predictor = _Predictor(model.decoder, torch.full_like(rows, config.blank_token_id))
    frame = torch.zeros_like(rows)
    written_at_frame = torch.zeros_like(rows)
    paths: list[list[Token]] = [[] for _ in rows]

    for step in range(int(most_steps.max())):
        is_running = (frame < frames) & (step < most_steps)
        if not is_running.any():
            break
        heard = encoded[rows, frame.clamp(max=encoded.shape[1] - 1)]
        logits = model.joint(encoder_hidden_states=heard, decoder_hidden_states=predictor.output)
        logits = inference.checked(logits.float())
        probabilities, tokens = logits[:, : config.vocab_size].softmax(1).max(1)
        is_blank = tokens == config.blank_token_id
        if durations:
            moves = frames_of_duration[logits[:, config.vocab_size :].argmax(1)]
            moves = torch.where(is_blank, moves.clamp(min=1), moves)
        else:
            written_at_frame += 1
            moves = (is_blank | (written_at_frame >= config.max_symbols_per_step)).long()
            written_at_frame.masked_fill_(moves > 0, 0)

        writes = is_running & ~is_blank
        if writes.any():
            columns = (rows, tokens, frame, moves, probabilities)
            for row, *token in zip(*(column[writes].tolist() for column in columns), strict=True):
                paths[row].append(Token(*token))
            predictor.feed(tokens, writes)
        frame = frame + moves
    return paths


def log_likelihood(
    logits: Iterable[Tensor],
    frames: int,
    labels: Sequence[int],
    blank: int,
    durations: Sequence[int],
) -> float:
    """Sum over one clip's paths, from each frame's ``(labels + 1, outputs)``, slowly and in fp64.

    A path ends with a blank that leads exactly to the end of the frames.
    """
    count = len(labels)
    # The log-probability of being at a frame with that many labels written.
    reached = np.full((frames + 1, count + 1), -np.inf)
    reached[0, 0] = 0
    for frame, at_frame in enumerate(logits):
        at_frame = at_frame.cpu().double()
        classes = at_frame.shape[1] - len(durations)
        scores = at_frame[:, :classes].log_softmax(1).numpy()
        blanks = scores[:, blank]
        tokens = scores[range(count), labels]
        if durations:
            duration_scores = at_frame[:, classes:].log_softmax(1).T.numpy()
            by_duration = dict(zip(durations, duration_scores, strict=True))
            blank_moves = {move: blanks + each for move, each in by_duration.items() if move}
            token_moves = {move: tokens + each[:-1] for move, each in by_duration.items()}
        else:
            blank_moves = {1: blanks}
            token_moves = {0: tokens}

        here = reached[frame]
        for place, score in enumerate(token_moves.pop(0, ())):
            here[place + 1] = np.logaddexp(here[place + 1], here[place] + score)
        for move, score in token_moves.items():
            if frame + move < frames:
                there = reached[frame + move, 1:]
                np.logaddexp(there, here[:-1] + score, out=there)
        for move, score in blank_moves.items():
            if frame + move <= frames:
                there = reached[frame + move]
                np.logaddexp(there, here + score, out=there)
    return float(reached[frames, count])
