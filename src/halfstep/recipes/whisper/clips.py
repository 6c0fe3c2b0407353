"""Utterances as Whisper takes them: log-mels, and tokens after a prompt."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.audio.source import CUTTING_ADVICE
from halfstep.data.batching.padding import pad_and_stack
from halfstep.data.batching.shaped_plan import DrawnLengths
from halfstep.data.batching.unusable import Unusable
from halfstep.data.corpus.columns import values_of
from halfstep.data.corpus.index.features import features_of
from halfstep.data.corpus.index.memory import remembered_strings
from halfstep.data.corpus.records import Utterance
from halfstep.data.features import batch_waveform, waveform
from halfstep.data.features.batch_waveform import Perturbation
from halfstep.data.features.cache import FeatureCache
from halfstep.data.text.normaliser import Normaliser
from halfstep.recipes.common import normalising
from halfstep.recipes.common.tasks import normaliser_for
from halfstep.recipes.common.waveform_clips import WaveformClips
from halfstep.recipes.whisper.features import Waves
from halfstep.recipes.whisper.input_format import InputFormat
from halfstep.recipes.whisper.prompt import LANGUAGE_POSITION, MAX_PROMPT_TOKENS, TASK_POSITION


@dataclass(frozen=True)
class Clip:
    """One utterance."""

    id: str
    samples: Floats
    labels: Sequence[int]
    seconds: float
    perturbation: Perturbation | None = None
    """Augmentation that is left to the device."""
    language_token: int | None = None
    """Its own, which takes the place of the prompt's."""
    task_token: int | None = None
    """Likewise."""

    @property
    def length(self) -> int:
        """The number of samples after augmentation."""
        return self.perturbation.length if self.perturbation else len(self.samples)


@dataclass(frozen=True)
class Batch:
    """Padded clips."""

    mels: Tensor | None
    """``(batch, bands, frames)``, unless the batch has ``waves``."""
    labels: Tensor
    """``(batch, tokens)``, without the prompt and with the end token."""
    label_lengths: list[int]
    ids: list[str]
    seconds: list[float]
    waves: Waves | None = None
    language_tokens: list[int] | None = None
    """Each clip's own, in a run on several languages."""
    task_tokens: list[int] | None = None
    """Each clip's own, in a run on both tasks."""

    @property
    def audio(self) -> Tensor | Waves:
        """The log-mels, or what they are to be computed from."""
        audio = self.waves or self.mels
        assert audio is not None
        return audio


def collate(clips: Sequence[Clip], input_format: InputFormat, on_device: bool = False) -> Batch:
    """Pad clips into a batch. ``on_device`` is as for ``collate_audio``."""
    audio = collate_audio(clips, input_format, on_device)
    language_tokens = [clip.language_token for clip in clips if clip.language_token is not None]
    task_tokens = [clip.task_token for clip in clips if clip.task_token is not None]
    return Batch(
        mels=audio if isinstance(audio, Tensor) else None,
        labels=pad_and_stack([clip.labels for clip in clips], torch.long),
        label_lengths=[len(clip.labels) for clip in clips],
        ids=[clip.id for clip in clips],
        seconds=[clip.seconds for clip in clips],
        waves=audio if isinstance(audio, Waves) else None,
        language_tokens=language_tokens or None,
        task_tokens=task_tokens or None,
    )


def collate_audio(
    clips: Sequence[Clip], input_format: InputFormat, on_device: bool = False
) -> Tensor | Waves:
    """Compute the clips' log-mels, and pad them to about the longest.

    With ``on_device``, this gives waveforms, and the loss function computes the log-mels.
    """
    log_mel = input_format.log_mel
    frames = log_mel.batch_frames(max(clip.length for clip in clips))
    if on_device:
        samples = pad_and_stack([clip.samples for clip in clips])
        perturbations = batch_waveform.collate([clip.perturbation for clip in clips])
        return Waves(samples, perturbations, log_mel, frames)
    return torch.from_numpy(np.stack([log_mel.of_clip(clip.samples, frames) for clip in clips]))


def augmented(
    samples: Floats, input_format: InputFormat, speed_index: int | None, on_device: bool
) -> tuple[Floats, Perturbation | None]:
    """Augment samples so that they still fit the window, or only draw what the device is to do."""
    most_samples = input_format.extractor.n_samples
    if on_device:
        return samples, batch_waveform.draw(len(samples), 0, most_samples, speed_index)
    return waveform.augmented(samples, 0, most_samples, speed_index), None


