"""The Tacotrons, WaveRNN and the speaker encoder, through the command."""

import io
import itertools
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from jobs import speak, step_lines
from safetensors.torch import load_file
from torch.nn.utils import parameters_to_vector

from halfstep import Options, Stepper
from halfstep.checkpoint import bundle
from halfstep.data.features.mel_settings import PUBLISHED
from halfstep.engine.recovery import bad_batches
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.models.tacotron.attention import Attention
from halfstep.recipes import building, training
from halfstep.recipes.speaker_encoder import groups
from halfstep.recipes.tacotron import scores as tacotron_scores

QUICK = ["--preset=tiny", "--workers=0", "--precision=fp32"]
TACOTRONS = ["tacotron2", "tacotron"]
RECIPES = [*TACOTRONS, "wavernn", "speaker-encoder"]
CLONING_PAGE = Path(__file__).parents[2] / "docs/cloning.md"


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def events(run, kind):
    return [event for event in json_lines(run / "events.jsonl") if event["kind"] == kind]


def last_validation(run):
    lines = json_lines(run / "metrics.jsonl")
    return [line for line in lines if "step_seconds" not in line][-1]


def best_weights(run):
    return load_file(run / "best/model.safetensors")


def with_stop_logit(run, logit, folder):
    """Copy a Tacotron into a model folder, with a stop gate that always gives this logit."""
    weights = best_weights(run)
    weights["stop.weight"].zero_()
    weights["stop.bias"].fill_(logit)
    bundle.write(folder, bundle.Bundle({}, {"model": weights}))
    for name in ("config.json", "model.json"):
        shutil.copy(run / name, folder)
    return folder


@pytest.fixture(scope="module")
def trained(voices, tmp_path_factory):
    """Gives a recipe's run of 60 steps, which is trained when it is first asked for."""
    folder = tmp_path_factory.mktemp("trained")

    def run_of(recipe):
        run = folder / recipe
        if not run.exists():
            options = Options(
                data=(voices,), out=run, preset="tiny", workers=0, precision="fp32", steps=60
            )
            training.train(recipe, options)
        return run

    return run_of


@pytest.fixture
def evaluate(cli, voices, tmp_path_factory):
    """Gives a model's scores on the first six clips of the corpus."""
    few = shutil.copytree(voices.parent, tmp_path_factory.mktemp("few") / "clips") / "few.csv"
    few.write_text("\n".join(voices.read_text().splitlines()[:7]))

    def scores_of(model, *flags):
        status, out, messages = cli("evaluate", model, few, "--json", *flags)
        assert status == 0, messages
        return json.loads(out)

    return scores_of


