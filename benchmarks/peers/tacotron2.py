"""torchaudio's Tacotron 2 at its default size, with the published loss."""

import torch.nn.functional as F
from serving import read_batches, serve
from torchaudio.models import Tacotron2


def loss(text, text_lengths, mels, lengths, stops):
    rough, final, gates, _ = model(text, text_lengths, mels, lengths)
    errors = F.mse_loss(rough, mels) + F.mse_loss(final, mels)
    return errors + F.binary_cross_entropy_with_logits(gates, stops)


batches, _ = read_batches("text", "text_lengths", "mels", "lengths", "stops")
model = Tacotron2()
serve(model, loss, batches, clip_norm=1.0)
