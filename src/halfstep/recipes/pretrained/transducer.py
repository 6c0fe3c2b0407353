"""The transducer kind: Parakeet's RNN-T and TDT, and the Nemotron models that are built alike."""

import math
from collections.abc import Collection, Sequence
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.data.corpus.recordings import Recordings
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding.words import Word
from halfstep.ops.transducer import ACTIVATIONS, Joiner, rnnt_losses, tdt_losses
from halfstep.recipes.common import hugging_face
from halfstep.recipes.common.hugging_face import HfConfig, HfModel
from halfstep.recipes.common.pretrained import Origin
from halfstep.recipes.pretrained import layers, transducer_paths
from halfstep.recipes.pretrained.batches import Batch
from halfstep.recipes.pretrained.kind import Kind, Recognised
from halfstep.recipes.pretrained.options import PretrainedOptions
from halfstep.recipes.pretrained.subwords import Subwords
from halfstep.recipes.wav2vec2 import heads
from halfstep.runtime.cuda.shapes import fixed_count
from halfstep.runtime.errors import UsageError

_MAPPINGS = {
    "AutoModelForRNNT": "MODEL_FOR_RNNT_MAPPING",
    "AutoModelForTDT": "MODEL_FOR_TDT_MAPPING",
}
_USUAL_FRAMES_A_TOKEN = 2
_MOST_LOGITS_CHECKED = 250_000_000
"""The model's own loss holds all of a batch's logits, several times over."""


