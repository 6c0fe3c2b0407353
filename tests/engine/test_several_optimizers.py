"""A GAN's step: the published loop's update, as one transaction."""

import copy
import math
from functools import partial

import pytest
import torch
from gans import (
    LOSSES,
    adamw,
    clips,
    critic_loss,
    decaying,
    gan,
    gan_stepper,
    generate,
    generator_loss,
    published_step,
    sgd,
    without_row,
)
from support import event_kinds, read_jsonl
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep import Diverged, Loss, Stepper, UsageError, shared
from halfstep.engine.run.state import LossHistory

EXACTLY = {"rtol": 0, "atol": 0}


def everything(model, optimizers, schedulers=None):
    """Copy all that a step may change."""
    return copy.deepcopy(
        {
            "model": model.state_dict(),
            "state": {name: one.state_dict()["state"] for name, one in optimizers.items()},
            "lr": {name: one.param_groups[0]["lr"] for name, one in optimizers.items()},
            "epochs": {name: one.last_epoch for name, one in (schedulers or {}).items()},
        }
    )


def count_calls(module):
    calls = []
    module.register_forward_hook(lambda *_: calls.append(None))
    return calls


def test_the_update_is_the_published_loops_bit_for_bit_with_one_generator_pass():
    model, reference = gan(), gan()
    optimizers, reference_optimizers = adamw(model), adamw(reference)
    reference_schedulers = decaying(reference_optimizers)
    stepper = gan_stepper(model, optimizers, scheduler=decaying(optimizers))
    generator_passes = count_calls(model["g"])
    critic_gradients = []
    model["d"][2].weight.register_hook(critic_gradients.append)

    for step in range(4):
        report = stepper.step(clips(step))
        losses = published_step(reference, reference_optimizers, clips(step))
        for scheduler in reference_schedulers.values():
            scheduler.step()
        assert {name: report.parts[name] for name in "dg"} == pytest.approx(losses)
        assert report.loss == pytest.approx(sum(losses.values()))
    expected = everything(reference, reference_optimizers)
    torch.testing.assert_close(everything(model, optimizers), expected, **EXACTLY)
    assert len(generator_passes) == 4
    assert len(critic_gradients) == 4  # none from the generator's loss
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("reentrant", [False, True])
def test_losses_that_share_nothing_and_detach_nothing_train_only_their_own_weights(reentrant):
    def fake_of(model, batch):
        mel = batch["mel"].clone().requires_grad_()
        return checkpoint(model["g"], mel, use_reentrant=True) if reentrant else model["g"](mel)

    losses = {
        "g": lambda model, batch: (1 - model["d"](fake_of(model, batch))).square().mean(),
        "d": lambda model, batch: model["d"](fake_of(model, batch)).square().mean(),
    }
    model, reference = gan(), gan()
    stepper = gan_stepper(model, dict(reversed(sgd(model).items())), losses=losses)
    optimizers = sgd(reference)
    for step in range(2):
        stepper.step(clips(step))
        for name, loss in losses.items():
            reference.zero_grad()
            loss(reference, clips(step)).backward()
            optimizers[name].step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), **EXACTLY)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_micro_batches_give_the_same_update_and_move_the_buffers_once():
    model, reference = gan(), gan()
    stepper = gan_stepper(model, sgd(model))
    optimizers = sgd(reference)
    for step in range(2):
        micro_batches = (clips(step, rows=6), clips(step + 10, rows=2))
        stepper.step(*micro_batches)
        published_step(reference, optimizers, *micro_batches)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("micro_batch_count", [1, 2])
