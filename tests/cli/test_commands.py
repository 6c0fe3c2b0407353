"""The commands, on a corpus of tones at the tiny preset."""

import json
import shutil
import signal

import numpy as np
import pytest
import soundfile
import torch
from jobs import speak, step_lines
from safetensors.torch import load_file
from support import (
    ROOT,
    assert_same_weights,
    finish,
    last_weights,
    read_jsonl,
    start,
    untimed_metrics,
    wait_for_step,
)

from halfstep.cli.main import main
from halfstep.data.corpus import digits
from halfstep.engine.run.selection import has_stalled
from halfstep.recipes import demo
from halfstep.recipes.conformer import clips

TINY = ["--preset", "tiny", "--precision", "fp32"]


@pytest.fixture(scope="module")
def trained(tones, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained") / "run"
    main(["train", "conformer", str(tones), *TINY, "--out", str(run)])
    return run


@pytest.fixture
def train(cli, tones, tmp_path):
    def run(*flags, data=tones, out=tmp_path / "run", status=0):
        found, _, messages = cli("train", "conformer", data, *TINY, "--out", out, *flags)
        assert found == status, messages
        return messages

    return run


@pytest.mark.slow
def test_defaults_end_by_themselves_with_a_model_that_has_learnt(cli, trained, tones):
    status, out, _ = cli("evaluate", trained, tones, "--json")
    scores = json.loads(out)
    assert status == 0 and scores["wer"] < 10 and scores["utterances"] == 40
    steps = step_lines(trained)
    assert [line["step"] for line in steps] == list(range(1, len(steps) + 1))
    assert steps[0]["lr"] < steps[len(steps) // 3]["lr"] > steps[-1]["lr"]
    assert any("valid_wer" in line for line in read_jsonl(trained / "metrics.jsonl"))


@pytest.mark.slow
def test_tensorboard_has_the_curves(trained):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    curves = EventAccumulator(str(trained / "tensorboard")).Reload()
    losses = [line["loss"] for line in step_lines(trained)]
    assert [point.value for point in curves.Scalars("train/loss")] == pytest.approx(losses)
    assert curves.Scalars("valid/wer")


@pytest.mark.slow
def test_transcribe_goes_on_past_a_bad_file_and_windows_a_long_one(cli, trained, tmp_path):
    rng = np.random.default_rng(5)
    words = ["so", "do", "fa", "re", "mi"]
    short = tmp_path / "a b.flac"
    long = tmp_path / "long.wav"
    blip = tmp_path / "blip.wav"
    soundfile.write(short, speak(words, rng), 16000)
    soundfile.write(long, speak(words * 25, rng), 16000)
    soundfile.write(blip, np.zeros(10), 16000)
    status, out, messages = cli("transcribe", trained, short, tmp_path / "gone.wav", long, blip)
    texts = dict(line.split("\t") for line in out.splitlines())
    assert status == 2 and "gone.wav: the file does not exist" in messages
    assert texts[str(short)] == " ".join(words) and texts[str(blip)] == ""
    assert len(texts[str(long)].split()) == pytest.approx(125, abs=10)


@pytest.mark.slow
def test_check_with_a_model_names_texts_that_do_not_match(cli, trained, tones, tmp_path):
    data = shutil.copytree(tones.parent, tmp_path / "data") / "list.csv"
    lines = data.read_text().splitlines()[1:]
    paths, texts = zip(*(line.split(",")[:2] for line in lines), strict=True)

    def check(new_texts, *flags):
        data.write_text(
            "\n".join(["path,text", *map(",".join, zip(paths, new_texts, strict=True))])
        )
        status, out, messages = cli("check", data, "--model", trained, *flags)
        assert status == 0, messages
        return out

    assert check(texts).endswith(" 0 problems\n")

    longest = max(range(len(texts)), key=lambda row: len(texts[row]))
    wrong = [*texts[:longest], "so", *texts[longest + 1 :]]
    summary = json.loads(check(wrong, "--json", "--recipe=conformer"))
    [problem] = summary["problems"]
    assert problem["id"] == f"clip{longest}"
    assert "does not match its audio" in problem["cause"]
    assert summary["utterances"] == len(texts) - 1

    assert "the texts are shifted up by one row. Look" in check([*texts[1:], texts[0]])


def test_check_refuses_a_models_flags_without_one(cli, tones):
    assert "--precision needs --model" in cli("check", tones, "--precision=fp32")[2]
    assert "--language needs --recipe" in cli("check", tones, "--language=en")[2]


@pytest.mark.slow
def test_average_writes_the_mean_of_the_last_checkpoints(cli, trained, tones, tmp_path):
    assert cli("average", trained, "--last", 2, "--out", tmp_path / "mean")[0] == 0
    a, b = map(load_file, sorted(trained.glob("checkpoints/*/model.safetensors"))[-2:])
    mean = load_file(tmp_path / "mean/model.safetensors")
    assert_same_weights(mean, {key: (a[key] + b[key]) / 2 for key in a}, 1e-7)
    for model in (tmp_path / "mean", max(trained.glob("checkpoints/*"))):
        assert json.loads(cli("evaluate", model, tones, "--json")[1])["wer"] < 10
    assert "exists already" in cli("average", trained, "--last", 2, "--out", tmp_path / "mean")[2]
    assert (
        "fewer than --last 99" in cli("average", trained, "--last", 99, "--out", tmp_path / "x")[2]
    )


@pytest.mark.slow
def test_a_finished_run_is_left_as_it_is_and_can_be_extended(train, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    train()
    assert untimed_metrics(run) == untimed_metrics(trained)
    total = len(step_lines(run)) + 2
    train("--steps", total, "--workers", 1)
    assert [line["step"] for line in step_lines(run)] == list(range(1, total + 1))


def test_bad_utterances_are_named_and_the_rest_trains(train, cli, tones, tmp_path):
    data = shutil.copytree(tones.parent, tmp_path / "data") / "list.csv"
    (data.parent / "clip1.wav").write_bytes(b"")
    rows = f"gone.wav,do\nclip2.wav,...\nstray\nclip4.wav,{'so ' * 99}\n"
    data.write_text(data.read_text() + rows)
    messages = train("--epochs", 1, "--no-augment", "--valid", tones, data=data)
    for cause in (
        "is empty",
        "does not exist",
        "transcript is empty",
        "line 44",
        "needs 197 frames",
    ):
        assert cause in messages
    assert "Left out 5 in all" in messages and len(read_jsonl(tmp_path / "run/left_out.jsonl")) == 5
    good = sum(
        soundfile.info(path).duration for path in data.parent.glob("*.wav") if path.stat().st_size
    )
    fed = sum(line["audio_seconds"] for line in step_lines(tmp_path / "run"))
    assert fed == pytest.approx(good, abs=0.1)

    summary = json.loads(cli("check", data, "--json")[1])
    assert (summary["utterances"], len(summary["problems"])) == (40, 4)
    assert json.loads(cli("check", tones, "--list")[1].splitlines()[0])["id"] == "clip0"


def test_a_bad_batch_is_reproduced_by_one_command(train, cli, monkeypatch, tmp_path):
    getitem = clips.Clips.__getitem__

    def spoiled(self, index):
        clip = getitem(self, index)
        clip.features[3] += np.nan if self.augment and index == 5 else 0
        return clip

    monkeypatch.setattr(clips.Clips, "__getitem__", spoiled)
    train("--epochs", 1)
    [event] = [e for e in read_jsonl(tmp_path / "run/events.jsonl") if e["kind"] == "data"]
    status, out, _ = cli(*event["message"].partition("To reproduce it: halfstep ")[2].split())
    assert status == 1 and f"because of {event['examples'][0]};" in out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--lr", "0.1"], "--lr was 0.005, not 0.1"),
        (["--no-augment"], "--no-augment was not given then, and is now. Leave out --no-augment"),
        (["--batch-seconds", "3"], "--batch-seconds was"),
        (["--units", "chars", "--accept-changes"], "another model"),
    ],
)
def test_changed_flags_are_refused_by_name(train, tmp_path, flags, cause):
    train("--steps", 1)
    before = (tmp_path / "run/config.json").read_text()
    assert cause in train("--steps", 2, *flags, status=2)
    assert (tmp_path / "run/config.json").read_text() == before


def test_a_stored_number_is_rounded_unless_that_hides_the_change(train):
    train("--steps", 1, "--lr", 4.6874999999999994e-05)
    assert "--lr was 4.6875e-05, not 0.001" in train("--lr", 0.001, status=2)
    assert "--lr was 4.6874999999999994e-05, not" in train("--lr", 4.6875e-05, status=2)


def test_a_folder_of_audio_and_a_piper_voice_get_their_remedies(cli, train, tmp_path):
    train("--steps", 1)
    assert "Give its files, as in" in cli("transcribe", tmp_path / "run", tmp_path)[2]
    (tmp_path / "model.onnx.json").touch()
    assert "'halfstep import' makes a model" in cli("speak", tmp_path, "Hi", "--out", "hi.wav")[2]


def test_a_changed_list_is_refused_and_a_moved_one_is_not(train, tones, tmp_path):
    train("--steps", 1, "--lr", 0.002)
    data = shutil.copytree(tones.parent, tmp_path / "moved") / "list.csv"
    train("--steps", 2, data=data)
    data.write_text(data.read_text().replace(",do", ",re"))
    assert "training data has changed" in train("--steps", 3, data=data, status=2)
    train("--steps", 3, "--accept-changes", "--lr", 0.004, data=data)
    assert [line["lr"] for line in step_lines(tmp_path / "run")] == pytest.approx(
        [4e-5, 4e-5, 8e-5]
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("trian", "Did you mean 'train'"),
        ("train confromer {data} --out {out}", "Did you mean 'conformer'"),
        ("train conformer {out}x --out {out}", "does not exist"),
        ("train conformer {data}", "--out"),
        ("train conformer {data} --out {data}", "Cannot write to"),
        ("train conformer {data} --out {out} --steps 0", "--steps must be more than 0"),
        ("train conformer {data} --out {out} --lr nan", "--lr must be"),
        ("train conformer {data} --out {out} --precision fp8", "fp8"),
        ("train conformer {data} --out {out} --steps 2.5", "a whole number, not '2.5'"),
        ("train conformer {data} --out {out} --lr high", "a number, not 'high'"),
        ("train conformer {data} --out {out} --preset smal", "'small', 'base')"),
        (f"check {'x' * 300}", "Give a shorter path"),
        ("train conformer {data} --out {out} --stpes 3", "--stpes"),
        ("train conformer {data} --out {out} --device cuda:7", "GPU 7 is needed"),
        ("train conformer {data} --out {out} --units many", "--units must be"),
        ("train conformer {data} --out {out} --memory-limit much", "not a size"),
        ("train conformer {data} --out {out} --config {out}.toml", "Cannot read"),
        ("train mine.py:build {data} --out {out}", "mine.py does not exist"),
        ("evaluate {out} {data}", "does not exist"),
        ("transcribe {data} x.wav", "not a run or model folder"),
        ("evaluate {data.parent} {out}", "the model comes before it"),
        ("train piper {data} --out {out}", "Did you mean 'vits'"),
        ("train whisper {data} --output {out}", "mean --out? 'halfstep train whisper --help'"),
        ("train whisper {data} --out {out} --from whisper-tiny", "such as openai/whisper-tiny"),
        ("train vits {data} --out {out} --from en_US-ljspeech", "such as en_US-ljspeech-medium"),
        ("export {out} --out {out} --format faster-whisper", "ctranslate2 for faster-whisper"),
        ("export {out} --format piper --out {out}.onnx", "run, without .onnx"),
    ],
)
def test_a_mistake_gets_its_cause_and_status_2(cli, tones, tmp_path, arguments, cause):
    status, out, messages = cli(*arguments.format(data=tones, out=tmp_path / "run").split())
    assert (status, out) == (2, "") and cause in messages and not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        "evaluate {run} {missing} --errors {file}/errors.txt",
        "transcribe {missing} a.wav --out {file}/texts",
        "lm {missing} --out {file}/3.arpa",
        "speak {missing} hello --out {file}/hello.wav",
        "vocode {missing} a.wav --out {file}/b.wav",
        "embed {missing} a.wav b.wav --out {file}/both.npy",
        "export {missing} --out {file}/model",
        "import {missing} --out {file}/model",
    ],
)
def test_an_output_that_cannot_be_written_is_refused_first(cli, trained, tmp_path, arguments):
    file = tmp_path / "file"
    file.touch()
    words = arguments.format(run=trained, missing=tmp_path / "missing", file=file).split()
    status, _, messages = cli(*words)
    assert status == 2 and f"{file} is a file" in messages