class TransducerKind(Kind):
    """An encoder, an LSTM that predicts from the tokens so far, and a joiner of the two."""

    name = "transducer"

    @classmethod
    def accepts(cls, config: HfConfig) -> bool:
        """Tell whether transformers has an RNN-T or a TDT class for the model."""
        return _auto_class_of(config) is not None

    @property
    def auto_class(self) -> str:
        """There is one for RNN-T and one for TDT."""
        return str(_auto_class_of(self.config))

    def __init__(self, origin: Origin, config: HfConfig, options: PretrainedOptions) -> None:
        super().__init__(origin, config, options)
        self.blank: int = config.blank_token_id
        self.durations: tuple[int, ...] = tuple(getattr(config, "durations", ()))
        """The frames that TDT may move on by. Their outputs follow the classes. RNN-T has none."""
        self.units = Subwords(self.tokenizer, config.vocab_size, self.blank)
        self._has_grown: bool = self.stored.get("has_new_classes", False)
        self.is_recordable = config.model_type.startswith("parakeet")
        if not 0 <= self.blank < config.vocab_size:
            raise UsageError(
                f"The config.json of {origin.name} has a blank_token_id of {self.blank}, which is "
                f"none of its {config.vocab_size} classes. Set it to that of the tokenizer's blank."
            )
        if config.hidden_act not in ACTIVATIONS:
            raise UsageError(
                f"The joiner of {origin.name} has the activation {config.hidden_act}. halfstep's "
                f"transducer loss takes {', '.join(ACTIVATIONS)}."
            )

    # Texts

    def fit_to(self, clips: Recordings, normaliser: Normaliser) -> None:
        """Add a token for each character of the texts that the tokenizer lacks."""
        texts = list(clips.in_use(clips.texts))
        new_tokens = self.missing(texts)
        if new_tokens:
            heads.say_growth(new_tokens, is_trained=True)
            self.units = self.units.extended(texts)
            self.processor.tokenizer = self.units.tokenizer

    def missing(self, texts: Sequence[str]) -> list[str]:
        """Give the characters that have no class."""
        return self.units.missing(texts)

    def labels(self, text: str, language: str | None) -> list[int]:
        """Give a text's classes. A transducer ends with its audio, so it has no end token."""
        return self.units.encode(text)

    def min_samples(self, labels: Sequence[int]) -> int:
        """Decoding writes only so many tokens at a frame, or at most one if no duration is 0."""
        shortest = min(self.durations, default=0)
        if shortest:
            return (len(labels) + 1) * shortest * self.frame_samples
        most_at_a_frame: int = self.config.max_symbols_per_step
        return math.ceil(len(labels) / most_at_a_frame) * self.frame_samples

    @property
    def frame_samples(self) -> int:
        """The samples from one frame of the encoder's output to the next."""
        return int(self.extractor.hop_length * self.config.encoder_config.subsampling_factor)

    def fixed_shapes(self, model: HfModel, batch: Batch) -> Batch:
        """Pad Parakeet's batch. Each padded label costs the joiner a pass over all frames."""
        frames = batch.fixed_frames(self.sample_rate, self.frame_samples)
        input_frames = frames * self.frame_samples // self.extractor.hop_length
        tokens = fixed_count(batch.labels.shape[1], usual=frames // _USUAL_FRAMES_A_TOKEN)
        return batch.padded_to(input_frames, tokens)

    # The model

    def adopt(self, model: HfModel, missing: Collection[str]) -> Collection[str]:
        """Complete the settings of ``generate``, which an export decodes with."""
        self._complete_generation_config(model)
        return missing

    def fit_head(self, model: HfModel) -> bool:
        """Give the joiner and the predictor's embedding a row for each new token.

        The blank keeps its number, and TDT's durations move behind the new classes.
        """
        old_classes = model.config.vocab_size
        count = self.units.classes - old_classes
        self._has_grown = count > 0
        if not self._has_grown:
            return False
        texts = self.units.class_texts[:old_classes]
        letters = [number for number, text in enumerate(texts) if text.strip()]
        layers.add_rows(model.joint.head, count, like=letters, at=old_classes)
        layers.add_rows(model.decoder.embedding, count, like=letters)
        model.config.vocab_size = self.units.classes
        model.joint.vocab_size = self.units.classes
        self._complete_generation_config(model)
        return True

    def _complete_generation_config(self, model: HfModel) -> None:
        """Start from the blank, and keep ``generate`` from taking a duration for a token."""
        classes = model.config.vocab_size
        model.generation_config.decoder_start_token_id = self.blank
        if self.durations:
            not_tokens = range(classes, classes + len(self.durations))
            model.generation_config.suppress_tokens = list(not_tokens)

    def head(self, model: HfModel) -> list[nn.Parameter]:
        """Give the two layers that have grown, if they have."""
        if not self._has_grown:
            return []
        return [*model.joint.head.parameters(), *model.decoder.embedding.parameters()]

    def lora_targets(self, model: HfModel) -> list[str]:
        """Add the projections into the joiner. The loss reads the joiner's own weight directly."""
        return [*super().lora_targets(model), "encoder_projector", "decoder.decoder_projector"]

    # Losses and words

    def losses(self, model: HfModel, batch: Batch) -> Tensor:
        """Give each clip's RNN-T or TDT loss, without ever holding all of its logits."""
        return self._losses(model, batch, *_encode(model, batch))

    def _losses(self, model: HfModel, batch: Batch, encoded: Tensor, frames: Tensor) -> Tensor:
        predicted = model.decoder(self._after_blank(batch.labels))
        head = model.joint.head
        joiner = Joiner(head.weight, head.bias, self.config.hidden_act)
        loss = partial(tdt_losses, durations=self.durations) if self.durations else rnnt_losses
        return loss(
            encoded, predicted, joiner, frames, batch.labels, batch.label_lengths, blank=self.blank
        )

    def _after_blank(self, labels: Tensor) -> Tensor:
        """Give the predictor's input."""
        return F.pad(labels, (1, 0), value=self.blank)

    def plain_loss(self, model: HfModel, batch: Batch) -> float:
        """Sum over all paths through the logits of the model's ``forward``, frame by frame."""
        output = model.get_audio_features(**batch.inputs)
        frames = int(output.attention_mask.sum())
        tokens = self._after_blank(batch.labels)

        def logits_at(frame: Tensor) -> Tensor:
            one_frame = type(output)(pooler_output=frame[None, None])
            logits: Tensor = model(encoder_outputs=one_frame, decoder_input_ids=tokens).logits
            return logits.reshape(tokens.shape[1], -1)

        logits = map(logits_at, output.pooler_output[0, :frames])
        labels = batch.labels[0].tolist()
        return -transducer_paths.log_likelihood(logits, frames, labels, self.blank, self.durations)

    def own_loss(self, model: HfModel, batch: Batch) -> Tensor | None:
        """Give the model its labels, padded as its processor pads them."""
        frames = int(batch.sample_counts.max()) // self.frame_samples
        if batch.labels.numel() * frames * self.units.classes > _MOST_LOGITS_CHECKED:
            raise MemoryError("the logits of these clips would take gigabytes")
        padding = self.tokenizer.pad_token_id
        labels = batch.labels_padded_with(self.blank if padding is None else padding)
        output = model(**batch.inputs, decoder_input_ids=self._after_blank(labels), labels=labels)
        loss: Tensor | None = output.loss
        return loss

    def decode(self, model: HfModel, batch: Batch) -> list[list[Word]]:
        """Follow the likeliest token, and the likeliest duration."""
        return self._words(model, batch, *_encode(model, batch))

    def recognise(self, model: HfModel, batch: Batch) -> Recognised:
        """Run the encoder once for both."""
        encoded, frames = _encode(model, batch)
        return Recognised(
            words=self._words(model, batch, encoded, frames),
            losses=self._losses(model, batch, encoded, frames),
        )

    def _words(
        self, model: HfModel, batch: Batch, encoded: Tensor, frames: Tensor
    ) -> list[list[Word]]:
        # Where transformers cuts off a model that never moves on. It counts the start as a step.
        whole_frames = batch.sample_counts // self.frame_samples
        most_steps = self.config.max_symbols_per_step * (whole_frames + 1) - 1
        paths = transducer_paths.greedy(model, encoded, frames, most_steps, self.durations)
        seconds = self.frame_samples / self.sample_rate
        return [self.units.words(token.timed(seconds) for token in path) for path in paths]


def _encode(model: HfModel, batch: Batch) -> tuple[Tensor, Tensor]:
    """Give the joiner's input from the encoder, ``(rows, time, width)``, and each row's frames."""
    output = model.get_audio_features(**batch.inputs)
    return output.pooler_output, output.attention_mask.sum(1)


def _auto_class_of(config: HfConfig) -> str | None:
    transformers = hugging_face.import_transformers()
    for auto_class, mapping in _MAPPINGS.items():
        if type(config) in getattr(transformers, mapping, ()):
            return auto_class
    return None
