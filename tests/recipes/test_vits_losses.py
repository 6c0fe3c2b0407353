"""The losses of VITS, its noise, and changing a voice's speakers."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import CPU
from torch.distributions import Normal, kl_divergence
from vits_cases import MELS, TINY, clip_of, optimizers_of, voice_of

from halfstep import RunOptions, Stepper
from halfstep.models.vits import Gaussian
from halfstep.precision.agreement import without_dropout
from halfstep.precision.formats import Numerics
from halfstep.recipes.settings import applying, freezing
from halfstep.recipes.vits import alignment, losses, noise, speakers
from halfstep.recipes.vits.batches import collate, fix_shapes
from halfstep.recipes.vits.noise import Stream
from halfstep.recipes.vits.schedule import StagedSchedule
from halfstep.recipes.vits.stages import Stage
from halfstep.recipes.vits.trainee import Trainee

CLIPS = [clip_of(21, 9), clip_of(12, 4), clip_of(8, 8)]


@pytest.mark.parametrize("stage", Stage)
def test_a_batch_s_losses_are_the_sums_of_its_clips_whatever_its_padding(stage, monkeypatch):
    monkeypatch.setattr(noise, "draw_seeds", lambda text: text.sum(1))
    _, model = voice_of("a", "b")
    model.set_stage(stage)
    batch = collate(CLIPS, MELS)
    with without_dropout(model), torch.no_grad():

        def totals(batch):
            of_generator, _ = losses.generator_loss(model, batch)
            return torch.stack([losses.discriminator_loss(model, batch).total, of_generator.total])

        alone = sum(totals(collate([clip], MELS)) for clip in CLIPS)
        torch.testing.assert_close(totals(batch), alone, rtol=1e-5, atol=0)
        torch.testing.assert_close(totals(fix_shapes(model, batch)), alone, rtol=1e-5, atol=0)


def test_the_kl_term_is_on_average_the_divergence():
    posterior = Gaussian(torch.tensor(0.3), torch.tensor(-1.0))
    prior = Gaussian(torch.tensor(-0.5), torch.tensor(0.2))
    drawn = noise.normal(torch.tensor([1]), Stream.LATENTS, 100, 1000)
    estimate = losses._kl(posterior.mean + drawn * posterior.log_std.exp(), posterior, prior).mean()
    exact = kl_divergence(*(Normal(mean, log_std.exp()) for mean, log_std in (posterior, prior)))
    assert estimate.item() == pytest.approx(exact.item(), abs=2e-3)


def test_the_search_finds_the_durations_that_latents_were_drawn_with():
    prior = Gaussian(3 * torch.randn(1, 16, 4), 0.5 * torch.randn(1, 16, 4))
    durations = torch.tensor([[[3.0, 1, 6, 2]]])
    latents = alignment.by_frame(prior, alignment.path_of(durations, 12)).sample()
    found = alignment.search(prior, latents, torch.tensor([12]), torch.tensor([4]))
    assert torch.equal(found, durations)


def test_the_noise_is_standard_normal_and_independent():
    seeds = torch.tensor([0, 1, 2**32 - 2])
    drawn = torch.cat([noise.normal(seeds, stream, 200, 201) for stream in Stream])
    shifted = [drawn[0, 1:, :-1], drawn[0, :-1, 1:]]
    rows = torch.stack([*drawn[:, :-1, :-1], *shifted]).flatten(1)
    torch.testing.assert_close(rows.cov(), torch.eye(len(rows)), rtol=0, atol=0.03)
    assert rows.pow(4).mean() == pytest.approx(3, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_silence_and_full_scale_need_no_healing_in_half_precision(precision):
    _, model = voice_of()
    batch = collate([clip_of(20, 5, amplitude=0), clip_of(16, 5, amplitude=1)], MELS)
    numerics = Numerics(precision)
    with numerics.kernels(model, CPU), numerics.forward(CPU):
        magnitudes = model.magnitudes(batch.samples)
        generated = losses.generate(model, batch)
    assert torch.equal(magnitudes, model.magnitudes(batch.samples))
    assert {tensor.dtype for tensor in generated} == {torch.float32}

    stepper = Stepper(model, optimizers_of(model), losses.LOSSES, precision)
    for stage in Stage:
        model.set_stage(stage)
        assert stepper.step(batch).applied
    assert not stepper.pinned


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [("abc", "b", (1, 0)), ("abc", "xc", (2, 1)), ("", "xy", (0, 1))],
)
def test_a_voice_sounds_as_it_did_with_other_speakers(old, new, same):
    description, model = voice_of(*old)
    other = Trainee(speakers.with_speakers(description, list(new)), TINY.training)
    other.load_state_dict(
        speakers.fitted(model.state_dict(), description, list(new), other.state_dict())
    )
    outputs = []
    for voice, speaker in zip((model, other), same, strict=True):
        batch = collate([replace(CLIPS[0], speaker=speaker)], MELS)
        torch.manual_seed(0)
        outputs.append(losses.generate(voice.eval(), batch))
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-4 if old else 2e-2)


def test_a_stage_leaves_frozen_what_the_user_froze():
    _, model = voice_of()
    model.dec.conv_pre.requires_grad_(False)
    for stage in (Stage.WARM_UP, Stage.JOINT):
        model.set_stage(stage)
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    assert frozen == {"dec.conv_pre.weight", "dec.conv_pre.bias"}


@pytest.mark.parametrize("total", [1, 3, 10, 100_000])
def test_a_run_of_any_length_ends_in_the_last_stage(total):
    training = replace(TINY.training, posterior_steps=250, warm_up_steps=100)
    assert training.stage_at(total - 1, total) == Stage.JOINT
    schedule = StagedSchedule("wsd", warmup=0, training=training)
    assert all(schedule(step, total) > 0 for step in range(min(total, 400) + 1))


def test_a_schedule_and_a_warm_up_begin_after_the_posteriors_and_keep_the_ramps():
    training = replace(TINY.training, posterior_steps=100, warm_up_steps=100)
    own = StagedSchedule("wsd", warmup=0, training=training)
    recipe = SimpleNamespace(model=None, schedule=own)
    applying.apply(recipe, RunOptions(schedule="linear", warmup=50))
    assert all(recipe.schedule(step, 1150) == own(step, 1150) for step in range(100))
    factors = [recipe.schedule(step, 1150) for step in (100, 124, 150, 200, 650)]
    assert factors == pytest.approx([1 / 50, 0.5, 1, 1 / 20, 0.5])

    recipe.schedule = own
    applying.apply(recipe, RunOptions(schedule="inverse-sqrt"))
    assert recipe.schedule(100 + 319, 1000) == pytest.approx(0.5)


def test_patterns_that_would_freeze_the_whole_posterior_are_known():
    _, model = voice_of()
    assert freezing.covers(model, ["enc_*"], "enc_q")
    assert not freezing.covers(model, ["enc_p", "*.bias"], "enc_q")
    assert not freezing.covers(model, [], "enc_q")
