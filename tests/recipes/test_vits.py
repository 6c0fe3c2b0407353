"""Training VITS through the command: from scratch, and from a voice that lacks some parts."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from jobs import step_lines
from safetensors.torch import load_file
from support import assert_same_weights, last_weights, read_jsonl, untimed_metrics

from halfstep import Options
from halfstep.checkpoint import bundle
from halfstep.data import audio
from halfstep.data.audio.source import Source
from halfstep.data.corpus.records import Utterance
from halfstep.data.text.piper_symbols import PiperSymbols
from halfstep.models.vits import TRAINING_ONLY
from halfstep.recipes import building, training
from halfstep.recipes.vits import bandwidth, preparation, presets
from halfstep.recipes.vits.description import Description
from halfstep.recipes.vits.options import VitsOptions
from halfstep.recipes.vits.stages import Stage, Training

QUICK = ["--workers=0", "--precision=fp32"]
SPEAKERS = ("4000 Hz", "4700 Hz", "5400 Hz", "6100 Hz")


@pytest.fixture(scope="module")
def run(voices, tmp_path_factory):
    out = tmp_path_factory.mktemp("vits") / "run"
    options = Options(data=(voices,), out=out, preset="tiny", workers=0, precision="fp32", steps=30)
    training.train("vits", options)
    return out


@pytest.fixture
def bare_voice(run, tmp_path, monkeypatch):
    """The run's voice with only what an ONNX file has. Its new parts will be tiny."""
    weights = load_file(run / "best/model.safetensors")
    lacking = (*TRAINING_ONLY, "discriminators.", "stage")
    kept = {name: weight for name, weight in weights.items() if not name.startswith(lacking)}
    folder = tmp_path / "voice"
    bundle.write(folder, bundle.Bundle({}, {"model": kept}))
    for name in ("config.json", "model.json"):
        shutil.copy(run / name, folder)
    usual = presets.FINE_TUNING_ON_A_CPU
    tiny = presets.PRESETS["tiny"].training
    quick = replace(usual.training, discriminators=tiny.discriminators, slice_frames=8)
    fine_tuning = replace(usual, posterior_layers=1, training=quick)
    monkeypatch.setattr(presets, "FINE_TUNING_ON_A_CPU", fine_tuning)
    return folder


def train(cli, *words):
    status, _, messages = cli("train", "vits", *words, *QUICK)
    assert status == 0, messages
    return messages


def weights_at(run, step):
    return load_file(run / f"checkpoints/step-{step:08}/model.safetensors")


def changed_parts(before, after):
    """Name the modules with a weight that differs. The duration predictor counts as two."""
    parts = set()
    for name in before.keys() & after.keys() - {"stage"}:
        if not torch.equal(before[name], after[name]):
            is_posterior = name.startswith("dp.") and name.startswith(TRAINING_ONLY)
            parts.add("dp posterior" if is_posterior else name.partition(".")[0])
    return parts


@pytest.mark.slow
def test_it_learns_and_reports_each_term(run):
    lines = step_lines(run)
    names = {"discriminator", "generator", "mel", "kl", "duration", "adversarial", "features"}
    assert set(lines[0]["parts"]) == names
    for name in ("mel", "duration"):
        values = [line["parts"][name] for line in lines]
        assert np.mean(values[-5:]) < 0.9 * np.mean(values[:3])
    assert Description.read(run).speakers == SPEAKERS


@pytest.mark.slow
def test_the_report_plays_the_speech_beside_the_recording(run):
    samples = max((run / "samples").iterdir())
    names = {"speech.wav", "reconstruction.wav", "recording.wav", "alignment.png"}
    assert {path.name for path in samples.iterdir()} == names
    recorded = soundfile.info(samples / "recording.wav")
    assert soundfile.info(samples / "reconstruction.wav").frames == recorded.frames
    assert (run / "report.html").read_text().count("data:audio/wav") >= 3


@pytest.mark.slow
def test_each_speaker_speaks_in_a_voice_of_its_own(cli, run, tmp_path):
    spoken = []
    for speaker in SPEAKERS[:2]:
        out = tmp_path / f"{speaker}.wav"
        assert cli("speak", run, "do re", "--speaker", speaker, "--out", out)[0] == 0
        spoken.append(out.read_bytes())
    assert spoken[0] != spoken[1]