@pytest.mark.parametrize("lr", [5, 1e4])  # the first, 1,000 times too high, stays finite
def test_a_diverged_run_does_not_exit_0(train, lr):
    assert "Training diverged" in train("--steps", 60, "--lr", lr, status=1)


@pytest.mark.slow
def test_from_starts_at_the_models_weights_and_extends_its_head(train, trained, tones, tmp_path):
    data = shutil.copytree(tones.parent, tmp_path / "data") / "list.csv"
    data.write_text(data.read_text().replace("so", "Sø"), encoding="utf-8")
    assert "head grows by 1" in train("--from", trained, "--steps", 1, "--lr", 1e-9, data=data)
    old = load_file(trained / "best/model.safetensors")
    new = last_weights(tmp_path / "run")
    assert_same_weights({key: new[key][: len(old[key])] for key in old}, old, 1e-6)


def test_early_stopping_waits_for_a_third_of_the_run():
    scores = [(10 * n, 1.0 + abs(n - 5)) for n in range(1, 21)]
    assert has_stalled(scores, 400)
    assert not has_stalled(scores, 500)
    assert not has_stalled(scores[:9], 9)


@pytest.mark.slow
def test_a_run_that_stops_improving_stops_early(train, tmp_path, monkeypatch):
    monkeypatch.setattr("halfstep.engine.plan._VALIDATION_INTERVAL_LIMITS", (1, 1))
    assert "Stopped early" in train("--lr", 1e-30, "--batch-seconds", 100)
    assert len(step_lines(tmp_path / "run")) == 12
    train("--lr", 1e-30, "--batch-seconds", 100)
    assert len(step_lines(tmp_path / "run")) == 12


