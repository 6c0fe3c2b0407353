"""The ``pretrained`` recipe with CTC models, which are tiny and have random weights."""

import json
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
import transformers
from checkpoints import ctc_config, save_ctc
from ctc_checkpoints import MMS_ALPHABETS, OTHER_FAMILIES, save_mms, save_parakeet, save_w2v_bert
from expect import refusal, succeed
from jobs import make_corpus, speak
from safetensors.torch import load_file, save_file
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

from halfstep import Stepper
from halfstep.data.batching import collated
from halfstep.recipes import building, loading, registry
from halfstep.recipes.capabilities import Recogniser
from halfstep.recipes.common import hugging_face
from halfstep.recipes.pretrained.ctc import CtcKind
from halfstep.recipes.pretrained.options import PretrainedOptions

QUICK = ("--precision=fp32", "--workers=0")
BY_HEART = (
    "--steps=120",
    "--batch-seconds=8",
    "--no-augment",
    "--validate-every-steps=120",
    *QUICK,
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return {
        "parakeet": save_parakeet(folder / "parakeet"),
        "faint": save_parakeet(folder / "faint", initializer_range=0.02),  # transformers' default
        "w2v-bert": save_w2v_bert(folder / "w2v-bert"),
        "mms": save_mms(folder / "mms"),
    }


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("few"), 6, most_words=3)


def respelled(corpus, name, old, new):
    path = corpus.with_name(name)
    path.write_text(corpus.read_text().replace(old, new))
    return path


def train(cli, data, model, run, *flags):
    command = ("train", "pretrained", data, "--valid", data, "--from", model, "--out", run)
    return succeed(cli, *command, *flags)[1]


def build(data, model, **options):
    options = PretrainedOptions(data=(data,), valid=(data,), start_from=model, **options)
    return building.build("pretrained", options)


def wer(cli, model, data, *flags):
    return json.loads(succeed(cli, "evaluate", model, data, "--json", *flags)[0])["wer"]


def batch_of(recipe, indices):
    [batch] = recipe.data.load([np.array(indices)], seed=0, epoch=0)
    return batch


