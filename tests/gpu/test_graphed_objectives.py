"""Named terms and several optimizers, with a GPU's fast paths.

Each test runs on the fake GPU, and with the marker ``gpu`` on a real one.
"""

import random
from functools import partial

import pytest
import torch
from gans import LOSSES, clips, critic_loss, gan, generator_loss
from graphed_runs import (
    ALL_PATHS,
    EAGER,
    GRAPHED,
    assert_same_state,
    make_stepper,
    sequences,
    state_of,
    tagging_loss,
)
from support import fake_pass_times
from torch import nn

from halfstep import Loss, shared
from halfstep.engine.step.bucketed_sync import BucketedSync
from halfstep.runtime.cuda.graphs import GRAPHS


@pytest.fixture(autouse=True, params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param == "fake":
        return request.getfixturevalue("fake_gpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return None


def test_terms_come_out_of_a_graph_for_each_micro_batch():
    def loss_fn(model, batch):
        loss = tagging_loss(model, batch)
        return loss, {"same": loss, "peak": batch["y"].max(), "nan": batch["y"].sum() * torch.nan}

    steppers = [make_stepper(paths, loss_fn=loss_fn) for paths in (EAGER, GRAPHED)]
    for step, count in enumerate([1, 1, 1, 2, 2]):
        batches = [sequences(10 * step + number) for number in range(count)]
        eager, graphed = (stepper.step(*batches) for stepper in steppers)
        assert graphed.parts == pytest.approx(eager.parts, nan_ok=True)
        assert graphed.parts["same"] == pytest.approx(graphed.loss)
    assert steppers[1]._run.state.paths == sorted(GRAPHED)
    assert_same_state(*map(state_of, steppers))


@pytest.mark.parametrize("paths", [EAGER, ALL_PATHS])
def test_before_update_sees_and_changes_the_true_gradient(paths):
    norms = []

    def clip():
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())

    options = {"precision": "fp16", "loss_scale": 8.0}
    hooked = make_stepper(paths, clip_norm=None, before_update=clip, **options)
    model = hooked._run.runner.model
    plain = make_stepper(paths, clip_norm=0.5, **options)
    for step in range(4):
        batch = sequences(step)
        if step == 2:
            batch["y"].fill_(torch.nan)
        expected = plain.step(batch)
        assert hooked.step(batch).applied == expected.applied == (step != 2)
        if expected.applied:
            assert norms.pop() == pytest.approx(expected.grad_norm, rel=1e-2)
        assert not norms
    assert hooked._run.state.paths == sorted(paths)
    weights = [stepper._run.runner.model.state_dict() for stepper in (hooked, plain)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-3)


class Vocoder(nn.ModuleDict):
    """A GAN whose generator draws random numbers, and whose halves both count their passes."""

    def __init__(self, old_weight_norm=False):
        with torch.no_grad():  # the fake GPU cannot move a weight that weight norm's graph holds
            halves = gan(batch_norm=False)
        if not old_weight_norm:
            halves["g"] = nn.Sequential(
                nn.Conv1d(4, 8, 3, padding=1),
                nn.Dropout(0.2),
                nn.ConvTranspose1d(8, 1, 4, stride=4),
            )
        super().__init__(halves)
        self.is_adversarial = True
        for half in halves.values():
            half.register_buffer("passes", torch.zeros(()))
            half.register_forward_hook(count_pass)


def count_pass(half, _inputs, _output):
    half.passes.add_(1)


def tensors_only(model, batch):
    return {name: batch[name] for name in ("mel", "audio", "weight")}


def gan_on_the_gpu(paths, losses=LOSSES, precision="bf16", model=Vocoder, **options):
    def optimizers(model):
        return {name: torch.optim.AdamW(model[name].parameters(), fused=True) for name in "dg"}

    options = {"optimizer": optimizers, "fixed_shapes": tensors_only} | options
    return make_stepper(paths, precision, model, losses, **options)


def train_both(steps, **options):
    """Train with graphs and without, assert the same bits, and return the graphed reports."""
    steppers = [gan_on_the_gpu(paths, **options) for paths in (EAGER, ALL_PATHS)]
    reports = []
    for batches in steps:
        eager, graphed = (stepper.step(*batches) for stepper in steppers)
        assert graphed.applied == eager.applied
        assert graphed.parts == pytest.approx(eager.parts)
        assert graphed.grad_norm == pytest.approx(eager.grad_norm, nan_ok=True)
        reports.append(graphed)
    assert steppers[1]._run.state.paths == sorted(ALL_PATHS)
    assert_same_state(*map(state_of, steppers))
    return reports


SEPARATE_LOSSES = {
    "d": lambda model, batch: critic_loss(model, batch, model["g"](batch["mel"])),
    "g": lambda model, batch: generator_loss(model, batch, model["g"](batch["mel"])),
}


def with_identity_loss(model, batch):
    """Run the generator once more, beside its shared pass."""
    loss, terms = LOSSES["g"](model, batch)
    again = model["g"](batch["mel"].flip(2)).float()
    return Loss(loss.total + (again - batch["audio"]).square().sum(), loss.count), terms


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"losses": LOSSES | {"g": with_identity_loss}},
        {"losses": SEPARATE_LOSSES},
        {"losses": {"g": LOSSES["g"], "d": LOSSES["d"]}},
        {"model": partial(Vocoder, old_weight_norm=True)},
        {"before_update": lambda: None},
    ],
    ids=["shared", "used twice", "separate", "generator first", "old weight norm", "hook"],
)
def test_graphs_of_several_losses_give_the_eager_bits(options):
    rows = [8, 8, 4, 8, 4]
    reports = train_both([[clips(step, count)] for step, count in enumerate(rows)], **options)
    assert not any(report.events for report in reports)


