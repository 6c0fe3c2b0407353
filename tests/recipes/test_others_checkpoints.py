"""Checkpoints as people have them: a Trainer's, PEFT's adapters, and heads of phones."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from checkpoints import LETTERS, ctc_config, save_ctc, save_whisper
from expect import refusal, succeed

from halfstep.recipes import building, loading
from halfstep.recipes.capabilities import Recogniser
from halfstep.recipes.wav2vec2.options import Wav2Vec2Options
from halfstep.recipes.whisper import input_format

PHONES = ["aa", "ae", "ah", "dh", "h#", "iy", "k", "d", "s", "sh", "t"]
SAVERS = {"wav2vec2": save_ctc, "whisper": lambda folder: save_whisper(folder, seconds=3)}
MODEL_CLASSES = {
    "wav2vec2": transformers.AutoModelForCTC,
    "whisper": transformers.AutoModelForSpeechSeq2Seq,
}
WEIGHT_FILES = ("config.json", "generation_config.json", "model.safetensors")


@pytest.fixture
def clip(tones):
    return tones.with_name("clip0.wav")


def list_of(folder, clip, *texts):
    path = folder / "list.tsv"
    rows = [f"u{number}\t{clip}\t{text}" for number, text in enumerate(texts)]
    path.write_text("\n".join(["id\tpath\ttext", *rows]))
    return path


def build(source, data, **flags):
    options = Wav2Vec2Options(data=(data,), valid=(data,), start_from=source, **flags)
    return building.build("wav2vec2", options)


def labels_of(recipe):
    """Give the first clip's labels as tokens."""
    tokens = {n: token for token, n in json.loads(recipe.files["pretrained/vocab.json"]).items()}
    return [tokens[label] for label in recipe.data.dataset[0].labels]


def as_trainer_saves(model):
    """Move the weights to checkpoint-500, and leave the processor above them."""
    checkpoint = model / "checkpoint-500"
    checkpoint.mkdir()
    for name in WEIGHT_FILES:
        if (model / name).exists():
            shutil.move(model / name, checkpoint)
    return checkpoint


def save_head(folder, tokens, tokenizer_class=transformers.Wav2Vec2CTCTokenizer, **settings):
    save_ctc(folder, ctc_config(vocab_size=len(tokens)))
    (folder / "tokenizer_config.json").unlink()
    (folder / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
    if tokenizer_class:
        tokenizer_class(str(folder / "vocab.json"), **settings).save_pretrained(folder)
    return folder


def save_adapter(model, folder, **settings):
    """Save a LoRA adapter that changes the model, and give the merged model."""
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.merge_and_unload()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_loads_as(folder, expected):
    weights = loading.load(folder, Recogniser).hf_model.state_dict()
    for key, weight in expected.state_dict().items():
        if "k_proj.bias" not in key:  # which changes no output, and is set to zero
            torch.testing.assert_close(weights[key], weight)


@pytest.mark.parametrize("recipe", SAVERS)
def test_a_trainers_checkpoint_takes_its_processor_from_above(cli, tmp_path, clip, recipe):
    model = SAVERS[recipe](tmp_path / "out")
    expected, _ = succeed(cli, "transcribe", model, clip)
    checkpoint = as_trainer_saves(model)

    out, messages = succeed(cli, "transcribe", checkpoint, clip)

    assert out == expected
    assert f"so that of {model} is used" in messages
    assert f"the newest: {checkpoint}" in refusal(cli, "transcribe", model, clip)


def test_training_keeps_the_head_of_a_trainers_checkpoint(tmp_path, clip):
    checkpoint = as_trainer_saves(save_ctc(tmp_path / "out"))
    recipe = build(checkpoint, list_of(tmp_path, clip, "a cat"))
    [head, _] = recipe.optimizer.param_groups[-1]["params"]
    expected = transformers.AutoModelForCTC.from_pretrained(checkpoint).lm_head.weight
    assert torch.equal(head, expected)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (None, "vocab.json is missing"),
        ({token: n for n, token in enumerate(LETTERS[:20])}, "has 20 tokens"),
        ({token: n for n, token in enumerate([*LETTERS, "É"])}, "has 33 tokens"),
        ({token: n for n, token in enumerate([*LETTERS[:-1], "▁THE"])}, "subwords"),
        ({"deu": {token: n for n, token in enumerate(LETTERS)}}, "target_lang"),
    ],
)
def test_a_head_that_cannot_be_read_is_dropped_only_on_request(cli, tmp_path, clip, entries, cause):
    checkpoint = as_trainer_saves(save_ctc(tmp_path / "out"))
    for name in ("vocab.json", "tokenizer_config.json"):
        (tmp_path / "out" / name).unlink()
    if entries:
        (tmp_path / "out/vocab.json").write_text(json.dumps(entries))
    data = list_of(tmp_path, clip, "a cat", "a hat")

    assert cause in refusal(cli, "transcribe", checkpoint, clip)
    flags = ["--from", checkpoint, "--out", tmp_path / "run"]
    assert cause in refusal(cli, "train", "wav2vec2", data, *flags)
    assert labels_of(build(checkpoint, data, new_head=True)) == list("a|cat")


