"""Waveforms to CTC log-probabilities, on packed frames or through the transformers model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from halfstep.models.replacement import Replacement
from halfstep.models.wav2vec2.encoder import Encoder
from halfstep.models.wav2vec2.front_end import FrontEnd
from halfstep.ops import layerdrop
from halfstep.ops.layerdrop import KeptLayers
from halfstep.ops.lengths import Lengths
from halfstep.ops.multi_head import without_cudnn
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


@dataclass(frozen=True)
class Layout:
    """Where a batch's audio and frames lie, and which layers they pass through."""

    samples: Lengths
    packing: Packing
    kept_layers: KeptLayers


class _PackedBaseModel(Replacement):
    """All but the CTC head: the front end, SpecAugment's masks and the transformer."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self.feature_extractor = FrontEnd(original.feature_extractor)
        self.encoder = Encoder(original.encoder)

    def forward(self, waves: Tensor, layout: Layout, masks: Sequence[Tensor]) -> Tensor:
        """Map ``(batch, samples)`` to packed ``(frames, width)``."""
        packing = layout.packing
        x = self.feature_projection(self.feature_extractor(waves, layout.samples, packing))
        if isinstance(x, tuple):  # some architectures also return the normalised features
            x = x[0]
        if masks:
            time_mask, channel_mask = masks
            time_mask = pad_or_trim(time_mask, packing.time)
            mask_embedding = getattr(self, "masked_spec_embed", x.new_zeros(()))
            x = torch.where(time_mask[..., None], mask_embedding.to(x.dtype), packing.pad(x))
            x = packing.pack(x.masked_fill(channel_mask[:, None], 0))
        output: Tensor = self.encoder(x, packing, layout.kept_layers)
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

    def padded_samples(self, layout: Layout) -> int:
        """Count the samples that the waveforms of a fixed layout are padded to."""
        samples: int = self._base_model.feature_extractor.padded_samples(layout.packing.time)
        return samples

    def fixed_layout(self, lengths: Sequence[int]) -> tuple[Layout, list[nn.Module]]:
        """Make a layout of fixed shapes on the host, and list the layers that it drops."""
        encoder = self._base_model.encoder
        packing = Packing.fixed(self._frames_from(lengths))
        samples = np.zeros(packing.batch, np.int64)
        samples[: len(lengths)] = lengths
        kept = encoder.draw_layers()
        kept_layers = layerdrop.as_graph_input(kept, encoder.layerdrop)
        layout = Layout(torch.from_numpy(samples), packing, kept_layers)
        return layout, layerdrop.dropped(encoder.layers, kept)

    def forward(
        self, waves: Tensor, lengths: Sequence[int] | Layout, masks: Sequence[Tensor] = ()
    ) -> tuple[Tensor, Lengths]:
        """Map ``(batch, samples)`` to ``(batch, time, classes)``, with each utterance's frames.

        ``masks`` hide frames, ``(batch, time)``, and channels, ``(batch, width)``, where true.
        """
        if isinstance(lengths, Layout):
            layout = lengths
            frames: Lengths = layout.packing.lengths
        else:
            frames = self._frames_from(lengths)
            packing = Packing.of(frames, waves.device)
            layout = Layout(lengths, packing, self._base_model.encoder.draw_layers())
        logits = self.lm_head(self.dropout(self._base_model(waves, layout, masks)))
        return layout.packing.pad(logits.log_softmax(-1)), frames

    @property
    def _base_model(self) -> Any:
        return getattr(self, self._base_model_name)

    def _frames_from(self, lengths: Sequence[int]) -> list[int]:
        front_end = self._base_model.feature_extractor
        return [front_end.frames_from(length) for length in lengths]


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
        with without_cudnn():
            hidden = base_model(waves, **arguments).last_hidden_state
        logits = self.lm_head(self.dropout(hidden))
        return logits.log_softmax(-1), self._output_lengths(torch.tensor(lengths)).tolist()
