"""The ``conformer-rnnt`` recipe, through every command that takes it."""

import itertools
import json
import signal
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from expect import refusal, succeed
from jobs import SAMPLE_RATE, WORDS, speak, step_lines
from support import ROOT, assert_same_weights, finish, last_weights, start, wait_for_step

from halfstep import Stepper
from halfstep.cli.main import main
from halfstep.decoding.scoring import word_errors
from halfstep.models.transducer import ConformerTransducer, Predictor
from halfstep.precision import agreement
from halfstep.recipes.conformer.clips import Clip, collate
from halfstep.recipes.rnnt.fixed_shapes import fixed_shapes
from halfstep.recipes.rnnt.presets import PRESETS
from halfstep.recipes.rnnt.recipe import loss
from halfstep.recipes.store import saved

TINY = ("--preset=tiny", "--precision=fp32", "--workers=0", "--batch-seconds=5")
FORMATS = ROOT / "tests/formats"
STORED = FORMATS / "2-rnnt/model"


@pytest.fixture(scope="module")
def run(tones, tmp_path_factory):
    out = tmp_path_factory.mktemp("rnnt")
    main(
        [
            "train",
            "conformer-rnnt",
            str(tones),
            f"--out={out}",
            *TINY,
            "--steps=200",
            "--no-augment",
        ]
    )
    return out


