"""halfstep's Trainer against the one in transformers."""

import json
import math
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from framework_rig import (
    clips,
    make_trainer,
    overflow_fp16,
    run_out_of_memory_above,
    wav2vec2,
    weights,
    whisper,
)
from support import assert_same_weights

from halfstep import UsageError
from halfstep.integrations.transformers import STATE_FILE, Seq2SeqTrainer, Trainer

FP32 = {"precision": "fp32"}
ONE_SGD_STEP = {"optim": "sgd", "max_steps": 1, "max_grad_norm": 0, "learning_rate": 0.01}


class Watcher(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        self.seen.append(torch.nn.utils.get_total_norm(gradients).item())

    def on_substep_end(self, *_, **__):
        self.seen.append("substep")


class OwnLoss:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs.loss + outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss


class OwnStep:
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, self._prepare_inputs(inputs))
        self.accelerator.backward(loss / 3)
        return loss.detach()


class AroundStep:
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = super().training_step(model, inputs, num_items_in_batch)
        model.lm_head.weight.grad.mul_(0.5)
        return loss


def token_loss(outputs, labels, num_items_in_batch=None):
    total = F.cross_entropy(outputs.logits.transpose(1, 2), labels, reduction="sum")
    return total / (num_items_in_batch or 1)


class WhisperWithoutLabels(transformers.WhisperForConditionalGeneration):
    """The Trainer takes the labels away for a loss of its own, and the decoder needs an input."""

    def forward(self, input_features, labels=None, **kwargs):
        start = torch.ones(len(input_features), self.label_length, dtype=torch.long)
        return super().forward(input_features, decoder_input_ids=start, labels=labels)


def whisper_for_own_loss(noisy=True):
    model = whisper(noisy)
    model.__class__ = WhisperWithoutLabels
    model.label_length = 6
    return model


def equal_length_clips(count=10, bad=()):
    examples = clips(count, for_whisper=True, bad=bad)
    for example in examples:
        example["labels"] = F.pad(example["labels"], (0, 6 - len(example["labels"])), value=-100)
    return examples


def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, lora_dropout=0.2, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(whisper(), config)


def wide_wav2vec2():
    """Its matmuls are large enough for the engine to prefer another library's, on some CPUs."""
    return wav2vec2(hidden_size=256, intermediate_size=4096, num_hidden_layers=1, layerdrop=0.0)


def figures(trainer):
    names = ("loss", "grad_norm", "learning_rate", "eval_loss", "train_loss")
    return [
        {name: line[name] for name in names if name in line} for line in trainer.state.log_history
    ]


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_model", "examples", "mixin", "options", "settings"),
    [
        pytest.param(wav2vec2, clips(), object, {}, {"eval_strategy": "epoch"}, id="wav2vec2"),
        slow(wide_wav2vec2, clips(), object, {}, {"max_steps": 1}, id="large matmuls"),
        slow(wav2vec2, clips(), object, {}, {"gradient_checkpointing": True}, id="checkpointing"),
        slow(wav2vec2, clips(), OwnLoss, {}, {}, id="compute_loss"),
        slow(wav2vec2, clips(), OwnStep, {}, {}, id="training_step"),
        slow(wav2vec2, clips(), AroundStep, {}, {}, id="training_step with super"),
        slow(lora, clips(for_whisper=True), object, {}, {"label_names": ["labels"]}, id="LoRA"),
        slow(
            whisper_for_own_loss,
            equal_length_clips(),
            object,
            {"compute_loss_func": token_loss},
            {},
            id="compute_loss_func",
        ),
        slow(
            whisper_for_own_loss,
            equal_length_clips(),
            object,
            {},
            {"label_smoothing_factor": 0.1},
            id="label smoothing",
        ),
    ],
)
def test_weights_logs_and_callbacks_are_those_of_the_trainer_in_fp32(
    make_model, examples, mixin, options, settings, tmp_path
):
    results = []
    for base, own_options in ((transformers.Trainer, {}), (Trainer, FP32)):
        trainer_class = base if mixin is object else type("Subclass", (mixin, base), {})
        watcher = Watcher()
        trainer = make_trainer(
            trainer_class,
            make_model(),
            examples,
            tmp_path,
            options | own_options | {"callbacks": [watcher]},
            gradient_accumulation_steps=3,  # of 5 batches, so the last group is short
            **settings,
        )
        trainer.train()
        results.append((weights(trainer.model), figures(trainer), watcher.seen))

    (expected, *expected_rest), (actual, *actual_rest) = results
    assert_same_weights(actual, expected)
    assert actual_rest == expected_rest
    assert any(not torch.equal(actual[name], one) for name, one in weights(make_model()).items())


