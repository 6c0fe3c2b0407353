"""The Tacotrons, WaveRNN and the speaker encoder, through the command."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from jobs import WORDS, speak, step_lines
from safetensors.torch import load_file

from halfstep import Options, Stepper
from halfstep.data.features.mel_settings import PUBLISHED
from halfstep.engine.recovery import bad_batches
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.recipes import registry
from halfstep.recipes.speaker_encoder import groups

QUICK = ["--preset=tiny", "--workers=0", "--precision=fp32"]
RECIPES = ["tacotron2", "tacotron", "wavernn", "speaker-encoder"]


def events(run, kind):
    lines = map(json.loads, (run / "events.jsonl").read_text().splitlines())
    return [line for line in lines if line["kind"] == kind]


def validations(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "step_seconds" not in line]


@pytest.fixture(scope="module")
def trained(voices, tmp_path_factory):
    """Trains each recipe briefly, once it is asked for."""
    from halfstep.recipes.training import train

    folder = tmp_path_factory.mktemp("trained")

    def run(recipe):
        if not (folder / recipe).exists():
            flags = {"preset": "tiny", "workers": 0, "precision": "fp32", "steps": 60}
            train(recipe, Options(data=(voices,), out=folder / recipe, **flags))
        return folder / recipe

    return run


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_learns_shows_its_work_and_can_be_scored(cli, trained, voices, recipe):
    run = trained(recipe)
    losses = [line["loss"] for line in step_lines(run)]
    assert np.mean(losses[-10:]) < 0.92 * np.mean(losses[:5])
    shown = sorted(path.name for path in (run / "samples/step-00000060").iterdir())
    wanted = {"wavernn": ["speech.wav"], "speaker-encoder": ["embeddings.png"]}
    assert shown == wanted.get(recipe, ["attention.png", "speech.wav"])
    few = voices.with_name("few.csv")
    few.write_text("\n".join(voices.read_text().splitlines()[:7]))
    flags = ["--recogniser=none"] * recipe.startswith("tacotron")
    scores = json.loads(cli("evaluate", run, few, "--json", *flags)[1])
    if recipe == "speaker-encoder":
        assert scores["trials"] == 15 and scores["eer"] < 35
    elif recipe == "wavernn":
        assert scores["griffin_lim_mel_distance_db"] < min(4, scores["mel_distance_db"])
    else:
        assert 0 <= scores["failed_stops"] <= 1 and scores["mel_distance_db"] < 15


@pytest.mark.parametrize("precision", ["fp16", pytest.param("bf16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_resume_is_exact_in_half_precision_and_across_a_change_of_r(
    cli, voices, tmp_path, recipe, precision
):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    flags = [recipe, voices, "--preset=tiny", f"--precision={precision}", "--workers=0"]
    flags += ["--reduction=5:3,3:5,2"] * (recipe == "tacotron")
    assert cli("train", *flags, "--steps=7", "--save-every-steps=3", "--out", whole)[0] == 0
    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns("best", "step-0000000[67]"))
    assert cli("train", recipe, voices, "--out", resumed)[0] == 0
    found, wanted = (load_file(run / "best/model.safetensors") for run in (resumed, whole))
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)
    assert not events(whole, "data") and not events(whole, "precision")
    if recipe == "tacotron":
        assert "factor changed" in cli("average", whole, "--last=3", "--out", tmp_path / "mean")[2]
        early = load_file(whole / "checkpoints/step-00000003/model.safetensors")
        assert (early["reduction"], found["reduction"], validations(resumed)[-1]["valid_r"]) == (
            5,
            2,
            2,
        )


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_check_doctor_and_replay_know_each_recipe(cli, trained, voices, tmp_path, recipe):
    assert json.loads(cli("check", voices, "--recipe", recipe, "--json")[1])["utterances"] == 40
    found = json.loads(cli("doctor", recipe, voices, "--preset=tiny", "--json")[1])
    assert 0 < found["precisions"]["fp16"]["gradient_error"] < 0.1
    built = registry.build(recipe, Options(data=(voices,), preset="tiny"))
    [batch] = built.data.load([np.arange(0, 12, 3)], 0, 0)
    batch.mels[1] = np.nan
    run = shutil.copytree(trained(recipe), tmp_path / "run")
    bad_batches.keep(run / "failures/step-1", built.model, [MicroBatch(batch, (0,))], 0)
    status, out, _ = cli("replay", run / "failures/step-1")
    assert status == 1 and batch.ids[1] in out


def test_speaking_long_text_says_what_it_cannot_and_when_it_fails_to_stop(cli, trained, tmp_path):
    model, out = shutil.copytree(trained("tacotron2"), tmp_path / "run"), tmp_path / "a.wav"
    text = "Do re. Mi fa zo!\n\n" + "do " * 30
    status, printed, said = cli("speak", model, text, "--out", out)
    first = out.read_bytes()
    assert status == 0 and printed.startswith(str(out)) and "no symbol for z," in said
    assert soundfile.info(out).samplerate == 16000 and soundfile.info(out).duration > 1
    assert cli("speak", model, text, "--out", out)[0] == 0 and out.read_bytes() == first
    assert cli("speak", model, text, "--out", out, "--seed=1")[0] == 0 and out.read_bytes() != first
    assert "nothing that this model can speak" in cli("speak", model, "?!", "--out", out)[2]

    described = json.loads((model / "model.json").read_text())
    (model / "model.json").write_text(json.dumps(described | {"seconds_per_symbol": -0.02}))
    assert "failed to stop" in cli("speak", model, "do re mi fa so do re", "--out", out)[2]


def test_users_mels_of_128_bands_in_another_script_fine_tune_with_new_symbols(cli, tmp_path):
    settings, rng = PUBLISHED["nvidia"].changed(24000, 300, 128), np.random.default_rng(0)
    for name in "abcd":
        mels = settings(speak(["do", "mi"], rng))
        np.save(tmp_path / f"{name}.npy", mels.T if name in "ab" else mels)
    np.save(tmp_path / "narrow.npy", mels[:, :80])
    np.save(tmp_path / "loud.npy", np.exp(mels) * 1e3)
    np.save(tmp_path / "code.npy", np.array([print]), allow_pickle=True)
    names = ["a", "b", "c", "d", "narrow", "loud", "code"]
    (first := tmp_path / "first.txt").write_text("\n".join(f"{n}.npy|Dr. 2" for n in names))
    (second := tmp_path / "second.txt").write_text("\n".join(f"{n}.npy|Да 2" for n in "abcd"))
    shape = ["--features=nvidia", "--sample-rate=24000", "--hop=300", "--bands=128"]
    status, _, said = cli(
        "train", "tacotron2", first, *QUICK, *shape, "--steps=2", "--out", tmp_path / "a"
    )
    assert status == 0 and "not a mel of 128 bands" in said and "its values run from" in said
    assert "Left out 3 in all" in said and "no plain array" in said
    flags = ["--from", tmp_path / "a", "--steps=1", "--lr=1e-9", "--out", tmp_path / "b"]
    assert "grows by 3" in cli("train", "tacotron2", second, *flags)[2]
    table = json.loads((tmp_path / "b/model.json").read_text())["symbols"]["table"]
    assert "".join(table) == "_~ cdortw2ад"  # noqa: RUF001
    old, new = (
        load_file(tmp_path / n / "best/model.safetensors")["embedding.weight"] for n in "ab"
    )
    torch.testing.assert_close(new[: len(old)], old)
    assert cli("speak", tmp_path / "b", "да", "--out", tmp_path / "x.wav")[0] == 0
    assert soundfile.info(tmp_path / "x.wav").samplerate == 24000


def test_sv2ttss_prepared_folder_trains_with_its_own_embeddings(trained, tmp_path):
    for name in ("mels", "embeds"):
        (tmp_path / name).mkdir()
    for n in range(2):
        np.save(tmp_path / f"mels/mel-{n}.npy", np.zeros((50, 80), np.float32))
        np.save(tmp_path / f"embeds/embed-{n}.npy", np.full(16, 0.25, np.float32))
    rows = (f"audio-{n}.npy|mel-{n}.npy|embed-{n}.npy|9800|50|Do re" for n in range(2))
    (tmp_path / "train.txt").write_text("\n".join(rows))
    options = Options(data=(tmp_path,), preset="tiny", encoder=trained("speaker-encoder"))
    clip = registry.build("tacotron", options).data.dataset[0]
    assert clip.speaker.tolist() == [0.25] * 16 and len(clip.text) == 6


def test_d2_flat_attention_raises_an_alarm_while_the_loss_falls(cli, voices, tmp_path, monkeypatch):
    from halfstep.models.tacotron.attention import Attention

    weights = Attention.weights
    monkeypatch.setattr(Attention, "weights", lambda self, x, mask: weights(self, 0 * x, mask))
    assert (
        cli("train", "tacotron2", voices, *QUICK, "--steps=50", "--out", tmp_path / "run")[0] == 0
    )
    lines, [alarm] = step_lines(tmp_path / "run"), events(tmp_path / "run", "alarm")
    assert lines[-1]["loss"] < lines[0]["loss"] / 2 and "has not aligned" in alarm["message"]
    assert validations(tmp_path / "run")[-1]["valid_alignment"] < 0.01


def test_c8_mismatched_settings_are_refused_by_name(cli, trained, voices, tmp_path):
    flags = ["train", "wavernn", voices, *QUICK, "--steps=1", "--out", tmp_path / "run"]
    status, _, said = cli(*flags, "--upsampling", 5, 5, 11)
    assert status == 2 and "5 x 5 x 11 give 275 samples a frame, but the hop is 200" in said
    assert cli(*flags, "--hop=160", "--mode=mol")[0] == 0
    speech = ["do", "--vocoder", tmp_path / "run", "--out", tmp_path / "a.wav"]
    status, _, said = cli("speak", trained("tacotron2"), *speech)
    assert status == 2 and "hop 200 against 160" in said and not (tmp_path / "a.wav").exists()


@pytest.mark.parametrize("samples", [1, 150, 9000])
def test_vocoding_keeps_the_length_however_short_and_follows_the_seed(
    cli, trained, tmp_path, samples
):
    soundfile.write(
        tmp_path / "in.wav", speak(["do", "so"], np.random.default_rng(0))[:samples], 16000
    )
    waves = []
    for seed in (0, 0, 1):
        flags = ["--out", tmp_path / "out.wav", "--seed", seed]
        assert cli("vocode", trained("wavernn"), tmp_path / "in.wav", *flags)[0] == 0
        waves.append(soundfile.read(tmp_path / "out.wav")[0].tolist())
    assert (
        len(waves[0]) == samples and waves[0] == waves[1] and (waves[0] != waves[2] or samples == 1)
    )


@pytest.mark.parametrize("recipe", ["wavernn", "speaker-encoder"])
def test_c4_clips_shorter_than_a_crop_are_padded_or_named(cli, tmp_path, recipe):
    for at, samples in enumerate([30, 2500, 3000, 9000]):
        (tmp_path / f"data/{at % 2}").mkdir(parents=True, exist_ok=True)
        soundfile.write(tmp_path / f"data/{at % 2}/{at}.wav", np.sin(np.arange(samples)), 16000)
    flags = [
        "--valid",
        tmp_path / "data",
        "--epochs=1",
        "--max-duration=0.01",
        "--out",
        tmp_path / "run",
    ]
    status, _, said = cli("train", recipe, tmp_path / "data", *QUICK, *flags)
    assert status == 0 and ("under 0.1 s of speech" in said) == (recipe == "speaker-encoder")


def test_a_split_ge2e_batch_has_the_whole_batchs_gradient(voices):
    def gradient(cut):
        recipe = registry.build("speaker-encoder", Options(data=(voices,), preset="tiny"))
        stepper = Stepper(
            recipe.model, torch.optim.SGD(recipe.model.parameters()), recipe.loss, "fp32"
        )
        report = stepper.step(*cut(recipe.data))
        return torch.tensor(report.loss), [p.grad for p in recipe.model.parameters()]

    everyone = np.arange(0, 21, 3)
    whole = gradient(lambda data: data.load([everyone], 0, 0))
    torch.testing.assert_close(
        gradient(lambda data: data.load(np.split(everyone, [1, 5]), 0, 0)), whole
    )
    torch.testing.assert_close(
        gradient(lambda data: groups.halves(*data.load([everyone], 0, 0))), whole
    )


def test_trial_lists_and_embeddings(cli, trained, voices, tmp_path):
    model, clips = trained("speaker-encoder"), [voices.with_name(f"clip{n}.wav") for n in (0, 1, 4)]
    assert cli("embed", model, *clips, "--out", tmp_path / "all.npy")[0] == 0
    found = np.load(tmp_path / "all.npy")
    assert json.loads(cli("embed", model, clips[1])[1])["embedding"] == found[1].tolist()
    assert np.linalg.norm(found, axis=1) == pytest.approx(1, abs=1e-3)
    assert found[0] @ found[2] > found[0] @ found[1]
    trials = "1 clip0.wav clip4.wav\r\nclip0 clip1 nontarget\n0 clip0.wav gone.wav"
    (tmp_path / "trials").write_text(trials)
    _, out, said = cli("evaluate", model, voices, "--trials", tmp_path / "trials", "--json")
    assert (json.loads(out)["eer"], json.loads(out)["trials"]) == (0, 2) and "line 3" in said


def test_the_manuals_page_on_cloning_can_be_followed(cli, voices, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/cloning.md").read_text()
    commands = re.findall(r"^halfstep (.*?)(?: +#.*)?$", page.partition("## With")[0], re.M)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(voices.parent, "corpus", ignore=shutil.ignore_patterns("few.csv"))
    shutil.copy("corpus/clip1.wav", "sample.wav")
    for command in commands:
        words = shlex.split(command.replace("Hello there.", "do mi"))
        assert cli(*words, *[*QUICK, "--steps=3"] * (words[0] == "train"))[0] == 0, command
    assert len(commands) >= 5 and "consent" in page
    assert soundfile.info("hello.wav").frames
    shutil.rmtree("encoder")
    for number in "12":
        flags = ["--voice", f"corpus/clip{number}.wav", "--out", f"{number}.wav"]
        assert cli("speak", "synthesizer", "do", *flags)[0] == 0
    assert Path("1.wav").read_bytes() != Path("2.wav").read_bytes()
    assert "--voice FILE" in cli("speak", "synthesizer", next(iter(WORDS)), "--out", "x.wav")[2]
    assert np.load("mels/mels/0000000.npy").shape[1] == 80
