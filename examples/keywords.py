"""The model and data of ``loop_before.py`` and ``loop_after.py``: which of four tones is this?"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_model() -> nn.Module:
    """Make a small convolutional classifier."""
    torch.manual_seed(0)
    layers = [nn.Conv1d(1, 16, 64, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.AdaptiveAvgPool1d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 4)).to(DEVICE)


def make_loader() -> DataLoader:
    """Make batches of noisy tones, with their labels."""
    labels = torch.randint(4, (256,))
    tones = torch.sin(torch.arange(2000) * 0.2 * (labels[:, None] + 1))
    audio = tones + 0.5 * torch.randn_like(tones)
    return DataLoader(TensorDataset(audio[:, None], labels), batch_size=16)
