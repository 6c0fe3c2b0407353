"""Named terms and several optimizers, with a GPU's fast paths.

Each test runs on the fake GPU, and with the marker ``gpu`` on a real one.
"""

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

from halfstep.engine.step.half_weights import HALF_WEIGHTS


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


def gan_on_the_gpu(paths, losses):
    def optimizers(model):
        return {name: torch.optim.AdamW(model[name].parameters(), fused=True) for name in "dg"}

    def tensors_only(model, batch):
        return {name: batch[name] for name in ("mel", "audio", "weight")}

    def model():
        with torch.no_grad():  # the fake GPU cannot move a weight that weight norm's graph holds
            return gan(batch_norm=False)

    options = {"optimizer": optimizers, "fixed_shapes": tensors_only}
    return make_stepper(paths, "bf16", model, losses, **options)


def test_each_loss_of_a_gan_has_its_own_graph():
    losses = {
        "d": lambda model, batch: critic_loss(model, batch, model["g"](batch["mel"])),
        "g": lambda model, batch: generator_loss(model, batch, model["g"](batch["mel"])),
    }
    steppers = [gan_on_the_gpu(paths, losses) for paths in (EAGER, ALL_PATHS)]
    for step in range(3):
        eager, graphed = (stepper.step(clips(step)) for stepper in steppers)
        assert graphed.parts == pytest.approx(eager.parts)
    assert steppers[1]._run.state.paths == sorted(ALL_PATHS)
    assert_same_state(*map(state_of, steppers))


def test_a_shared_pass_gives_up_graphs_and_keeps_half_precision_weights():
    steppers = [gan_on_the_gpu(paths, LOSSES) for paths in (EAGER, ALL_PATHS)]
    for stepper in steppers:
        report = stepper.step(clips())
    assert "share a forward pass" in report.events[0].message
    steppers[1]._run.state.paths = [*EAGER, HALF_WEIGHTS.name]
    for stepper in steppers:
        stepper.step(clips(1))

    passes = []
    steppers[1]._run.runner.model["g"].register_forward_hook(lambda *_: passes.append(None))
    for stepper in steppers:
        assert not stepper.step(clips(2)).events
    assert len(passes) == 1
    assert_same_state(*map(state_of, steppers))
