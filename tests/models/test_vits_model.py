import math
from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from halfstep.models.hifigan.generator import GeneratorConfig
from halfstep.models.vits import TRAINING_ONLY, Vits, VitsConfig, length_mask
from halfstep.models.vits.splines import BINS, BOUND, Spline
from halfstep.models.vits.text_encoder import RelativeAttention, one_hot_distances
from halfstep.ops import dropout

TINY = VitsConfig(
    symbols=12,
    speakers=3,
    speaker_width=4,
    spectrum_bins=9,
    latent=6,
    width=8,
    hidden=12,
    layers=2,
    duration_width=8,
    flows=2,
    flow_layers=2,
    posterior_layers=2,
    posterior_width=10,
    decoder=GeneratorConfig(
        channels=8,
        factors=(4, 2),
        upsampling_kernels=(8, 4),
        block_kernels=(3,),
        block_dilations=((1, 3),),
    ),
)
LENGTHS = torch.tensor([11, 3, 7])
SPEAKERS = torch.tensor([2, 0, 1])


@pytest.fixture
def model():
    """A VITS whose flows are not the identity, as they are in a new one."""
    torch.manual_seed(0)
    model = Vits(TINY).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


@pytest.fixture
def ids():
    return torch.randint(TINY.symbols, (3, 11), generator=torch.Generator().manual_seed(1))


def test_a_spline_has_the_inverse_and_the_derivative_that_it_gives():
    torch.manual_seed(0)
    x = torch.cat([torch.linspace(-7, 7, 200), torch.tensor([-BOUND, BOUND])]).double()
    x.requires_grad_()
    sizes = (BINS, BINS, BINS - 1)
    spline = Spline(*(2 * torch.randn(len(x), size, dtype=torch.float64) for size in sizes))
    y, log_derivative = spline.transform(x)
    [derivative] = torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close(log_derivative[:200], derivative.log()[:200])
    torch.testing.assert_close(spline.inverse(y), x)
    assert torch.equal(y[x.abs() > BOUND], x[x.abs() > BOUND])
    assert (y - x).abs().max() > 1


@pytest.mark.parametrize("time", [2, 13])
def test_attention_embeds_only_the_distances_within_its_window(time):
    torch.manual_seed(0)
    attention = RelativeAttention(replace(TINY, heads=1)).eval()
    x = torch.randn(1, TINY.width, time)
    mask = torch.ones(1, 1, time)
    rows = []
    for place, query in enumerate(attention.conv_q(x)[0].T):
        keys = attention.conv_k(x)[0].T.clone()
        values = attention.conv_v(x)[0].T.clone()
        for other in range(max(0, place - TINY.window), min(time, place + TINY.window + 1)):
            keys[other] += attention.emb_rel_k[0, other - place + TINY.window]
            values[other] += attention.emb_rel_v[0, other - place + TINY.window]
        rows.append((keys @ query / math.sqrt(TINY.width)).softmax(0) @ values)
    expected = attention.conv_o(torch.stack(rows).T[None])
    torch.testing.assert_close(attention(x, mask, one_hot_distances(mask, TINY.window)), expected)


def test_the_flow_is_undone_by_its_inverse(model):
    mask = length_mask(LENGTHS, 11)
    z = torch.randn(3, TINY.latent, 11) * mask
    speaker = model.speaker_vectors(SPEAKERS)
    moved = model.flow(z, mask, speaker)
    assert (moved - z).abs().max() > 0.1
    torch.testing.assert_close(model.flow.inverse(moved, mask, speaker), z)


@pytest.mark.slow
@torch.no_grad()
def test_the_duration_bound_estimates_how_often_each_duration_is_drawn(model):
    draws = 6000
    hidden = torch.randn(1, TINY.width, 1).expand(draws, -1, -1)
    mask = torch.ones(draws, 1, 1)
    speaker = model.speaker_vectors(torch.zeros(draws, dtype=torch.long))
    drawn = model.dp.sample(hidden, mask, speaker, 1.0).exp().ceil()
    for duration in (1, 2, 3):
        bounds = model.dp(hidden, mask, duration * mask, speaker)
        # The bound is the logarithm of an importance weight, whose mean is the probability.
        share = (drawn == duration).float().mean().item()
        assert (-bounds).exp().mean().item() == pytest.approx(share, rel=0.15)


