"""HiFi-GAN's checkpoints as its own code would write them, from PyTorch's layers and norms."""

import json
import warnings

import torch
import torch.nn.functional as F
from torch import nn

CONFIG = {
    "resblock": "2",
    "upsample_rates": [8, 8, 4],
    "upsample_kernel_sizes": [16, 16, 8],
    "upsample_initial_channel": 16,
    "resblock_kernel_sizes": [3, 5, 7],
    "resblock_dilation_sizes": [[1, 2], [2, 6], [3, 12]],
    "num_mels": 80,
    "n_fft": 1024,
    "hop_size": 256,
    "win_size": 1024,
    "sampling_rate": 22050,
    "fmin": 0,
    "fmax": 8000,
}


def weight_norm(layer):
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        return nn.utils.weight_norm(layer)


class Generator(nn.Module):
    """One with blocks of type 2."""

    def __init__(self, config=CONFIG, norm=weight_norm):
        super().__init__()
        width = config["upsample_initial_channel"]
        self.conv_pre = norm(nn.Conv1d(config["num_mels"], width, 7, padding=3))
        self.ups = nn.ModuleList()
        self.resblocks = nn.ModuleList()
        stages = zip(config["upsample_rates"], config["upsample_kernel_sizes"], strict=True)
        for rate, size in stages:
            up = nn.ConvTranspose1d(width, width // 2, size, rate, (size - rate) // 2)
            self.ups.append(norm(up))
            width //= 2
            for taps, gaps in zip((3, 5, 7), config["resblock_dilation_sizes"], strict=True):
                convs = [nn.Conv1d(width, width, taps, 1, "same", gap) for gap in gaps]
                self.resblocks.append(nn.ModuleDict({"convs": nn.ModuleList(map(norm, convs))}))
        self.conv_post = norm(nn.Conv1d(width, 1, 7, padding=3))

    def forward(self, mels):
        x = self.conv_pre(mels)
        for stage, up in enumerate(self.ups):
            results = [up(F.leaky_relu(x, 0.1))] * 3
            for index in range(3):
                for conv in self.resblocks[3 * stage + index]["convs"]:
                    results[index] = results[index] + conv(F.leaky_relu(results[index], 0.1))
            x = sum(results) / 3
        return self.conv_post(F.leaky_relu(x)).tanh().flatten()


class _Stack(nn.Module):
    def __init__(self, convs, conv_post, norm):
        super().__init__()
        self.convs = nn.ModuleList(map(norm, convs))
        self.conv_post = norm(conv_post)

    def forward(self, x):
        maps = []
        for conv in self.convs:
            x = F.leaky_relu(conv(x), 0.1)
            maps.append(x)
        return [*maps, self.conv_post(x)]


class Discriminators(nn.Module):
    """The original's members, but narrow."""

    def __init__(self):
        super().__init__()
        norms = (nn.utils.spectral_norm, weight_norm, weight_norm)
        self.msd = nn.ModuleDict({"discriminators": nn.ModuleList(map(_scale, norms))})
        self.mpd = nn.ModuleDict({"discriminators": nn.ModuleList(_period() for _ in range(5))})

    def forward(self, samples):
        """Give each member's feature maps."""
        maps = []
        x = samples[:, None]
        for member in self.msd["discriminators"]:
            maps.append(member(x))
            x = F.avg_pool1d(x, 4, 2, padding=2)
        for period, member in zip((2, 3, 5, 7, 11), self.mpd["discriminators"], strict=True):
            x = F.pad(samples[:, None], (0, -samples.shape[1] % period), "reflect")
            maps.append(member(x.unflatten(2, (-1, period))))
        return maps


def _scale(norm):
    convs = [nn.Conv1d(1, 4, 15, padding=7)]
    convs += [nn.Conv1d(4, 4, 41, stride, 20, groups=2) for stride in (2, 2, 4, 4, 1)]
    return _Stack([*convs, nn.Conv1d(4, 4, 5, padding=2)], nn.Conv1d(4, 1, 3, padding=1), norm)


def _period():
    layers = zip((1, 4, 4, 4, 4), (3, 3, 3, 3, 1), strict=True)
    convs = [nn.Conv2d(inputs, 4, (5, 1), (stride, 1), (2, 0)) for inputs, stride in layers]
    return _Stack(convs, nn.Conv2d(4, 1, (3, 1), padding=(1, 0)), weight_norm)


def adamw(module):
    return torch.optim.AdamW(module.parameters(), 2e-4, betas=(0.8, 0.99))


def save_generator(folder, generator, config=CONFIG):
    """Write ``g_00000040``, and ``config.json`` unless that is ``None``. Give the first."""
    folder.mkdir(exist_ok=True)
    torch.save({"generator": generator.state_dict()}, folder / "g_00000040")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder / "g_00000040"


def save_training(folder, discriminators, optim_g, optim_d):
    """Write ``do_00000040``, and give it."""
    parts = {"optim_g": optim_g, "optim_d": optim_d, **dict(discriminators.named_children())}
    content = {name: part.state_dict() for name, part in parts.items()}
    torch.save(content | {"steps": 40, "epoch": 1}, folder / "do_00000040")
    return folder / "do_00000040"
