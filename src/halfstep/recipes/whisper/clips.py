"""Utterances as Whisper takes them: log-mels, and tokens after a prompt."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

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
from halfstep.recipes.common.hugging_face import HfExtractor, HfTokenizer
from halfstep.recipes.common.recognition import ClipSet
from halfstep.recipes.whisper.features import LogMel, Waves
from halfstep.recipes.whisper.prompt import MAX_PROMPT_TOKENS

_TIMESTAMPS_PER_SECOND = 50


@dataclass(frozen=True)
class InputFormat:
    """What a checkpoint expects of its audio and its text."""

    extractor: HfExtractor
    tokenizer: HfTokenizer
    max_tokens: int
    """The most that the decoder takes, with the prompt."""
    timestamps: range = range(0)
    """Their tokens. A vocabulary that is not OpenAI's may lack them, and the next two."""
    no_speech_token: int | None = None
    previous_text_token: int | None = None

    @property
    def log_mel(self) -> LogMel:
        """The features. The window is 30 s in the published models."""
        return LogMel(
            sample_rate=self.extractor.sampling_rate,
            fft_size=self.extractor.n_fft,
            hop=self.extractor.hop_length,
            bands=self.extractor.feature_size,
            window_frames=self.extractor.nb_max_frames,
        )

    def encode(self, text: str) -> list[int]:
        """Tokenize a text as Whisper writes it: after a space, and with the end token."""
        if not text:
            # Decoding forbids the end token at the start too, but not a timestamp.
            return [*self.timestamps[:1], self.tokenizer.eos_token_id]
        tokens = self.tokenize(f" {text}")
        if self.tokenizer.decode(tokens[:1]) == " ":  # decoding forbids a bare space at the start
            tokens = self.tokenize(text)
        return [*tokens, self.tokenizer.eos_token_id]

    def holds(self, text: str) -> bool:
        """Tell whether the decoder has room for a text after the prompt."""
        return MAX_PROMPT_TOKENS + len(self.encode(text)) <= self.max_tokens

    def tokenize(self, text: str) -> list[int]:
        """Tokenize a text as it is."""
        tokens: list[int] = self.tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True
        )
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        """Invert ``tokenize``."""
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def timestamp(self, seconds: float) -> int:
        """Give the token of a time, which is kept within the window."""
        seconds = min(seconds, self.extractor.chunk_length)
        return self.timestamps[round(seconds * _TIMESTAMPS_PER_SECOND)]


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


def collate(
    clips: Sequence[Clip],
    input_format: InputFormat,
    whole_window: bool = False,
    on_device: bool = False,
) -> Batch:
    """Pad clips into a batch. The flags are those of ``collate_audio``."""
    audio = collate_audio(clips, input_format, whole_window, on_device)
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
    clips: Sequence[Clip],
    input_format: InputFormat,
    whole_window: bool = False,
    on_device: bool = False,
) -> Tensor | Waves:
    """Compute the clips' log-mels, and pad them to about the longest, or to the whole window.

    With ``on_device``, this gives waveforms, and the loss function computes the log-mels.
    """
    log_mel = input_format.log_mel
    frames = log_mel.window_frames
    if not whole_window:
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


def _text_language(language: str | None, task: str | None) -> str | None:
    return "en" if "translate" in (task or "").lower() else language


class Clips(ClipSet):
    """Whisper's data set. Its cached features are waveforms, so ``frames`` counts samples.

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
        self.augments = False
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
            return map(partial(self._text_of, normaliser), *columns)

        texts = remembered_strings(utterances, "written", normaliser, all_texts)
        settings = waveform.Waveform(input_format.extractor.sampling_rate)
        super().__init__(utterances, features_of(utterances, cache, settings), texts, keeps_empty)

    def _text_of(
        self, normaliser: Normaliser, text: str, language: str | None, task: str | None
    ) -> str:
        """Put single spaces between words. A text of punctuation and tags alone counts as empty."""
        if not normaliser(text):
            return ""
        text = " ".join(text.split())
        if self.is_lowered:
            return normaliser.for_row(_text_language(language, task)).lower(text)
        return text

    @staticmethod
    def text_language(utterance: Utterance) -> str | None:
        """Give the language of an utterance's text, which for a translation is English."""
        return _text_language(utterance.language, utterance.task)

    @property
    def languages(self) -> list[str | None]:
        """The language of each clip, as its corpus spells it."""
        return list(self.column("language"))

    @property
    def tasks(self) -> list[str | None]:
        """The task of each clip, as its corpus spells it."""
        return list(self.column("task"))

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
        samples = self.features.frames[self.row_array, 0].astype(np.int64)
        speeds = np.zeros_like(samples)
        if self.augments:
            speeds, samples = waveform.draw_speeds(rng, samples, 0, extractor.n_samples)
        return DrawnLengths(
            frames=samples // extractor.hop_length,
            frames_per_second=extractor.sampling_rate / extractor.hop_length,
            choices=speeds,
        )

    def __getitem__(self, index: int) -> Clip:
        return self.example(index, None)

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
