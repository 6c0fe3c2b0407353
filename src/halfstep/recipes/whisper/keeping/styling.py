"""Giving transcripts the case and punctuation that they lack, as the starting model would.

The words stay the transcript's own. The teacher reads them while it hears the clip, and each word
gets the case and the following mark that it finds likeliest there. Since one choice bears on the
next, that is repeated until nothing changes.
"""

import itertools
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.batching.padding import pad_and_stack
from halfstep.data.text import scripts
from halfstep.models.whisper import Whisper
from halfstep.recipes.whisper.input_format import InputFormat
from halfstep.runtime import trees

_MARKS = ".,?!\u3002\uff0c\uff1f\u3001\u060c\u061f\u0964"
"""With those of Chinese and Japanese, Arabic and Hindi."""
_MOST_STYLED_SHARE = 0.1
"""A corpus lacks case or punctuation if no more of its transcripts than this have any."""
_MOST_ROUNDS = 4
_MARGIN = 0.5
"""In nats. A model without an opinion changes nothing."""
_FURTHER_TOKEN_COST = 3.0
"""In nats. Only a spelling's first token is scored, which flatters one that has more."""
_INCOMPLETE_CHARACTER = "\ufffd"


class Lacks(NamedTuple):
    """What a corpus's transcripts go without."""

    case: bool
    punctuation: bool

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Lacks":
        """Judge all the transcripts together. Those in capitals must have been lowered."""
        texts = [text for text in texts if text]
        in_a_cased_script = [text for text in texts if text.lower() != text.upper()]
        cased = sum(not text.islower() for text in in_a_cased_script)
        punctuated = sum(map(_has_marks, texts))
        return cls(
            case=cased < _MOST_STYLED_SHARE * len(in_a_cased_script),
            punctuation=punctuated < _MOST_STYLED_SHARE * len(texts),
        )

    def __str__(self) -> str:
        return " and ".join(name for name, is_lacking in self._asdict().items() if is_lacking)


class Unstyled(NamedTuple):
    """A clip, with its transcript as the corpus has it."""

    samples: Floats
    text: str
    prompt: Sequence[int]
    upper: Callable[[str], str]
    """Makes capitals by the rules of its language."""


@dataclass
class _Word:
    """A word with its leading space, or a token's worth of a script that has no spaces."""

    spellings: dict[str, list[int]]
    """The tokens of each way to write it. The first is the transcript's."""
    spelling: str
    may_get_mark: bool
    mark: int | None = None

    @property
    def tokens(self) -> list[int]:
        return self.spellings[self.spelling] + ([] if self.mark is None else [self.mark])


