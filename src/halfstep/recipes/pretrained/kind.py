"""``Kind``: all that the recipe must know of one kind of recogniser, such as CTC."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from halfstep.data.audio import Floats
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding.words import Word
from halfstep.engine.loss import Loss
from halfstep.recipes.common import hf_checkpoints, hugging_face
from halfstep.recipes.common.hugging_face import HfConfig, HfExtractor, HfModel, HfTokenizer
from halfstep.recipes.common.pretrained import Origin
from halfstep.recipes.pretrained import batches, layers
from halfstep.recipes.pretrained.batches import Batch, Clip
from halfstep.recipes.pretrained.options import PretrainedOptions
from halfstep.recipes.pretrained.text_style import TextStyle
from halfstep.recipes.store import description
from halfstep.runtime.errors import UsageError

SHORTEST_SECONDS = 0.2
"""Shorter audio is padded to this, or the deviation of its features could be zero."""


class Recognised(NamedTuple):
    """What a model makes of a batch."""

    words: list[list[Word]]
    losses: Tensor
    """``(rows,)``: the loss of each clip's own labels."""


class Kind(ABC):
    """Turns clips into one kind of model's inputs, its outputs into a loss, and those into words.

    It holds a checkpoint's config and processor but not its weights, so the loader's workers and
    ``check`` can have one. A new run calls ``adopt``, ``fit_to``, ``fit_head`` and ``freeze``, in
    that order. A stored model is made from ``config``, ``processor`` and ``to_store``.
    """

    name: ClassVar[str]
    """For messages, such as ``CTC``."""
    max_seconds: float = 60.0
    """The longest clip that the model takes at once."""
    window_seconds: float = 30.0
    """Longer recordings are split at their pauses into windows of at most this."""
    writes_freely: ClassVar[bool] = False
    """Whether its decoder writes without regard to frames. It then gives no times, and is given
    only speech, since it invents words for silence."""
    prefers_lora: ClassVar[bool] = False
    """Whether LoRA is the default at any size."""
    lr: float = 7e-5
    lora_lr: float = 6e-4
    ignores_padding: bool = True
    """``False`` if padding is known to change the output. If not, that is measured."""
    is_recordable: bool = False
    """Whether it has ``fixed_shapes``, and ``losses`` reads no value from the device."""

    def __init__(self, origin: Origin, config: HfConfig, options: PretrainedOptions) -> None:
        self.checkpoint = origin.name
        self.config = config
        """The model is loaded with it, and then it is the model's own."""
        self.stored: dict[str, Any] = {}
        """The fields of ``model.json``, with those of ``to_store``, if the model is a run's."""
        if origin.run:
            self.stored = description.read(origin.run, dict)
        self.came_with_head = True
        """Whether the checkpoint can transcribe as it is."""
        self.processor = self.load_processor(origin, options)
        style = self.stored.get("style")
        self.style = TextStyle(**style) if style else TextStyle.of(self.tokenizer)

    # The checkpoint

    @classmethod
    @abstractmethod
    def accepts(cls, config: HfConfig) -> bool:
        """Tell whether a transformers model is of this kind."""

    @property
    @abstractmethod
    def auto_class(self) -> str:
        """The name of the class in transformers that loads the model."""

    def load_processor(self, origin: Origin, options: PretrainedOptions) -> Any:
        """Load the checkpoint's processor, from wherever it keeps that."""
        auto_processor = hugging_face.import_transformers().AutoProcessor

        def load(place: str) -> Any:
            if not hf_checkpoints.has_file(place, "tokenizer.json", "tokenizer_config.json"):
                return None
            processor = auto_processor.from_pretrained(place, trust_remote_code=False)
            return processor if hasattr(processor, "feature_extractor") else None

        processor = hf_checkpoints.find_part(origin.name, "processor", load)
        if processor is None:
            raise UsageError(
                f"{origin.name} lacks its tokenizer or its feature extractor. Save the processor "
                "that it was trained with into that folder."
            )
        return processor

    def to_store(self) -> dict[str, Any]:
        """Give the fields of ``model.json`` that hold what the config and the processor do not."""
        return {"style": asdict(self.style)}

    def adjust(self, normaliser: Normaliser) -> Normaliser:
        """Give the normaliser that the model's texts take in place of a checkpoint's or a run's."""
        return normaliser

    @property
    def extractor(self) -> HfExtractor:
        """The processor's feature extractor."""
        return self.processor.feature_extractor

    @property
    def tokenizer(self) -> HfTokenizer:
        """The processor's tokenizer."""
        return self.processor.tokenizer

    @property
    def sample_rate(self) -> int:
        """That of the audio which the model takes."""
        return int(self.extractor.sampling_rate)

    # Texts

    def written(self, text: str, normaliser: Normaliser) -> str:
        """Give a transcript as the model learns it."""
        return self.style(text, normaliser)

    @property
    def text_rules(self) -> object:
        """All that ``written`` depends on."""
        return self.style

    def describe_texts(self) -> str:
        """Say what ``written`` does, as in "in lower case, without punctuation"."""
        return self.style.describe()

    def can_write(self, text: str) -> bool:
        """Tell whether the checkpoint has a trained class for each character, in its own case."""
        return self.came_with_head and not self.missing([self.written(text, Normaliser())])

    def fit_to(self, clips: Recordings, normaliser: Normaliser) -> None:  # noqa: B027
        """Take from a new run's training set what it decides, such as new tokens or a language."""

    def missing(self, texts: Sequence[str]) -> list[str]:
        """Give the characters of written texts that the model cannot write."""
        return []

    @abstractmethod
    def labels(self, text: str, language: str | None) -> list[int]:
        """Give all the tokens that the loss scores for a written text, any end token included."""

    def min_samples(self, labels: Sequence[int]) -> int:
        """Give the fewest samples from which the model could write these labels."""
        return 0

    @property
    def max_labels(self) -> int | None:
        """The most labels that a clip may have, if there is a limit."""
        return None

    # Batches

    def collate(self, clips: Sequence[Clip]) -> Batch:
        """Make a batch on the host. Its clips have no labels if only their words are wanted."""
        return Batch.of(clips, batches.stacked([self.audio_inputs(clip) for clip in clips]))

    def extract(self, samples: Floats) -> dict[str, Tensor]:
        """Run the feature extractor on one clip. Each tensor has one row."""
        inputs = self.extractor(
            [samples],
            sampling_rate=self.sample_rate,
            return_attention_mask=True,
            return_tensors="pt",
        )
        return dict(inputs)

    def audio_inputs(self, clip: Clip) -> dict[str, Tensor]:
        """Give a clip's features, with its masks applied."""
        inputs = self.extract(clip.samples)
        name = "input_features" if "input_features" in inputs else "input_values"
        features = inputs[name]
        inputs[name] = batches.with_masks(features.squeeze(), clip).reshape(features.shape)
        return inputs

    def fixed_shapes(self, model: HfModel, batch: Batch) -> Batch:
        """Pad a batch for a CUDA graph. Filler rows have no labels and no samples."""
        raise NotImplementedError

    @property
    def frame_samples(self) -> int:
        """The samples in an encoder's frame. Batches are planned, and padded, in whole frames."""
        return self.sample_rate // 50

    # The model

    def adopt(self, model: HfModel, missing: Collection[str]) -> Collection[str]:
        """Finish a model that was just loaded. Give those ``missing`` weights that it needs."""
        return missing

    def fit_head(self, model: HfModel) -> bool:
        """Widen the model for the tokens that ``fit_to`` added, and tell whether there were any."""
        return False

    def head(self, model: HfModel) -> list[nn.Parameter]:
        """Give the weights that are trained whole even with LoRA."""
        return []

    def own_adapters(self, model: HfModel) -> list[nn.Parameter]:
        """Give the weights of adapters that the model came with, which are trained by default."""
        return []

    def lora_targets(self, model: HfModel) -> list[str]:
        """Give the full names of the linear layers that get LoRA's adapters."""
        return layers.linear_layers_of_blocks(model)

    def freeze(self, model: HfModel) -> None:  # noqa: B027
        """Freeze what is never trained."""

    # Losses and words. A batch is on the model's device.

    @abstractmethod
    def losses(self, model: HfModel, batch: Batch) -> Tensor:
        """Give each clip's loss, ``(rows,)``, summed over its labels. Training follows this."""

    @abstractmethod
    def plain_loss(self, model: HfModel, batch: Batch) -> float:
        """Give one clip's loss by its definition, and by other code than ``losses``.

        A decoder's must come from the distributions that it has when it decodes.
        """

    @abstractmethod
    def own_loss(self, model: HfModel, batch: Batch) -> Tensor | None:
        """Give the loss that the model's ``forward`` computes from labels. It is only checked."""

    def known_mistakes(self, model: HfModel, batch: Batch) -> dict[str, Loss]:
        """Give one clip's loss with each usual mistake, by words such as "shifts them twice"."""
        return {}

    @abstractmethod
    def decode(self, model: HfModel, batch: Batch) -> list[list[Word]]:
        """Transcribe greedily, without a look at the labels. Times are from the clip's start."""

    def recognise(self, model: HfModel, batch: Batch) -> Recognised:
        """Do both ``decode`` and ``losses``. A kind may share the encoder's pass between them."""
        return Recognised(self.decode(model, batch), self.losses(model, batch))