def test_both_losses_see_the_same_random_result_also_in_a_replay(micro_batch_count):
    @shared
    def noisy(model, batch):
        return model["g"](batch["mel"] + torch.randn_like(batch["mel"]))

    seen = {"d": [], "g": []}

    def d_loss(model, batch):
        with torch.no_grad():
            seen["d"].append(noisy(model, batch))
        return critic_loss(model, batch, seen["d"][-1])

    def g_loss(model, batch):
        torch.rand(3)
        seen["g"].append(noisy(model, batch))
        loss, _ = generator_loss(model, batch, seen["g"][-1])
        return Loss(1e4 * loss.total, loss.count)  # which overflows

    model = gan()
    stepper = gan_stepper(model, None, "fp16", {"d": d_loss, "g": g_loss}, loss_scale=256)
    stepper._transaction.tuner.has_reported_costs = True
    report = stepper.step(*[clips()] * micro_batch_count)
    overflow = report.events[0]
    assert (overflow.kind, overflow.details["loss"]) == ("overflow", "g")
    assert len(seen["d"]) == micro_batch_count < len(seen["g"])
    torch.testing.assert_close(seen["g"][-micro_batch_count:], seen["d"], **EXACTLY)
    assert model["g"][1].num_batches_tracked == micro_batch_count
    scales = stepper._run.state.scales
    assert scales["d"][0] == 256 > scales["g"][0] == stepper.loss_scale


def test_the_parts_of_a_split_batch_share_their_results_too():
    @shared
    def noisy(model, batch):
        return model["g"](batch["mel"] + torch.randn_like(batch["mel"]))

    seen = {"d": [], "g": []}

    def loss_for_4_rows(name, loss_of, model, batch):
        if name == "g" and len(batch["mel"]) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        seen[name].append(noisy(model, batch))
        return loss_of(model, batch, seen[name][-1])

    pairs = {"d": critic_loss, "g": generator_loss}
    losses = {name: partial(loss_for_4_rows, name, loss_of) for name, loss_of in pairs.items()}
    model = gan()
    stepper = gan_stepper(model, losses=losses)
    for step in (1, 2):
        stepper.step(clips(step) | {"lengths": torch.tensor([8, 8, 8, 8, 7, 6, 5, 4])})
        torch.testing.assert_close(seen["g"][-2:], seen["d"][-2:], **EXACTLY)
        assert model["g"][1].num_batches_tracked == 2 * step


def test_a_tensor_carried_between_the_losses_by_hand_gets_a_remedy_when_it_is_used_twice():
    carried = {}

    def d_loss(model, batch):
        carried["fake"] = model["g"](batch["mel"])
        return critic_loss(model, batch, carried["fake"])

    losses = {"d": d_loss, "g": lambda model, batch: generator_loss(model, batch, carried["fake"])}
    stepper = gan_stepper(gan(), losses=losses)
    assert stepper.step(clips()).applied
    with pytest.raises(RuntimeError, match=r"halfstep\.shared"):
        stepper.step(clips(), clips())


def test_a_shared_function_refuses_other_arguments_and_is_plain_outside_a_step():
    model = gan()
    assert generate(model, clips()).requires_grad
    losses = LOSSES | {"g": lambda model, batch: generate(model, dict(batch)).sum()}
    with pytest.raises(UsageError, match="generate must be called with the very model and batch"):
        gan_stepper(model, losses=losses).step(clips())


@pytest.mark.parametrize("first_step", [True, False])
def test_when_the_generators_loss_raises_everything_is_as_it_was(first_step):
    def g_loss(model, batch):
        if "fail" in batch:
            raise KeyError("the user's own")
        return LOSSES["g"](model, batch)

    model = gan()
    optimizers = adamw(model)
    schedulers = decaying(optimizers)
    stepper = gan_stepper(model, optimizers, losses=LOSSES | {"g": g_loss}, scheduler=schedulers)
    for step in range(0 if first_step else 3):
        stepper.step(clips(step))
    before = everything(model, optimizers, schedulers)
    with pytest.raises(KeyError, match="user's own"):
        stepper.step(clips() | {"fail": True})
    torch.testing.assert_close(everything(model, optimizers, schedulers), before, **EXACTLY)
    assert stepper.step(clips()).step == (1 if first_step else 4)


def test_a_batch_that_only_the_generator_cannot_train_on_is_skipped_whole():
    model = gan()
    optimizers = adamw(model)
    schedulers = decaying(optimizers)
    stepper = gan_stepper(model, optimizers, scheduler=schedulers)
    stepper.step(clips())
    before = everything(model, optimizers, schedulers)
    report = stepper.step(clips(1) | {"weight": torch.full((8,), math.nan)})
    assert not report.applied
    assert event_kinds(report) == ["data"]
    torch.testing.assert_close(everything(model, optimizers, schedulers), before, **EXACTLY)