@pytest.fixture
def talk(tmp_path):
    """A recording of more than one window, and its words."""
    rng = np.random.default_rng(1)
    sentences = [rng.choice(list(WORDS), 4).tolist() for _ in range(12)]
    pause = rng.normal(0, 0.003, SAMPLE_RATE // 2)
    parts = [part for words in sentences for part in (speak(words, rng), pause)]
    soundfile.write(tmp_path / "talk.wav", np.concatenate(parts), SAMPLE_RATE)
    return tmp_path / "talk.wav", list(itertools.chain.from_iterable(sentences))


def scores_of(cli, *arguments):
    out, _ = succeed(cli, "evaluate", *arguments, "--json")
    return json.loads(out)


def tiny_model():
    config = replace(PRESETS["tiny"].conformer.config, dropout=0.0)
    return ConformerTransducer(config, PRESETS["tiny"].transducer, classes=5)


def batch_of(lengths):
    clips = []
    for number, frames in enumerate(lengths):
        labels = [1 + place % 4 for place in range(frames // 15)]
        clips.append(Clip(f"utt{number}", torch.randn(frames, 40).numpy(), labels, seconds=1.0))
    return collate(clips)


@pytest.mark.slow
def test_the_log_has_both_terms_of_the_loss(run):
    first, *_, last = step_lines(run)
    parts = last["parts"]
    assert last["loss"] == pytest.approx(parts["transducer"] + parts["ctc"], rel=1e-4)
    assert all(parts[name] < first["parts"][name] / 10 for name in ("transducer", "ctc"))


@pytest.mark.slow
def test_it_decodes_greedily_and_with_a_beam_and_lists_distinct_hypotheses(cli, run, tones):
    assert scores_of(cli, run, tones)["wer"] < 5  # an eighth of the words repeat the one before
    with_beam = scores_of(cli, run, tones, "--beam=4", "--nbest=4")
    assert with_beam["oracle_wer"] <= with_beam["wer"] < 5

    out, _ = succeed(cli, "transcribe", run, tones.parent / "clip0.wav", "--nbest=5")
    _, _, scores, texts = zip(*(line.split("\t") for line in out.splitlines()), strict=True)
    assert len(set(texts)) == len(texts) > 2
    assert list(scores) == sorted(scores, key=float, reverse=True)
    assert f"clip0.wav,{texts[0]}\n" in tones.read_text()


@pytest.mark.slow
def test_a_language_model_decides_which_words_come_out(cli, run, tones, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("do re fa so\nso fa re do\nre re do fa\n")
    lm = tmp_path / "without-mi.arpa"
    succeed(cli, "lm", text, "--order=2", "--out", lm)
    clips = sorted(tones.parent.glob("clip?.wav"))

    plain, _ = succeed(cli, "transcribe", run, *clips)
    searched, messages = succeed(cli, "transcribe", run, *clips, "--lm", lm)

    assert "Tuned on" in messages
    assert "mi" in plain.split()
    assert "mi" not in searched.split()
    assert {line for line in plain.splitlines() if "mi" not in line.split()} <= set(
        searched.splitlines()
    )


@pytest.mark.slow
def test_words_that_the_language_model_lacks_are_counted(cli, run, tones, tmp_path):
    def messages_with(words):
        text = tmp_path / f"{len(words)}.txt"
        text.write_text(" ".join(words))
        succeed(cli, "lm", text, "--order=2", "--out", text.with_suffix(".arpa"))
        return succeed(cli, "evaluate", run, tones, "--lm", text.with_suffix(".arpa"))[1]

    spoken = [
        word for row in tones.read_text().splitlines()[1:] for word in row.split(",")[1].split()
    ]
    share = spoken.count("mi") / len(spoken)

    messages = messages_with([word for word in WORDS if word != "mi"])

    assert f"{share:.0%} of the words to be scored are out of vocabulary (OOV)" in messages
    assert "of the development set are out of vocabulary (OOV), such as: mi." in messages
    assert "OOV" not in messages_with(list(WORDS))


@pytest.mark.slow
def test_flags_of_other_searches_are_refused_with_a_remedy(cli, run, tones):
    assert "--lexicon is for conformer-mmi" in refusal(
        cli, "evaluate", run, tones, "--lexicon", tones
    )
    assert "Give --lm too" in refusal(cli, "evaluate", run, tones, "--beam=4", "--lm-weight=1")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--beam=3"]], ids=["greedy", "beam"])
def test_a_long_recording_gets_words_at_their_times(cli, run, talk, flags):
    path, said = talk
    out, _ = succeed(cli, "transcribe", run, path, "--format=json", *flags)
    heard = json.loads(out)
    assert word_errors(" ".join(said), heard["text"]) <= 8  # it has trained on 2 s at a time
    starts = [word["start"] for word in heard["words"]]
    assert starts == sorted(starts)
    assert starts[-1] == pytest.approx(soundfile.info(path).duration - 0.85, abs=0.4)


@pytest.mark.slow
def test_the_ctc_head_aligns_a_text_and_finds_a_wrong_one(cli, run, tones, talk, tmp_path):
    path, said = talk
    path.with_suffix(".txt").write_text(" ".join(said))
    succeed(cli, "align", path, "--model", run, "--out", tmp_path / "list.tsv")
    _, *rows = (line.split("\t") for line in (tmp_path / "list.tsv").read_text().splitlines())
    assert " ".join(row[3] for row in rows).split() == said

    header, *lines = tones.read_text().splitlines()
    lines = [f"{tones.parent}/{line}" for line in lines]
    wrong = next(number for number, line in enumerate(lines) if "mi" not in line.split(",")[1])
    lines[wrong] = lines[wrong].split(",")[0] + ",mi mi mi"
    (tmp_path / "wrong.csv").write_text("\n".join([header, *lines]))
    out, _ = succeed(cli, "check", tmp_path / "wrong.csv", "--model", run, "--json")
    [problem] = json.loads(out)["problems"]
    assert "'mi mi mi' does not match its audio" in problem["cause"]


@pytest.mark.slow
@pytest.mark.parametrize("is_ctc", [False, True], ids=["transducer", "conformer"])
def test_from_keeps_all_weights_of_a_model_and_adds_new_letters(cli, run, tones, tmp_path, is_ctc):
    source = FORMATS / "1/run" if is_ctc else run
    data = tmp_path / "list.csv"
    data.write_text("path,text\n" + "".join(f"{tones.parent}/clip{n}.wav,x\n" for n in range(4)))
    command = ["train", "conformer-rnnt", data, "--from", source, "--out", tmp_path / "run"]
    command += ["--lr=1e-9", *TINY[1:]]

    _, messages = succeed(cli, *command, "--steps=1")

    assert ("The predictor and the joiner are new" in messages) == is_ctc
    before = saved.read_model(source).weights
    after = last_weights(tmp_path / "run")
    for key, weight in before.items():
        assert_same_weights(after[key][: len(weight)], weight, tolerance=1e-6)
    assert len(after["decoder.head.bias"]) == len(before["head.bias"]) + 1
    succeed(cli, *command, "--steps=2")


def test_a_text_too_long_for_its_audio_is_an_error_and_no_overflow(cli, tones, tmp_path):
    soundfile.write(
        tmp_path / "click.wav", np.random.default_rng(0).normal(0, 0.1, 1600), SAMPLE_RATE
    )
    data = tmp_path / "list.csv"
    data.write_text(f"path,text\nclick.wav,do re mi\n{tones.parent}/clip0.wav,fa mi\n")
    for flags in ([], ["--beam=3"]):
        out, messages = succeed(cli, "evaluate", STORED, data, "--json", "--precision=bf16", *flags)
        assert json.loads(out)["loss"] < 100
        assert json.loads(out)["deletions"] >= 2
        assert "again in fp32" not in messages


def test_the_stored_model_scores_as_it_did(cli):
    expected = json.loads((FORMATS / "2-rnnt/expected.json").read_text())
    scores = scores_of(cli, STORED, FORMATS / "1/data/list.csv")
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-2)


def test_whole_predictions_are_zeroed_in_training_but_not_while_gradients_are_compared():
    predictor = Predictor(PRESETS["small"].transducer, classes=5, dropout=0.0)
    contexts = torch.randint(5, (2000, 2))
    with agreement.without_dropout(predictor):
        whole = predictor(contexts)
    output = predictor(contexts)
    is_kept = output.any(1)
    assert is_kept.float().mean().item() == pytest.approx(0.6, abs=0.05)
    assert torch.equal(output[is_kept], whole[is_kept])
    assert torch.equal(predictor.eval()(contexts), whole)


def test_fixed_shapes_change_neither_the_loss_nor_the_gradient():
    model = tiny_model()
    batch = batch_of([86, 7, *range(20, 50, 2)])

    def loss_and_gradients(inputs):
        (total, count), _ = loss(model, inputs)
        return total, int(count), torch.autograd.grad(total / count, list(model.parameters()))

    padded = fixed_shapes(model, batch, labels_per_frame=0.1)
    assert len(padded.labels) > len(batch.labels)
    assert batch.labels.shape[1] < padded.labels.shape[1] < padded.lengths.time
    torch.testing.assert_close(
        loss_and_gradients(padded), loss_and_gradients(batch), atol=1e-4, rtol=1e-4
    )


def test_a_batch_with_unusually_many_labels_keeps_them_all():
    batch = batch_of([400])
    padded = fixed_shapes(None, batch, labels_per_frame=0.01)
    assert torch.equal(padded.labels[:, : batch.labels.shape[1]], batch.labels)


def test_a_joiner_that_overflows_fp16_is_pinned_and_a_bad_clip_is_left_out():
    model = tiny_model()
    with torch.no_grad():
        model.decoder.head.bias += 1e5  # which a softmax does not notice
    stepper = Stepper(model, torch.optim.SGD(model.parameters(), 1e-3), loss, "fp16")
    assert stepper.step(batch_of([60, 50, 40])).applied
    assert set(stepper._run.state.pins) == {"decoder"}

    batch = batch_of([60, 50, 40])
    batch.features[1] = torch.nan
    report = stepper.step(batch)
    assert report.applied
    assert "utt1" in " ".join(event.message for event in report.events)


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit_and_two_sharded_processes_agree(cli, tones, tmp_path):
    def command(name):
        flags = [*TINY, "--steps=12", "--save-every-steps=3", "--max-duration=2.5", "--lr=1e-4"]
        return ["train", "conformer-rnnt", tones, *flags, "--out", tmp_path / name]

    succeed(cli, *command("unbroken"))
    process = start("-m", "halfstep", *command("killed"))
    wait_for_step(process, tmp_path / "killed", 5)
    process.kill()
    finish(process, status=-signal.SIGKILL)
    succeed(cli, *command("killed"))
    assert_same_weights(last_weights(tmp_path / "killed"), last_weights(tmp_path / "unbroken"))

    finish(start("-m", "halfstep", *command("two"), "--devices=2", "--shard=model"))
    losses = [line["loss"] for line in step_lines(tmp_path / "unbroken")]
    assert [line["loss"] for line in step_lines(tmp_path / "two")] == pytest.approx(
        losses, rel=1e-3
    )


@pytest.mark.slow
def test_a_study_scores_it_with_and_without_language_models(cli, tones, tmp_path):
    flags = ["--preset=tiny", "--steps=3", "--seeds=1", "--workers=0", "--memory-limit=12MB"]
    flags += ["--test", tones, "--out", tmp_path, "--precisions", "bf16"]
    succeed(cli, "study", "conformer-rnnt", tones, *flags)
    [row] = json.loads((tmp_path / "study.json").read_text())["precisions"]
    assert list(row["wer"]) == ["last", "averaged", "rescored"]