def test_a_bare_vocabulary_takes_its_blank_from_the_config(tmp_path):
    model = save_head(tmp_path, ["a", "b", "|", "[UNK]", "[PAD]"], tokenizer_class=None)
    edit_json(model / "config.json", pad_token_id=4)
    assert loading.load(model, Recogniser).vocabulary.blank == 4


def test_whisper_without_a_processor_takes_the_published_one(cli, tmp_path, clip, monkeypatch):
    published = save_whisper(tmp_path / "published", seconds=3)
    expected, _ = succeed(cli, "transcribe", published, clip)
    bare = as_trainer_saves(published).rename(tmp_path / "bare")
    assert "has no tokenizer" in refusal(cli, "transcribe", bare, clip)

    size = json.loads((bare / "config.json").read_text())["vocab_size"]
    monkeypatch.setitem(input_format._PUBLISHED_TOKENIZERS, size, str(published))
    assert succeed(cli, "transcribe", bare, clip)[0] == expected


@pytest.mark.slow
@pytest.mark.parametrize("recipe", SAVERS)
def test_an_adapter_is_merged_into_its_base_and_trained_on(cli, tmp_path, tones, recipe):
    base = SAVERS[recipe](tmp_path / "base")
    adapter = tmp_path / "adapter"
    assert_loads_as(adapter, save_adapter(MODEL_CLASSES[recipe].from_pretrained(base), adapter))

    run = tmp_path / "run"
    flags = ["--from", adapter, "--steps=1", "--precision=fp32", "--workers=0", "--out", run]
    succeed(cli, "train", recipe, tones, *flags)
    shutil.rmtree(base)
    succeed(cli, "export", run, "--out", tmp_path / "exported")
    assert (tmp_path / "exported/model.safetensors").exists()