@pytest.mark.parametrize(("field", "loss"), [("audio", "d"), ("weight", "g")])
def test_a_bad_example_is_left_out_of_both_losses_and_can_be_replayed(field, loss, tmp_path):
    batch = clips()
    batch[field][5] = math.nan
    model, reference = gan(batch_norm=False), gan(batch_norm=False)
    with gan_stepper(model, sgd(model), run_dir=tmp_path) as stepper:
        [event] = stepper.step(batch).events
    published_step(reference, sgd(reference), without_row(batch, 5))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert (event.details["examples"], event.details["loss"]) == (["clip5"], loss)
    assert "clip5" in halfstep.replay(event.details["saved_batch"], model, LOSSES)


def test_running_out_of_memory_in_the_second_phase_updates_the_discriminator_once():
    def g_loss(model, batch):
        if len(batch["mel"]) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return LOSSES["g"](model, batch)

    model, reference = gan(batch_norm=False), gan(batch_norm=False)
    report = gan_stepper(model, sgd(model), losses=LOSSES | {"g": g_loss}).step(clips())
    published_step(reference, sgd(reference), clips())
    assert event_kinds(report) == ["memory"]
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_a_later_loss_that_is_a_mean_forbids_a_split_that_an_earlier_one_made():
    def g_loss(model, batch):
        loss, _ = LOSSES["g"](model, batch)
        return loss.total / loss.count

    batch = clips()
    batch["audio"][5] = math.nan
    report = gan_stepper(gan(batch_norm=False), losses=LOSSES | {"g": g_loss}).step(batch)
    assert not report.applied
    assert event_kinds(report) == ["data"]


def test_a_loss_with_a_count_of_zero_sits_the_step_out():
    model = gan()
    before = copy.deepcopy(model["d"][2].state_dict())
    losses = LOSSES | {"d": lambda model, batch: Loss(torch.zeros(()), 0)}
    report = gan_stepper(model, losses=losses).step(clips())
    assert report.applied
    assert set(report.parts) == {"g", "l1"}
    torch.testing.assert_close(model["d"][2].state_dict(), before, **EXACTLY)