# All four recipes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "sample_files"),
    [
        ("tacotron2", ["attention.png", "speech.wav"]),
        ("tacotron", ["attention.png", "speech.wav"]),
        ("wavernn", ["recording.wav", "speech.wav"]),
        ("speaker-encoder", ["embeddings.png"]),
    ],
)
def test_the_loss_falls_and_validation_writes_samples(trained, recipe, sample_files):
    run = trained(recipe)
    losses = [line["loss"] for line in step_lines(run)]
    assert np.mean(losses[-10:]) < 0.92 * np.mean(losses[:5])
    assert sorted(path.name for path in (run / "samples/step-00000060").iterdir()) == sample_files


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", pytest.param("bf16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_resume_is_exact_in_half_precision_and_across_a_change_of_r(
    cli, voices, tmp_path, recipe, precision
):
    whole = tmp_path / "whole"
    flags = ["--preset=tiny", f"--precision={precision}", "--workers=0"]
    flags += ["--steps=7", "--save-every-steps=3"]
    if recipe == "tacotron":
        flags.append("--reduction=5:3,3:5,2")
    assert cli("train", recipe, voices, *flags, "--out", whole)[0] == 0
    assert not events(whole, "data")
    assert not events(whole, "precision")

    resumed = tmp_path / "resumed"
    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns("best", "step-0000000[67]"))
    assert cli("train", recipe, voices, "--out", resumed)[0] == 0
    torch.testing.assert_close(best_weights(resumed), best_weights(whole), atol=0, rtol=0)

    if recipe == "tacotron":
        assert load_file(whole / "checkpoints/step-00000003/model.safetensors")["reduction"] == 5
        assert best_weights(resumed)["reduction"] == 2
        assert last_validation(resumed)["valid_r"] == 2
        _, _, messages = cli("average", whole, "--last=3", "--out", tmp_path / "mean")
        assert "factor changed" in messages


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_check_doctor_and_replay_know_each_recipe(cli, trained, voices, tmp_path, recipe):
    _, out, _ = cli("check", voices, "--recipe", recipe, "--json")
    assert json.loads(out)["utterances"] == 40

    _, out, _ = cli("doctor", recipe, voices, "--preset=tiny", "--json")
    assert 0 < json.loads(out)["precisions"]["fp16"]["gradient_error"] < 0.1

    built = building.build(recipe, Options(data=(voices,), preset="tiny"))
    [batch] = built.data.load([np.arange(0, 12, 3)], 0, 0)
    batch.mels[1] = np.nan
    run = shutil.copytree(trained(recipe), tmp_path / "run")
    bad_batches.save(run / "failures/step-1", built.model, [MicroBatch(batch, (0,))], 0)
    status, out, _ = cli("replay", run / "failures/step-1")
    assert status == 1
    assert batch.ids[1] in out


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "leaves_out"), [("wavernn", False), ("speaker-encoder", True)])
def test_clips_shorter_than_a_crop_are_padded_or_left_out(cli, tmp_path, recipe, leaves_out):
    corpus = tmp_path / "corpus"
    for number, length in enumerate([30, 2500, 3000, 9000]):
        speaker_folder = corpus / str(number % 2)
        speaker_folder.mkdir(parents=True, exist_ok=True)
        soundfile.write(speaker_folder / f"{number}.wav", np.sin(np.arange(length)), 16000)
    flags = ["--valid", corpus, "--epochs=1", "--max-duration=0.01", "--out", tmp_path / "run"]
    status, _, messages = cli("train", recipe, corpus, *QUICK, *flags)
    assert status == 0
    assert ("under 0.1 s of speech" in messages) == leaves_out


@pytest.mark.slow
def test_the_manuals_page_on_cloning_can_be_followed(cli, voices, tmp_path, monkeypatch):
    page = CLONING_PAGE.read_text()
    assert "consent" in page
    from_scratch_part, _, _ = page.partition("## With")
    commands = re.findall(r"^halfstep (.*?)(?: +#.*)?$", from_scratch_part, re.MULTILINE)
    assert len(commands) >= 5

    monkeypatch.chdir(tmp_path)
    shutil.copytree(voices.parent, "corpus")
    shutil.copy("corpus/clip1.wav", "sample.wav")
    for command in commands:
        words = shlex.split(command.replace("Hello there.", "do mi"))
        if words[0] == "train":
            words += [*QUICK, "--steps=3"]
        status, out, _ = cli(*words)
        assert status == 0, command
        if words[0] == "export":
            assert out.startswith("halfstep train wavernn mels ")
    assert soundfile.info("hello.wav").frames > 0
    assert np.load("mels/mels/0000000.npy").shape[1] == 80

    shutil.rmtree("encoder")  # the synthesizer has its own copy
    for number in (1, 2):
        flags = ["--voice", f"corpus/clip{number}.wav", "--out", f"{number}.wav"]
        assert cli("speak", "synthesizer", "do", *flags)[0] == 0
    assert Path("1.wav").read_bytes() != Path("2.wav").read_bytes()
    _, _, messages = cli("speak", "synthesizer", "do", "--out", "no_voice.wav")
    assert "--voice FILE" in messages


# The Tacotrons


@pytest.mark.parametrize("recipe", TACOTRONS)
def test_a_tacotrons_speech_comes_near_to_the_recordings(trained, evaluate, recipe):
    assert evaluate(trained(recipe), "--recogniser=none")["mel_distance_db"] < 15


@pytest.mark.slow
def test_a_new_tacotron_is_chosen_from_its_last_quarter_though_the_loss_rises(
    cli, voices, tmp_path, monkeypatch
):
    rising_losses = itertools.count(1.0)

    def validate(model, clips):
        return {"loss": next(rising_losses), "alignment": 1.0}

    monkeypatch.setattr(tacotron_scores, "validate", validate)
    flags = [*QUICK, "--steps=8", "--validate-every-steps=1"]
    run = tmp_path / "run"
    assert cli("train", "tacotron2", voices, *flags, "--out", run)[0] == 0
    assert bundle.read(run / "best").state["steps"] == [7]
    assert json.loads((run / "summary.json").read_text())["unranked_steps"] == 6

    tuned = tmp_path / "tuned"
    assert cli("train", "tacotron2", voices, *flags, "--from", run, "--out", tuned)[0] == 0
    assert bundle.read(tuned / "best").state["steps"] == [1]


