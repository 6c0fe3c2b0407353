"""WaveRNN: training and generation against the reference implementation, and its outputs."""

import pytest
import torch
from models.tiny_models import fast_and_reference, vocoder

from halfstep.models.wavernn import generation, outputs


@pytest.mark.parametrize("mode", ["raw", "mol"])
def test_training_gives_the_references_losses_and_gradients(mode):
    model = vocoder(mode)
    labels = torch.randint(2**model.config.label_bits, (3, 25))
    mels = torch.randn(3, 6, 7).double()
    fast, reference = fast_and_reference(model, lambda: [model.nll(labels, mels)])
    torch.testing.assert_close(fast, reference)


@pytest.mark.parametrize("frames", [1, 3, 40])
@pytest.mark.parametrize("mode", ["raw", "mol"])
def test_generation_gives_the_references_samples(mode, frames):
    model = vocoder(mode).eval()
    mels = torch.randn(frames, 7).double()

    def generate(use_reference):
        model.use_reference = use_reference
        generator = torch.Generator().manual_seed(0)
        return generation.generate(model, mels, target=70, overlap=12, generator=generator)

    fast = generate(use_reference=False)
    assert fast.shape == (model.config.hop * frames,)
    assert fast.std() > 0.01
    torch.testing.assert_close(fast, generate(use_reference=True))


def test_an_output_does_not_depend_on_its_batch_or_on_what_follows():
    model = vocoder("raw").eval()
    samples = torch.rand(2, 72).double()
    mels = torch.randn(2, 10, 7).double()
    whole = model(samples, mels)
    start_alone = model(samples[:1, :24], mels[:1, :6])
    torch.testing.assert_close(whole[:24, :1], start_alone)


def test_folds_are_joined_at_constant_power():
    power = torch.zeros(130)
    for fold in range(3):
        folds = torch.zeros(3, 50)
        folds[fold] = 1
        power += generation.unfold(folds, overlap=10).square()
    torch.testing.assert_close(power, torch.ones(130))


def test_the_mixtures_probabilities_add_up_to_one():
    logits = torch.randn(10)
    means = torch.rand(10) - 0.5
    log_scales = torch.linspace(-12, -2, 10)
    predicted = torch.cat([logits, means, log_scales]).double()
    values = outputs.labels_to_values(torch.arange(2**16), bits=16).double()
    inside = values[values.abs() <= 0.999]
    total = outputs.mixture_nll(predicted, inside).neg().exp().sum()
    assert total.item() == pytest.approx(1, abs=0.01)


def test_the_mixture_is_finite_for_extreme_scales_in_half_precision():
    rows = [[60.0] * 10 + [0.5] * 10 + [log_scale] * 10 for log_scale in (-40, -9, 40)]
    predicted = torch.tensor(rows).half().requires_grad_()
    with torch.autocast("cpu", torch.float16):
        nll = outputs.mixture_nll(predicted, targets=torch.tensor([0.5, -0.9, 1.0]))
    nll.sum().backward()
    assert nll.isfinite().all()
    assert predicted.grad[1:].isfinite().all()
    assert nll[0] < 1e-3
