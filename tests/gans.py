"""A small vocoder GAN in HiFi-GAN's manner, and the alternating loop that trains it."""

import warnings

import torch
import torch.nn.functional as F
from torch import nn

from halfstep import Loss, Stepper, shared


def gan(seed: int = 0, batch_norm: bool = True) -> nn.ModuleDict:
    """Both halves have buffers that move in each forward pass, unless ``batch_norm`` is off."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):  # the published code has the older weight norm
        generator = nn.Sequential(
            nn.utils.weight_norm(nn.Conv1d(4, 8, 3, padding=1)),
            nn.BatchNorm1d(8) if batch_norm else nn.Identity(),
            nn.LeakyReLU(0.1),
            nn.utils.weight_norm(nn.ConvTranspose1d(8, 1, 4, stride=4)),
            nn.Tanh(),
        )
    first = nn.Conv1d(1, 8, 5, stride=2)
    critic = nn.Sequential(
        nn.utils.spectral_norm(first) if batch_norm else first,
        nn.LeakyReLU(0.1),
        nn.Conv1d(8, 1, 3),
    )
    return nn.ModuleDict({"g": generator, "d": critic})


def clips(seed: int = 0, rows: int = 8) -> dict:
    generator = torch.Generator().manual_seed(seed)
    return {
        "mel": torch.randn(rows, 4, 8, generator=generator),
        "audio": torch.randn(rows, 1, 32, generator=generator).tanh(),
        "weight": torch.ones(rows),  # which only the generator's loss reads
        "ids": [f"clip{row}" for row in range(rows)],
    }


def without_row(batch: dict, row: int) -> dict:
    kept = [other for other in range(len(batch["ids"])) if other != row]
    tensors = {name: batch[name][kept] for name in ("mel", "audio", "weight")}
    return tensors | {"ids": [batch["ids"][other] for other in kept]}


def adamw(model: nn.ModuleDict, lr: float = 1e-2) -> dict:
    return {name: torch.optim.AdamW(model[name].parameters(), lr, (0.8, 0.99)) for name in "dg"}


def sgd(model: nn.ModuleDict, lr: float = 1e-2) -> dict:
    return {name: torch.optim.SGD(model[name].parameters(), lr, momentum=0.9) for name in "dg"}


def decaying(optimizers: dict) -> dict:
    schedule = torch.optim.lr_scheduler.ExponentialLR
    return {"d": schedule(optimizers["d"], 0.9), "g": schedule(optimizers["g"], 0.8)}


def critic_loss(model, batch, fake) -> Loss:
    real_error = (1 - model["d"](batch["audio"]).float()).square().mean((1, 2))
    fake_error = model["d"](fake.detach()).float().square().mean((1, 2))
    return Loss((real_error + fake_error).sum(), len(fake))


def generator_loss(model, batch, fake) -> tuple[Loss, dict]:
    adversarial = (1 - model["d"](fake).float()).square().mean((1, 2))
    distance = F.l1_loss(fake.float(), batch["audio"], reduction="none").mean((1, 2))
    total = (adversarial + 45 * batch["weight"] * distance).sum()
    return Loss(total, len(fake)), {"l1": distance.mean()}


@shared
def generate(model, batch):
    return model["g"](batch["mel"])


LOSSES = {
    "d": lambda model, batch: critic_loss(model, batch, generate(model, batch)),
    "g": lambda model, batch: generator_loss(model, batch, generate(model, batch)),
}


def gan_stepper(model, optimizers=None, precision="fp32", losses=LOSSES, **options) -> Stepper:
    return Stepper(model, optimizers or adamw(model), losses, precision, seed=0, **options)


def published_step(model, optimizers, *micro_batches) -> dict[str, float]:
    """One generator pass, the discriminator's update, and then the generator's."""
    rows = sum(len(batch["ids"]) for batch in micro_batches)
    fakes = [model["g"](batch["mel"]) for batch in micro_batches]
    pairs = list(zip(micro_batches, fakes, strict=True))

    optimizers["d"].zero_grad()
    d_loss = sum(critic_loss(model, *pair).total for pair in pairs) / rows
    d_loss.backward()
    optimizers["d"].step()

    optimizers["g"].zero_grad()
    g_loss = sum(generator_loss(model, *pair)[0].total for pair in pairs) / rows
    g_loss.backward()
    optimizers["g"].step()
    return {"d": d_loss.item(), "g": g_loss.item()}