@pytest.mark.parametrize(("stop_logit", "failed_stops"), [(-10, 1), (10, 0)])
@pytest.mark.parametrize("recipe", TACOTRONS)
def test_evaluate_and_speak_tell_when_the_decoder_fails_to_stop(
    cli, trained, evaluate, tmp_path, recipe, stop_logit, failed_stops
):
    model = with_stop_logit(trained(recipe), stop_logit, tmp_path / "model")
    assert evaluate(model, "--recogniser=none")["failed_stops"] == failed_stops
    status, _, messages = cli("speak", model, "do re", "--out", tmp_path / "speech.wav")
    assert status == 0
    assert messages.count("failed to stop") == failed_stops


@pytest.mark.slow
def test_long_text_is_spoken_by_the_seed_and_unknown_symbols_are_named(cli, trained, tmp_path):
    model = trained("tacotron2")
    wav = tmp_path / "speech.wav"
    text = "Do re. Mi fa zo!\n\n" + "do " * 30
    status, out, messages = cli("speak", model, text, "--out", wav)
    assert status == 0
    assert out.startswith(str(wav))
    assert "no symbol for z," in messages
    assert soundfile.info(wav).samplerate == 16000
    assert soundfile.info(wav).duration > 1

    first_take = wav.read_bytes()
    assert cli("speak", model, text, "--out", wav)[0] == 0
    assert wav.read_bytes() == first_take
    assert cli("speak", model, text, "--out", wav, "--seed=1")[0] == 0
    assert wav.read_bytes() != first_take


def test_text_comes_from_standard_input_unless_that_is_closed(cli, trained, tmp_path, monkeypatch):
    speak = ["speak", trained("tacotron2")]
    assert cli(*speak, "do re", "--out", tmp_path / "given.wav")[0] == 0
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"do re\n")))
    assert cli(*speak, "-", "--out", tmp_path / "piped.wav")[0] == 0
    assert (tmp_path / "piped.wav").read_bytes() == (tmp_path / "given.wav").read_bytes()

    monkeypatch.setattr("sys.stdin", None)
    status, _, messages = cli(*speak, "-", "--out", tmp_path / "closed.wav")
    assert status == 2
    assert "Standard input is closed" in messages


def test_text_without_a_speakable_symbol_is_refused(cli, trained, tmp_path):
    status, _, messages = cli("speak", trained("tacotron2"), "?!", "--out", tmp_path / "a.wav")
    assert status == 2
    assert "nothing that this model can speak" in messages


@pytest.mark.slow
def test_users_mels_of_128_bands_train_and_fine_tune_with_new_symbols(cli, tmp_path):
    settings = PUBLISHED["nvidia"].with_overrides(24000, 300, 128)
    rng = np.random.default_rng(0)
    good_names = ["a", "b", "c", "d"]
    for name in good_names:
        mels = settings(speak(["do", "mi"], rng))
        bands_first = name in ("a", "b")
        np.save(tmp_path / f"{name}.npy", mels.T if bands_first else mels)
    np.save(tmp_path / "narrow.npy", mels[:, :80])
    np.save(tmp_path / "loud.npy", np.exp(mels) * 1e3)
    np.save(tmp_path / "code.npy", np.array([print]), allow_pickle=True)

    english = tmp_path / "english.txt"
    all_names = [*good_names, "narrow", "loud", "code"]
    english.write_text("\n".join(f"{name}.npy|Dr. 2" for name in all_names))
    first_run = tmp_path / "first"
    flags = ["--features=nvidia", "--sample-rate=24000", "--hop=300", "--bands=128", "--steps=2"]
    status, _, messages = cli("train", "tacotron2", english, *QUICK, *flags, "--out", first_run)
    assert status == 0, messages
    assert "not a mel of 128 bands" in messages
    assert "its values run from" in messages
    assert "no plain array" in messages
    assert "Left out 3 in all" in messages

    russian = tmp_path / "russian.txt"
    russian.write_text("\n".join(f"{name}.npy|Да 2" for name in good_names))
    second_run = tmp_path / "second"
    flags = ["--from", first_run, "--steps=1", "--lr=1e-9"]
    _, _, messages = cli("train", "tacotron2", russian, *flags, "--out", second_run)
    assert "grows by 3" in messages
    table = json.loads((second_run / "model.json").read_text())["symbols"]["table"]
    assert "".join(table) == "_~ cdortw2ад"  # noqa: RUF001
    old_embedding = best_weights(first_run)["embedding.weight"]
    new_embedding = best_weights(second_run)["embedding.weight"]
    torch.testing.assert_close(new_embedding[: len(old_embedding)], old_embedding)

    assert cli("speak", second_run, "да", "--out", tmp_path / "speech.wav")[0] == 0
    assert soundfile.info(tmp_path / "speech.wav").samplerate == 24000


