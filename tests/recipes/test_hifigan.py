"""Training and using a HiFi-GAN."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from jobs import step_lines
from safetensors.torch import load_file
from support import ROOT, read_jsonl

from halfstep.data.audio.source import Source
from halfstep.data.corpus.records import Utterance
from halfstep.data.features.mel_settings import PUBLISHED
from halfstep.engine.recovery import bad_batches
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.models.hifigan.discriminators import DiscriminatorConfig, Discriminators
from halfstep.models.hifigan.generator import Generator, GeneratorConfig
from halfstep.models.hifigan.spectral import SpectralConfig
from halfstep.recipes import building, training
from halfstep.recipes.common import forced_mels
from halfstep.recipes.hifigan import presets, vocoder
from halfstep.recipes.hifigan.description import Description
from halfstep.recipes.hifigan.options import HiFiGanOptions
from halfstep.recipes.hifigan.vocoder import HiFiGanVocoder

FEW_CHANNELS = SpectralConfig(channels=16, blocks=1, rounds=2)


@pytest.fixture
def narrow_small(monkeypatch):
    small = replace(presets.PRESETS["small"], generator=FEW_CHANNELS)
    monkeypatch.setitem(presets.PRESETS, "small", small)


@pytest.fixture(scope="module")
def trained(tones, tmp_path_factory):
    run = tmp_path_factory.mktemp("hifigan") / "run"
    options = HiFiGanOptions(
        data=(tones,), out=run, preset="tiny", workers=0, precision="fp32", steps=30
    )
    training.train("hifigan", options)
    return run


def untrained(generator, settings):
    description = Description(
        generator=generator, discriminators=DiscriminatorConfig(), mels=settings
    )
    model = torch.nn.ModuleDict({"generator": description.make_generator()})
    return HiFiGanVocoder(description, model.eval())


def vowel(settings, hertz=170):
    """Half a second of pulses through a resonance, faded in and out."""
    time = np.arange(settings.sample_rate // 2) / settings.sample_rate
    harmonics = hertz * np.arange(1, 20)[:, None]
    pulses = (np.cos(2 * np.pi * harmonics * time) / (1 + abs(harmonics - 600) / 400)).sum(0)
    return (0.1 * pulses * np.hanning(len(time))).astype(np.float32)


def peakedness(audio):
    middle = np.diff(audio[len(audio) // 3 : -len(audio) // 3])
    return np.mean(middle**4) / np.mean(middle**2) ** 2


def test_base_has_the_sizes_of_v1():
    base = presets.PRESETS["base"]
    generator = Generator(presets.with_hop(base.generator, 256), inputs=80)
    discriminators = Discriminators(base.discriminators)
    assert generator.config == GeneratorConfig()
    parts = (generator, discriminators.mpd, discriminators.msd)
    millions = [round(sum(p.numel() for p in part.parameters()) / 1e6, 2) for part in parts]
    assert millions == [13.94, 41.11, 29.62]


@pytest.mark.parametrize("hop", [16, 200, 257, 275, 300])
def test_any_hop_gives_that_many_samples_a_frame(hop):
    generator = Generator(presets.with_hop(presets.PRESETS["tiny"].generator, hop), inputs=4)
    assert generator(torch.randn(2, 4, 3)).shape == (2, 3 * hop)


@pytest.mark.parametrize("features", PUBLISHED)
def test_even_untrained_the_spectral_generator_gives_pulses_with_the_right_mels(features):
    settings = PUBLISHED[features]
    mels = settings(vowel(settings))
    spectral = untrained(SpectralConfig(channels=16, blocks=1), settings)
    samples = spectral.vocode(mels)

    assert len(samples) == len(mels) * settings.hop
    decibels = settings.decibels(mels)
    error = settings.decibels(settings(samples))[: len(mels)] - decibels
    assert error[decibels > decibels.max() - 20].std() < 1.5

    assert peakedness(samples) > 1.3 * peakedness(settings.griffin_lim(mels))
    assert len(spectral.vocode(mels[:1])) == settings.hop


def test_noise_stays_noise_and_follows_the_seed():
    settings = PUBLISHED["nvidia"]
    mels = settings(np.random.default_rng(0).normal(0, 0.1, 11025).astype(np.float32))
    spectral = untrained(FEW_CHANNELS, settings)
    samples = spectral.vocode(mels)
    assert peakedness(samples) == pytest.approx(3, abs=0.4)  # as of a normal distribution
    assert np.array_equal(spectral.vocode(mels), samples)
    assert not np.array_equal(spectral.vocode(mels, seed=1), samples)


def test_long_mels_are_vocoded_in_chunks_without_a_trace(monkeypatch):
    settings = PUBLISHED["nvidia"]
    tiny = untrained(presets.PRESETS["tiny"].generator, settings)
    mels = np.random.default_rng(0).normal(-5, 2, (200, 80)).astype(np.float32)
    whole = tiny.vocode(mels)
    monkeypatch.setattr(vocoder, "_CHUNK_FRAMES", 50)
    np.testing.assert_allclose(tiny.vocode(mels), whole, atol=1e-6)


@pytest.mark.parametrize("delay", [0, 100])
def test_a_crops_samples_are_those_of_its_mels(tones, delay):
    recipe = building.build("hifigan", HiFiGanOptions(data=(tones,), preset="tiny"))
    clips, _ = recipe.data.dataset.origins()
    clips.description = replace(clips.description, delay=delay)
    crop = clips.crop(clips.rows[0], first_frame=5, frames=8)
    samples = recipe.model.recorded(torch.from_numpy(crop.signal)[None])[0]
    expected = clips.samples_between(clips.rows[0], 5 * 200 - delay, 13 * 200 - delay)
    assert np.array_equal(samples, expected)

    raw = replace(clips.settings, peak=None, preemphasis=0, scale="log")
    mels = raw(crop.signal[delay:])[2:10].T
    loud = crop.mels > -6
    np.testing.assert_allclose(mels[loud], crop.mels[loud], atol=0.05)


@pytest.mark.parametrize("features", PUBLISHED)
@pytest.mark.parametrize("frames", [79, 80, 81])
def test_exported_mels_come_back_even_with_as_many_frames_as_bands(tmp_path, features, frames):
    settings = PUBLISHED[features]
    mels = np.random.default_rng(0).random((frames, settings.bands), np.float32)
    utterance = Utterance("a", Source(tmp_path / "a.wav"), "do")
    forced_mels.write(tmp_path, settings, [forced_mels.Prediction(0, utterance, mels)])
    [file] = (tmp_path / "mels").iterdir()
    np.testing.assert_allclose(settings.load(file), mels, atol=1e-3)


@pytest.mark.usefixtures("narrow_small")
def test_validation_does_not_depend_on_what_a_process_has_drawn_before(tones):
    recipe = building.build("hifigan", HiFiGanOptions(data=(tones,)))
    with torch.no_grad():
        assert recipe.evaluate(recipe.model) == recipe.evaluate(recipe.model)


def test_the_mel_loss_falls_and_the_report_has_the_audio_beside_the_recording(trained):
    parts = [line["parts"] for line in step_lines(trained)]
    assert parts[0].keys() == {"d", "g", "mel", "adversarial", "features"}
    mel_losses = [part["mel"] for part in parts]
    assert np.mean(mel_losses[-5:]) < 0.9 * np.mean(mel_losses[:5])
    page = (trained / "report.html").read_text()
    assert page.count("data:audio/wav") == 2
    assert "recording" in page


def test_vocode_and_evaluate_take_it(cli, trained, tones, tmp_path):
    clip = next(tones.parent.glob("*.wav"))
    assert cli("vocode", trained, clip, "--out", tmp_path / "a.wav")[0] == 0
    assert soundfile.info(tmp_path / "a.wav").duration == soundfile.info(clip).duration

    few = shutil.copytree(tones.parent, tmp_path / "clips") / "two.csv"
    few.write_text("\n".join(tones.read_text().splitlines()[:3]))
    scores = json.loads(cli("evaluate", trained, few, "--json")[1])
    assert scores["utterances"] == 2
    assert scores["mel_distance_db"] > scores["griffin_lim_mel_distance_db"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "precision"),
    [("small", "fp16"), pytest.param("tiny", "bf16", marks=pytest.mark.slow)],
)
@pytest.mark.usefixtures("narrow_small")
def test_a_resume_is_exact_across_the_start_of_the_discriminators(
    cli, tones, tmp_path, preset, precision
):
    whole = tmp_path / "whole"
    flags = [f"--preset={preset}", f"--precision={precision}", "--batch-seconds=0.8"]
    flags += ["--steps=6", "--validate-every-steps=3", "--workers=0"]
    if preset == "tiny":  # whose spectral norm has state
        flags.append("--adversarial-from=4")
    assert cli("train", "hifigan", tones, *flags, "--out", whole)[0] == 0
    assert ["d" in line["parts"] for line in step_lines(whole)] == [False] * 4 + [True] * 2
    kinds = {event["kind"] for event in read_jsonl(whole / "events.jsonl")}
    assert not kinds & {"data", "precision"}
    best = json.loads((whole / "best/state.json").read_text())
    assert best["state"]["steps"] == [6], "a model from the warm-up was ranked"

    resumed = tmp_path / "resumed"
    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns("best", "step-00000006"))
    assert "from step 3" in cli("train", "hifigan", tones, "--out", resumed, "--workers=0")[2]
    weights = [load_file(run / "best/model.safetensors") for run in (whole, resumed)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.usefixtures("narrow_small")
def test_it_trains_on_a_synthesizers_mels_and_then_speaks_for_it(cli, tones, tmp_path):
    quick = ["--steps=2", "--precision=fp32", "--workers=0"]
    voice = tmp_path / "voice"
    cli("train", "tacotron2", tones, "--preset=tiny", "--features=fatchord", *quick, "--out", voice)
    assert cli("export", voice, "--mels-of", tones, "--out", tmp_path / "mels")[0] == 0
    first = tmp_path / "first"
    assert cli("train", "hifigan", tmp_path / "mels", *quick, "--out", first)[0] == 0
    second = tmp_path / "second"
    assert cli("train", "hifigan", tones, "--from", first, *quick, "--out", second)[0] == 0
    assert all("d" in line["parts"] for line in step_lines(second))
    assert cli("speak", voice, "do", "--vocoder", second, "--out", tmp_path / "do.wav")[0] == 0


@pytest.mark.slow
def test_check_doctor_and_replay_know_it(cli, trained, tones, tmp_path):
    assert json.loads(cli("check", tones, "--recipe=hifigan", "--json")[1])["utterances"] == 40
    findings = json.loads(cli("doctor", "hifigan", tones, "--preset=tiny", "--json")[1])
    assert 0 < findings["precisions"]["fp16"]["gradient_error"] < 0.1

    built = building.build("hifigan", HiFiGanOptions(data=(tones,), preset="tiny"))
    [batch] = built.data.load([np.arange(0, 120, 30)], 0, 0)
    batch.mels[1] = np.nan
    run = shutil.copytree(trained, tmp_path / "run")
    bad_batches.save(run / "failures/step-1", built.model, [MicroBatch(batch, (0,))], 0, "d")
    status, out, messages = cli("replay", run / "failures/step-1")
    assert status == 1, messages
    assert batch.ids[1] in out


@pytest.mark.parametrize(("kind", "tolerance"), [("convolutional", 1e-3), ("spectral", 0.05)])
def test_a_stored_model_scores_as_it_did_and_can_be_fine_tuned(cli, kind, tolerance):
    """The spectral one draws a phase, which another PyTorch may draw otherwise."""
    stored = ROOT / "tests/formats/2-hifigan"
    data = ROOT / "tests/formats/1-recipes/data"
    expected = json.loads((stored / "expected.json").read_text())[kind]
    scores = json.loads(cli("evaluate", stored / kind, data, "--json")[1])
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=tolerance)

    recipe = building.build("hifigan", HiFiGanOptions(data=(data,), start_from=stored / kind))
    weights = load_file(stored / kind / "model.safetensors")
    torch.testing.assert_close(dict(recipe.model.state_dict()), weights, atol=0, rtol=0)