@pytest.mark.slow
def test_evaluate_scores_free_speech_and_names_unknown_speakers(cli, run, voices, tmp_path):
    header, *rows = voices.read_text().splitlines()[:5]
    few = shutil.copytree(voices.parent, tmp_path / "clips") / "strangers.csv"
    rows[0] = rows[0].replace(",", ",z", 1)
    few.write_text("\n".join([header, *rows[:3], rows[3].replace("6100 Hz", "Ann")]))
    status, out, messages = cli("evaluate", run, few, "--json", "--recogniser=none")
    assert status == 0, messages
    scores = json.loads(out)
    assert (scores["utterances"], scores["left_out"]) == (3, 1)
    assert scores["mel_distance_db"] > 0
    assert "no speaker 'Ann'" in messages
    assert "no symbol for z" in messages


@pytest.mark.slow
def test_a_bare_voice_is_fine_tuned_in_stages_and_resumes_in_each(
    cli, bare_voice, voices, tmp_path
):
    out = tmp_path / "whole"
    flags = [voices, "--from", bare_voice, "--steps=10", "--batch-seconds=3"]
    flags += ["--save-every-steps=1", "--keep-checkpoints=10", "--validate-every-steps=10"]
    messages = train(cli, *flags, "--out", out)
    assert "no posterior encoder" in messages

    assert [int(weights_at(out, step)["stage"]) for step in (1, 2, 3, 4)] == [0, 0, 1, 2]
    original = load_file(bare_voice / "model.safetensors")
    del original["dec.conv_post.weight"]  # which is scaled to the corpus's level
    assert not changed_parts(original, weights_at(out, 2))
    assert changed_parts(weights_at(out, 1), weights_at(out, 2)) == {"enc_q", "dp posterior"}
    all_but_the_decoder = {"enc_q", "dp posterior", "flow", "enc_p", "emb_g", "discriminators"}
    assert changed_parts(weights_at(out, 2), weights_at(out, 3)) == all_but_the_decoder
    assert changed_parts(weights_at(out, 3), weights_at(out, 4)) == {"dec", *all_but_the_decoder}
    assert torch.equal(last_weights(out)["enc_p.emb.weight"], original["enc_p.emb.weight"])
    assert "dp" not in changed_parts(original, last_weights(out))
    assert json.loads((out / "model.json").read_text())["noise_scale"] == 0.333
    assert "adversarial" not in step_lines(out)[2]["parts"]

    shutil.rmtree(bare_voice)  # a resume does not need it
    for step in (1, 3):
        resumed = tmp_path / f"from-{step}"
        shutil.copytree(out, resumed, ignore=shutil.ignore_patterns("best"))
        for checkpoint in sorted((resumed / "checkpoints").glob("step-*"))[step:]:
            shutil.rmtree(checkpoint)
        train(cli, *flags, "--out", resumed)
        assert_same_weights(last_weights(resumed), last_weights(out))
        assert untimed_metrics(resumed) == untimed_metrics(out)


@pytest.mark.slow
def test_no_checkpoint_is_ranked_while_the_decoder_is_the_old_voices(bare_voice, voices):
    recipe = building.build("vits", VitsOptions(data=(voices,), start_from=bare_voice))
    assert recipe.unranked_steps(1200) == 250 + 100


@pytest.mark.slow
def test_a_resume_says_what_it_cannot_learn_of_new_data(run, voices, tmp_path, capsys):
    def messages_for(folder, speakers):
        clip = Source(voices.with_name("clip0.wav"))
        utterances = [Utterance(name, clip, "zu", speaker=name) for name in speakers]
        preparation.prepare(utterances, VitsOptions(out=folder))
        return " ".join(capsys.readouterr().err.split())

    messages = messages_for(run, [SPEAKERS[0], "Ann"])
    assert "adds no speakers, so 1 are left out" in messages
    assert "frozen" not in messages

    frozen = shutil.copytree(run, tmp_path / "frozen")
    files = replace(Description.read(run), speakers=()).to_files()
    files |= replace(Training.read(run), keeps_text_encoder=True).to_files()
    for name, content in files.items():
        (frozen / name).write_bytes(content)
    messages = messages_for(frozen, ["Ann", "Bo"])
    assert "these 2 train one voice" in messages
    assert "cannot learn the symbols u z" in messages