@pytest.mark.slow
def test_whisper_trains_and_generates_as_under_the_seq2seq_trainer(tmp_path):
    results = []
    for trainer_class, options in ((transformers.Seq2SeqTrainer, {}), (Seq2SeqTrainer, FP32)):
        examples = clips(for_whisper=True)
        settings = {"predict_with_generate": True, "generation_max_length": 6}
        trainer = make_trainer(trainer_class, whisper(), examples, tmp_path, options, **settings)
        trainer.train()
        results.append((weights(trainer.model), trainer.predict(examples[:3]).predictions.tolist()))
    assert_same_weights(results[1][0], results[0][0])
    assert results[1][1] == results[0][1]


@pytest.mark.slow
def test_the_trial_leaves_no_trace_in_the_generators(tmp_path, monkeypatch):
    monkeypatch.setattr("halfstep.report.analysis.adviser.fastest_precision", lambda _: "fp32")
    theirs = make_trainer(transformers.Trainer, wav2vec2(), clips(), tmp_path)
    theirs.train()
    ours = make_trainer(Trainer, wav2vec2(), clips(), tmp_path)
    ours.train()
    assert [event.kind for event in ours.halfstep.events] == ["trial"]
    assert_same_weights(weights(ours.model), weights(theirs.model))


@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        ({"bf16": True}, {}, "bf16"),
        ({"bf16": True}, FP32, "fp32"),
        ({"tf32": False}, {}, "fp32"),
    ],
)
@pytest.mark.slow
def test_a_precision_that_the_user_set_is_obeyed(settings, options, expected, tmp_path):
    model = wav2vec2()
    dtypes = []
    model.lm_head.register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
    trainer = make_trainer(Trainer, model, clips(), tmp_path, options, max_steps=1, **settings)
    trainer.train()
    in_training = dtypes[-1]
    assert math.isfinite(trainer.evaluate()["eval_loss"])
    assert trainer.halfstep.precision == expected
    assert in_training == dtypes[-1] == (torch.bfloat16 if expected == "bf16" else torch.float32)


@pytest.mark.slow
def test_an_fp16_overflow_is_healed_and_the_pin_is_resumed(tmp_path):
    def run(folder, checkpoint=None):
        settings = {"fp16": True, "save_strategy": "steps", "save_steps": 2, "max_steps": 4}
        model = overflow_fp16(wav2vec2(layerdrop=0.0))
        trainer = make_trainer(Trainer, model, clips(), folder, learning_rate=1e-8, **settings)
        trainer.train(resume_from_checkpoint=checkpoint)
        return trainer

    whole = run(tmp_path / "whole")
    assert any("layers.0" in name for name in whole.halfstep.pinned)
    assert all(math.isfinite(line["grad_norm"]) for line in whole.state.log_history[:4])
    assert math.isfinite(whole.evaluate()["eval_loss"])

    shutil.rmtree(tmp_path / "whole/checkpoint-4")
    resumed = run(tmp_path / "whole", checkpoint=True)
    assert_same_weights(weights(resumed.model), weights(whole.model))
    assert list(map(str, resumed.halfstep.events)) == list(map(str, whole.halfstep.events))