@pytest.mark.slow
def test_a_gans_step_runs_the_generator_once_and_waits_once(gpu):
    if gpu is None:
        pytest.skip("only the fake GPU counts")
    stepper = gan_on_the_gpu(ALL_PATHS)
    for step in range(2):
        stepper.step(clips(step))
    with gpu.counting() as counts:
        stepper.step(clips(2))
    assert len(counts.waits) == 1
    assert [call.name for call in counts.host_calls].count("CUDAGraph.replay") == 2
    assert stepper._run.runner.model["g"].passes.item() == 3


@pytest.mark.slow
@pytest.mark.parametrize("field", ["audio", "weight"], ids=["first loss", "second loss"])
def test_a_bad_clip_is_left_out_of_both_losses_and_the_graphs_stay(field):
    batches = [clips(step) for step in range(5)]
    batches[3][field][2] = torch.nan
    reports = train_both([[batch] for batch in batches])
    assert reports[3].applied
    assert "clip2" in reports[3].events[0].message
    assert not reports[4].events


@pytest.mark.slow
def test_an_overflow_in_the_second_loss_is_healed_as_without_graphs():
    batches = [clips(step) for step in range(5)]
    batches[3]["weight"].fill_(1e4)
    reports = train_both([[batch] for batch in batches], precision="fp16", loss_scale=64.0)
    assert {event.details["loss"] for event in reports[3].events} == {"g"}


def test_an_update_that_is_undone_leaves_its_optimizer_no_order_to_skip():
    stepper = gan_on_the_gpu(ALL_PATHS)
    batches = [clips(step) for step in range(3)]
    batches[2]["weight"].fill_(torch.nan)
    assert [stepper.step(batch).applied for batch in batches] == [True, True, False]
    for objective in stepper._transaction.objectives:
        assert not {"found_inf", "grad_scale"} & vars(objective.updater.trainable.optimizer).keys()