def test_each_optimizer_has_its_own_clip_norm_and_all_may_have_one_schedule():
    model, start = gan(), gan()
    optimizers = {name: torch.optim.SGD(model[name].parameters(), 1.0) for name in "dg"}
    clip_norms = {"d": 0.01, "g": 0.1}
    gan_stepper(model, optimizers, clip_norm=clip_norms, scheduler=lambda _: 0.5).step(clips())
    for name, clip_norm in clip_norms.items():
        now, before = (nn.utils.parameters_to_vector(m[name].parameters()) for m in (model, start))
        assert (now - before).norm().item() == pytest.approx(clip_norm / 2, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_one_checkpoint_resumes_bit_for_bit(precision, tmp_path):
    def train(folder, steps):
        model = gan()
        optimizers = adamw(model)
        schedulers = decaying(optimizers)
        options = {"scheduler": schedulers, "run_dir": tmp_path / folder}
        with gan_stepper(model, optimizers, precision, **options) as stepper:
            stepper._transaction.tuner.has_reported_costs = True
            while stepper.steps < steps:
                stepper.step(clips(stepper.steps))
            stepper.save()
        return everything(model, optimizers, schedulers) | {"scales": stepper._run.state.scales}

    train("stopped", 2)
    torch.testing.assert_close(train("stopped", 4), train("whole", 4), **EXACTLY)
    line = read_jsonl(tmp_path / "stopped" / "metrics.jsonl")[-1]
    assert list(line["parts"]) == ["d", "g", "l1"]
    assert line["optimizers"]["g"]["lr"] == pytest.approx(1e-2 * 0.8**3)
    assert ("loss_scale" in line["optimizers"]["d"]) == (precision == "fp16")


def test_a_diverged_gan_is_rolled_back_whole(tmp_path):
    model = gan()
    optimizers = sgd(model)
    with gan_stepper(model, optimizers, run_dir=tmp_path, rollbacks=1) as stepper:
        stepper.step(clips())
        stepper.save()
        saved = everything(model, optimizers)
        stepper.step(clips(1))

        def ruin_and_train():
            with torch.no_grad():
                model["d"][2].bias.fill_(1e4)
            for group in optimizers["d"].param_groups:
                group["lr"] = 0.0
            return next(r for r in map(stepper.step, [clips(2)] * 30) if not r.applied)

        assert event_kinds(ruin_and_train()) == ["divergence"]
        torch.testing.assert_close(everything(model, optimizers), saved, **EXACTLY)
        stepper.step(clips(1))
        with pytest.raises(Diverged):
            ruin_and_train()


def test_adversarial_losses_may_swing_change_sign_and_come_back_from_zero():
    history = LossHistory(shuffled=True, adversarial=True)
    swinging = [(0.001, -0.002)] * 60 + [(-40 * math.sin(n), 30 * math.cos(n)) for n in range(99)]
    for step, losses in enumerate(swinging):
        history.add(step, history.combined(losses))
        assert history.streak == 0
    assert history.exploded(history.combined((-1e5, 1e5)))  # although their sum is 0
    assert history.exploded(math.nan)


def test_doctor_judges_a_precision_by_its_worst_loss_and_changes_nothing():
    def fragile_d_loss(model, batch):
        """Its gradient is tiny beside the generator's, and half precision rounds it to zero."""
        score = model["d"](batch["audio"])
        return 1e-3 * ((score + 4096) - 4096).float().square().mean()

    model = gan()
    optimizers = adamw(model)
    before = everything(model, optimizers)
    sound = halfstep.doctor(model, optimizers, LOSSES, [clips()]).precisions
    fragile = halfstep.doctor(model, optimizers, LOSSES | {"d": fragile_d_loss}, [clips()])
    assert sound["fp32"].gradient_error == 0
    assert sound["bf16"].gradient_error < 0.5 < fragile.precisions["bf16"].gradient_error
    torch.testing.assert_close(everything(model, optimizers), before, **EXACTLY)


def test_a_module_that_overflows_in_the_second_phase_is_pinned():
    class Loud(nn.Linear):
        def forward(self, x):
            return super().forward(1e6 * x).float() / 1e6

    def g_loss(model, batch):
        return model["loud"](generate(model, batch)).square().mean()

    model = gan()
    model["loud"] = Loud(32, 1).requires_grad_(False)
    optimizers = adamw(model)
    stepper = gan_stepper(model, optimizers, "fp16", LOSSES | {"g": g_loss}, loss_scale=64)
    assert stepper.step(clips()).applied
    assert stepper.pinned == {"loud"}
    assert optimizers["d"].state[model["d"][2].weight]["step"] == 1


def test_what_does_not_pair_up_is_refused():
    model = gan()
    optimizers = adamw(model)
    overlapping = optimizers | {"g": torch.optim.SGD(model.parameters())}
    swapped = dict(zip("gd", decaying(optimizers).values(), strict=True))
    for arguments, options, message in [
        ((optimizers, {"d": LOSSES["d"], "gen": LOSSES["g"]}), {}, r"losses \['d', 'gen'\]"),
        ((optimizers, LOSSES["d"]), {}, "needs a loss of its own"),
        ((optimizers["d"], LOSSES), {}, "needs an optimizer of its own"),
        ((list(optimizers.values()), list(LOSSES.values())), {}, "by name"),
        (({}, {}), {}, "Name each optimizer"),
        ((overlapping, LOSSES), {}, "'d' and 'g' share the parameter 'd.0"),
        ((optimizers, LOSSES), {"clip_norm": {"G": 1.0}}, "clip_norm has the key 'G'"),
        ((optimizers, LOSSES), {"scheduler": swapped}, "made for the optimizer 'g'"),
        ((optimizers, LOSSES), {"scheduler": swapped["g"]}, "made for the optimizer 'd'"),
    ]:
        with pytest.raises(UsageError, match=message):
            Stepper(model, *arguments, **options)