@torch.no_grad()
def test_a_clip_in_a_padded_batch_gets_what_it_gets_alone(model, ids, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda like, **_: torch.full_like(like, 0.5))
    spectrogram = torch.rand(3, TINY.spectrum_bins, 11)
    durations = torch.randint(1, 9, (3, 1, 11))

    def outputs(rows, time):
        mask = length_mask(LENGTHS[rows], time)
        speaker = model.speaker_vectors(SPEAKERS[rows])
        hidden, prior = model.enc_p(ids[rows, :time], mask)
        posterior = model.enc_q(spectrogram[rows, :, :time], mask, speaker)
        moved = model.flow(posterior.sample(), mask, speaker)
        bound = model.dp(hidden, mask, durations[rows, :, :time], speaker)
        latents = model.latents(ids[rows, :time], LENGTHS[rows], SPEAKERS[rows], noise_scale=1.0)
        return [*prior, *posterior, moved], bound, model.decode(latents, SPEAKERS[rows])

    sequences, bounds, clips = outputs(slice(None), 11)
    for row, length in enumerate(LENGTHS.tolist()):
        own_sequences, own_bound, own_clip = outputs(slice(row, row + 1), length)
        for together, alone in zip(sequences, own_sequences, strict=True):
            torch.testing.assert_close(together[row, :, :length], alone[0])
        torch.testing.assert_close(bounds[row], own_bound[0], rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(clips[row], own_clip[0])


def test_training_computes_what_evaluation_does_but_for_dropout(model, ids):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    torch.manual_seed(0)
    evaluated = _training_outputs(model, ids)
    torch.manual_seed(0)
    torch.testing.assert_close(
        _training_outputs(model.train(), ids), evaluated, rtol=1e-4, atol=1e-4
    )


def _training_outputs(model, ids):
    mask = length_mask(LENGTHS, 11)
    speaker = model.speaker_vectors(SPEAKERS)
    hidden, prior = model.enc_p(ids, mask)
    posterior = model.enc_q(torch.rand(3, TINY.spectrum_bins, 11), mask, speaker)
    moved = model.flow(posterior.sample(), mask, speaker)
    return [*prior, *posterior, moved, model.dp(hidden, mask, 300 * mask, speaker)]


def test_training_reads_no_value_from_the_device(monkeypatch):
    monkeypatch.setattr(dropout, "tape_mask", lambda like, _: torch.ones_like(like))
    with FakeTensorMode(allow_non_fake_inputs=True):  # whose tensors have no values
        model = Vits(TINY)
        outputs = _training_outputs(model, torch.zeros(3, 11, dtype=torch.long))
        sum(output.sum() for output in outputs).backward()
    assert model.dp.post_flows[1].proj.weight.grad is not None


def test_distributions_and_likelihoods_stay_in_fp32_under_autocast(model, ids):
    with torch.autocast("cpu", torch.bfloat16):
        outputs = _training_outputs(model, ids)
    assert {output.dtype for output in outputs} == {torch.float32}
    assert all(output.isfinite().all() for output in outputs)


@torch.no_grad()
def test_speaking_uses_none_of_the_weights_that_only_training_has(model, ids):
    for name, parameter in model.named_parameters():
        if name.startswith(TRAINING_ONLY):
            parameter.fill_(math.nan)
    clips = model.decode(model.latents(ids, LENGTHS, SPEAKERS, duration_noise=1.0), SPEAKERS)
    assert all(clip.isfinite().all() for clip in clips)


def test_under_autocast_the_decoder_gives_samples_of_more_than_eight_bits(model):
    latents = torch.randn(1, TINY.latent, 400)
    with torch.autocast("cpu", torch.bfloat16):
        samples = model.dec(latents, model.speaker_vectors(SPEAKERS[:1]))
    before_tanh = samples.atanh()
    is_a_bf16 = torch.isclose(before_tanh, before_tanh.bfloat16().float(), rtol=1e-5)
    assert is_a_bf16.float().mean() < 0.1
