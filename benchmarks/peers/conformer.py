"""torchaudio's or SpeechBrain's Conformer, with the base preset's size, front end and head."""

import torch
import torch.nn.functional as F
from serving import NAME, read_batches, serve
from torch import nn

WIDTH, HEADS, HIDDEN, LAYERS, KERNEL, DROPOUT = 256, 4, 2048, 12, 31, 0.1


class SpeechBrainEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        from speechbrain.lobes.models.transformer.Conformer import ConformerEncoder
        from speechbrain.nnet.attention import RelPosEncXL

        self.encoder = ConformerEncoder(LAYERS, WIDTH, HIDDEN, HEADS, KERNEL, dropout=DROPOUT)
        self.positions = RelPosEncXL(WIDTH)

    def forward(self, x, lengths):
        padding = torch.arange(x.shape[1], device=x.device) >= lengths[:, None]
        return self.encoder(x, src_key_padding_mask=padding, pos_embs=self.positions(x))


def torchaudio_encoder() -> nn.Module:
    from torchaudio.models import Conformer

    return Conformer(WIDTH, HEADS, HIDDEN, LAYERS, KERNEL, DROPOUT)


class Recogniser(nn.Module):
    def __init__(self, encoder: nn.Module, classes: int) -> None:
        super().__init__()
        self.front = nn.Sequential(
            nn.Conv2d(1, WIDTH, 3, 2), nn.ReLU(), nn.Conv2d(WIDTH, WIDTH, 3, 2), nn.ReLU()
        )
        self.project, self.encoder = nn.Linear(19 * WIDTH, WIDTH), encoder
        self.head = nn.Linear(WIDTH, classes)

    def forward(self, features, lengths):
        x = self.project(self.front(features[:, None]).transpose(1, 2).flatten(2))
        lengths = ((lengths - 1) // 2 - 1) // 2
        return self.head(self.encoder(x, lengths)[0]).float().log_softmax(-1), lengths


def loss(features, lengths, labels, label_lengths):
    log_probs, frames = model(features, lengths)
    return F.ctc_loss(log_probs.transpose(0, 1), labels, frames, label_lengths)


batches, facts = read_batches("features", "lengths", "labels", "label_lengths")
encoder = SpeechBrainEncoder() if NAME == "speechbrain" else torchaudio_encoder()
model = Recogniser(encoder, int(facts["classes"]))
serve(model, loss, batches, clip_norm=2.0)
