"""torchaudio's or SpeechBrain's Conformer, with the base preset's size, front end and head."""

import torch
import torch.nn.functional as F
from serving import NAME, read_batches, serve
from torch import nn

WIDTH = 256
HEADS = 4
HIDDEN = 2048
LAYERS = 12
KERNEL = 31
DROPOUT = 0.1
SUBSAMPLED_BANDS = 19
"""What the front end's two convolutions leave of 80 bands."""


class SpeechBrainEncoder(nn.Module):
    """SpeechBrain's encoder with relative positions, called as torchaudio's is."""

    def __init__(self) -> None:
        super().__init__()
        from speechbrain.lobes.models.transformer.Conformer import ConformerEncoder
        from speechbrain.nnet.attention import RelPosEncXL

        self.encoder = ConformerEncoder(
            num_layers=LAYERS,
            d_model=WIDTH,
            d_ffn=HIDDEN,
            nhead=HEADS,
            kernel_size=KERNEL,
            dropout=DROPOUT,
        )
        self.positions = RelPosEncXL(WIDTH)

    def forward(self, x, lengths):
        """Encode ``(batch, time, width)``. The result is the first item of a tuple."""
        padding = torch.arange(x.shape[1], device=x.device) >= lengths[:, None]
        return self.encoder(x, src_key_padding_mask=padding, pos_embs=self.positions(x))


def torchaudio_encoder() -> nn.Module:
    """Make torchaudio's encoder."""
    from torchaudio.models import Conformer

    return Conformer(
        input_dim=WIDTH,
        num_heads=HEADS,
        ffn_dim=HIDDEN,
        num_layers=LAYERS,
        depthwise_conv_kernel_size=KERNEL,
        dropout=DROPOUT,
    )


class Recogniser(nn.Module):
    """A peer's encoder between a subsampling front end and a CTC head."""

    def __init__(self, encoder: nn.Module, classes: int) -> None:
        super().__init__()
        self.front = nn.Sequential(
            nn.Conv2d(1, WIDTH, kernel_size=3, stride=2),
            nn.ReLU(),
            nn.Conv2d(WIDTH, WIDTH, kernel_size=3, stride=2),
            nn.ReLU(),
        )
        self.project = nn.Linear(SUBSAMPLED_BANDS * WIDTH, WIDTH)
        self.encoder = encoder
        self.head = nn.Linear(WIDTH, classes)

    def forward(self, features, lengths):
        """Map ``(batch, frames, bands)`` to log-probs ``(batch, time, classes)`` and lengths."""
        x = self.project(self.front(features[:, None]).transpose(1, 2).flatten(2))
        lengths = ((lengths - 1) // 2 - 1) // 2
        return self.head(self.encoder(x, lengths)[0]).float().log_softmax(-1), lengths


def ctc_loss(model, features, lengths, labels, label_lengths):
    """Compute the mean CTC loss of a batch."""
    log_probs, frames = model(features, lengths)
    return F.ctc_loss(log_probs.transpose(0, 1), labels, frames, label_lengths)


if __name__ == "__main__":
    batches, settings = read_batches("features", "lengths", "labels", "label_lengths")
    encoder = SpeechBrainEncoder() if NAME == "speechbrain" else torchaudio_encoder()
    serve(Recogniser(encoder, int(settings["classes"])), ctc_loss, batches, clip_norm=2.0)
