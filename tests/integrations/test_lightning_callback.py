"""Lightning with halfstep's callback against Lightning without."""

import math
import pickle

import pytest
import torch
import torchmetrics
from framework_rig import (
    clips,
    overflow_fp16,
    run_out_of_memory_above,
    wav2vec2,
    weights,
    whisper,
)
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning_rig import Module, OldModule, fit
from support import assert_same_weights

from halfstep import UsageError
from halfstep.integrations import lightning_settings
from halfstep.integrations.lightning import Halfstep

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


class Skipping(Module):
    def training_step(self, batch, batch_idx):
        output = super().training_step(batch, batch_idx)
        return None if batch_idx in (1, 2) else output


class OwnBackward(Module):
    def backward(self, loss):
        (2 * loss).backward()


class WithClosure(Module):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.01, max_iter=2)


class Collecting(Module):
    def __init__(self, model, sgd):
        super().__init__(model, sgd)
        self.losses = []
        self.examples = torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        self.examples.update(len(batch["labels"]))
        self.losses.append(None)
        return super().training_step(batch, batch_idx)


def metrics(trainer):
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


@pytest.mark.parametrize(
    ("module_class", "make_model", "examples", "accumulation"),
    [
        (Module, wav2vec2, clips(), 3),  # of 5 batches, so the last group is short
        (OldModule, whisper, clips(for_whisper=True), 1),
        (Skipping, wav2vec2, clips(), 3),
        (OwnBackward, wav2vec2, clips(), 2),
        (WithClosure, wav2vec2, clips(4), 1),
    ],
)
def test_weights_logs_and_hooks_are_those_of_lightning_in_fp32(
    module_class, make_model, examples, accumulation
):
    settings = {"accumulate_grad_batches": accumulation, "gradient_clip_val": 0.5}
    theirs = module_class(make_model())
    expected_metrics = metrics(fit(theirs, examples, **settings))
    ours = module_class(make_model())
    trainer = fit(ours, examples, Halfstep("fp32"), **settings)

    assert_same_weights(weights(ours), weights(theirs))
    assert metrics(trainer) == expected_metrics
    assert ours.seen == theirs.seen
    assert "training_step" not in vars(trainer.strategy)


def test_the_precision_is_measured_unless_the_trainer_has_one():
    callback = Halfstep()
    fit(Module(wav2vec2()), clips(4), callback, max_epochs=1)
    assert [event.kind for event in callback.guard.events] == ["trial"]

    callback = Halfstep()
    module = Module(wav2vec2())
    fit(module, clips(4), callback, max_epochs=1, precision="bf16-mixed")
    assert callback.guard.precision == "bf16"
    assert module.validation_dtype == torch.bfloat16


def test_a_bad_clip_is_named_and_logged_as_if_it_were_not_there():
    examples = clips(4, bad=[2])
    settings = {"batch_size": 4, "shuffle": False, "max_epochs": 1}
    theirs = Collecting(wav2vec2(False), sgd=True)
    expected_metrics = metrics(fit(theirs, [*examples[:2], examples[3]], **settings))
    ours = Collecting(wav2vec2(False), sgd=True)
    callback = Halfstep("fp32")
    trainer = fit(ours, examples, callback, **settings)

    [event] = callback.guard.events
    assert event.details["examples"] == ["row 2 of batch 0 of epoch 0"]
    assert_same_weights(weights(ours), weights(theirs), tolerance=1e-6)
    assert metrics(trainer) == pytest.approx(expected_metrics, rel=1e-5)
    assert len(ours.losses) == 1
    assert ours.examples.compute() == 3


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_batch_that_runs_out_of_memory_is_split_and_logged_once(reduction):
    settings = {"batch_size": 5, "max_epochs": 1, "accumulate_grad_batches": 2}
    theirs = Module(wav2vec2(False, reduction), sgd=True)
    expected_metrics = metrics(fit(theirs, clips(), **settings))
    ours = Module(wav2vec2(False, reduction), sgd=True)
    run_out_of_memory_above(ours.model.lm_head, rows=2)
    callback = Halfstep("fp32")
    trainer = fit(ours, clips(), callback, **settings)

    assert {event.kind for event in callback.guard.events} == {"memory", "split"}
    assert_same_weights(weights(ours), weights(theirs), tolerance=1e-5)
    assert metrics(trainer) == pytest.approx(expected_metrics, rel=1e-4)
    for actual, expected in zip(ours.seen, theirs.seen, strict=True):
        assert actual[1:] == pytest.approx(expected[1:], rel=1e-4)


def test_an_overflow_is_healed_and_checkpoints_resume_with_or_without_the_callback(tmp_path):
    def run(name, *callbacks, **settings):
        module = Module(overflow_fp16(wav2vec2(layerdrop=0.0)), sgd=True)
        module.model.wav2vec2.encoder.layers[0].feed_forward.requires_grad_(False)
        saving = ModelCheckpoint(tmp_path, name)
        fit(module, clips(4), saving, *callbacks, enable_checkpointing=True, **settings)
        assert all(math.isfinite(seen[1]) for seen in module.seen)
        return saving.best_model_path

    first = Halfstep("fp16")
    ours = run("ours", first, max_epochs=1)
    assert any("layers.0" in name for name in first.guard.pinned)
    second = Halfstep("fp16")
    run("resumed", second, checkpoint=ours)
    assert second.guard.pinned == first.guard.pinned
    assert list(map(str, second.guard.events)) == list(map(str, first.guard.events))

    theirs = run("theirs", checkpoint=ours)
    third = Halfstep("fp32")
    run("again", third, checkpoint=theirs, max_epochs=3)
    assert third.guard.steps == 6


def test_a_trainer_is_pickled_after_fit_with_the_callbacks_state():
    callback = Halfstep("fp16")
    trainer = fit(Module(whisper(), sgd=True), clips(4, for_whisper=True), callback, max_epochs=1)

    copied = pickle.loads(pickle.dumps(trainer))

    [copied_callback] = [one for one in copied.callbacks if isinstance(one, Halfstep)]
    assert copied_callback.state_dict() == callback.state_dict() != {}


def test_what_cannot_be_replayed_is_refused_before_training():
    manual = Module(wav2vec2())
    manual.automatic_optimization = False
    with pytest.raises(UsageError, match=r"manual optimization.*Stepper"):
        fit(manual, clips(), Halfstep())
    with pytest.raises(UsageError, match="bf16-true"):
        fit(Module(wav2vec2()), clips(), Halfstep(), precision="bf16-true")
    with pytest.raises(UsageError, match="bf16"):
        Halfstep("bf16-mixed")

    class Sharded:
        strategy = object.__new__(DeepSpeedStrategy)  # whose package need not be installed

    with pytest.raises(UsageError, match="DeepSpeedStrategy"):
        lightning_settings.require_supported(Sharded, manual)