@pytest.mark.slow
@pytest.mark.parametrize(
    ("listed", "kept", "said"),
    [(SPEAKERS[:1], [SPEAKERS[0]], "3 of its 4"), (SPEAKERS[:2], [], "from their mean")],
)
def test_single_speaker_starts_from_the_corpuss_one_speaker_or_the_mean(
    run, voices, capsys, listed, kept, said
):
    clip = Source(voices.with_name("clip0.wav"))
    utterances = [Utterance(name, clip, "do", speaker=name) for name in listed]
    options = VitsOptions(start_from=run, single_speaker=True, device="cpu")
    assert preparation.prepare(utterances, options).speaker_names == kept
    assert said in capsys.readouterr().err


@pytest.mark.slow
def test_a_whole_voice_goes_on_at_once_with_new_letters_and_one_speaker(cli, run, voices, tmp_path):
    header, *rows = voices.read_text().splitlines()
    one = shutil.copytree(voices.parent, tmp_path / "clips") / "one.csv"
    one.write_text("\n".join([header, *(row.replace(",", ",zu ", 1) for row in rows[::4])]))
    out = tmp_path / "run"
    messages = train(cli, one, "--from", run, "--steps=1", "--out", out)

    assert "2 new symbol(s): u z" in messages
    assert "3 of its 4 speakers" in messages
    assert Training.read(out).stage_at(0, 1000) == Stage.JOINT
    assert not Training.read(out).keeps_text_encoder
    assert Description.read(out).config.speaker_width == 0


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
@pytest.mark.parametrize(
    ("own", "listed", "given", "expected"),
    [
        ("en", None, None, "en"),
        ("en", "en-US", None, "en"),
        ("en-us", "en", None, "en-us"),
        ("en", None, "en-us", "en-us"),
        ("en", "de", None, "de"),
    ],
)
def test_a_voice_keeps_the_very_phonemes_that_it_knows(
    bare_voice, voices, own, listed, given, expected
):
    description = replace(Description.read(bare_voice), front_end=PiperSymbols.of_phonemes(own))
    (bare_voice / "model.json").write_bytes(description.to_files()["model.json"])
    utterance = Utterance("a", Source(voices.with_name("clip0.wav")), "far", language=listed)
    options = VitsOptions(start_from=bare_voice, language=given, device="cpu")
    prepared = preparation.prepare([utterance], options)
    assert prepared.clips.description.front_end.language == expected
    assert prepared.training.keeps_text_encoder == (expected == own)


def test_unusable_clips_are_named_and_short_ones_padded(cli, voices, tmp_path):
    tone = 0.3 * np.sin(np.arange(8000) / 5)
    silence = np.zeros(3 * 8000)
    clips = {
        "short": (tone[:700], "a"),
        "padded": (np.concatenate([silence, tone, silence]), "do [noise]"),
        "wordy": (tone, "do re mi fa so " * 4),
        "wordless": (tone, "..."),
        "long": (np.tile(tone, 31), "do"),
    }
    for name, (samples, _) in clips.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, 8000)
    rows = [f"{name}.wav|{text}" for name, (_, text) in clips.items()]
    data = tmp_path / "list.csv"
    data.write_text("\n".join(["path|text", *rows]))
    out = tmp_path / "run"
    messages = train(cli, data, "--valid", voices, "--preset=tiny", "--epochs=1", "--out", out)

    causes = " ".join(str(line) for line in read_jsonl(out / "left_out.jsonl"))
    for cause in ("cannot be spoken in", "transcript is empty", "limit of 30 s"):
        assert cause in causes
    assert sum(line["audio_seconds"] for line in step_lines(out)) == pytest.approx(1.5, abs=0.1)
    assert "lack its highest frequencies" in messages


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--sample-rate=24000", "--preset=base"])
def test_a_flag_that_the_starting_voice_decides_is_refused(cli, run, voices, tmp_path, flag):
    status, _, messages = cli("train", "vits", voices, "--from", run, flag, "--out", tmp_path / "a")
    assert status
    assert f"Leave out {flag.partition('=')[0]}" in messages


@pytest.mark.parametrize(("recorded_at", "is_dull"), [(16_000, True), (24_000, False)])
def test_audio_that_was_upsampled_is_known_by_its_spectrum(tmp_path, capsys, recorded_at, is_dull):
    noise = 0.1 * np.random.default_rng(0).standard_normal(recorded_at).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", audio.resample(noise, recorded_at, 48_000), 48_000, "FLOAT")
    utterance = Utterance(id="a", audio=Source(tmp_path / "a.wav"), text="a")
    bandwidth.say_if_unlike_the_voice([utterance], 22_050)
    assert ("lack its highest frequencies" in capsys.readouterr().err) == is_dull
