"""The kind of speech language models: Qwen3-ASR, in whose prompt the audio stands as tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.decoding.words import Word
from halfstep.ops.cross_entropy import IGNORED
from halfstep.recipes.common.hugging_face import HfConfig, HfModel
from halfstep.recipes.common.pretrained import Origin
from halfstep.recipes.pretrained import batches
from halfstep.recipes.pretrained.batches import Batch, Clip
from halfstep.recipes.pretrained.decoder import DecoderKind, Inputs
from halfstep.recipes.pretrained.options import PretrainedOptions
from halfstep.recipes.pretrained.prompts import Prompts, Request
from halfstep.runtime.errors import UsageError

_REQUEST = "apply_transcription_request"
_END_OF_HEADER = "<asr_text>"
_HEADER_WITHOUT_LANGUAGE = f"language None{_END_OF_HEADER}"
_AUDIO = ("input_features", "input_features_mask")
_FOR_DECODING = "decoding_"
"""It marks the inputs that hold the prompt together with a known language's header."""


class Headers(Prompts):
    """What Qwen3-ASR's answer starts with, as in ``language German<asr_text>``."""

    def __init__(self, processor: Any) -> None:
        super().__init__()
        self._processor = processor
        tokenizer = processor.tokenizer
        self._unknown = tokenizer.encode(_HEADER_WITHOUT_LANGUAGE, add_special_tokens=False)
        # A tokenizer of one's own may lack a header's tokens, or hide its end from the processor.
        is_taken_off = not processor.decode(self._unknown, return_format="transcription_only")
        self.takes_language = is_taken_off and tokenizer.unk_token_id not in self._unknown

    def make(self, code: str | None) -> list[int]:
        """Give what the processor adds to its prompt for a language."""
        if not self.takes_language:
            return []
        if code is None:
            return list(self._unknown)
        plain = Request(_REQUEST, {}).of_silence(self._processor)["input_ids"]
        longer = Request(_REQUEST, {"language": code}).of_silence(self._processor)["input_ids"]
        return list(longer[0, plain.shape[1] :].tolist())

    def request(self, language: str | None) -> Request:
        """Give the processor's call."""
        code = self.code(language) if self.takes_language else None
        return Request(_REQUEST, {"language": code} if code else {})


