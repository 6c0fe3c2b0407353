"""The CTC kind: w2v-BERT, Parakeet, MMS, and whatever else ``AutoModelForCTC`` loads."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.data.audio import Floats
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding import ctc
from halfstep.decoding.words import Word
from halfstep.ops.cross_entropy import IGNORED
from halfstep.ops.ctc import ctc_losses
from halfstep.recipes.common import hugging_face, mms
from halfstep.recipes.common.hugging_face import HfConfig, HfModel
from halfstep.recipes.common.pretrained import Origin
from halfstep.recipes.pretrained import ctc_checkpoints, layers
from halfstep.recipes.pretrained.batches import Batch, Clip
from halfstep.recipes.pretrained.frames import FrameRate
from halfstep.recipes.pretrained.kind import Kind
from halfstep.recipes.pretrained.options import PretrainedOptions
from halfstep.recipes.pretrained.subwords import Subwords
from halfstep.recipes.wav2vec2 import heads
from halfstep.recipes.wav2vec2.vocabulary import Vocabulary
from halfstep.runtime.cuda.shapes import round_up
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say, warn

_HEADS = ("lm_head", "ctc_head")
_MASKS = ("attention_mask", "padding_mask")
_RECORDABLE = ("parakeet_ctc",)
_PLACEHOLDER_CLASSES = 32


class CtcKind(Kind):
    """A model that gives a class or a blank for each frame."""

    name = "CTC"
    units: Vocabulary | Subwords

    @classmethod
    def accepts(cls, config: HfConfig) -> bool:
        """Tell whether transformers has a CTC class for the model."""
        return type(config) in hugging_face.import_transformers().MODEL_FOR_CTC_MAPPING

    @property
    def auto_class(self) -> str:
        """There is one for all."""
        return "AutoModelForCTC"

    def __init__(self, origin: Origin, config: HfConfig, options: PretrainedOptions) -> None:
        self._origin = origin
        self._drops_head = options.new_head and not origin.is_resumed
        self._languages = None if origin.run else mms.Languages.of(origin.name, config)
        self._language = ctc_checkpoints.chosen_language(self._languages, options)
        """MMS's name for the adapter that ``--language`` asks for."""
        self._is_bare = config.vocab_size is None
        config.vocab_size = config.vocab_size or _PLACEHOLDER_CLASSES
        super().__init__(origin, config, options)
        self.ignores_padding = getattr(self.extractor, "return_attention_mask", True)
        self.is_recordable = config.model_type in _RECORDABLE
        self.frame_rate = self._measure_frame_rate()

    def load_processor(self, origin: Origin, options: PretrainedOptions) -> Any:
        """Also read ``units``. A checkpoint without a tokenizer gets one without letters."""
        self._extractor = ctc_checkpoints.load_extractor(origin.name, self.config)
        units = None if self._drops_head or self._is_bare else self._read_units()
        self.came_with_head = units is not None
        self._use(units or Vocabulary())
        return self.processor

    def _read_units(self) -> Vocabulary | Subwords | None:
        config = self.config
        if self._languages and self._language:
            config = copy.copy(config)
            config.vocab_size = self._languages.classes[self._language]
        return ctc_checkpoints.read_units(self._origin, config, self._language)

    def _use(self, units: Vocabulary | Subwords) -> None:
        self.units = units
        tokenizer = units.tokenizer if isinstance(units, Subwords) else units.tokenizer()
        self.processor = ctc_checkpoints.make_processor(self.config, self._extractor, tokenizer)

    def _measure_frame_rate(self) -> FrameRate:
        """Ask a model without weights, as its own loss would."""
        with hugging_face.loading(self.checkpoint) as transformers, torch.device("meta"):
            model = transformers.AutoModelForCTC.from_config(copy.deepcopy(self.config))
        names = ("_get_feat_extract_output_lengths", "_get_subsampling_output_length")
        subsampled = next((getattr(model, name) for name in names if hasattr(model, name)), None)

        def frames_of(sample_count: int) -> int:
            inputs = self.extract(np.zeros(sample_count, np.float32))
            if subsampled is None:
                on_meta = {name: tensor.to("meta") for name, tensor in inputs.items()}
                return int(model.eval()(**on_meta).logits.shape[1])
            mask = next(inputs[name] for name in _MASKS if name in inputs)
            return int(subsampled(mask.sum()))

        return FrameRate.measure(frames_of, self.sample_rate)

    @property
    def blank(self) -> int:
        """The blank's class."""
        assert self.units.blank is not None
        return self.units.blank

    # Texts

    @property
    def has_phones(self) -> bool:
        """Whether transcripts are phones with spaces between them, and not text."""
        return isinstance(self.units, Vocabulary) and self.units.has_phones

    def adjust(self, normaliser: Normaliser) -> Normaliser:
        """Turn it off for phones, whose case and marks tell them apart."""
        return replace(normaliser, is_on=False) if self.has_phones else normaliser

    def to_store(self) -> dict[str, Any]:
        """Add what the classes are, which their tokens only suggest."""
        units = self.units.units if isinstance(self.units, Vocabulary) else "subwords"
        return super().to_store() | {"units": units}

    def written(self, text: str, normaliser: Normaliser) -> str:
        """Give a transcript in the head's case. A head of characters learns no punctuation."""
        if isinstance(self.units, Vocabulary):
            return self.units.normalise(text, normaliser)
        return super().written(text, normaliser)

    @property
    def text_rules(self) -> object:
        """Those of the characters, or the style of the subwords."""
        return self.units.rules if isinstance(self.units, Vocabulary) else self.style

    def describe_texts(self) -> str:
        """Say what ``written`` does."""
        if isinstance(self.units, Vocabulary):
            return f"in {self.units.case} case, without punctuation"
        return super().describe_texts()

    def fit_to(self, clips: Recordings, normaliser: Normaliser) -> None:
        """Add a class for each character of the texts that the head lacks."""
        if self._languages and not self._language and not self._drops_head:
            ctc_checkpoints.require_default_language(self._languages, normaliser.language)
        texts = list(clips.in_use(clips.texts))
        if isinstance(self.units, Vocabulary) and self.units.has_phones:
            heads.require_phones(self.units, texts)
            say("The head's classes are phones, so the transcripts are read as phones.")
        new_tokens = self.missing(texts)
        if new_tokens:
            heads.say_growth(new_tokens, self.came_with_head, self.has_phones)
            self._use(self.units.extended(texts))

    def missing(self, texts: Sequence[str]) -> list[str]:
        """Give the characters or phones that have no class."""
        return self.units.missing(texts)

    def labels(self, text: str, language: str | None) -> list[int]:
        """Give a text's classes."""
        return self.units.encode(text)

    def min_samples(self, labels: Sequence[int]) -> int:
        """Each label takes a frame, and so does the blank between two equal ones."""
        return self.frame_rate.samples_for(ctc.frames_needed(labels))

    # Batches

    def audio_inputs(self, clip: Clip) -> dict[str, Tensor]:
        """Leave out the attention mask if the model was trained without one."""
        inputs = super().audio_inputs(clip)
        if not self.ignores_padding:
            del inputs["attention_mask"]
        return inputs

    @property
    def frame_samples(self) -> int:
        """The samples from one frame of the head to the next."""
        return self.frame_rate.hop

    def fixed_shapes(self, model: HfModel, batch: Batch) -> Batch:
        """Pad Parakeet's batch. All its sizes follow from its rows and its longest clip."""
        frames = batch.fixed_frames(self.sample_rate, self.frame_samples)
        input_frames = frames * self.frame_samples // self.extractor.hop_length
        return batch.padded_to(input_frames, round_up(batch.labels.shape[1], frames))

    # The model

    def adopt(self, model: HfModel, missing: Collection[str]) -> Collection[str]:
        """Load MMS's language, and see that a trained head and its tokenizer come together."""
        has_head = not any(key.startswith(_HEADS) for key in missing)
        if self._languages and self._language:
            self._languages.load(model, self._language)
        elif self._languages and not self._drops_head:
            say(f"Using MMS's adapter for '{self._languages.default}'. --language chooses another.")
        if has_head and self._drops_head:
            warn(f"The trained head of {self.checkpoint} is dropped, as --new-head asks.")
        elif has_head and not self.came_with_head:
            raise heads.missing_vocabulary_error(self.checkpoint)
        elif not has_head and self.came_with_head:
            self.came_with_head = False
            self._use(Vocabulary())
        if any("masked_spec_embed" in key for key in missing):
            nn.init.zeros_(model.base_model.masked_spec_embed)
        return [key for key in missing if not key.startswith(_HEADS) and "masked_spec" not in key]

    def fit_head(self, model: HfModel) -> bool:
        """Give the head a row for each class. A trained one keeps its rows."""
        head = _head_of(model)
        classes = len(self.units.class_texts)
        old_classes = len(head.weight)
        if self.came_with_head and classes <= old_classes:
            return False
        if any(key.startswith(_HEADS) for key in getattr(model, "_tied_weights_keys", None) or ()):
            raise UsageError(
                f"The head of {self.checkpoint} also feeds its encoder, so it cannot change. "
                "Train it without --new-head, on transcripts in its own characters."
            )
        if self.came_with_head:
            texts = self.units.class_texts[:old_classes]
            letters = [number for number, text in enumerate(texts) if text.strip()]
            layers.add_rows(head, classes - old_classes, like=letters)
        else:
            layers.start_anew(head, classes)
        model.config.vocab_size = classes
        setattr(model.config, ctc_checkpoints.blank_field(model.config), self.blank)
        return True

    def head(self, model: HfModel) -> list[nn.Parameter]:
        """Give the CTC head's weights."""
        return list(_head_of(model).parameters())

    def own_adapters(self, model: HfModel) -> list[nn.Parameter]:
        """Give MMS's adapters."""
        return [weight for name, weight in model.named_parameters() if ".adapter_layer." in name]

    def freeze(self, model: HfModel) -> None:
        """Freeze the convolutions that read the waveform, if there are any."""
        if hasattr(self.config, "conv_stride"):
            model.freeze_feature_encoder()

    # Losses and words

    def emissions(self, model: HfModel, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Give the log-probabilities ``(rows, time, classes)``, and each row's frames and loss."""
        log_probs = model(**batch.inputs).logits.log_softmax(-1, dtype=torch.float32)
        frames = self.frame_rate.frames(batch.sample_counts) * (batch.sample_counts > 0)
        losses = ctc_losses(log_probs, frames, batch.labels, batch.label_lengths, self.blank)
        return log_probs, frames, losses

    def losses(self, model: HfModel, batch: Batch) -> Tensor:
        """Give each clip's CTC loss."""
        return self.emissions(model, batch)[2]

    def plain_loss(self, model: HfModel, batch: Batch) -> float:
        """Give PyTorch's CTC loss. A last frame that the feature extractor masks is left out."""
        logits = model(**batch.inputs).logits[0]
        frames = self.frame_rate.frames(int(batch.sample_counts))
        if not frames <= len(logits) <= frames + 1:
            return np.inf
        log_probs = logits[:frames].double().log_softmax(-1).cpu()
        labels = batch.labels[0].cpu()
        lengths = (torch.tensor(frames), torch.tensor(len(labels)))
        return float(F.ctc_loss(log_probs, labels, *lengths, self.blank, reduction="sum"))

    def own_loss(self, model: HfModel, batch: Batch) -> Tensor | None:
        """Give the model its labels, padded as its documentation says."""
        padding = IGNORED if hasattr(model, "lm_head") else self.blank
        loss: Tensor | None = model(**batch.inputs, labels=batch.labels_padded_with(padding)).loss
        return loss

    def decode(self, model: HfModel, batch: Batch) -> list[list[Word]]:
        """Take each frame's likeliest class."""
        log_probs, frames, _ = self.emissions(model, batch)
        rows = zip(log_probs.cpu().numpy(), frames.tolist(), strict=True)
        return [self.words(padded[:length]) for padded, length in rows]

    def words(self, log_probs: Floats) -> list[Word]:
        """Decode one clip's ``(frames, classes)`` greedily."""
        frame_seconds = self.frame_samples / self.sample_rate
        if isinstance(self.units, Vocabulary):
            return ctc.words(log_probs, self.units.class_texts, frame_seconds)
        return self.units.words(ctc.tokens(log_probs, frame_seconds))


def _head_of(model: HfModel) -> Any:
    return next(getattr(model, name) for name in _HEADS if hasattr(model, name))