class Styler:
    """Chooses case and punctuation with a model."""

    def __init__(self, teacher: Whisper, input_format: InputFormat, lacks: Lacks) -> None:
        self._teacher = teacher
        self._format = input_format
        self._lacks = lacks
        marks = map(input_format.tokenize, _MARKS)
        self._marks = [tokens[0] for tokens in marks if len(tokens) == 1]

    @torch.no_grad()
    def styled(self, clips: Sequence[Unstyled]) -> list[str]:
        """Give the transcripts of a batch. One that would get too long stays as it is."""
        device = self._teacher.proj_out.weight.device
        log_mel = self._format.log_mel
        frames = log_mel.batch_frames(max(len(clip.samples) for clip in clips))
        mels = np.stack([log_mel.of_clip(clip.samples, frames) for clip in clips])
        draws = trees.map_tensors(lambda x: x.to(device), self._teacher.draw(frames))
        memory = self._teacher.encode(torch.from_numpy(mels).to(device), draws)

        texts = [self._words_of(clip) for clip in clips]
        unsettled = [row for row, words in enumerate(texts) if self._fits(clips[row], words)]
        for _ in range(_MOST_ROUNDS):
            if not unsettled:
                break
            rows = [_tokens_of(clips[row], texts[row]) for row in unsettled]
            tokens = pad_and_stack(rows, torch.long).to(device)
            everywhere = torch.arange(tokens.numel(), device=device)
            logits = self._teacher.decode(memory[unsettled], tokens, everywhere, draws)
            logits = logits.unflatten(0, tokens.shape)
            changed = []
            for row, before, row_logits in zip(unsettled, rows, logits, strict=True):
                self._choose(texts[row], row_logits[len(clips[row].prompt) - 1 : len(before)])
                is_changed = _tokens_of(clips[row], texts[row]) != before
                if is_changed and self._fits(clips[row], texts[row]):
                    changed.append(row)
            unsettled = changed
        return [self._text_of(clip, words) for clip, words in zip(clips, texts, strict=True)]

    def _words_of(self, clip: Unstyled) -> list[_Word]:
        gets_case = self._lacks.case and clip.text.islower()
        gets_marks = self._lacks.punctuation and not _has_marks(clip.text)
        words = []
        for word in clip.text.split():
            if scripts.has_unspaced(word):
                spellings = [{part: self._format.tokenize(part)} for part in self._parts(word)]
            else:
                spellings = [self._spellings(word, clip.upper if gets_case else str)]
            for choices in spellings:
                written = next(iter(choices))
                words.append(_Word(choices, written, may_get_mark=gets_marks and written != " "))
        return words

    def _spellings(self, word: str, upper: Callable[[str], str]) -> dict[str, list[int]]:
        """Give the word as it is, with a capital, and in capitals if it is then one token."""
        spellings = {}
        for spelling in (word, upper(word[0]) + word[1:]):
            if len(spelling) == len(word):  # the capital of a German sharp s is two letters
                spellings[f" {spelling}"] = self._format.tokenize(f" {spelling}")
        in_capitals = self._format.tokenize(f" {upper(word)}")
        if len(in_capitals) == 1 and len(upper(word)) == len(word):
            spellings[f" {upper(word)}"] = in_capitals
        return spellings

    def _parts(self, run: str) -> list[str]:
        """Split a run of a script without spaces wherever a token ends with a character."""
        parts = []
        pending: list[int] = []
        for token in self._format.tokenize(f" {run}"):
            pending.append(token)
            text = self._format.decode(pending)
            if not text.endswith(_INCOMPLETE_CHARACTER):
                parts.append(text)
                pending = []
        return parts if not pending else [f" {run}"]

    def _choose(self, words: list[_Word], logits: Tensor) -> None:
        """Change the words by ``logits (tokens + 1, classes)``, of which row i is for token i."""
        end = self._format.tokenizer.eos_token_id
        first_tokens = [tokens[0] for word in words for tokens in word.spellings.values()]
        wanted = list({*first_tokens, *self._marks, end})
        rows = logits.float().log_softmax(-1)[:, wanted].tolist()
        scores = [dict(zip(wanted, row, strict=True)) for row in rows]

        starts = list(itertools.accumulate((len(word.tokens) for word in words), initial=0))
        for word, start in zip(words, starts, strict=False):
            after = scores[start + len(word.spellings[word.spelling])]
            if word.may_get_mark:
                mark = max(self._marks, key=after.__getitem__)
                if word is words[-1]:  # where the model may expect more words than there are
                    gets_mark = after[mark] > after[end] + _MARGIN
                else:
                    gets_mark = sum(math.exp(after[token]) for token in self._marks) > 0.5
                word.mark = mark if gets_mark else None
            word.spelling = _likeliest(word.spellings, scores[start])

    def _fits(self, clip: Unstyled, words: list[_Word]) -> bool:
        return bool(words) and len(_tokens_of(clip, words)) < self._format.max_tokens

    def _text_of(self, clip: Unstyled, words: list[_Word]) -> str:
        parts = []
        for word in words:
            parts.append(word.spelling)
            if word.mark is not None:
                parts.append(self._format.decode([word.mark]))
        text = "".join(parts).strip()
        return text if self._format.holds(text) else clip.text


class Habits(NamedTuple):
    """How the model begins and ends most clips. Where it hears badly, it often does neither."""

    has_capital: bool
    last_mark: str

    @classmethod
    def of(cls, styled: Sequence[str], lacks: Lacks) -> "Habits":
        """Judge by all of a corpus's styled texts."""
        texts = [text for text in styled if text]
        capitals = sum(text[0].isupper() for text in texts)
        marks = Counter(text[-1] for text in texts if text[-1] in _MARKS)
        has_mark = lacks.punctuation and marks.total() > len(texts) / 2
        return cls(
            has_capital=lacks.case and capitals > len(texts) / 2,
            last_mark=marks.most_common(1)[0][0] if has_mark else "",
        )

    def applied_to(self, text: str, upper: Callable[[str], str]) -> str:
        """Give a whole utterance the usual beginning and end, or it would teach going without."""
        if self.has_capital and len(upper(text[:1])) == 1:
            text = upper(text[0]) + text[1:]
        if text and not unicodedata.category(text[-1]).startswith("P"):
            text += self.last_mark
        return text


def _likeliest(spellings: dict[str, list[int]], scores: dict[int, float]) -> str:
    written = next(iter(spellings))

    def score(spelling: str) -> float:
        tokens = spellings[spelling]
        handicap = 0.0 if spelling == written else _MARGIN
        return scores[tokens[0]] - _FURTHER_TOKEN_COST * len(tokens) - handicap

    return max(spellings, key=score)


def _tokens_of(clip: Unstyled, words: list[_Word]) -> list[int]:
    return [*clip.prompt, *(token for word in words for token in word.tokens)]


def _has_marks(text: str) -> bool:
    return any(mark in text for mark in _MARKS)
