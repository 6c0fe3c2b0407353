"""torchaudio's Tacotron 2 at its default size, with the published loss."""

import torch.nn.functional as F
from serving import read_batches, serve
from torchaudio.models import Tacotron2


def tacotron2_loss(model, text, text_lengths, mels, lengths, stops):
    """Add the mels' squared errors before and after the postnet, and the stop token's loss."""
    decoder_mels, postnet_mels, stop_logits, _ = model(text, text_lengths, mels, lengths)
    mel_loss = F.mse_loss(decoder_mels, mels) + F.mse_loss(postnet_mels, mels)
    return mel_loss + F.binary_cross_entropy_with_logits(stop_logits, stops)


if __name__ == "__main__":
    batches, _ = read_batches("text", "text_lengths", "mels", "lengths", "stops")
    serve(Tacotron2(), tacotron2_loss, batches, clip_norm=1.0)
