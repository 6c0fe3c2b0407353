"""Waveforms to log-probabilities, by the packed path or by the stock one that is its twin."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.models.wav2vec2.encoder import Adopted, Encoder
from halfstep.models.wav2vec2.front_end import FrontEnd
from halfstep.ops.packing import Packing, fitted

_PACKABLE = ("wav2vec2", "hubert", "wavlm", "unispeech", "unispeech-sat")


class _Trunk(Adopted):
    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self.feature_extractor = FrontEnd(stock.feature_extractor)
        self.encoder = Encoder(stock.encoder)

    def forward(
        self, waves: Tensor, lengths: Sequence[int], packing: Packing, masks: Sequence[Tensor]
    ) -> Tensor:
        x = self.feature_projection(self.feature_extractor(waves, lengths, packing))
        x = x[0] if isinstance(x, tuple) else x
        if masks:
            time, channels = fitted(masks[0], packing.time)[..., None], masks[1][:, None]
            filler = getattr(self, "masked_spec_embed", x.new_zeros(()))
            x = torch.where(time, filler.to(x.dtype), packing.pad(x))
            x = packing.pack(x.masked_fill(channels, 0))
        out: Tensor = self.encoder(x, packing)
        return out


class Packed(Adopted):
    """No part sees padding, so each utterance gets what the stock model gives it alone.

    That is what both kinds of checkpoint want: those that take an attention mask, and those whose
    group norm makes one harmful.
    """

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self._trunk = stock.base_model_prefix
        self.add_module(self._trunk, _Trunk(stock.base_model))

    def forward(
        self, waves: Tensor, lengths: Sequence[int], masks: Sequence[Tensor] = ()
    ) -> tuple[Tensor, list[int]]:
        """``(batch, samples)`` to ``(batch, time, classes)``, with each utterance's frames.

        ``masks`` hide frames, ``(batch, time)``, and channels, ``(batch, width)``, where true.
        """
        trunk = getattr(self, self._trunk)
        field, hop = trunk.feature_extractor.field, trunk.feature_extractor.hop
        frames = [(length - field) // hop + 1 for length in lengths]
        packing = Packing(frames, waves.device)
        logits = self.lm_head(self.dropout(trunk(waves, lengths, packing, masks)))
        return packing.pad(logits.log_softmax(-1)), frames


class Stock(Adopted):
    """Any CTC model that takes waveforms, under its checkpoint's rule about attention masks."""

    def __init__(self, stock: Any, takes_mask: bool) -> None:
        super().__init__(stock)
        self._trunk, self._takes_mask = stock.base_model_prefix, takes_mask
        self._frames = stock._get_feat_extract_output_lengths

    def forward(
        self, waves: Tensor, lengths: Sequence[int], masks: Sequence[Tensor] = ()
    ) -> tuple[Tensor, list[int]]:
        trunk, given = getattr(self, self._trunk), dict[str, Tensor]()
        if self._takes_mask:
            real = torch.arange(waves.shape[1]) < torch.tensor(lengths)[:, None]
            given["attention_mask"] = real.to(waves.device, torch.long)
        trunk.config.apply_spec_augment = bool(masks) and hasattr(trunk, "masked_spec_embed")
        if trunk.config.apply_spec_augment:
            given["mask_time_indices"] = masks[0]
        logits = self.lm_head(self.dropout(trunk(waves, **given).last_hidden_state))
        return logits.log_softmax(-1), self._frames(torch.tensor(lengths)).tolist()


def for_training(stock: Any, takes_mask: bool) -> nn.Module:
    config = stock.config
    unusual = getattr(config, "add_adapter", False) or getattr(config, "conv_pos_batch_norm", False)
    return (
        Stock(stock, takes_mask) if unusual or config.model_type not in _PACKABLE else Packed(stock)
    )
