"""torchaudio's WaveRNN at fatchord's size, with 512 classes."""

import torch.nn.functional as F
from serving import read_batches, serve
from torchaudio.models import WaveRNN


def loss(mels, labels):
    logits = model(labels[:, None, :-1] * (2 / 511) - 1, mels.mT[:, None])
    return F.cross_entropy(logits.flatten(0, 2), labels[:, 1:].flatten())


batches, _ = read_batches("mels", "labels")
model = WaveRNN([5, 5, 11], 512, 275, n_freq=80)
serve(model, loss, batches, clip_norm=4.0)
