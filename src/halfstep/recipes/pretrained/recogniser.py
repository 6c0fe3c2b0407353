"""A transformers recogniser of any kind, from a run, a folder or the hub."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self, cast

import numpy as np
import torch
from torch import nn

from halfstep.data.audio import Floats
from halfstep.data.corpus.records import Utterance
from halfstep.decoding.beam import Alphabet
from halfstep.decoding.mismatches import fits
from halfstep.decoding.words import NBestEntry, Word, text_of
from halfstep.engine.options import RunOptions
from halfstep.ops.multi_head import without_cudnn
from halfstep.precision import inference
from halfstep.recipes.common import corpora, hf_checkpoints, hugging_face
from halfstep.recipes.common.ctc import CtcOutput, CtcRecogniser, Emission, Spelling
from halfstep.recipes.common.hugging_face import HfConfig
from halfstep.recipes.common.phrases import phrases
from halfstep.recipes.common.pretrained import Origin, PretrainedRecogniser, recipe_of
from halfstep.recipes.common.recognition import Transcript, in_recording_time, warn_of_unwritable
from halfstep.recipes.exporting.onnx.capability import OnnxExporter, OnnxModel
from halfstep.recipes.pretrained import kinds, layers, loss_check, onnx, word_times
from halfstep.recipes.pretrained.batches import Batch, Clip
from halfstep.recipes.pretrained.clips import Clips, long_enough
from halfstep.recipes.pretrained.ctc import CtcKind
from halfstep.recipes.pretrained.kind import Kind
from halfstep.recipes.pretrained.options import PretrainedOptions
from halfstep.recipes.store import description
from halfstep.recipes.wav2vec2.vocabulary import Vocabulary
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import warn

NAME = "pretrained"

_FEWEST_WEIGHTS_FOR_SPEECH = 5_000_000
"""A smaller model has not been pretrained on speech, and may be for sounds of any kind."""

Method = Literal["full", "lora", "adapters"]
"""What a run trains. ``adapters`` are those that the model came with."""


def make_kind(origin: Origin, options: PretrainedOptions) -> Kind:
    """Read all of a checkpoint but its weights."""
    config = hf_checkpoints.load_config(origin.name)
    kind = kinds.kind_of(config)
    if kind is None:
        raise UsageError(f"{origin.name} is a model for the recipe {recipe_of(origin.name)}.")
    if options.new_head and kind is not CtcKind:
        raise UsageError(
            f"--new-head is for CTC models, and {origin.name} is a {kind.name} model. Leave it out."
        )
    return kind(origin, config, options)


class AnyRecogniser(PretrainedRecogniser):
    """A transformers model with its ``Kind``. ``model`` is the transformers model itself."""

    recipe_name = NAME
    family = "CTC models, transducers, sequence-to-sequence models and Qwen3-ASR"

    def __init__(self, origin: Origin, options: PretrainedOptions, kind: Kind) -> None:
        """Use ``of``, which chooses the class."""
        self.kind = kind
        self.auto_class = kind.auto_class
        stored = kind.stored
        self.lora_targets = tuple(stored.get("lora_targets", ()))
        super().__init__(origin, options)
        self.normaliser = kind.adjust(self.normaliser)
        kind.config = self.hf_model.config
        self.missing_weights = set(kind.adopt(self.hf_model, self.missing_weights))
        self.came_with_head = kind.came_with_head
        self.require_weights(origin, optional=("num_batches_tracked",))
        layers.make_rows_independent(self.hf_model)
        self.hf_model.eval()

        self.extractor = kind.extractor
        self.sample_rate = kind.sample_rate
        self.window_seconds = min(kind.window_seconds, kind.max_seconds)
        self.max_clip_seconds = kind.max_seconds
        self.method: Method = stored["method"] if origin.is_resumed else "full"
        self.has_new_classes: bool = origin.is_resumed and stored["has_new_classes"]
        self.runs_alone: bool | None = stored.get("runs_alone")
        """Whether each clip is a batch by itself. ``None`` until that has been measured."""
        self._language = options.language
        is_for_speech = self.hf_model.num_parameters() >= _FEWEST_WEIGHTS_FOR_SPEECH
        self._wants_voices_only = is_for_speech and not options.no_vad
        self._has_warned_of_times = False

    @classmethod
    def of(cls, origin: Origin, options: RunOptions) -> Self:
        """Load a model, as the subclass for its kind."""
        assert isinstance(options, PretrainedOptions)
        kind = make_kind(origin, options)
        chosen = AnyCtcRecogniser if isinstance(kind, CtcKind) else AnyRecogniser
        return cast(Self, chosen(origin, options, kind))

    @classmethod
    def class_for(cls, path: Path) -> type["AnyRecogniser"]:
        """Give the class that ``load`` would make, without reading any weights."""
        config = hf_checkpoints.load_config(Origin.name_of(path))
        return AnyCtcRecogniser if kinds.kind_of(config) is CtcKind else AnyRecogniser

    def config_of(self, origin: Origin) -> HfConfig:
        """Give the kind's, which has filled in what a bare encoder lacks."""
        return self.kind.config

    def trainable_model(self) -> nn.Module:
        """Leave trainable what ``method`` asks for, and in any case the head."""
        if self.lora_rank:
            layers.use_lean_adapters(self.hf_model, self.lora_targets)
        if self.method == "adapters":
            self.hf_model.requires_grad_(False)
            for weight in self.kind.own_adapters(self.hf_model):
                weight.requires_grad_(True)
        for weight in self.kind.head(self.hf_model):
            weight.requires_grad_(True)
        self.kind.freeze(self.hf_model)
        model: nn.Module = self.hf_model
        return model

    def files(self) -> dict[str, bytes]:
        """Give all of the model but its weights, as entries of ``Recipe.files``."""
        parts = [self.hf_model.config, self.kind.processor]
        if self.hf_model.can_generate():
            parts.append(self.hf_model.generation_config)
        return hugging_face.run_files(*parts) | description.file(
            method=self.method,
            lora_rank=self.lora_rank,
            lora_targets=self.lora_targets,
            has_new_classes=self.has_new_classes,
            runs_alone=self.runs_alone,
            text=self.normaliser.to_json(),
            **self.kind.to_store(),
        )

    def processor(self) -> Any:
        """Give the processor that is exported with the model."""
        return self.kind.processor

    def clips(self, utterances: Sequence[Utterance], options: RunOptions) -> Clips:
        """Make clips for scoring, and name the characters that the model cannot write."""
        clips = Clips(utterances, corpora.cache(options), self.kind, self.normaliser)
        warn_of_unwritable(self.kind.missing(clips.texts_in_use))
        if self.runs_alone is None and len(clips):
            self.runs_alone = self.is_sensitive_to_padding(loss_check.sample(clips))
        return clips

    def is_sensitive_to_padding(self, clips: Sequence[Clip]) -> bool:
        """Tell whether padding changes the model's output for some clips."""
        if not self.kind.ignores_padding:
            return True
        return loss_check.padding_changes_loss(self.kind, self.hf_model, clips)

    def unlabelled_clip(self, samples: Floats, language: str | None = None) -> Clip:
        """Make a clip of audio at ``sample_rate``, by default in the model's language."""
        samples = long_enough(samples, self.sample_rate)
        language = language or self._language or self.normaliser.language
        return Clip("", samples, [], len(samples) / self.sample_rate, language)

    def batch_of(self, clips: Sequence[Clip]) -> Batch:
        """Collate clips, on the model's device."""
        return self.to_device(self.kind.collate(clips))

    def recognise(self, clips: Sequence[Clip]) -> list[Transcript]:
        """Transcribe a batch of clips. One that is too long for the model is split at pauses."""
        is_long = [clip.seconds > self.max_clip_seconds for clip in clips]
        if len(clips) > 1 and (any(is_long) or self.runs_alone is not False):
            return [self.recognise([clip])[0] for clip in clips]
        if is_long[0]:
            words = self.stream_words([clips[0].samples], False, clips[0].language)
            return [Transcript(text_of(words))]
        return self._recognise_together(clips)

    @torch.no_grad()
    @without_cudnn()
    def _recognise_together(self, clips: Sequence[Clip]) -> list[Transcript]:
        most = self.kind.max_labels or math.inf
        scored = [clip if len(clip.labels) <= most else replace(clip, labels=[]) for clip in clips]
        words, losses = self.kind.recognise(self.hf_model, self.batch_of(scored))
        inference.checked(losses.nan_to_num(nan=math.nan, posinf=0))
        return [
            Transcript(text_of(its_words), loss if clip.labels else math.inf, len(clip.labels))
            for clip, its_words, loss in zip(scored, words, losses.tolist(), strict=True)
        ]

    @torch.no_grad()
    @without_cudnn()
    def decode(self, clip: Clip) -> list[Word]:
        """Transcribe all of a clip that the model takes at once."""
        [words] = self.kind.decode(self.hf_model, self.batch_of([clip]))
        return words

    def words(self, samples: Floats, timed: bool) -> list[Word]:
        """Transcribe one window."""
        if self.kind.writes_freely:
            return list(self.stream_words([samples], timed))
        return self.decode(self.unlabelled_clip(samples))

    def stream_words(
        self, blocks: Iterable[Floats], timed: bool, language: str | None = None
    ) -> Iterator[Word]:
        """Transcribe a recording. A decoder that writes freely gets only its speech."""
        if not self.kind.writes_freely:
            yield from super().stream_words(blocks, timed)
            return
        if timed and not self._has_warned_of_times:
            warn(
                "This model does not time its words, so they are spread over each phrase's speech."
            )
            self._has_warned_of_times = True
        for phrase in phrases(self._windows(blocks), self.sample_rate, self._wants_voices_only):
            words = self.decode(self.unlabelled_clip(phrase.samples, language))
            words = word_times.spread_over(words, phrase.is_speech)
            yield from in_recording_time(
                words, phrase.start, len(phrase.samples) / self.sample_rate
            )

    @torch.no_grad()
    @without_cudnn()
    def likelihood_fit(self, clip: Clip, decoys: Sequence[Sequence[int]]) -> float:
        """Compare the labels' loss with their loss after silence, as for Whisper."""
        if len(clip.labels) > (self.kind.max_labels or math.inf):
            return 0.0
        silent = replace(clip, samples=np.zeros_like(clip.samples))
        heard, unheard = self.kind.losses(self.hf_model, self.batch_of([clip, silent])).tolist()
        return fits.fit(heard, [unheard])