class Clips(WaveformClips):
    """Whisper's data set.

    Texts keep their case and punctuation, unless the whole corpus is in capitals.
    """

    def __init__(
        self,
        utterances: Sequence[Utterance],
        cache: FeatureCache,
        input_format: InputFormat,
        normaliser: Normaliser,
        keeps_empty: bool = False,
    ) -> None:
        self.input_format = input_format
        self.normaliser = normaliser
        self.augments_on_device = False
        """Only draw the augmentation. ``collate`` must then leave the log-mels to the device."""
        self.language_tokens: dict[str | None, int] = {}
        """By an utterance's ``language``. One that is missing here gets the prompt's."""
        self.task_tokens: dict[str | None, int] = {}
        """Likewise by its ``task``."""
        self.label_texts: dict[int, str] = {}
        """By row, texts that take the transcripts' place in the loss."""
        self.is_lowered = normalising.case_of(utterances) == "upper" and normaliser.is_on

        def all_texts() -> Iterator[str]:
            columns = [values_of(utterances, name) for name in ("text", "language", "task")]
            return map(self._text_of, *columns)

        texts = remembered_strings(utterances, "written", normaliser, all_texts)
        settings = waveform.Waveform(input_format.extractor.sampling_rate)
        super().__init__(utterances, features_of(utterances, cache, settings), texts, keeps_empty)

    def _text_of(self, text: str, language: str | None, task: str | None) -> str:
        """Put single spaces between words. A text of punctuation and tags alone counts as empty."""
        if not self.normaliser(text):
            return ""
        text = " ".join(text.split())
        if self.is_lowered:
            return normaliser_for(self.normaliser, language, task).lower(text)
        return text

    @property
    def languages(self) -> list[str | None]:
        """The language of each clip, as its corpus spells it."""
        return list(self.column("language"))

    @property
    def tasks(self) -> list[str | None]:
        """The task of each clip, as its corpus spells it."""
        return list(self.column("task"))

    def prompts(self, usual: Sequence[int]) -> list[tuple[int, ...]]:
        """Give each clip's prompt: the usual one, with any language and task of its own."""
        prompts = {}
        pairs = list(zip(self.languages, self.tasks, strict=True))
        for language, task in set(pairs):
            prompt = list(usual)
            if language in self.language_tokens:
                prompt[LANGUAGE_POSITION] = self.language_tokens[language]
            if task in self.task_tokens:
                prompt[TASK_POSITION] = self.task_tokens[task]
            prompts[language, task] = tuple(prompt)
        return [prompts[pair] for pair in pairs]

    def leave_out_too_long(self) -> None:
        """Leave out the rows whose audio or text is more than Whisper takes."""
        self.leave_out_by(self._too_long, "too-long", self._format_key)

    def _too_long(self) -> dict[int, str]:
        max_tokens = self.input_format.max_tokens
        # A token has at least one byte, and the space before a text and the end are two more.
        fitting_bytes = max_tokens - MAX_PROMPT_TOKENS - 2
        causes = {}
        for row, text in zip(self.rows, self.in_use(self.texts), strict=True):
            if len(text.encode(errors="replace")) <= fitting_bytes:
                continue
            token_count = MAX_PROMPT_TOKENS + len(self.input_format.encode(text))
            if token_count > max_tokens:
                causes[row] = f"its text has {token_count} tokens, and Whisper takes {max_tokens}"
        rows = self.row_array
        for row in rows[self.features.frames[rows, 0] > self.input_format.extractor.n_samples]:
            causes[int(row)] = self._over_the_window(self.frames(row))
        return causes

    def _over_the_window(self, sample_count: int) -> str:
        extractor = self.input_format.extractor
        return (
            f"it lasts {sample_count / extractor.sampling_rate:.1f} s, and Whisper's window is "
            f"{extractor.chunk_length} s; {CUTTING_ADVICE}"
        )

    @cached_property
    def _format_key(self) -> object:
        """What an index knows the input format by. Without one, that is not worth working out."""
        if not self.checks_on_read:
            return None
        input_format = self.input_format
        vocabulary = sorted(input_format.tokenizer.get_vocab().items())
        return (input_format.extractor.n_samples, input_format.max_tokens, vocabulary)

    def used_tokens(self) -> list[int]:
        """List the tokens that the texts in use are written with."""

        def compute() -> list[int]:
            texts: Iterable[str] = self.in_use(self.texts)
            if self.trusts_durations:  # which is to start soon. No token spans two words.
                words = {word for text in texts for word in text.split()}
                first_words = {text.partition(" ")[0] for text in self.in_use(self.texts)}
                texts = [*first_words, *(f"a {word}" for word in words)]
            return sorted({token for text in texts for token in self.input_format.encode(text)})

        return self.remembered("tokens", self._format_key, compute)

    def draw_lengths(self, rng: np.random.Generator) -> DrawnLengths:
        """Draw each clip's speed, for an epoch's plan."""
        extractor = self.input_format.extractor
        speeds = self.draw_speeds(rng, extractor.n_samples)
        return DrawnLengths(
            frames=speeds.samples // extractor.hop_length,
            frames_per_second=extractor.sampling_rate / extractor.hop_length,
            choices=speeds.indices,
        )

    def example(self, index: int, choice: int | None) -> Clip:
        """Make a clip, at the speed that ``draw_lengths`` chose, if it did."""
        row = self.rows[index]
        extractor = self.input_format.extractor
        samples = waveform.samples_of(self.features.get(row))
        if self.checks_on_read and len(samples) > extractor.n_samples:
            raise Unusable(self.utterances[row].id, self._over_the_window(len(samples)))
        perturbation = None
        if self.augments:
            samples, perturbation = augmented(
                samples, self.input_format, choice, self.augments_on_device
            )
        length = perturbation.length if perturbation else len(samples)
        return Clip(
            id=self.utterances[row].id,
            samples=samples,
            labels=self.input_format.encode(self.label_texts.get(row, self.texts[row])),
            seconds=length / extractor.sampling_rate,
            perturbation=perturbation,
            language_token=self.language_tokens.get(self.utterances[row].language),
            task_token=self.task_tokens.get(self.utterances[row].task),
        )
