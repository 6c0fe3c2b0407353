"""The sequence-to-sequence kind: Moonshine, Canary, and others with an attention decoder."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.ops.cross_entropy import IGNORED
from halfstep.recipes.common import hugging_face
from halfstep.recipes.common.hugging_face import HfConfig, HfModel
from halfstep.recipes.common.pretrained import Origin
from halfstep.recipes.pretrained import moonshine
from halfstep.recipes.pretrained.batches import Batch, Clip
from halfstep.recipes.pretrained.decoder import DecoderKind, Inputs
from halfstep.recipes.pretrained.options import PretrainedOptions
from halfstep.recipes.pretrained.prompts import ProcessorPrompts, Prompts, TokenPrompts
from halfstep.runtime.errors import UsageError

_PROMPT = "decoder_input_ids"
_MASKS = ("attention_mask", "padding_mask")
_NOT_TAKEN = ("whisper", "dia", "pop2piano")
"""Whisper has its own recipe, and the others are no recognisers."""
_POSITION_LIMITS = ("max_target_positions", "max_text_positions", "max_position_embeddings")


class Seq2SeqKind(DecoderKind):
    """An encoder, and a decoder that attends to its output."""

    name = "sequence-to-sequence"
    own_shift = 0
    max_seconds = 40.0

    @classmethod
    def accepts(cls, config: HfConfig) -> bool:
        """Tell whether the model is an encoder and a decoder from speech to text."""
        mapping = hugging_face.import_transformers().MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
        is_taken = config.model_type not in _NOT_TAKEN
        return type(config) in mapping and bool(config.is_encoder_decoder) and is_taken

    @property
    def auto_class(self) -> str:
        """There is one for all."""
        return "AutoModelForSpeechSeq2Seq"

    def __init__(self, origin: Origin, config: HfConfig, options: PretrainedOptions) -> None:
        super().__init__(origin, config, options)
        if hasattr(self.extractor, "max_audio_clip_s"):  # Cohere's, which splits a longer clip
            self.max_seconds = self.extractor.max_audio_clip_s - self.extractor.overlap_chunk_second
        self._start = self._start_token()
        self.prompts = self._prompts()
        self.prompts.is_quiet = origin.is_resumed
        self.prompts.require(options.language)
        self._opening = [] if self.prompts.takes_language else self._tokens_before_text()

    def _start_token(self) -> int:
        settings = self.generation_config
        candidates = (
            settings.decoder_start_token_id,
            getattr(self.config, "decoder_start_token_id", None),
            settings.bos_token_id,
            self.tokenizer.bos_token_id,
        )
        start = next((token for token in candidates if token is not None), None)
        if start is None or start >= self.units.classes:
            raise UsageError(
                f"{self.checkpoint} has no token for its decoder to start from. Set "
                "decoder_start_token_id in its generation_config.json."
            )
        return int(start)

    def _prompts(self) -> Prompts:
        if ProcessorPrompts.are_made_by(self.processor):
            return ProcessorPrompts(self.processor, self.config.model_type)
        by_language = getattr(self.generation_config, "text_decoder_lang_to_code_id", None)
        return TokenPrompts(by_language) if by_language else Prompts()

    def _tokens_before_text(self) -> list[int]:
        """Give those that the tokenizer puts there. The start token must not come twice."""
        forced = self.generation_config.forced_bos_token_id
        if forced is not None:
            return [forced]
        plain = self.tokenizer.encode("a", add_special_tokens=False)
        marked = self.tokenizer.encode("a")
        before = marked[: marked.index(plain[0])] if plain else []
        return [token for token in before if token != self._start]

    def prompt(self, language: str | None) -> list[int]:
        """Give the decoder's first tokens. ``generate`` sees that the start token leads them."""
        tokens = list(self.prompts.tokens(language))
        return tokens if tokens[:1] == [self._start] else [self._start, *tokens]

    def opening(self, language: str | None) -> Sequence[int]:
        """Give what some decoders write first, such as BART's ``<s>``."""
        return self._opening

    @property
    def max_labels(self) -> int | None:
        """What the decoder's positions leave after the prompt. Rotary ones have no end."""
        decoder = self.config.get_text_config(decoder=True)
        if getattr(decoder, "rope_parameters", None):
            return None
        for name in _POSITION_LIMITS:
            positions = getattr(decoder, name, None) or getattr(self.config, name, None)
            if positions:
                return int(positions) - len(self.prompt(None))
        return None

    # Batches

    def collate(self, clips: Sequence[Clip]) -> Batch:
        """Add each clip's prompt. A model's prompts all have one length."""
        for clip in clips:
            self.prompts.announce(clip.language)
        batch = super().collate(clips)
        batch.inputs[_PROMPT] = torch.tensor([self.prompt(clip.language) for clip in clips])
        return batch

    def extract(self, samples: Floats) -> dict[str, Tensor]:
        """Pad the audio to whole frames if the processor would, and keep only tensors."""
        frame = getattr(self.processor, "audio_kwargs", {}).get("pad_to_multiple_of") or 1
        inputs = super().extract(np.pad(samples, (0, -len(samples) % frame)))
        inputs.pop("audio_chunk_index", None)
        return inputs

    # The model

    def adopt(self, model: HfModel, missing: Collection[str]) -> Collection[str]:
        """Also set the start token. SpecAugment's embedding is unused, so it may be missing."""
        model.generation_config.decoder_start_token_id = self._start
        return [key for key in super().adopt(model, missing) if "masked_spec_embed" not in key]

    def prompted(self, model: HfModel, batch: Batch) -> Inputs:
        """Run the encoder."""
        audio = {name: tensor for name, tensor in batch.inputs.items() if name != _PROMPT}
        if self.config.model_type == "moonshine":
            inputs = moonshine.encode(
                model.get_encoder(), audio["input_values"], batch.sample_counts
            )
        else:
            inputs = {name: audio[name] for name in _MASKS if name in audio}
            inputs["encoder_outputs"] = model.get_encoder()(**audio)
        return inputs | {_PROMPT: batch.inputs[_PROMPT]}

    def logits(self, model: HfModel, prompted: Inputs, earlier: Tensor) -> Tensor:
        """Run the decoder on the prompt and the tokens after it."""
        prompt = prompted[_PROMPT]
        inputs = prompted | {_PROMPT: torch.cat([prompt, earlier], dim=1)}
        logits: Tensor = model(**inputs, use_cache=False).logits
        return logits[:, prompt.shape[1] - 1 :]

    def labelled(self, model: HfModel, batch: Batch) -> Inputs:
        """Let the model make its decoder's input from the labels, unless that needs a prompt."""
        inputs = self.prompted(model, batch)
        prompt = inputs.pop(_PROMPT)
        unscored = prompt.shape[1] - 1
        inputs["labels"] = F.pad(batch.labels_padded_with(IGNORED), (unscored, 0), value=IGNORED)
        if unscored:
            inputs[_PROMPT] = torch.cat([prompt, batch.labels[:, :-1]], dim=1)
        return inputs