class AnyCtcRecogniser(CtcRecogniser, AnyRecogniser, OnnxExporter):
    """A CTC model, which also takes a beam search and can align a text."""

    kind: CtcKind
    unlabelled_clip = AnyRecogniser.unlabelled_clip

    @property
    def alphabet(self) -> Alphabet:
        """Words end with the space's class among characters. A subword has its space within."""
        units = self.kind.units
        return self.text_alphabet(
            blank=self.kind.blank,
            space=units.space_class if isinstance(units, Vocabulary) else None,
            frame_seconds=self.kind.frame_samples / self.sample_rate,
        )

    @property
    def class_texts(self) -> list[str]:
        """What each class writes."""
        return self.kind.units.class_texts

    def spell(self, word: str) -> Spelling:
        """Spell a word, unless it has punctuation or a character that the head lacks."""
        written = self.kind.written(word, self.normaliser)
        if self.normaliser.lower(self.normaliser(word)) != word or self.kind.missing([written]):
            return Spelling(word, sequences=[])
        return Spelling(written, sequences=[self.kind.units.encode(written)])

    def onnx_model(self) -> OnnxModel:
        """Give the transformers model, with its features before it."""
        return onnx.onnx_model(self, self.hf_model, self.kind)

    @without_cudnn()
    def run_model(self, clips: Sequence[Clip]) -> CtcOutput:
        """Give the clips' log-probabilities and CTC losses."""
        log_probs, frames, losses = self.kind.emissions(self.hf_model, self.batch_of(clips))
        return CtcOutput(log_probs, frames.tolist(), losses)

    def emissions(self, clips: Sequence[Clip]) -> list[Emission]:
        """Run the model on the clips, together if their padding does no harm."""
        if self.runs_alone is False or len(clips) == 1:
            return super().emissions(clips)
        return [self.emissions([clip])[0] for clip in clips]

    def _decode(self, log_probs: Floats) -> list[NBestEntry]:
        if self.search is None:
            return [NBestEntry(tuple(self.kind.words(log_probs)), score=0.0)]
        return super()._decode(log_probs)
