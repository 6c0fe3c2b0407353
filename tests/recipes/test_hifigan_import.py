"""Importing the original HiFi-GAN's files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from foreign import nvidia
from foreign_hifigan import CONFIG, Discriminators, Generator, adamw, save_generator, save_training
from torch import nn

from halfstep import Options
from halfstep.recipes import building, loading
from halfstep.recipes.capabilities import Vocoder
from halfstep.recipes.common import adversarial


@pytest.fixture
def imported(cli, tmp_path):
    """Imports a file, and gives the vocoder and what was printed."""

    def run(path, *flags):
        status, out, messages = cli("import", path, "--out", tmp_path / "model", *flags)
        assert status == 0, messages
        return loading.load(tmp_path / "model", Vocoder), out

    return run


@pytest.fixture
def refusal(cli, tmp_path):
    def run(path, *flags):
        status, _, messages = cli("import", path, "--out", tmp_path / "model", *flags)
        assert status == 2
        assert not (tmp_path / "model").exists()
        return messages

    return run


def assert_same_audio(vocoder, generator):
    mels = torch.randn(5, 80) - 5
    expected = generator(mels.T[None]).detach().numpy()
    np.testing.assert_allclose(vocoder.vocode(mels.numpy()), expected, atol=1e-6)


@pytest.mark.corpora
@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("name", ["hifigan_1", "hifigan_2"])
def test_mels_and_samples_are_the_originals(imported, shared, tmp_path, name, has_config):
    golden = shared / "reference/golden" / name
    file = golden / "g_00001000"
    vocoder, out = imported(file if has_config else shutil.copy(file, tmp_path))
    assert ("assumed" in out) != has_config
    vectors = np.load(golden / "vectors.npz")
    mels = vectors["mel"][0].T
    np.testing.assert_allclose(vocoder.vocode(mels), vectors["output"].ravel(), atol=1e-6)
    np.testing.assert_allclose(vocoder.mels_of(vectors["audio"][0]), mels, atol=0.01)


@pytest.mark.parametrize("norm", [nn.utils.parametrizations.weight_norm, lambda layer: layer])
def test_weight_norm_may_be_of_the_newer_kind_or_removed(imported, tmp_path, norm):
    generator = Generator(norm=norm)
    torch.save(generator.state_dict(), tmp_path / "generator_v3")
    vocoder, out = imported(tmp_path / "generator_v3")
    assert "upsampling by 8 x 8 x 4" in out
    assert_same_audio(vocoder, generator)


def test_it_speaks_for_nvidias_tacotron_2_if_their_mels_agree(cli, imported, tmp_path):
    imported(save_generator(tmp_path / "original", Generator()))
    for name, symbols in (("late", 148), ("early", 149)):  # the early one's reach 11,025 Hz
        weights = nvidia(symbols)
        weights["decoder.gate_layer.linear_layer.bias"].fill_(100)
        torch.save({"state_dict": weights}, tmp_path / "checkpoint_1")
        cli("import", tmp_path / "checkpoint_1", "--out", tmp_path / name)
    flags = ["Hi.", "--vocoder", tmp_path / "model", "--out", tmp_path / "hi.wav"]
    assert cli("speak", tmp_path / "late", *flags)[0] == 0
    assert soundfile.info(tmp_path / "hi.wav").samplerate == 22050
    assert "high_hz 11025.0 against 8000.0" in cli("speak", tmp_path / "early", *flags)[2]


def test_the_config_gives_what_the_weights_cannot(imported, tmp_path):
    config = CONFIG | {"sampling_rate": 16000, "fmax": None, "hop_size": 160, "win_size": 640}
    config |= {"upsample_rates": [8, 5, 4], "upsample_kernel_sizes": [16, 15, 8]}
    config["resblock_dilation_sizes"] = [[1, 3], [1, 4], [2, 5]]
    generator = Generator(config)
    vocoder, _ = imported(save_generator(tmp_path / "original", generator, config))
    settings = vocoder.mel_settings
    assert (settings.sample_rate, settings.window, settings.high_hz) == (16000, 640, 8000)
    assert_same_audio(vocoder, generator)


def test_fine_tuning_has_the_originals_losses_gradients_and_moments(imported, tones, tmp_path):
    generator = Generator()
    discriminators = Discriminators()
    real = 0.3 * torch.randn(2, 1024)
    fake = generator(torch.randn(2, 80, 4)).view(2, -1)

    def losses():
        pairs = list(zip(discriminators(real), discriminators(fake), strict=True))
        of_d = sum((1 - a[-1]).square().mean() + b[-1].square().mean() for a, b in pairs)
        fooling = sum((1 - b[-1]).square().mean() for _, b in pairs)
        features = sum((x - y).abs().mean() for pair in pairs for x, y in zip(*pair, strict=True))
        return torch.stack([of_d, fooling, features])

    optimizers = {"g": adamw(generator), "d": adamw(discriminators)}
    losses().sum().backward(retain_graph=True)
    optimizers["g"].step()
    optimizers["d"].step()
    save_generator(tmp_path / "original", generator)
    _, out = imported(save_training(tmp_path / "original", discriminators, *optimizers.values()))
    assert "generator and discriminators, at step 40" in out

    recipe = building.build("hifigan", Options(data=(tones,), start_from=tmp_path / "model"))
    ours = recipe.model.discriminators.eval()
    discriminators.eval().zero_grad()
    fake = fake.detach().requires_grad_()
    expected = losses()
    found = [adversarial.discriminator_loss(ours, real, fake)]
    found += adversarial.generator_terms(ours, real, fake)
    torch.testing.assert_close(torch.stack(found), expected)
    torch.testing.assert_close(
        torch.autograd.grad(found[1] + found[2], fake),
        torch.autograd.grad(expected[1] + expected[2], fake, retain_graph=True),
    )
    found[0].backward()
    expected[0].backward()
    for own, original in zip(ours.parameters(), discriminators.parameters(), strict=True):
        torch.testing.assert_close(own.grad.flatten(), original.grad.flatten())

    for name, original in optimizers.items():
        own = recipe.optimizer[name]
        in_order = [own.param_groups[0]["params"], original.param_groups[0]["params"]]
        for mine, theirs in zip(*in_order, strict=True):
            moment = original.state[theirs]["exp_avg"].view_as(mine)
            assert torch.equal(own.state[mine]["exp_avg"], moment)


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"upsample_initial_channel": 32}, [], "describes another generator"),
        ({"hop_size": 200}, [], "makes 256 samples a frame"),
        ({"n_fft": "1024"}, [], "not a config of HiFi-GAN"),
        ({"resblock_dilation_sizes": [[1, 2]]}, [], "its model was changed"),
        ({}, ["--sample-rate=24000"], "other mel settings than the flags"),
        (None, ["--features=fatchord"], "plain log-mels"),
    ],
)
def test_settings_that_disagree_are_refused(refusal, tmp_path, changes, flags, cause):
    config = None if changes is None else CONFIG | changes
    assert cause in refusal(save_generator(tmp_path / "original", Generator(), config), *flags)


def test_a_fork_a_lone_do_file_and_pickled_code_are_refused(refusal, tmp_path):
    fork = Generator()
    fork.m_source = nn.Linear(9, 1)
    file = save_generator(tmp_path / "original", fork)
    assert "m_source" in refusal(file)

    torch.save({"mpd": {}, "msd": {}, "steps": Path("code")}, file.with_name("do_00000040"))
    assert "pickled code" in refusal(file)

    torch.save({"mpd": {}, "msd": {}}, file.with_name("do_00000080"))
    assert "not its generator" in refusal(file.with_name("do_00000080"))

    file = save_generator(tmp_path / "other", Generator(), config=None)
    file.with_name("config.json").write_text(json.dumps([1]))
    assert "not a config of HiFi-GAN" in refusal(file)