def test_a_number_that_a_shared_function_reads_is_not_baked_in():
    @shared
    def quietly(model, batch):
        return model["g"](batch["mel"]) * settings["gain"]

    losses = {
        "d": lambda model, batch: critic_loss(model, batch, quietly(model, batch)),
        "g": lambda model, batch: generator_loss(model, batch, quietly(model, batch)),
    }
    steppers = [gan_on_the_gpu(paths, losses) for paths in (EAGER, ALL_PATHS)]
    for step, gain in enumerate([1.0, 1.0, 0.5]):
        settings = {"gain": gain}
        for stepper in steppers:
            stepper.step(clips(step))
    assert steppers[1]._run.state.paths == sorted(ALL_PATHS)
    assert_same_state(*map(state_of, steppers))


def test_gradient_accumulation_of_several_losses_runs_eagerly_between_graphed_steps():
    counts = [1, 1, 2, 1]
    train_both([[clips(10 * step + n) for n in range(count)] for step, count in enumerate(counts)])


def test_a_discriminator_may_sit_out_and_join_later():
    def critic_or_nothing(model, batch):
        if model.is_adversarial:
            return LOSSES["d"](model, batch)
        return Loss(batch["mel"].new_zeros(()), 0)

    losses = LOSSES | {"d": critic_or_nothing}
    steppers = [gan_on_the_gpu(paths, losses) for paths in (EAGER, ALL_PATHS)]
    for step in range(6):
        for stepper in steppers:
            stepper._run.runner.model.is_adversarial = step >= 3
            assert ("d" in stepper.step(clips(step)).parts) == (step >= 3)
    assert steppers[1]._run.state.paths == sorted(ALL_PATHS)
    assert_same_state(*map(state_of, steppers))


def test_a_loss_that_writes_to_its_batch_does_not_change_the_next_losss():
    def scribbling(model, batch):
        batch["weight"].zero_()
        return LOSSES["d"](model, batch)

    train_both([[clips(step)] for step in range(3)], losses=LOSSES | {"d": scribbling})


def test_fixed_shapes_that_draws_at_random_gives_up_graphs():
    def noisy(model, batch):
        return tensors_only(model, batch) | {"weight": batch["weight"] * random.random()}

    stepper = gan_on_the_gpu(ALL_PATHS, fixed_shapes=noisy)
    report = stepper.step(clips())
    assert report.applied
    assert "each loss would get other inputs" in report.events[0].message
    assert GRAPHS.name not in stepper._run.state.paths


def test_graphs_are_given_up_if_a_later_loss_fails_only_in_its_graph():
    def change_a_setting():
        model.hook_calls += 1

    stepper = gan_on_the_gpu(ALL_PATHS, before_update=change_a_setting)
    model = stepper._run.runner.model
    model.hook_calls = 0
    report = stepper.step(clips())
    assert report.applied
    assert "a later loss failed in its graph" in report.events[0].message
    assert GRAPHS.name not in stepper._run.state.paths
    assert model["g"].passes.item() == 1


def test_graphs_stay_when_freezing_a_layer_outdates_a_later_losss_buckets(monkeypatch):
    stepper = gan_on_the_gpu(ALL_PATHS, before_update=lambda: None)
    world = stepper._run.world
    monkeypatch.setattr(world, "start_sum", lambda flat: None)
    monkeypatch.setattr(world, "finish_sum", lambda flat, work: None)
    stepper._transaction.gradient_sync = BucketedSync(world)
    stepper.step(clips())
    stepper._run.runner.model["g"][0].requires_grad_(False)
    report = stepper.step(clips(1))
    assert report.applied
    assert not report.events
    assert GRAPHS.name in stepper._run.state.paths


@pytest.mark.slow
def test_the_trial_of_fast_paths_finds_that_a_gans_graphs_agree(capsys, monkeypatch):
    fake_pass_times(monkeypatch, lambda config: 0.5 ** len(config.paths))
    stepper = gan_on_the_gpu([])
    stepper._run.state.paths = None
    assert stepper.step(clips()).applied
    messages = capsys.readouterr().err
    assert GRAPHS.name in stepper._run.state.paths, messages
    assert stepper._run.runner.model["g"].passes.item() == 1
