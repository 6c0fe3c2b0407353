"""What halfstep adds to a step of the Hugging Face Trainer, of Lightning and of SpeechBrain.

Each trains the same wav2vec2 in fp32, with and without halfstep in turn, from the same weights and
seed. So both compute the same numbers, which is checked, and the difference is all overhead.
"""

import contextlib
import copy
import io
import itertools
import logging
import runpy
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from timing import Row, median_and_range, order_of_round, ratios
from torch import nn
from torch.utils.data import DataLoader, default_collate

SPEECHBRAIN_EXAMPLE = Path(__file__).parents[1] / "examples/speechbrain_brain.py"
BATCH_SIZE = 4
CLIP_SAMPLES = 3 * 16000
ACCUMULATION = 2
UPDATES = 3
"""In each run. The first is not timed, since it allocates the optimizer's state."""

Tick = Callable[[], None]


def make_model() -> nn.Module:
    """Make a wav2vec2 of 13 million parameters, with dropout and SpecAugment."""
    import transformers

    config = transformers.Wav2Vec2Config(
        hidden_size=384,
        num_hidden_layers=6,
        num_attention_heads=6,
        intermediate_size=1536,
        conv_dim=(256,) * 7,
        layerdrop=0.0,  # so that all steps do the same work
        ctc_loss_reduction="mean",
    )
    model = transformers.Wav2Vec2ForCTC(config)
    model.freeze_feature_encoder()
    return model.train()


def train_with_trainer(model: nn.Module, examples: list, guarded: bool, tick: Tick) -> None:
    """Train under the Hugging Face Trainer."""
    import transformers

    from halfstep.integrations.transformers import Trainer

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            tick()

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH_SIZE,
            gradient_accumulation_steps=ACCUMULATION,
            num_train_epochs=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=True,
        )
        common = {"train_dataset": examples, "data_collator": default_collate}
        if guarded:
            trainer = Trainer(model, arguments, callbacks=[Clock], precision="fp32", **common)
        else:
            trainer = transformers.Trainer(model, arguments, callbacks=[Clock], **common)
        trainer.train()


def train_with_lightning(model: nn.Module, examples: list, guarded: bool, tick: Tick) -> None:
    """Train under Lightning."""
    import lightning

    from halfstep.integrations.lightning import Halfstep

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            loss = self.model(**batch).loss
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if (batch_idx + 1) % ACCUMULATION == 0:
                tick()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=5e-5)

    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=ACCUMULATION,
        gradient_clip_val=1.0,
        callbacks=[Halfstep("fp32")] if guarded else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), DataLoader(examples, BATCH_SIZE))


def train_with_speechbrain(model: nn.Module, examples: list, guarded: bool, tick: Tick) -> None:
    """Train under a SpeechBrain ``Brain``, or under the worked example's."""
    import speechbrain

    guarded_brain = runpy.run_path(str(SPEECHBRAIN_EXAMPLE))["HalfstepBrain"]

    class Brain(guarded_brain if guarded else speechbrain.Brain):
        default_precision = "fp32"

        def compute_forward(self, batch, stage):
            return self.modules.model(**batch)

        def compute_objectives(self, predictions, batch, stage):
            return predictions.loss

        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            if should_step:
                tick()

    brain = Brain(
        {"model": model},
        opt_class=lambda parameters: torch.optim.AdamW(parameters, lr=5e-5),
        run_opts={"device": "cpu", "grad_accumulation_factor": ACCUMULATION},
    )
    brain.fit(range(1), DataLoader(examples, BATCH_SIZE), progressbar=False)


FRAMEWORKS = {
    "the Hugging Face Trainer": train_with_trainer,
    "Lightning": train_with_lightning,
    "SpeechBrain": train_with_speechbrain,
}


def time_run(train: Callable, initial: nn.Module, examples: list, guarded: bool) -> tuple:
    """Train a copy of the model. Return the seconds of its fastest step, and its last weights."""
    import transformers

    model = copy.deepcopy(initial)
    ticks: list[float] = []
    transformers.set_seed(0)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        train(model, examples, guarded, lambda: ticks.append(time.perf_counter()))
    return min(end - start for start, end in itertools.pairwise(ticks)), model.state_dict()


def overhead(rounds: int = 21) -> list[Row]:
    """Time each framework's step with halfstep against its own, in alternating runs."""
    torch.manual_seed(0)
    initial = make_model()
    examples = [
        {"input_values": torch.randn(CLIP_SAMPLES), "labels": torch.randint(1, 32, (30,))}
        for _ in range(BATCH_SIZE * ACCUMULATION * UPDATES)
    ]
    rows = []
    for name, train in FRAMEWORKS.items():
        seconds: dict[bool, list[float]] = {False: [], True: []}
        for round_number in range(rounds):
            weights = {}
            for guarded in order_of_round(seconds, round_number):
                step_seconds, weights[guarded] = time_run(train, initial, examples, guarded)
                seconds[guarded].append(step_seconds)
            torch.testing.assert_close(weights[True], weights[False], rtol=0, atol=0)
        added = [100 * (ratio - 1) for ratio in ratios(seconds[True], seconds[False])]
        own_ms = 1000 * statistics.median(seconds[False])
        measure = f"% that halfstep adds to a step of {name} ({own_ms:.0f} ms)"
        rows.append(Row(measure, median_and_range(added, "+.1f")))
    return rows