def test_a_pronouncing_dictionary_is_read_in_the_given_encoding(cli, voices, tmp_path):
    dictionary = tmp_path / "dictionary.txt"
    dictionary.write_bytes("do D OW1\nżółć Z U1\n".encode("mac_latin2"))
    flags = ["--phonemes", dictionary, "--encoding=mac_latin2", "--steps=1"]
    assert cli("train", "tacotron2", voices, *QUICK, *flags, "--out", tmp_path / "run")[0] == 0
    symbols = json.loads((tmp_path / "run/model.json").read_text())["symbols"]
    assert symbols["dictionary"] == {"do": "D OW1", "żółć": "Z U1"}


def test_a_folder_prepared_by_sv2tts_trains_with_its_own_embeddings(trained, tmp_path):
    (tmp_path / "mels").mkdir()
    (tmp_path / "embeds").mkdir()
    rows = []
    for number in range(2):
        np.save(tmp_path / f"mels/mel-{number}.npy", np.zeros((50, 80), np.float32))
        np.save(tmp_path / f"embeds/embed-{number}.npy", np.full(16, 0.25, np.float32))
        rows.append(f"audio-{number}.npy|mel-{number}.npy|embed-{number}.npy|9800|50|Do re")
    (tmp_path / "train.txt").write_text("\n".join(rows))
    options = Options(data=(tmp_path,), preset="tiny", encoder=trained("speaker-encoder"))
    clip = building.build("tacotron", options).data.dataset[0]
    assert clip.speaker.tolist() == [0.25] * 16
    assert len(clip.symbol_ids) == len("do re~")


@pytest.mark.slow
def test_flat_attention_raises_an_alarm_while_the_loss_falls(cli, voices, tmp_path, monkeypatch):
    real_weights = Attention.weights

    def flat_weights(attention, energies, *masks, **named_masks):
        return real_weights(attention, 0 * energies, *masks, **named_masks)

    monkeypatch.setattr(Attention, "weights", flat_weights)
    run = tmp_path / "run"
    assert cli("train", "tacotron2", voices, *QUICK, "--steps=50", "--out", run)[0] == 0
    losses = [line["loss"] for line in step_lines(run)]
    assert losses[-1] < losses[0] / 2
    assert last_validation(run)["valid_alignment"] < 0.01
    [alarm] = events(run, "alarm")
    assert "has not aligned" in alarm["message"]


# WaveRNN


@pytest.mark.slow
def test_a_vocoder_is_scored_beside_griffin_lim(trained, evaluate):
    scores = evaluate(trained("wavernn"))
    assert scores["griffin_lim_mel_distance_db"] < 4
    assert scores["griffin_lim_mel_distance_db"] < scores["mel_distance_db"]  # after 60 steps


def test_mismatched_settings_are_refused_by_name(cli, trained, voices, tmp_path):
    vocoder = tmp_path / "vocoder"
    train_vocoder = ["train", "wavernn", voices, *QUICK, "--steps=1", "--out", vocoder]
    status, _, messages = cli(*train_vocoder, "--upsampling", 5, 5, 11)
    assert status == 2
    assert "5 x 5 x 11 give 275 samples a frame, but the hop is 200" in messages

    assert cli(*train_vocoder, "--hop=160", "--mode=mol")[0] == 0
    wav = tmp_path / "speech.wav"
    synthesizer = trained("tacotron2")
    status, _, messages = cli("speak", synthesizer, "do", "--vocoder", vocoder, "--out", wav)
    assert status == 2
    assert "hop 200 against 160" in messages
    assert not wav.exists()