def test_doctor_ranks_the_precisions_by_their_gradient_error(cli, tones):
    status, out, _ = cli("doctor", "conformer", tones, "--preset", "tiny", "--json")
    found = json.loads(out)
    errors = [found["precisions"][name]["gradient_error"] for name in ("fp32", "fp16", "bf16")]
    assert status == 0 and errors[0] == 0 < errors[1] < errors[2] < 0.05
    assert found["advice"] and 0 < found["padding_share"] < 0.5


def test_a_format_1_run_opens_and_resumes(cli, tmp_path):
    """Never write this folder again: it represents every run that users have stored."""
    folder = shutil.copytree(ROOT / "tests/formats/1", tmp_path / "1")
    run = folder / "run"
    data = folder / "data/list.csv"
    wanted = json.loads((folder / "expected.json").read_text())
    scores = json.loads(cli("evaluate", run, data, "--json")[1])
    assert {name: scores[name] for name in wanted["scores"]} == pytest.approx(
        wanted["scores"], 1e-3
    )
    assert cli("train", "conformer", data, "--out", run, "--steps", len(wanted["losses"]))[0] == 0
    assert [line["loss"] for line in step_lines(run)] == pytest.approx(wanted["losses"], 1e-2)


@pytest.mark.slow
def test_the_demo_falls_back_to_espeak_or_says_what_to_do(cli, tmp_path, monkeypatch):
    def no_hub():
        raise ConnectionError("no route")

    program = tmp_path / "espeak-ng"
    soundfile.write(tmp_path / "a.wav", speak(["do"] * 7, np.random.default_rng(0)), 22050)
    monkeypatch.setattr(digits, "piper_voice", no_hub)
    monkeypatch.setattr(demo, "SIZES", {"train": 6, "dev": 1, "test": 2})
    monkeypatch.setattr(demo, "EPOCHS", 1)
    program.write_text(f"#!/bin/sh\n{shutil.which('cat')} '{tmp_path / 'a.wav'}'\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    status, _, messages = cli("demo", "--out", tmp_path / "demo")
    assert status == 2 and "install espeak-ng" in messages

    program.chmod(0o755)
    status, out, messages = cli("demo", "--out", tmp_path / "demo")
    assert status == 0 and "espeak-ng speaks" in messages and "on 2 unseen digit strings" in out


def test_help_does_not_import_torch():
    output = finish(start("-X", "importtime", "-m", "halfstep", "train", "whisper", "--help"))
    assert "--whole-window" in output and " torch.nn" not in output


@pytest.mark.slow
def test_two_devices_train_stop_and_score_like_one(train, tones, tmp_path):
    flags = ["--steps", 40, "--max-duration", 3, "--valid", tones, "--lr", 1e-4]
    run = tmp_path / "two"
    command = ["-m", "halfstep", "train", "conformer", tones, *TINY, *flags, "--out", run]
    process = start(*command, "--devices", 2)
    wait_for_step(process, run, 3)
    process.send_signal(signal.SIGINT)
    output = finish(process, 130)
    assert "the run is saved" in output and "Traceback" not in output
    finish(start(*command, "--devices", 2))
    train(*flags)
    assert {line["processes"] for line in step_lines(run)} == {2}
    assert_same_weights(last_weights(run), last_weights(tmp_path / "run"), 1e-3)
    ours, alone = (read_jsonl(folder / "metrics.jsonl")[-1] for folder in (run, tmp_path / "run"))
    assert ours == pytest.approx(alone, 1e-3) and ours["valid_utterances"] == 40


@pytest.mark.slow
@pytest.mark.corpora
@pytest.mark.parametrize("name", ["an4", "asterisk_en", "ljspeech"])
def test_real_corpora_train(train, shared, tmp_path, name):
    train("--steps", 40, data=shared / "data" / name)
    losses = torch.tensor([line["loss"] for line in step_lines(tmp_path / "run")])
    assert losses[-10:].mean() < losses[:3].mean()


def test_a_run_with_nothing_to_validate_on_says_so(cli, tones, tmp_path):
    header, *rows = tones.read_text().splitlines()
    rows = [f"{tones.parent}/{row},train" for row in rows[:4]] + ["gone.wav,do,dev"]
    header = header.replace("text", "Transcription (final)")
    listed = tmp_path / "list.csv"
    listed.write_text("\n".join([f"{header},split", *rows]))
    flags = "--preset=tiny", "--steps=1", "--precision=fp32", "--out", tmp_path / "run"
    status, _, said = cli("train", "conformer", listed, *flags)
    assert status == 0 and "will have no scores" in said
