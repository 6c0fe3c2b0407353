"""Train SpeechBrain's Conformer with CTC as its LibriSpeech recipe does, at the size of ``small``.

The recipe's parts are kept: characters, global normalisation, speed perturbation with dropped
frequencies and chunks, dynamic batches, AdamW, and a learning rate that rises, holds and decays.
Its batches and its schedule are scaled to a small corpus. The audio is in memory, and no
checkpoint is written. It runs in fp32.
"""

from functools import partial

import own_recipe
import speechbrain
import torch
from own_recipe import SAMPLE_RATE, Clip
from speechbrain.augment import time_domain
from speechbrain.augment.augmenter import Augmenter
from speechbrain.dataio.dataset import DynamicItemDataset
from speechbrain.dataio.sampler import DynamicBatchSampler
from speechbrain.decoders import ctc_greedy_decode
from speechbrain.lobes.features import Fbank
from speechbrain.lobes.models.convolution import ConvolutionFrontEnd
from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR
from speechbrain.nnet.losses import ctc_loss
from speechbrain.nnet.schedulers import LinearNoamScheduler
from speechbrain.processing.features import InputNormalization

BANDS = 40
FRONT_CHANNELS = 16
WIDTH = 96
BLANK = 0
LEARNING_RATE = 1e-3
EPOCHS = 40
BATCH_SECONDS = 24
BUCKETS = 20
# The recipe's shares of its own run.
WARM_UP_SHARE = 0.06
HOLD_SHARE = 0.28


def make_modules(classes: int) -> dict[str, torch.nn.Module]:
    """Make the network, and what comes before it."""
    augmentations = [
        time_domain.SpeedPerturb(SAMPLE_RATE, speeds=[95, 100, 105]),
        time_domain.DropFreq(drop_freq_low=0, drop_freq_count_low=1, drop_freq_count_high=3),
        time_domain.DropChunk(1000, 2000, drop_count_low=1, drop_count_high=5),
    ]
    return {
        "augment": Augmenter(min_augmentations=3, max_augmentations=3, augmentations=augmentations),
        "fbank": Fbank(n_fft=512, n_mels=BANDS),
        "normalise": InputNormalization(norm_type="global", update_until_epoch=4),
        "front": ConvolutionFrontEnd(
            input_shape=(8, 10, BANDS),
            num_blocks=2,
            num_layers_per_block=1,
            out_channels=(FRONT_CHANNELS, FRONT_CHANNELS),
            kernel_sizes=(3, 3),
            strides=(2, 2),
            residuals=(False, False),
        ),
        "encoder": TransformerASR(
            input_size=FRONT_CHANNELS * BANDS // 4,
            tgt_vocab=classes,
            d_model=WIDTH,
            nhead=4,
            num_encoder_layers=4,
            num_decoder_layers=0,
            d_ffn=256,
            kernel_size=15,
            activation=torch.nn.GELU,
            encoder_module="conformer",
            attention_type="RelPosMHAXL",
            normalize_before=True,
            causal=False,
        ),
        "head": torch.nn.Linear(WIDTH, classes),
    }


def dataset_of(clips: list[Clip], letters: list[str]) -> DynamicItemDataset:
    """Make SpeechBrain's data set of some clips."""
    items = {
        str(number): {
            "samples": torch.from_numpy(clip.samples),
            "duration": len(clip.samples) / SAMPLE_RATE,
            "text": clip.text,
            "labels": torch.tensor([letters.index(letter) for letter in clip.text]),
        }
        for number, clip in enumerate(clips)
    }
    return DynamicItemDataset(items, output_keys=["id", "samples", "text", "labels"])


class Recogniser(speechbrain.Brain):
    """The training loop's hooks."""

    def compute_forward(self, batch, stage):
        """Give the log-probabilities, and the clips' relative lengths."""
        modules = self.modules
        samples, lengths = batch.samples
        if stage == speechbrain.Stage.TRAIN:
            samples, lengths = modules.augment(samples, lengths)
        features = modules.normalise(modules.fbank(samples), lengths, epoch=self.epoch)
        encoded = modules.encoder.encode(modules.front(features), lengths)
        return modules.head(encoded).log_softmax(-1), lengths

    def compute_objectives(self, predictions, batch, stage):
        """Give the CTC loss. In validation, decode too."""
        log_probs, lengths = predictions
        if stage == speechbrain.Stage.VALID:
            self.references += batch.text
            for classes in ctc_greedy_decode(log_probs, lengths, blank_id=BLANK):
                self.hypotheses.append("".join(self.hparams.letters[index] for index in classes))
        labels, label_lengths = batch.labels
        return ctc_loss(log_probs, labels, lengths, label_lengths, BLANK, reduction="batchmean")

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        """Move the learning rate on."""
        self.hparams.schedule(self.optimizer)

    def on_stage_start(self, stage, epoch=None):
        """Forget the last validation."""
        self.epoch = epoch
        self.references = []
        self.hypotheses = []

    def on_stage_end(self, stage, stage_loss, epoch=None):
        """Log a validation's WER."""
        if stage == speechbrain.Stage.VALID:
            own_recipe.log_wer(self.hparams.out, self.references, self.hypotheses)


def main() -> None:
    """Train, and validate after each epoch."""
    flags = own_recipe.parse_arguments(__doc__, lr=LEARNING_RATE, epochs=EPOCHS)
    flags.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    train_clips = own_recipe.read_clips(flags.data)
    valid_clips = own_recipe.read_clips(flags.valid)
    letters = ["", *sorted({letter for clip in train_clips + valid_clips for letter in clip.text})]
    train = dataset_of(train_clips, letters)
    valid = dataset_of(valid_clips, letters)
    batches = DynamicBatchSampler(train, BATCH_SECONDS, num_buckets=BUCKETS)
    steps = flags.epochs * len(batches)
    schedule = LinearNoamScheduler(flags.lr, WARM_UP_SHARE * steps, HOLD_SHARE * steps)
    optimizer = partial(
        torch.optim.AdamW, lr=0.0, betas=(0.9, 0.98), eps=1e-9, weight_decay=5e-4, fused=True
    )
    recogniser = Recogniser(
        make_modules(len(letters)),
        optimizer,
        hparams={"letters": letters, "schedule": schedule, "out": flags.out},
        run_opts={"device": "cpu", "max_grad_norm": 5.0},
    )
    recogniser.fit(
        range(1, flags.epochs + 1),
        train,
        valid,
        progressbar=False,
        train_loader_kwargs={"batch_sampler": batches},
        valid_loader_kwargs={"batch_sampler": DynamicBatchSampler(valid, BATCH_SECONDS, BUCKETS)},
    )


if __name__ == "__main__":
    main()
