"""The Conformers' defaults for a corpus whose texts keep bringing new words."""

import json
import shutil

import pytest
from expect import refusal, succeed

from halfstep import Options
from halfstep.recipes import building
from halfstep.recipes.conformer.presets import PRESETS, SMALL_FOR_OPEN_VOCABULARY
from halfstep.recipes.rnnt.presets import PRESETS as RNNT_PRESETS

USUAL = {"conformer": PRESETS["small"], "conformer-rnnt": RNNT_PRESETS["small"].conformer}


@pytest.fixture
def new_words(tones, tmp_path):
    """The tones, each with a word of its own for a text."""
    clip_list = shutil.copytree(tones.parent, tmp_path / "clips") / tones.name
    rows = [
        f"clip{number}.wav,{'abcdefg'[number // 6]}{'hijklm'[number % 6]}" for number in range(40)
    ]
    clip_list.write_text("\n".join(["path,text", *rows]))
    return clip_list


def settings_of(name, data, **options):
    recipe = building.build(name, Options(data=(data,), device="cpu", **options))
    return recipe.data.dataset.augment, recipe.optimizer.defaults["lr"]


@pytest.mark.parametrize("name", USUAL)
def test_an_open_vocabulary_gets_lighter_augmentation(name, tones, new_words):
    light = SMALL_FOR_OPEN_VOCABULARY
    assert settings_of(name, new_words) == (light.augment, light.lr)
    assert settings_of(name, tones) == (USUAL[name].augment, USUAL[name].lr)


@pytest.mark.parametrize("name", USUAL)
def test_a_run_resumes_with_the_augmentation_that_it_began_with(name, cli, new_words, tmp_path):
    run = tmp_path / "run"
    succeed(
        cli, "train", name, new_words, "--steps=1", "--precision=fp32", "--workers=0", "--out", run
    )
    augment, _ = settings_of(name, new_words, out=run)
    assert augment == SMALL_FOR_OPEN_VOCABULARY.augment

    fields = json.loads((run / "model.json").read_text())
    del fields["open_vocabulary"]  # which the runs of earlier releases lack
    (run / "model.json").write_text(json.dumps(fields))
    augment, _ = settings_of(name, new_words, out=run)
    assert augment == USUAL[name].augment


def test_the_guess_is_said_and_can_be_overridden(cli, tones, new_words, tmp_path):
    flags = ("--steps=1", "--precision=fp32", "--workers=0")
    _, messages = succeed(cli, "train", "conformer", new_words, *flags, "--out", tmp_path / "a")
    assert "give --vocabulary closed" in messages
    assert "taken for open" in (tmp_path / "a/report.html").read_text()

    closed = tmp_path / "b"
    succeed(cli, "train", "conformer", new_words, *flags, "--vocabulary=closed", "--out", closed)
    assert settings_of("conformer", new_words, out=closed)[0] == USUAL["conformer"].augment

    arguments = ("train", "conformer", tones, "--vocabulary=open", "--out", tmp_path / "c")
    assert "is for --preset small" in refusal(cli, *arguments, "--preset=tiny")
