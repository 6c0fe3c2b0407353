"""Another project's Conformer in a plain loop, run in the peers' own environment.

It trains an epoch for each line on standard input, and answers with the seconds. It has the base
preset's size and front end, length-sorted batches whose features are ready in memory, a fused
optimizer, and the faster of fp32 and bf16.
"""

import json
import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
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
        padding = torch.arange(x.shape[1]) >= lengths[:, None]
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


def timed(function, *arguments) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def main(name: str, work: str) -> None:
    arrays = np.load(work)
    fields = ("features", "lengths", "labels", "label_lengths")
    batches = [[torch.tensor(arrays[f"{f}{i}"]) for f in fields] for i in range(arrays["batches"])]
    encoder = {"torchaudio": torchaudio_encoder, "speechbrain": SpeechBrainEncoder}[name]()
    model = Recogniser(encoder, int(arrays["classes"]))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def train(batches: list, bf16: bool) -> None:
        for features, lengths, labels, label_lengths in batches:
            with torch.autocast("cpu", enabled=bf16):
                log_probs, frames = model(features, lengths)
            optimizer.zero_grad()
            F.ctc_loss(log_probs.transpose(0, 1), labels, frames, label_lengths).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 2.0, foreach=True)
            optimizer.step()

    def product_seconds(dtype: torch.dtype) -> float:
        x = torch.ones(384, 384, dtype=dtype)
        return min(timed(torch.mm, x, x) for _ in range(5))

    bf16 = False
    if product_seconds(torch.bfloat16) < 1.5 * product_seconds(torch.float32):
        times = [timed(train, batches[:1], half) for half in (False, True, False, True)]
        bf16 = times[3] < times[2]
    size = sum(parameter.numel() for parameter in model.parameters())
    facts = {"precision": "bf16" if bf16 else "fp32", "parameters": size}
    for _ in sys.stdin:
        print(json.dumps(facts | {"seconds": timed(train, batches, bf16)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
