"""A plain PyTorch loop. ``loop_after.py`` is the same with halfstep."""

import torch
import torch.nn.functional as F
from keywords import DEVICE, make_loader, make_model

model = make_model()
loader = make_loader()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

for epoch in range(3):
    for audio, labels in loader:
        loss = F.cross_entropy(model(audio.to(DEVICE)), labels.to(DEVICE))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    print(f"epoch {epoch}: loss {loss:.3f}")
