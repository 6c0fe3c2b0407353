"""``loop_before.py`` with halfstep: automatic mixed precision, and recovery from NaN."""

import torch
import torch.nn.functional as F
from keywords import make_loader, make_model

from halfstep import Stepper


def loss_fn(model, batch):
    """Give the loss of a batch, which is already on the model's device."""
    audio, labels = batch
    return F.cross_entropy(model(audio), labels)


model = make_model()
loader = make_loader()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
stepper = Stepper(model, optimizer, loss_fn, clip_norm=1.0)

for epoch in range(3):
    for batch in loader:
        loss = stepper.step(batch).loss
    print(f"epoch {epoch}: loss {loss:.3f}")