@pytest.mark.slow
def test_each_trainer_resumes_the_checkpoints_of_the_other(tmp_path, capsys):
    def run(trainer_class, name, checkpoint=None):
        options = FP32 if trainer_class is Trainer else {}
        settings = {"save_strategy": "steps", "save_steps": 3, "max_steps": 6}
        trainer = make_trainer(
            trainer_class, wav2vec2(), clips(), tmp_path / name, options, **settings
        )
        trainer.train(resume_from_checkpoint=checkpoint and str(tmp_path / checkpoint))
        return weights(trainer.model)

    run(transformers.Trainer, "theirs")
    run(Trainer, "ours")
    state_file = tmp_path / "ours/checkpoint-3" / STATE_FILE
    assert json.loads(state_file.read_text())
    expected = run(transformers.Trainer, "a", "ours/checkpoint-3")
    assert_same_weights(run(Trainer, "b", "theirs/checkpoint-3"), expected)
    assert_same_weights(run(Trainer, "c", "ours/checkpoint-3"), expected)
    state_file.write_text("{")
    assert_same_weights(run(Trainer, "d", "ours/checkpoint-3"), expected)
    assert f"{STATE_FILE} cannot be read" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_model", "make_clips", "options"),
    [
        pytest.param(wav2vec2, clips, {}, id="a mean"),
        slow(
            whisper_for_own_loss, equal_length_clips, {"compute_loss_func": token_loss}, id="items"
        ),
    ],
)
def test_a_bad_clip_is_named_and_the_update_is_that_of_the_others(
    make_model, make_clips, options, tmp_path
):
    examples = make_clips(4, bad=[2])
    settings = ONE_SGD_STEP | {"per_device_train_batch_size": 4}
    ours = make_trainer(Trainer, make_model(False), examples, tmp_path, options | FP32, **settings)
    ours.train()
    good = [*examples[:2], examples[3]]
    theirs = make_trainer(
        transformers.Trainer, make_model(False), good, tmp_path, options, **settings
    )
    theirs.train()

    [event] = ours.halfstep.events
    assert event.details["examples"] == ["clip-2 (train_dataset[2])"]
    assert_same_weights(weights(ours.model), weights(theirs.model), tolerance=1e-6)
    assert figures(ours)[0] == pytest.approx(figures(theirs)[0], rel=1e-3)


@pytest.mark.slow
def test_a_batch_of_nothing_but_bad_clips_changes_no_weight(tmp_path):
    model = wav2vec2()
    before = weights(model)
    trainer = make_trainer(Trainer, model, clips(2, bad=[0, 1]), tmp_path, FP32, max_steps=2)
    trainer.train()
    assert_same_weights(weights(model), before)
    assert [event.step for event in trainer.halfstep.events] == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_model", "examples", "options"),
    [
        pytest.param(lambda: wav2vec2(False), clips(), {}, id="a mean over examples"),
        pytest.param(lambda: wav2vec2(False, "sum"), clips(), {}, id="a sum"),
        pytest.param(lambda: whisper(False), clips(for_whisper=True), {}, id="a mean over tokens"),
    ],
)
def test_a_batch_that_runs_out_of_memory_is_split_and_gives_the_same_update(
    make_model, examples, options, tmp_path
):
    settings = ONE_SGD_STEP | {"per_device_train_batch_size": 5, "gradient_accumulation_steps": 2}
    theirs = make_trainer(
        transformers.Trainer, make_model(), examples, tmp_path, options, **settings
    )
    theirs.train()
    model = make_model()
    run_out_of_memory_above(getattr(model, "lm_head", None) or model.proj_out, rows=2)
    ours = make_trainer(Trainer, model, examples, tmp_path, options | FP32, **settings)
    ours.train()

    assert {event.kind for event in ours.halfstep.events} == {"memory", "split"}
    assert_same_weights(weights(model), weights(theirs.model), tolerance=1e-5)
    assert figures(ours)[0] == pytest.approx(figures(theirs)[0], rel=1e-3)


@pytest.mark.slow
def test_half_precision_weights_become_master_weights(tmp_path):
    trainer = make_trainer(Trainer, wav2vec2().half(), clips(), tmp_path, FP32, max_steps=1)
    assert trainer.model.lm_head.weight.dtype == torch.float32
    assert math.isfinite(trainer.train().training_loss)


@pytest.mark.parametrize(
    ("setting", "value", "named"),
    [
        ("deepspeed", "zero3.json", "DeepSpeed"),
        ("fsdp", True, "FSDP"),
        ("optim", "galore_adamw_layerwise", "galore_adamw_layerwise"),
        ("_n_gpu", 2, "torchrun --nproc-per-node 2"),
    ],
)
def test_what_cannot_be_replayed_is_refused_at_once(setting, value, named, tmp_path):
    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[])
    setattr(arguments, setting, value)  # afterwards, as they need packages or GPUs
    with pytest.raises(UsageError, match=named):
        Trainer(wav2vec2(), arguments)


def test_a_training_step_with_its_own_backward_pass_is_refused(tmp_path):
    class Direct(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = self.compute_loss(model, inputs)
            loss.backward()
            return loss.detach()

    with pytest.raises(UsageError, match="compute_loss"):
        make_trainer(Direct, wav2vec2(), clips(), tmp_path, FP32).train()
