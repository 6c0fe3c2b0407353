"""A step in CUDA graphs is the eager step, and recovers and resumes like it.

Each test runs on the fake GPU, and with the marker ``gpu`` on a real one.
"""

import math
import random
from functools import partial

import pytest
import torch
from graphed_runs import (
    ALL_PATHS,
    EAGER,
    GRAPHED,
    Tagger,
    assert_same_state,
    make_stepper,
    padded,
    sequences,
    state_of,
    tagging_loss,
)
from support import ROOT
from torch import nn

from halfstep import Loss, Stepper
from halfstep.engine.step import recording
from halfstep.engine.step.half_weights import HALF_WEIGHTS
from halfstep.optim import muon
from halfstep.runtime.cuda import graphs
from halfstep.runtime.cuda.capture import Recorder


@pytest.fixture(autouse=True, params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param == "fake":
        return request.getfixturevalue("fake_gpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return None


@pytest.fixture
def captures(monkeypatch):
    """A list that gains an item for each capture."""
    made = []
    capture = Recorder.capture

    def counted(recorder, work):
        made.append(None)
        return capture(recorder, work)

    monkeypatch.setattr(Recorder, "capture", counted)
    return made


def batch_of(step):
    return sequences(step, rows=3 + step % 2, frames=5 + 3 * (step % 3))


def train(stepper, steps=6, micro_batches=1):
    reports = []
    for step in range(stepper.steps, steps):
        batches = [batch_of(step + 7 * part) for part in range(micro_batches)]
        reports.append(stepper.step(*batches))
    return reports


def messages(reports):
    return [event.message for report in reports for event in report.events]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("micro_batches", [1, 3])
def test_graphs_and_half_weights_change_no_bit(precision, micro_batches, captures):
    model = partial(Tagger, layerdrop=0.4)
    eager = make_stepper(EAGER, precision, model, loss_scale=64)
    fast = make_stepper(ALL_PATHS, precision, model, loss_scale=64)
    expected = train(eager, micro_batches=micro_batches)
    reports = train(fast, micro_batches=micro_batches)
    assert not messages(reports)
    assert len(captures) == 2
    assert [report.loss for report in reports] == [report.loss for report in expected]
    assert_same_state(state_of(fast), state_of(eager))


def test_graphs_train_as_the_unpadded_batches_do_under_layerdrop():
    model = partial(Tagger, dropout=0.0, layerdrop=0.5)
    reference = make_stepper([], model=model)
    fast = make_stepper(GRAPHED, model=model)
    train(reference, steps=8)
    train(fast, steps=8)
    optimizer = fast._run.runner.trainable.optimizer
    assert 0 < optimizer.state[fast._run.runner.model.optional.weight]["step"].item() < 8
    assert_same_state(state_of(fast), state_of(reference), tolerance=1e-4)


@pytest.mark.slow
def test_a_resume_and_dropped_graphs_change_no_bit(tmp_path):
    uninterrupted = make_stepper(ALL_PATHS, "bf16")
    train(uninterrupted, steps=7)
    with make_stepper(ALL_PATHS, "bf16", run_dir=tmp_path) as first:
        train(first, steps=3)
        first.save()
    with make_stepper([], "bf16", run_dir=tmp_path) as resumed:
        train(resumed, steps=5)
        assert graphs.release()
        train(resumed, steps=7)
    assert_same_state(state_of(resumed), state_of(uninterrupted))


def test_a_changed_attribute_or_a_thawed_weight_gets_its_own_graph():
    steppers = [make_stepper(paths, "bf16") for paths in (EAGER, ALL_PATHS)]
    for stepper in steppers:
        model = stepper._run.runner.model
        model.first.requires_grad_(False)
        train(stepper, steps=2)
        model.dropout.p = 0.5
        train(stepper, steps=4)
        model.first.requires_grad_(True)
        train(stepper, steps=6)
        model.eval()
        train(stepper, steps=8)
    assert_same_state(*map(state_of, steppers))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
def test_a_weight_norm_that_has_run_eagerly_is_recorded(captures):
    def normalised():
        model = Tagger().to("cuda")
        nn.utils.weight_norm(model.first)
        return model

    steppers = []
    for paths in (EAGER, GRAPHED):
        steppers.append(make_stepper(EAGER, model=normalised))
        train(steppers[-1], steps=1)
        steppers[-1]._run.state.paths = sorted(paths)
        assert not messages(train(steppers[-1]))
    assert captures
    assert steppers[-1]._run.runner.model.first.weight.grad_fn is None
    assert_same_state(*map(state_of, steppers))


class Annealed:
    weight = 1.0

    def __call__(self, model, batch):
        return self.weight * tagging_loss(model, batch).total


def weighted_loss(settings, model, batch):
    return settings["weight"] * tagging_loss(model, batch).total


@pytest.mark.parametrize("held_in", ["a closure", "a partial", "an object", "a method"])
def test_a_changed_weight_in_the_loss_gets_its_own_graph(held_in):
    annealed = Annealed()
    settings = {}
    weight = 1.0
    loss_fn = {
        "a closure": lambda model, batch: weight * tagging_loss(model, batch).total,
        "a partial": partial(weighted_loss, settings),
        "an object": annealed,
        "a method": annealed.__call__,
    }[held_in]
    eager, replayed = (make_stepper(paths, loss_fn=loss_fn) for paths in (EAGER, GRAPHED))
    for weight in (1.0, 1.0, 3.0):
        annealed.weight = settings["weight"] = weight
        assert replayed.step(sequences(0)).loss == eager.step(sequences(0)).loss
    assert replayed._run.state.paths == sorted(GRAPHED)


def test_the_manuals_example_is_recorded_once_for_each_shape(captures):
    page = (ROOT / "docs/gpu.md").read_text().partition("## CUDA graphs for your own model")[2]
    model = nn.Linear(8, 3).to("cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    names = {"F": nn.functional, "Loss": Loss, "Stepper": partial(Stepper, precision="fp32")}
    names |= {"model": model, "optimizer": optimizer}
    exec(page.split("```")[1].removeprefix("python"), names)
    names["stepper"]._run.state.paths = sorted(GRAPHED)
    for rows, frames in ((3, 20), (5, 60), (8, 70)):
        batch = {"x": torch.randn(rows, frames, 8), "y": torch.randint(3, (rows, frames))}
        logits = model(batch["x"].to("cuda")).cpu()
        expected = nn.functional.cross_entropy(logits.mT, batch["y"]).item()
        assert names["stepper"].step(batch).loss == pytest.approx(expected, rel=1e-3)
    assert len(captures) == 2


def test_a_bad_example_is_left_out_and_the_graphs_stay():
    stepper = make_stepper(ALL_PATHS, "bf16")
    train(stepper, steps=2)
    batch = sequences(0)
    batch["x"][2] = math.nan
    report = stepper.step(batch)
    assert report.applied
    assert [event.details["examples"] for event in report.events] == [["utt2"]]
    assert stepper._run.state.paths == sorted(ALL_PATHS)
    assert all(tensor.isfinite().all() for tensor in state_of(stepper))


def test_an_overflow_lowers_the_loss_scale_in_the_same_graph(captures):
    stepper = make_stepper(ALL_PATHS, "fp16", loss_scale=2.0**30)
    report = stepper.step(sequences(0))
    assert [event.kind for event in report.events] == ["overflow"]
    assert len(captures) == 1


class Overflows(nn.Module):
    """Goes past fp16's range for inputs over a limit, and returns to their size."""

    def __init__(self, limit):
        super().__init__()
        self.factor = 65504 / limit

    def forward(self, x):
        return x * self.factor / self.factor


def with_overflow(limit, dropout=0.0):
    model = Tagger(dropout)
    model.middle = Overflows(limit)
    return model


def test_a_module_that_overflows_is_pinned_and_recorded_so():
    stepper = make_stepper(ALL_PATHS, "fp16", partial(with_overflow, 1.1), loss_scale=1)
    reports = train(stepper, steps=4)
    assert all(report.applied for report in reports)
    assert stepper.pinned == {"middle"}
    assert stepper._run.state.paths == sorted(ALL_PATHS)


def test_an_overflow_under_the_padded_dropout_masks_alone_is_not_blamed_on_the_paths():
    def one_large_activation():
        model = with_overflow(limit=150, dropout=0.5)
        nn.init.zeros_(model.first.weight)
        model.first.weight.data[0, 0] = 1
        return model

    batch = sequences(0)
    batch["x"][3, 0, 0] = 100  # which overflows only if dropout keeps and doubles it
    lucky_references = 0
    for seed in range(12):
        steppers = [
            make_stepper(paths, "fp16", one_large_activation, loss_scale=1, seed=seed)
            for paths in ([], GRAPHED)
        ]
        for stepper in steppers:
            assert stepper.step(batch).applied
        reference, fast = steppers
        assert fast._run.state.paths == sorted(GRAPHED)
        if fast.pinned and not reference.pinned:
            lucky_references += 1
            break
    assert lucky_references


def test_running_out_of_memory_splits_the_batch_and_keeps_the_graphs():
    def needs_too_much(model, batch):
        if len(batch["x"]) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return tagging_loss(model, batch)

    def same_rows(model, batch):
        inputs = padded(model, batch).inputs
        return inputs | {name: inputs[name][: len(batch["x"])] for name in ("x", "y", "is_real")}

    model = partial(Tagger, dropout=0.0)
    stepper = make_stepper(GRAPHED, model=model, loss_fn=needs_too_much, fixed_shapes=same_rows)
    reference = make_stepper([], model=model)
    report = stepper.step(sequences(0))
    reference.step(sequences(0))
    assert [event.kind for event in report.events] == ["memory"]
    assert stepper._run.state.paths == sorted(GRAPHED)
    assert_same_state(state_of(stepper)[1:], state_of(reference)[1:], tolerance=1e-4)


def reads_a_value(model, batch):
    total, count = tagging_loss(model, batch)
    return total / count.item()


def draws_on_the_host(model, batch):
    return tagging_loss(model, batch).total * random.uniform(0.9, 1.1)


def copies_from_the_host(model, batch):
    return tagging_loss(model, batch).total * torch.ones(2).to("cuda").mean()


def counts_in_an_attribute(model, batch):
    model.calls = getattr(model, "calls", 0) + 1
    return tagging_loss(model, batch)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loss_fn": reads_a_value}, "reads a value from the GPU"),
        ({"loss_fn": draws_on_the_host}, "draws random numbers on the host"),
        ({"loss_fn": copies_from_the_host}, "copies a tensor between the host and the GPU"),
        ({"loss_fn": counts_in_an_attribute}, "assigns to an attribute"),
        ({"fixed_shapes": lambda model, batch: batch}, "the list 'ids'"),
    ],
)
def test_what_a_graph_would_bake_in_is_refused_with_its_cause(options, cause):
    stepper = make_stepper(GRAPHED, **options)
    reports = train(stepper, steps=2)
    [message] = messages(reports)
    assert message.startswith("Going on without CUDA graphs")
    assert cause in message
    assert all(report.applied for report in reports)
    assert stepper._run.state.paths == []


def test_recording_stops_when_every_step_needs_a_new_graph(monkeypatch, captures, capsys):
    monkeypatch.setattr(recording, "MAX_RECORDINGS_IN_VAIN", 3)
    steppers = [make_stepper(paths) for paths in (EAGER, GRAPHED)]
    for stepper in steppers:
        for step in range(6):
            stepper._run.runner.model.dropout.p = 0.1 * step
            stepper.step(sequences(step))
    assert len(captures) == 3
    assert capsys.readouterr().err.count("no more are recorded") == 1
    assert_same_state(*map(state_of, steppers))


def muon_optimizer(model):
    return muon.for_model(model, lr=0.01, orthogonal=True, ends=["head"])


@pytest.mark.parametrize("optimizer", [None, muon_optimizer])
def test_the_device_commits_the_hosts_update(optimizer, monkeypatch):
    on_the_device = make_stepper([], optimizer=optimizer, scheduler=lambda step: 1 / (1 + step))
    on_the_host = make_stepper([], optimizer=optimizer, scheduler=lambda step: 1 / (1 + step))
    reports = train(on_the_device)
    monkeypatch.setenv("HALFSTEP_FAST_PATHS", "off")
    expected = train(on_the_host)
    assert [report.lr for report in reports] == [report.lr for report in expected]
    assert_same_state(state_of(on_the_device), state_of(on_the_host), tolerance=1e-3)


@pytest.mark.parametrize("optimizer", [None, muon_optimizer])
@pytest.mark.parametrize("fault", ["nan", "empty"])
def test_an_update_that_the_device_skips_changes_no_bit(optimizer, fault):
    stepper = make_stepper(GRAPHED, optimizer=optimizer)
    train(stepper, steps=3)
    before = state_of(stepper)
    batch = sequences(0)
    if fault == "nan":
        batch["x"].fill_(math.nan)
    else:
        batch["is_real"].fill_(False)
    assert not stepper.step(batch).applied
    assert_same_state(state_of(stepper), before)


def test_an_optimizers_hook_sees_only_applied_steps():
    stepper = make_stepper([])
    calls = []
    stepper._run.runner.trainable.optimizer.register_step_post_hook(lambda *_: calls.append(None))
    train(stepper, steps=2)
    batch = sequences(0)
    batch["x"].fill_(math.nan)
    stepper.step(batch)
    assert len(calls) == 2


class Unrolled(nn.Module):
    """A cell that is applied at each frame, a tied pair of layers, and a frozen layer."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.cell = nn.Linear(8, 8)
        self.tied = nn.Linear(8, 8, bias=False)
        self.head = nn.Linear(8, 8)
        self.head.weight = self.tied.weight
        self.dtypes = {}

    def forward(self, x):
        self.dtypes.update({name: value.dtype for name, value in self.named_parameters()})
        state = torch.zeros_like(x[:, 0])
        for frame in x.unbind(1):
            state = self.cell(self.frozen(frame) + state).tanh()
        return self.head(self.tied(state))


def test_only_weights_that_are_cast_once_or_frozen_get_a_copy():
    def loss_fn(model, batch):
        return model(batch["x"]).float().square().mean()

    steppers = [
        make_stepper(paths, "bf16", Unrolled, loss_fn, fixed_shapes=None)
        for paths in ([], [HALF_WEIGHTS.name])
    ]
    for stepper in steppers:
        stepper.step(sequences(0, frames=1))
        stepper.step(sequences(1, frames=30))
    model = steppers[1]._run.runner.model
    copied = {name for name, dtype in model.dtypes.items() if dtype == torch.bfloat16}
    assert copied == {"frozen.weight", "frozen.bias", "head.bias"}
    assert all(weight.is_leaf and weight.dtype == torch.float32 for weight in model.parameters())
    assert_same_state(*map(state_of, steppers))
