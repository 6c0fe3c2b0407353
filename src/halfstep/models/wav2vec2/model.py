"""Waveforms to CTC log-probabilities, on packed frames or through the transformers model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.models.wav2vec2.encoder import Encoder
from halfstep.models.wav2vec2.front_end import FrontEnd
from halfstep.models.wav2vec2.replacement import Replacement
from halfstep.ops.packing import Packing, pad_or_trim

_PACKABLE_MODEL_TYPES = ("wav2vec2", "hubert", "wavlm", "unispeech", "unispeech-sat")


def wrap_ctc_model(hf_model: Any, takes_mask: bool) -> nn.Module:
    """Wrap a transformers CTC model, with the packed forward pass if its architecture allows.

    ``takes_mask`` says whether its checkpoint was trained with attention masks.
    """
    config = hf_model.config
    is_packable = (
        config.model_type in _PACKABLE_MODEL_TYPES
        and not getattr(config, "add_adapter", False)
        and not getattr(config, "conv_pos_batch_norm", False)
    )
    return PackedCtcModel(hf_model) if is_packable else PaddedCtcModel(hf_model, takes_mask)


class _PackedBaseModel(Replacement):
    """All but the CTC head: the front end, SpecAugment's masks and the transformer."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self.feature_extractor = FrontEnd(original.feature_extractor)
        self.encoder = Encoder(original.encoder)

    def forward(
        self, waves: Tensor, lengths: Sequence[int], packing: Packing, masks: Sequence[Tensor]
    ) -> Tensor:
        """Map ``(batch, samples)`` to packed ``(frames, width)``."""
        x = self.feature_projection(self.feature_extractor(waves, lengths, packing))
        if isinstance(x, tuple):  # some architectures also return the normalised features
            x = x[0]
        if masks:
            time_mask, channel_mask = masks
            time_mask = pad_or_trim(time_mask, packing.time)
            mask_embedding = getattr(self, "masked_spec_embed", x.new_zeros(()))
            x = torch.where(time_mask[..., None], mask_embedding.to(x.dtype), packing.pad(x))
            x = packing.pack(x.masked_fill(channel_mask[:, None], 0))
        output: Tensor = self.encoder(x, packing)
        return output


class PackedCtcModel(Replacement):
    """A CTC model in which no part sees padding.

    So each utterance gets what the transformers model gives it alone. That is what both kinds of
    checkpoint want: those that take an attention mask, and those whose group norm makes one
    harmful.
    """

    def __init__(self, hf_model: Any) -> None:
        super().__init__(hf_model)
        self._base_model_name = hf_model.base_model_prefix
        self.add_module(self._base_model_name, _PackedBaseModel(hf_model.base_model))

    def forward(
        self, waves: Tensor, lengths: Sequence[int], masks: Sequence[Tensor] = ()
    ) -> tuple[Tensor, list[int]]:
        """Map ``(batch, samples)`` to ``(batch, time, classes)``, with each utterance's frames.

        ``masks`` hide frames, ``(batch, time)``, and channels, ``(batch, width)``, where true.
        """
        base_model = getattr(self, self._base_model_name)
        frames = [base_model.feature_extractor.frames_from(length) for length in lengths]
        packing = Packing.of(frames, waves.device)
        logits = self.lm_head(self.dropout(base_model(waves, lengths, packing, masks)))
        return packing.pad(logits.log_softmax(-1)), frames


class PaddedCtcModel(Replacement):
    """Any transformers CTC model that takes waveforms, with a mask if it was trained with one."""

    def __init__(self, hf_model: Any, takes_mask: bool) -> None:
        super().__init__(hf_model)
        self._base_model_name = hf_model.base_model_prefix
        self._takes_mask = takes_mask
        self._output_lengths = hf_model._get_feat_extract_output_lengths

    def forward(
        self, waves: Tensor, lengths: Sequence[int], masks: Sequence[Tensor] = ()
    ) -> tuple[Tensor, list[int]]:
        """Do as ``PackedCtcModel`` does, but with only the first of ``masks``, that on frames."""
        base_model = getattr(self, self._base_model_name)
        arguments: dict[str, Tensor] = {}
        if self._takes_mask:
            is_real = torch.arange(waves.shape[1]) < torch.tensor(lengths)[:, None]
            arguments["attention_mask"] = is_real.to(waves.device, torch.long)
        masks_frames = bool(masks) and hasattr(base_model, "masked_spec_embed")
        base_model.config.apply_spec_augment = masks_frames
        if masks_frames:
            arguments["mask_time_indices"] = masks[0]
        logits = self.lm_head(self.dropout(base_model(waves, **arguments).last_hidden_state))
        return logits.log_softmax(-1), self._output_lengths(torch.tensor(lengths)).tolist()