@pytest.mark.parametrize("base_has_head", [False, True])
def test_an_adapter_brings_its_own_head(tmp_path, base_has_head):
    base = save_ctc(tmp_path / "base", head=base_has_head)
    model = transformers.AutoModelForCTC.from_pretrained(
        base, vocab_size=4, ignore_mismatched_sizes=True
    )
    checkpoint = tmp_path / "out/checkpoint-9"
    merged = save_adapter(model, checkpoint, modules_to_save=["lm_head"])
    (tmp_path / "out/vocab.json").write_text('{"<pad>": 0, "<unk>": 1, "|": 2, "a": 3}')
    edit_json(checkpoint / "adapter_config.json", base_model_name_or_path="base")  # from above
    assert_loads_as(checkpoint, merged)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"base_model_name_or_path": None}, "does not name its base model"),
        ({"base_model_name_or_path": "/content/gone"}, "/content/gone is not there"),
        ({"target_modules": ["q_proj"]}, "does not fit its base model"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_named(cli, tmp_path, clip, changes, cause):
    model = transformers.AutoModelForCTC.from_pretrained(save_ctc(tmp_path / "base"))
    save_adapter(model, tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", **changes)
    messages = refusal(cli, "transcribe", tmp_path / "adapter", clip)
    assert "PEFT adapter" in messages
    assert cause in messages


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "tokenizer_class", "text", "labels"),
    [
        (["|", *PHONES], transformers.Wav2Vec2CTCTokenizer, "dh ah | k ae t", "dh ah | k ae t"),
        (PHONES, transformers.Wav2Vec2PhonemeCTCTokenizer, "h# k t", "h# k t"),
        (
            ["|", *"acksz", "cs", "sz"],
            transformers.Wav2Vec2CTCTokenizer,
            "csak szasz",
            "cs a k | sz a sz",
        ),
    ],
)
def test_tokens_of_several_letters_are_not_spelled_by_letter(
    cli, tmp_path, clip, tokens, tokenizer_class, text, labels
):
    tokens = ["<pad>", "<s>", "</s>", "<unk>", *tokens]
    source = save_head(tmp_path / "source", tokens, tokenizer_class, do_phonemize=False)
    data = list_of(tmp_path, clip, text.upper(), text)
    expected = labels.split()
    assert labels_of(build(source, data)) == expected

    run = tmp_path / "run"
    flags = ["--valid", data, "--steps=1", "--lr=1e-9", "--precision=fp32", "--workers=0"]
    succeed(cli, "train", "wav2vec2", data, "--from", source, *flags, "--out", run)
    assert labels_of(build(run, data)) == expected
    succeed(cli, "export", run, "--out", tmp_path / "exported")
    assert labels_of(build(tmp_path / "exported", data)) == expected


def test_a_latin_head_without_a_class_between_words_has_phones(tmp_path, clip):
    source = save_head(tmp_path / "source", ["<pad>", "<unk>", *"aiohknsyN", "sh", "ky"])
    assert labels_of(build(source, list_of(tmp_path, clip, "ky o N sh i"))) == [
        "ky",
        "o",
        "N",
        "sh",
        "i",
    ]


def test_an_interrupted_trainers_output_names_its_checkpoint(cli, tmp_path, clip):
    model = save_ctc(tmp_path / "model")
    checkpoint = as_trainer_saves(model)
    shutil.copy(checkpoint / "config.json", model)  # as scripts do before they train
    assert f"the newest: {checkpoint}" in refusal(cli, "transcribe", model, clip)


def test_phones_are_written_apart_and_words_are_refused_for_them(cli, tmp_path, clip):
    source = save_head(tmp_path / "source", ["<pad>", "<unk>", "|", *PHONES])
    out, _ = succeed(cli, "transcribe", source, clip)
    _, text = out.split("\t")
    assert text.split()
    assert set(text.split()) <= set(PHONES)

    data = list_of(tmp_path, clip, "the cat", "she sat")
    flags = ["--from", source, "--out", tmp_path / "run"]
    assert "has phones for classes" in refusal(cli, "train", "wav2vec2", data, *flags)
    known = "dh ah k ae t sh iy s ae t"
    assert labels_of(build(source, list_of(tmp_path, clip, f"{known} dx")))[-2:] == ["t", "dx"]


def test_what_only_looks_like_a_model_is_named(cli, tmp_path, clip):
    model = save_ctc(tmp_path / "model")
    assert "Give its folder" in refusal(cli, "transcribe", model / "model.safetensors", clip)
    edit_json(model / "config.json", vocab_size=40)
    assert "not that of its weights" in refusal(cli, "transcribe", model, clip)
    (tmp_path / "tiny.pt").touch()
    assert "another program's" in refusal(cli, "transcribe", tmp_path / "tiny.pt", clip)
    (tmp_path / "model.bin").touch()
    assert "CTranslate2" in refusal(cli, "transcribe", tmp_path, clip)
