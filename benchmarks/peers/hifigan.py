"""SpeechBrain's HiFi-GAN V1, with its losses, in the order of its LJ Speech recipe's step.

That recipe also computes each loss a second time, for its log. This does not, and fuses AdamW.
"""

import torch
from serving import DEVICE, Batch, autocast, read_batches, serve_training
from speechbrain.lobes.models import HifiGAN
from torch import nn


def make_model() -> nn.ModuleDict:
    """Make the generator and the discriminators."""
    generator = HifiGAN.HifiganGenerator(
        in_channels=80,
        out_channels=1,
        resblock_type="1",
        resblock_dilation_sizes=[[1, 3, 5]] * 3,
        resblock_kernel_sizes=[3, 7, 11],
        upsample_kernel_sizes=[16, 16, 4, 4],
        upsample_initial_channel=512,
        upsample_factors=[8, 8, 2, 2],
    )
    return nn.ModuleDict({"g": generator, "d": HifiGAN.HifiganDiscriminator()}).to(DEVICE)


class Training:
    """The two optimizers and losses."""

    def __init__(self, model: nn.ModuleDict) -> None:
        self.model = model
        self.optimizers = {
            name: torch.optim.AdamW(part.parameters(), 2e-5, (0.8, 0.99), fused=True)
            for name, part in model.items()
        }
        self.d_loss = HifiGAN.DiscriminatorLoss(HifiGAN.MSEDLoss())
        self.g_loss = HifiGAN.GeneratorLoss(
            mseg_loss=HifiGAN.MSEGLoss(),
            mseg_loss_weight=1,
            feat_match_loss=HifiGAN.MelganFeatureLoss(),
            feat_match_loss_weight=10,
        )
        self.mel_loss = HifiGAN.L1SpecLoss(win_length=1024)
        self.fp16_scaler = torch.amp.GradScaler(DEVICE, init_scale=1024)
        self.no_scaler = torch.amp.GradScaler(DEVICE, enabled=False)

    def __call__(self, batches: list[Batch], precision: str) -> None:
        """Train on the batches."""
        scaler = self.fp16_scaler if precision == "fp16" else self.no_scaler
        judge = self.model["d"]
        for mels, real in batches:
            with autocast(precision):
                fake = self.model["g"](mels)
                loss = self.d_loss(judge(fake.detach())[0], judge(real)[0])["D_loss"]
            self._update("d", loss, scaler)

            with autocast(precision):
                scores, fake_maps = judge(fake)
                _, real_maps = judge(real)
                loss = self.g_loss(None, fake, real, scores, fake_maps, real_maps)["G_loss"]
            self._update("g", loss + 45 * self.mel_loss(fake.float(), real), scaler)
            scaler.update()

    def _update(self, name: str, loss: torch.Tensor, scaler: torch.amp.GradScaler) -> None:
        self.optimizers[name].zero_grad()
        scaler.scale(loss).backward()
        scaler.step(self.optimizers[name])


if __name__ == "__main__":
    batches, _ = read_batches("mels", "samples")
    hifigan = make_model()
    serve_training(hifigan, Training(hifigan), batches)
