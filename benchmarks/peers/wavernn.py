"""torchaudio's WaveRNN at fatchord's size, with 512 classes."""

import torch.nn.functional as F
from serving import read_batches, serve
from torchaudio.models import WaveRNN

CLASSES = 512


def next_sample_loss(model, mels, labels):
    """Compute the cross-entropy of each sample's class, given the samples before it."""
    # The inputs are the classes scaled to [-1, 1].
    logits = model(labels[:, None, :-1] * (2 / (CLASSES - 1)) - 1, mels.mT[:, None])
    return F.cross_entropy(logits.flatten(0, 2), labels[:, 1:].flatten())


if __name__ == "__main__":
    batches, _ = read_batches("mels", "labels")
    wavernn = WaveRNN(upsample_scales=[5, 5, 11], n_classes=CLASSES, hop_length=275, n_freq=80)
    serve(wavernn, next_sample_loss, batches, clip_norm=4.0)
