"""A SpeechBrain ``Brain`` with halfstep's measured precision and recovery.

``HalfstepBrain`` fits any recipe that leaves ``fit_batch`` as it is: derive from it in place of
``sb.Brain``. SpeechBrain keeps its optimizers, clipping, gradient accumulation and checkpoints.
The rest of this file is a small CTC recipe that uses it, on made-up data with one bad clip.
"""

import json
from pathlib import Path

import speechbrain as sb
import torch
from speechbrain.dataio.dataset import DynamicItemDataset
from speechbrain.lobes.features import Fbank
from speechbrain.nnet.losses import ctc_loss
from speechbrain.processing.features import InputNormalization
from torch import nn

from halfstep.integrations import GuardedBackward


class HalfstepBrain(sb.Brain):
    """A ``Brain`` whose forward and backward passes run under ``GuardedBackward``."""

    default_precision = "auto"
    """Used unless ``--precision`` is bf16 or fp16. SpeechBrain's fp32 is also its default."""

    def _wrap_distributed(self):
        """Leave the modules unwrapped, since the guard averages the gradients."""

    def init_optimizers(self):
        """Make the optimizers, and then the guard, before a checkpoint is loaded into them."""
        super().init_optimizers()
        precision = self.default_precision if self.precision == "fp32" else self.precision
        optimizer = next(iter(self.optimizers_dict.values()))
        self.guard = GuardedBackward(self.modules, optimizer, precision)
        self.scaler = torch.amp.GradScaler(enabled=False)  # the guard scales the loss
        if self.checkpointer is not None:
            self.checkpointer.add_recoverable(
                "halfstep",
                self.guard,
                custom_save_hook=save_guard,
                custom_load_hook=load_guard,
                optional_load=True,
            )

    def fit_batch(self, batch):
        """Do as ``Brain.fit_batch`` does, but for autocast, loss scaling and ``backward``."""
        accumulation = self.grad_accumulation_factor
        should_step = self.step % accumulation == 0
        self.on_fit_batch_start(batch, should_step)
        last_outputs = None

        def loss_fn(modules, part):
            nonlocal last_outputs
            last_outputs = self.compute_forward(part, sb.Stage.TRAIN)
            return self.compute_objectives(last_outputs, part, sb.Stage.TRAIN) / accumulation

        loss = torch.tensor(self.guard.backward(loss_fn, batch) * accumulation)
        if should_step:
            self.guard.finish()
            self.optimizers_step()
        self.on_fit_batch_end(batch, last_outputs, loss, should_step)
        return loss


def save_guard(guard, path):
    Path(path).write_text(json.dumps(guard.state_dict()))


def load_guard(guard, path, end_of_epoch):
    guard.load_state_dict(json.loads(Path(path).read_text()))


class CtcRecipe:
    """The part that any recipe has. It knows nothing of halfstep."""

    def compute_forward(self, batch, stage):
        batch = batch.to(self.device)
        audio, lengths = batch.audio
        features = self.modules.normalize(self.modules.fbank(audio), lengths)
        return self.modules.encoder(features).log_softmax(-1), lengths

    def compute_objectives(self, predictions, batch, stage):
        log_probs, lengths = predictions
        tokens, token_lengths = batch.tokens
        return ctc_loss(log_probs, tokens, lengths, token_lengths, blank_index=0)


class Recogniser(CtcRecipe, HalfstepBrain):
    pass


def make_modules(width=64):
    encoder = nn.Sequential(nn.Linear(40, width), nn.GELU(), nn.Dropout(0.1), nn.Linear(width, 8))
    return {"fbank": Fbank(n_mels=40), "normalize": InputNormalization(), "encoder": encoder}


def make_dataset(count=16, bad_clip=None):
    clips = {}
    for number in range(count):
        audio = torch.randn(4000 + 160 * number)
        if number == bad_clip:
            audio[100] = torch.nan
        clips[f"clip-{number}"] = {"audio": audio, "tokens": torch.randint(1, 8, (3 + number % 3,))}
    return DynamicItemDataset(clips, output_keys=["id", "audio", "tokens"])


if __name__ == "__main__":
    torch.manual_seed(0)
    brain = Recogniser(make_modules(), opt_class=torch.optim.Adam)
    brain.fit(range(2), make_dataset(bad_clip=5), train_loader_kwargs={"batch_size": 4})
    print(f"Trained in {brain.guard.precision}, with {brain.optimizer_step} updates.")