@pytest.mark.parametrize("length", [1, 150, 9000])
def test_vocoding_keeps_the_length_however_short_and_follows_the_seed(
    cli, trained, tmp_path, length
):
    recording = tmp_path / "in.wav"
    soundfile.write(recording, speak(["do", "so"], np.random.default_rng(0))[:length], 16000)

    def vocoded(seed):
        out = tmp_path / "out.wav"
        assert cli("vocode", trained("wavernn"), recording, "--out", out, "--seed", seed)[0] == 0
        samples, _ = soundfile.read(out)
        return samples.tolist()

    samples = vocoded(seed=0)
    assert len(samples) == length
    assert vocoded(seed=0) == samples
    if length > 1:
        assert vocoded(seed=1) != samples


# The speaker encoder


def test_without_a_list_of_trials_all_pairs_are_scored(trained, evaluate):
    scores = evaluate(trained("speaker-encoder"))
    assert scores["trials"] == 15
    assert scores["eer"] < 35


def test_a_list_of_trials_may_mix_voxcelebs_and_kaldis_lines(cli, trained, voices, tmp_path):
    trials = tmp_path / "trials"
    trials.write_text("1 clip0.wav clip4.wav\r\nclip0 clip1 nontarget\n0 clip0.wav gone.wav")
    model = trained("speaker-encoder")
    _, out, messages = cli("evaluate", model, voices, "--trials", trials, "--json")
    scores = json.loads(out)
    assert scores["trials"] == 2
    assert scores["eer"] == 0
    assert "line 3" in messages


def test_a_list_of_trials_is_read_in_the_given_encoding(cli, trained, voices, tmp_path):
    corpus = tmp_path / "list.csv"
    clips = {"żal": "clip0.wav", "łza": "clip4.wav", "sól": "clip1.wav"}
    rows = [f"{name},{voices.with_name(file)}" for name, file in clips.items()]
    corpus.write_text("\n".join(["id,path", *rows]), encoding="utf-8")
    trials = tmp_path / "trials"
    trials.write_bytes("żal łza target\nżal sól nontarget\n".encode("mac_latin2"))
    flags = ["--trials", trials, "--encoding=mac_latin2", "--json"]
    status, out, messages = cli("evaluate", trained("speaker-encoder"), corpus, *flags)
    assert status == 0, messages
    assert json.loads(out)["trials"] == 2


def test_embeddings_are_unit_vectors_that_tell_speakers_apart(cli, trained, voices, tmp_path):
    model = trained("speaker-encoder")
    clips = [voices.with_name(f"clip{number}.wav") for number in (0, 1, 4)]
    assert cli("embed", model, *clips, "--out", tmp_path / "all.npy")[0] == 0
    embeddings = np.load(tmp_path / "all.npy")
    assert np.linalg.norm(embeddings, axis=1) == pytest.approx(1, abs=1e-3)
    first, other_speaker, same_speaker = embeddings
    assert first @ same_speaker > first @ other_speaker

    _, out, _ = cli("embed", model, clips[1])
    assert json.loads(out)["embedding"] == other_speaker.tolist()


def test_micro_batches_of_ge2e_give_the_loss_and_gradient_of_the_whole_batch(voices):
    def loss_and_gradient(make_micro_batches):
        recipe = building.build("speaker-encoder", Options(data=(voices,), preset="tiny"))
        parameters = list(recipe.model.parameters())
        before = parameters_to_vector(parameters).detach()
        stepper = Stepper(recipe.model, torch.optim.SGD(parameters, lr=1.0), recipe.loss, "fp32")
        report = stepper.step(*make_micro_batches(recipe.data))
        gradient = before - parameters_to_vector(parameters).detach()
        return torch.tensor(report.loss), gradient

    indices = np.arange(0, 21, 3)
    whole = loss_and_gradient(lambda data: data.load([indices], 0, 0))
    uneven = loss_and_gradient(lambda data: data.load(np.split(indices, [1, 5]), 0, 0))
    halved = loss_and_gradient(lambda data: groups.split_in_half(*data.load([indices], 0, 0)))
    _, whole_gradient = whole
    assert whole_gradient.norm() > 0.01
    torch.testing.assert_close(uneven, whole)
    torch.testing.assert_close(halved, whole)


def test_a_speaker_encoder_needs_two_speakers_whose_audio_is_usable(cli, voices, tmp_path):
    data = tmp_path / "list.csv"
    data.write_text(f"path,speaker\n{voices.with_name('clip0.wav')},Ann\nmissing.wav,Bo\n")
    status, _, messages = cli("train", "speaker-encoder", data, *QUICK, "--out", tmp_path / "run")
    assert status
    assert "only 'Ann' has usable audio" in messages