@pytest.mark.slow
def test_parakeet_learns_a_new_alphabet_by_heart_and_serves_every_command(
    cli, models, few, tmp_path
):
    data = respelled(few, "cyrillic.csv", "re", "рэ")
    run = tmp_path / "run"

    messages = train(cli, data, models["parakeet"], run, "--lr=0.01", *BY_HEART)

    assert "grows by 2 character(s) that the checkpoint lacks: р э" in messages  # noqa: RUF001
    assert "It is trained whole." in messages
    assert wer(cli, run, data) == 0

    rows = [line.split(",") for line in data.read_text().splitlines()[1:]]
    samples, _ = soundfile.read(few.with_name(rows[0][0]))
    soundfile.write(tmp_path / "late.wav", np.pad(samples, (16000 * 70, 0)), 16000)
    out, _ = succeed(cli, "transcribe", run, few.with_name(rows[0][0]))
    assert out.split("\t")[-1].strip() == rows[0][1]
    out, _ = succeed(cli, "transcribe", run, tmp_path / "late.wav", "--format=json")
    assert json.loads(out)["words"][-1]["end"] > 70

    (tmp_path / "text.txt").write_text("\n".join(text for _, text in rows))
    succeed(cli, "lm", tmp_path / "text.txt", "--out", tmp_path / "lm.arpa")
    search = ("--lm", tmp_path / "lm.arpa", "--lm-weight=0.1", "--word-bonus=0")
    assert wer(cli, run, data, *search) == 0

    shutil.copy(few.with_name(rows[0][0]), tmp_path / "talk.wav")
    (tmp_path / "talk.txt").write_text(rows[0][1])
    succeed(cli, "align", tmp_path / "talk.wav", "--model", run, "--out", tmp_path / "list.tsv")
    assert rows[0][1] in (tmp_path / "list.tsv").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("parakeet", ["--lora", "--lr=0.01"]),
        ("faint", ["--new-head", "--lr=0.01"]),
        ("w2v-bert", ["--lr=0.01"]),
        ("mms", ["--language=tr", "--lr=0.02"]),
    ],
)
def test_each_model_learns_a_few_clips_by_heart(cli, models, few, tmp_path, name, flags):
    train(cli, few, models[name], tmp_path / "run", *BY_HEART, *flags)
    assert wer(cli, tmp_path / "run", few) == 0


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_the_other_ctc_models_of_transformers_train(cli, few, tmp_path, family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    model = OTHER_FAMILIES[family](tmp_path / "model")

    messages = train(cli, few, model, tmp_path / "run", "--steps=4", "--lr=0.01", "--lora", *QUICK)

    assert "The loss is right" in messages
    losses = [
        line["valid_loss"]
        for line in read_jsonl(tmp_path / "run/metrics.jsonl")[::-1]
        if "valid_loss" in line
    ]
    assert losses[0] < losses[-1]
    succeed(cli, "evaluate", tmp_path / "run", few)


def test_a_grown_head_keeps_its_rows_and_its_transcripts(models, few):
    before = build(few, models["parakeet"], no_augment=True)
    after = build(respelled(few, "greek.csv", "do", "δo"), models["parakeet"])

    old, new = before.model.ctc_head, after.model.ctc_head
    assert len(new.weight) == len(old.weight) + 1
    assert torch.equal(new.weight[:-1], old.weight) and torch.equal(new.bias[:-1], old.bias)
    assert after.model.config.pad_token_id == before.model.config.pad_token_id
    inputs = batch_of(before, range(6)).inputs
    assert torch.equal(*(each.model(**inputs).logits.argmax(-1) for each in (before, after)))


def test_only_an_untrained_subsampling_that_would_be_drowned_is_scaled_up(
    models, few, tmp_path, capsys
):
    def is_scaled(model, **options):
        key = "encoder.subsampling.layers.0.weight"
        weight = build(few, model, **options).model.state_dict()[key]
        has_changed = not torch.equal(weight, load_file(model / "model.safetensors")[key])
        assert has_changed == ("are scaled up" in capsys.readouterr().err)
        return has_changed

    trained = shutil.copytree(models["faint"], tmp_path / "trained")
    weights = load_file(trained / "model.safetensors")
    weights["encoder.layers.0.norm_out.weight"] += 0.01
    save_file(weights, trained / "model.safetensors", {"format": "pt"})

    assert is_scaled(models["faint"])
    assert not is_scaled(models["faint"], lora=True)
    assert not is_scaled(models["faint"], freeze=("encoder.subsampling",))
    assert not is_scaled(models["parakeet"])
    assert not is_scaled(trained)


def test_batch_norm_does_not_make_an_update_depend_on_splitting_or_padding(models, few):
    def after_a_step(*micro_batches):
        recipe = build(few, models["parakeet"])
        optimizer = torch.optim.SGD(recipe.model.parameters(), 0.001)
        with Stepper(recipe.model, optimizer, recipe.loss, precision="fp32") as stepper:
            assert stepper.step(*(batch_of(recipe, rows) for rows in micro_batches)).applied
        return recipe.model.state_dict()

    whole = after_a_step(range(6))
    assert_same_weights(after_a_step([0], [1, 2], [3, 4, 5]), whole, tolerance=1e-5)
    stored = load_file(models["parakeet"] / "model.safetensors")
    statistics = [key for key in stored if "running_" in key]
    assert statistics and all(torch.equal(whole[key], stored[key]) for key in statistics)


def test_the_lean_layers_give_the_gradients_of_transformers_and_peft(models, few):
    recipe = build(few, models["parakeet"], lora_rank=2)
    reference = transformers.AutoModelForCTC.from_pretrained(models["parakeet"])
    targets = [
        name.removesuffix(".lora_A")
        for name, _ in recipe.model.named_modules()
        if name.endswith(".lora_A")
    ]
    hugging_face.add_lora(reference, 2, targets)
    with torch.no_grad():
        for name, weight in recipe.model.named_parameters():
            if "lora_B" in name:
                weight.normal_(std=0.1)
    reference.load_state_dict(recipe.model.state_dict())
    batch = batch_of(recipe, range(6))

    def gradients(model):
        model.double().eval().requires_grad_(True)
        inputs = batch.inputs | {"input_features": batch.inputs["input_features"].double()}
        recipe.loss(model, replace(batch, inputs=inputs)).total.backward()
        return {name: weight.grad for name, weight in model.named_parameters()}

    assert type(recipe.model.encoder.layers[0].self_attn).__name__ == "RelativeAttention"
    torch.testing.assert_close(gradients(recipe.model), gradients(reference), rtol=1e-4, atol=1e-4)


def test_a_model_that_hears_padding_runs_each_clip_alone(few, tmp_path, capsys):
    model = save_ctc(tmp_path, ctc_config())  # group norm, and no attention mask

    def losses(**options):
        recipe = build(few, model, no_augment=True, **options)
        recipe.model.eval()
        totals = [
            recipe.loss(recipe.model, batch_of(recipe, rows)).total.item()
            for rows in ([0, 1, 2], [0], [1], [2])
        ]
        return totals[0], sum(totals[1:])

    together, apart = losses()
    assert together == pytest.approx(apart, rel=1e-6)
    assert "each clip is run by itself" in capsys.readouterr().err
    together, apart = losses(keep_padding=True)
    assert together != pytest.approx(apart, rel=1e-4)


def test_a_large_model_gets_lora_unless_told_otherwise(models, few, monkeypatch, capsys):
    monkeypatch.setattr("halfstep.recipes.pretrained.recipe._MOST_WEIGHTS_TRAINED_WHOLE", 1000)

    def trained(**options):
        model = build(few, models["parakeet"], **options).model
        return [name for name, weight in model.named_parameters() if weight.requires_grad]

    assert all("lora_" in name or name.startswith("ctc_head") for name in trained())
    assert "LoRA of rank 16. --full trains all weights." in capsys.readouterr().err
    assert "encoder.subsampling.linear.weight" in trained(full=True)


def test_the_language_chooses_the_adapter_of_mms_which_alone_is_trained(models, few):
    model = build(few, models["mms"], language="Turkish").model

    adapter = load_file(models["mms"] / "adapter.tur.safetensors")
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert_same_weights({name: each.data for name, each in trained.items()}, adapter)


@pytest.mark.parametrize("recipe", ["wav2vec2", "pretrained"])
def test_mms_is_opened_in_the_language_that_is_asked_for(cli, models, few, recipe):
    language = "cmn-script_traditional"
    options = registry.options_for(recipe, {"language": language})

    recogniser = loading.load(models["mms"], Recogniser, options, recipe)

    assert "".join(recogniser.class_texts).strip() == MMS_ALPHABETS[language]
    adapter = load_file(models["mms"] / f"adapter.{language}.safetensors")
    assert_same_weights({key: recogniser.hf_model.state_dict()[key] for key in adapter}, adapter)
    command = ("transcribe", models["mms"], few.with_name("clip0.wav"), "--language", language)
    assert f"the head of '{language}'" in succeed(cli, *command)[1]


@pytest.mark.parametrize(
    ("name", "flags", "wanted"),
    [
        ("mms", ["--language=zh"], "cmn-script_simplified, cmn-script_traditional"),
        ("mms", ["--language=turr"], "no adapter for 'turr' (the nearest names are tur"),
        ("parakeet", ["--full", "--lora"], "Give only one"),
    ],
)
def test_a_mistake_is_refused(cli, models, few, tmp_path, name, flags, wanted):
    command = ("train", "pretrained", few, "--from", models[name], "--out", tmp_path / "run")
    assert wanted in refusal(cli, *command, *flags)


def test_mms_does_not_train_english_on_a_list_in_another_language(cli, models, few, tmp_path):
    listed = respelled(few, "turkish.csv", "\n", ",tr\n")
    listed.write_text(listed.read_text().replace("text,tr", "text,language"))
    command = ("train", "pretrained", listed, "--from", models["mms"], "--out", tmp_path / "run")
    assert "--language tur" in refusal(cli, *command)


def test_the_other_recipes_name_this_one(cli, models, few, tmp_path):
    for recipe in ("wav2vec2", "whisper"):
        command = ("train", recipe, few, "--from", models["parakeet"], "--out", tmp_path / recipe)
        assert "is a model for the recipe pretrained" in refusal(cli, *command)


def test_a_checkpoint_that_cannot_transcribe_says_why(cli, models, few, tmp_path):
    clip = few.with_name("clip0.wav")
    assert "has no CTC head" in refusal(cli, "transcribe", models["w2v-bert"], clip)
    model = shutil.copytree(models["parakeet"], tmp_path / "model")
    for path in model.glob("tokenizer*"):
        path.unlink()
    assert "tokenizer.json" in refusal(cli, "transcribe", model, clip)


def test_no_code_of_a_checkpoint_is_run(models, tmp_path):
    model = shutil.copytree(models["parakeet"], tmp_path / "model")
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = ("AutoConfig", "AutoModelForCTC", "AutoFeatureExtractor", "AutoProcessor")
    auto_map = dict.fromkeys(classes, "own.Own") | {"AutoTokenizer": ["own.Own", "own.Own"]}
    code = {"auto_map": auto_map, "attn_implementation": "someone/kernel"}
    for path in model.glob("*config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | code))

    recogniser = loading.load(model, Recogniser)

    assert not (tmp_path / "ran").exists()
    assert not recogniser.hf_model.use_kernels
    assert recogniser.hf_model.config._attn_implementation == "sdpa"


def test_a_transformers_folder_is_transcribed_as_transformers_does(models, few):
    recogniser = loading.load(models["parakeet"], Recogniser)
    processor = transformers.AutoProcessor.from_pretrained(models["parakeet"])
    model = transformers.AutoModelForCTC.from_pretrained(models["parakeet"])
    samples, _ = soundfile.read(few.with_name("clip0.wav"), dtype="float32")
    [text] = processor.batch_decode(model.generate(**processor(samples, sampling_rate=16000)))
    expected = " ".join(text.split())
    assert expected and recogniser.transcribe(samples, 16000) == expected


def test_check_names_the_clips_that_the_model_cannot_learn(cli, models, tmp_path):
    rng = np.random.default_rng(0)
    soundfile.write(tmp_path / "short.wav", speak(["do"], rng), 16000)
    soundfile.write(tmp_path / "long.wav", np.tile(speak(["do"], rng), 160), 16000)
    soundfile.write(tmp_path / "good.wav", speak(["do"], rng), 16000)
    rows = ["path,text", "short.wav,do re mi so la", "long.wav,do", "good.wav,do"]
    (tmp_path / "list.csv").write_text("\n".join(rows))

    _, out, _ = cli(
        "check", tmp_path / "list.csv", "--recipe=pretrained", "--from", models["parakeet"]
    )

    assert "its 15 tokens need" in out and "limit of 60 s" in out
    assert "good.wav" not in out.partition("\n")[2]


def test_general_speech_is_scored_beside_the_validation_data(cli, models, few, voices, tmp_path):
    train(cli, few, models["parakeet"], tmp_path / "run", "--general", voices, "--steps=1", *QUICK)
    assert "valid_general_wer" in read_jsonl(tmp_path / "run/metrics.jsonl")[0]


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits_without_its_source(cli, few, tmp_path):
    model = save_parakeet(tmp_path / "model", dropout=0.1, layerdrop=0.5)
    data = respelled(few, "umlauts.csv", "do", "dö")
    command = ["train", "pretrained", data, "--valid", data, "--from", model, "--lora", *QUICK]
    command += ["--steps=24", "--save-every-steps=4", "--batch-seconds=3", "--out"]
    succeed(cli, *command, tmp_path / "whole")

    process = start("-m", "halfstep", *command, tmp_path / "killed")
    wait_for_step(process, tmp_path / "killed", 6)
    process.send_signal(signal.SIGKILL)
    finish(process, status=None)
    shutil.rmtree(model)
    _, messages = succeed(cli, *command, tmp_path / "killed")

    assert "from step" in messages
    assert_same_weights(last_weights(tmp_path / "killed"), last_weights(tmp_path / "whole"))
    assert untimed_metrics(tmp_path / "killed") == untimed_metrics(tmp_path / "whole")


@pytest.mark.slow
def test_two_devices_train_as_one_does(cli, models, few, tmp_path):
    data = respelled(few, "accents.csv", "re", "ré")
    command = ["train", "pretrained", data, "--valid", data, "--from", models["parakeet"], *QUICK]
    command += ["--steps=4", "--batch-seconds=4", "--out"]
    succeed(cli, *command, tmp_path / "one")
    finish(start("-m", "halfstep", *command, tmp_path / "two", "--devices=2"))
    assert_same_weights(last_weights(tmp_path / "two"), last_weights(tmp_path / "one"), 2e-4)


@pytest.mark.parametrize("name", ["parakeet", "alone"])
def test_a_clip_that_gives_nan_is_left_out_of_its_step(models, few, tmp_path, name):
    recipe = build(few, models.get(name) or save_ctc(tmp_path))
    clips = [recipe.data.dataset[index] for index in range(4)]
    batch = recipe.data.collate(clips)
    collated.remember(batch, lambda: clips, recipe.data.collate)  # as a run's loader does

    def loss(model, part):
        summed = recipe.loss(model, part)
        return summed._replace(total=summed.total * (np.nan if batch.ids[2] in part.ids else 1))

    with Stepper(recipe.model, recipe.optimizer, loss, precision="fp32") as stepper:
        report = stepper.step(batch)

    assert report.applied
    assert [name for name in batch.ids if name in str(report.events)] == [batch.ids[2]]


def test_a_stored_model_scores_as_it_did(cli):
    """It has LoRA, and a head and a tokenizer that have grown. Never write its folder again."""
    stored = ROOT / "tests/formats/2-pretrained"
    expected = json.loads((stored / "expected.json").read_text())

    out, _ = succeed(cli, "evaluate", stored / "model", stored.parent / "1-recipes/data", "--json")

    scores = json.loads(out)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_a_run_heals_and_its_bad_batch_is_replayed(cli, models, few, tmp_path, monkeypatch):
    healthy = CtcKind.losses

    def losses(kind, model, batch):
        is_bad = model.training and "clip2" in batch.ids
        return healthy(kind, model, batch) * (np.nan if is_bad else 1)

    monkeypatch.setattr(CtcKind, "losses", losses)
    flags = ("--lora", "--steps=1", "--batch-seconds=20", *QUICK)
    assert "Bad data in clip2:" in train(cli, few, models["parakeet"], tmp_path / "run", *flags)

    [saved] = (tmp_path / "run/failures").iterdir()
    assert "clip2" in "".join(cli("replay", saved)[1:])