class SpeechLmKind(DecoderKind):
    """A language model that answers a prompt, in which an encoder's outputs take tokens' places.

    Prompts are padded on the left and answers on the right. All answers then start at one place,
    and the logits before it are never computed.
    """

    name = "speech language"
    own_shift = 1
    prefers_lora = True
    lr = 2e-5
    lora_lr = 2e-4

    @classmethod
    def accepts(cls, config: HfConfig) -> bool:
        """Tell whether the model is a Qwen3-ASR."""
        return bool(config.model_type == "qwen3_asr")

    @property
    def auto_class(self) -> str:
        """That of the sequence-to-sequence models."""
        return "AutoModelForSpeechSeq2Seq"

    def __init__(self, origin: Origin, config: HfConfig, options: PretrainedOptions) -> None:
        super().__init__(origin, config, options)
        if not getattr(self.processor, "chat_template", None):
            raise UsageError(
                f"{origin.name} lacks its chat template, which makes its prompts. Put the "
                "chat_template.jinja that it was trained with into that folder."
            )
        self.prompts = Headers(self.processor)
        self.prompts.is_quiet = origin.is_resumed
        self.prompts.require(options.language)

    def opening(self, language: str | None) -> Sequence[int]:
        """Give the header, so that the model can still tell a language that it is not given."""
        return self.prompts.tokens(language)

    # Batches

    def collate(self, clips: Sequence[Clip]) -> Batch:
        """Give each clip its prompt twice: as it is trained with, and as it is decoded with."""
        audio = []
        trained = []
        decoded = []
        for clip in clips:
            self.prompts.announce(clip.language)
            inputs = Request(_REQUEST, {}).of(self.processor, clip.samples)
            audio.append(_masked_audio(inputs, clip))
            prompt = inputs["input_ids"][0].tolist()
            header = self.prompts.tokens(clip.language) if self.prompts.code(clip.language) else ()
            decoded.append([*prompt, *header])
            trained.append(prompt)
        inputs = batches.stacked(audio) | self._padded_on_the_left(trained)
        for name, tensor in self._padded_on_the_left(decoded).items():
            inputs[_FOR_DECODING + name] = tensor
        return Batch.of(clips, inputs)

    def _padded_on_the_left(self, prompts: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        longest = max(map(len, prompts))
        tokens = np.full((len(prompts), longest), self.ending.token, np.int64)
        mask = np.zeros_like(tokens)
        for row, prompt in enumerate(prompts):
            tokens[row, -len(prompt) :] = prompt
            mask[row, -len(prompt) :] = 1
        return {"input_ids": torch.from_numpy(tokens), "attention_mask": torch.from_numpy(mask)}

    # The model

    def lora_targets(self, model: HfModel) -> list[str]:
        """Add the projector between the encoder and the language model."""
        names = [name for name, _ in model.named_modules() if "projector.linear" in name]
        return [*super().lora_targets(model), *names]

    def plain_inputs(self, batch: Batch) -> Inputs:
        """Give the audio, and the prompt that training has."""
        inputs = batch.inputs.items()
        return {name: tensor for name, tensor in inputs if not name.startswith(_FOR_DECODING)}

    def prompted(self, model: HfModel, batch: Batch) -> Inputs:
        """Give the same, since the encoder runs inside the model's ``forward``."""
        return self.plain_inputs(batch)

    def for_decoding(self, prompted: Inputs, batch: Batch) -> Inputs:
        """Write a known language's header for the model."""
        names = ("input_ids", "attention_mask")
        return prompted | {name: batch.inputs[_FOR_DECODING + name] for name in names}

    def logits(self, model: HfModel, prompted: Inputs, earlier: Tensor) -> Tensor:
        """Run the model on the prompt and the tokens after it, and its head only on the answer."""
        inputs = _continued(prompted, earlier)
        logits: Tensor = model(
            **inputs, logits_to_keep=earlier.shape[1] + 1, use_cache=False
        ).logits
        return logits

    def labelled(self, model: HfModel, batch: Batch) -> Inputs:
        """Give the labels in the places of their tokens, as a causal language model takes them."""
        prompted = self.plain_inputs(batch)
        unscored = prompted["input_ids"].shape[1]
        labels = F.pad(batch.labels_padded_with(IGNORED), (unscored, 0), value=IGNORED)
        return _continued(prompted, batch.labels) | {"labels": labels}

    def words_of(self, tokens: Sequence[tuple[int, Word]]) -> list[Word]:
        """Leave out a header that the model has written. As in its processor, the first counts."""
        marker = self.tokenizer.encode(_END_OF_HEADER, add_special_tokens=False)
        numbers = [number for number, _ in tokens]
        for end in range(len(marker), len(tokens) + 1):
            if numbers[end - len(marker) : end] == marker:
                return super().words_of(tokens[end:])
        return super().words_of(tokens)


def _masked_audio(inputs: Inputs, clip: Clip) -> dict[str, Tensor]:
    """Give a clip's features, which are ``(1, bands, frames)`` and padded, with SpecAugment."""
    features, mask = (inputs[name] for name in _AUDIO)
    frames = int(mask.sum())
    features[0, :, :frames] = batches.with_masks(features[0, :, :frames].T, clip).T
    return dict(zip(_AUDIO, (features, mask), strict=True))


def _continued(prompted: Inputs, tokens: Tensor) -> Inputs:
    """Put ``(rows, tokens)`` after the prompts. No real token attends to the padding after it."""
    mask = F.pad(prompted["attention_mask"], (0, tokens.shape[1]), value=1)
    return prompted | {
        "input_ids": torch.cat([prompted["input_ids"], tokens], dim=1),
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
    }
