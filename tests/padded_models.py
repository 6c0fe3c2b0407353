"""Stand-ins for other people's speech models, with the habits of their batches."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from halfstep import Loss

BANDS = 6
FRAMES = [31, 36, 17, 22, 9, 28, 13, 20]
TOKENS = [5, 9, 4, 8, 2, 7, 3, 6]


def utterances(bad=None):
    """Make eight examples, unsorted. Number ``bad`` has a NaN."""
    generator = torch.Generator().manual_seed(0)
    examples = [
        {
            "id": f"utt{number}",
            "mel": torch.randn(frames, BANDS, generator=generator),
            "text": torch.randint(1, 10, (tokens,), generator=generator),
        }
        for number, (frames, tokens) in enumerate(zip(FRAMES, TOKENS, strict=True))
    ]
    if bad is not None:
        examples[bad]["mel"][2, 1] = torch.nan
    return examples


def padded(examples, key, value=0):
    """Return one field of the examples, padded, and its lengths."""
    rows = [example[key] for example in examples]
    lengths = torch.tensor([len(row) for row in rows])
    return pad_sequence(rows, batch_first=True, padding_value=value), lengths


def inside(lengths):
    """Return a mask that is as wide as the longest length, whatever the batch's width."""
    return torch.arange(int(lengths.max())) < lengths[:, None]


def limited(loss_fn, max_rows, rows_of):
    """Make a loss function run out of memory on more than ``max_rows``."""

    def limited_loss(model, batch):
        if rows_of(batch) > max_rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return loss_fn(model, batch)

    return limited_loss


class Recogniser(nn.Module):
    """Insists on a batch that is exactly as wide as its longest clip, as Zipformer does."""

    def __init__(self):
        super().__init__()
        self.output = nn.Linear(BANDS, 10)

    def forward(self, x, lengths, targets, target_lengths, reduction="sum"):
        assert x.size(1) == lengths.max(), "the batch is wider than its longest clip"
        log_probs = self.output(x).log_softmax(-1).transpose(0, 1)
        return F.ctc_loss(log_probs, targets, lengths, target_lengths, reduction=reduction)


def collate_for_ctc(examples):
    """Pad the features, and concatenate the targets."""
    x, lengths = padded(examples, "mel", value=-23.0)
    return {
        "ids": [example["id"] for example in examples],
        "x": x,
        "lengths": lengths,
        "targets": torch.cat([example["text"] for example in examples]),
        "target_lengths": padded(examples, "text")[1],
    }


def ctc_loss(model, batch, reduction="sum"):
    """Return a bare tensor."""
    fields = [batch[name] for name in ("x", "lengths", "targets", "target_lengths")]
    return model(*fields, reduction)


def summed_ctc_loss(model, batch):
    """Return a ``Loss``."""
    return Loss(ctc_loss(model, batch), batch["lengths"].sum())


class Synthesizer(nn.Module):
    """Needs sorted texts, their ``max_len``, and just enough frames for whole decoder steps."""

    def __init__(self, frames_per_step):
        super().__init__()
        self.frames_per_step = frames_per_step
        self.embedding = nn.Embedding(10, 4)
        self.encoder = nn.GRU(4, 4, batch_first=True)
        self.decoder = nn.Linear(4, (BANDS + 1) * frames_per_step)

    def collate(self, examples):
        """Sort by text length, and put time last."""
        examples = sorted(examples, key=lambda example: -len(example["text"]))
        text, text_lengths = padded(examples, "text")
        mels, mel_lengths = padded(examples, "mel")
        mels = F.pad(mels.transpose(1, 2), (0, -mels.shape[1] % self.frames_per_step))
        gates = (torch.arange(mels.shape[2]) >= mel_lengths[:, None] - 1).float()
        return (text, text_lengths, mels, text.shape[1], mel_lengths), (mels, gates)

    def forward(self, batch):
        (text, text_lengths, _, max_len, mel_lengths), (mels, gates) = batch
        packed = pack_padded_sequence(self.embedding(text), text_lengths, batch_first=True)
        memory, _ = pad_packed_sequence(self.encoder(packed)[0], batch_first=True)
        assert memory.shape[1] == text.shape[1] == max_len
        steps = math.ceil(mel_lengths.max() / self.frames_per_step)
        step = self.decoder(memory.sum(1)).view(len(text), BANDS + 1, self.frames_per_step)
        errors = step.repeat(1, 1, steps) - torch.cat([mels, gates[:, None]], 1)
        is_speech = torch.arange(errors.shape[2]) < mel_lengths[:, None, None]
        return errors.square() * is_speech
