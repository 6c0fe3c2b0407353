"""One declaration of a flag serves the parser, the help, ``--config`` and ``config.json``."""

import json
import pickle
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import ROOT

from halfstep import Options, RunOptions, UsageError
from halfstep.cli.main import COMMANDS
from halfstep.cli.parsing import parse
from halfstep.recipes import registry
from halfstep.recipes.wavernn.options import WaveRnnOptions
from halfstep.runtime import flags

ONE_STEP = ["--preset", "tiny", "--precision", "fp32", "--steps", 1, "--workers", 0]


def options_of(*words):
    command, invocation = parse(COMMANDS["train"], [str(word) for word in words])
    return invocation.options_for(command.recipe)


def stored_options(run):
    return json.loads((run / "config.json").read_text())["options"]


def test_a_recipes_help_has_its_own_flags_in_a_group_and_no_other_recipes(cli):
    status, text, _ = cli("train", "whisper", "--help")
    groups = dict(re.findall(r"(\w+) options \W*\n(.*?)\n╰", text, re.DOTALL))
    assert status == 0
    assert "--lora-rank" in groups["whisper"]
    assert "--lr" in groups["training"]
    assert "--preset" not in text
    assert "--phonemes" not in text


def test_the_help_shows_only_real_defaults(cli):
    status, text, _ = cli("train", "--help")
    assert status == 0
    assert "None" not in text
    assert "False" not in text
    assert "20GB)" in text


@pytest.mark.parametrize(
    "line",
    [
        "whisper a.csv --lora-rank 4 --batch-seconds 9",
        "--lora-rank 4 --batch-seconds 9 whisper a.csv",
        "--lora_rank=4 whisper a.csv --batch_seconds=9",
    ],
)
def test_a_recipes_flags_may_stand_anywhere_and_be_spelled_either_way(line):
    options = options_of(*line.split())
    assert flags.changed(options) == {"data": (Path("a.csv"),), "lora_rank": 4, "batch_seconds": 9}


def test_a_flags_value_is_not_taken_for_the_recipe():
    options = options_of("--out", "whisper", "conformer", "a.csv", "--units", "chars")
    assert (options.out, options.units) == (Path("whisper"), "chars")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (
            "train whisper a --preset tiny",
            "--preset is for conformer, conformer-mmi, conformer-rnnt",
        ),
        ("train tacotron2 a --encoder b", "--encoder is for tacotron, not tacotron2"),
        ("doctor wavernn a --lora", "--lora is for wav2vec2, whisper, pretrained, not wavernn"),
        ("check a --recipe conformer --bands 40", "--bands is for tacotron2, tacotron, wavernn"),
        ("train conformer a --out b --devices 0", "--devices must be more than 0"),
        ("check a --bands 40", "--bands needs --recipe too"),
        ("train --valid a b conformer c --out d --lr", "--valid takes all the words after it"),
        ("speak voice hello there --out a.wav", "Put the text in quotes"),
    ],
)
def test_a_misplaced_flag_or_word_is_refused_with_its_cause(cli, line, cause):
    status, _, messages = cli(*line.split())
    assert status == 2
    assert cause in messages


def test_options_spelled_as_words_parse_to_themselves(tmp_path):
    options = WaveRnnOptions(
        data=(tmp_path, tmp_path / "a b"),
        start_from=Path("org/model"),
        seed=0,
        lr=1e-5,
        no_augment=True,
        upsampling=(5, 5, 8),
        mode="mol",
    )
    assert options_of("wavernn", *flags.to_words(options)) == options


def test_a_run_stores_only_its_own_recipes_options(cli, tones, tmp_path):
    command = ["train", "conformer", tones, "--out", tmp_path]
    assert cli(*command, *ONE_STEP, "--allow-commands")[0] == 0
    stored = stored_options(tmp_path)
    assert {"preset", "units", "lr"} <= stored.keys()
    assert not {"lora", "phonemes", "lexicon", "allow_commands", "out"} & stored.keys()


def test_epochs_replace_the_steps_that_a_run_had(cli, tones, tmp_path):
    command = ["train", "conformer", tones, "--out", tmp_path]
    assert cli(*command, *ONE_STEP, "--batch-seconds", 30)[0] == 0
    assert cli(*command, "--epochs", 1)[0] == 0
    stored = stored_options(tmp_path)
    assert (stored["steps"], stored["epochs"], stored["batch_seconds"]) == (None, 1, 30)


@pytest.mark.parametrize("damage", [{"data": None}, {"stepz": 3}, None])
def test_a_damaged_config_is_called_so(cli, tmp_path, damage):
    run = shutil.copytree(ROOT / "tests/formats/1/run", tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    config["options"] = config["options"] | damage if damage else {}
    (run / "config.json").write_text(json.dumps(config))
    status, _, messages = cli("train", "conformer", "a.csv", "--out", run)
    assert status == 2
    assert "config.json is damaged" in messages


@pytest.mark.parametrize("added", [{"warp_drive": 3}, {"precision": "fp8"}])
def test_a_run_with_an_unknown_option_is_said_to_be_from_a_newer_release(cli, tmp_path, added):
    run = shutil.copytree(ROOT / "tests/formats/1/run", tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    config["options"] |= added
    (run / "config.json").write_text(json.dumps(config))
    status, _, messages = cli("train", "conformer", "a.csv", "--out", run)
    assert status == 2
    assert "is from a newer halfstep" in messages and "damaged" not in messages


def test_another_recipes_flag_may_be_empty_and_words_after_two_dashes_are_no_flags():
    options = options_of("conformer", "--language", "", "--upsampling", "--steps=2", "--", "--lora")
    assert flags.changed(options) == {"data": (Path("--lora"),), "steps": 2}


@pytest.mark.parametrize(
    "line",
    [
        "train conformer a --out b --lr 1e300",
        f"train conformer a --out b --steps {10**400}",
        "train conformer a --out b --workers 100000",
        "train conformer a --out b --devices 100000",
        "train whisper a --out b --lora-rank 1000000000",
        "train wavernn a --out b --upsampling -10",
        "transcribe a b --lm-weight 1e300",
        "transcribe a b --word-bonus nan",
        f"speak a b --out c.wav --seed {2**64}",
        f"average a --out b --last {10**30}",
    ],
    ids=lambda line: line.split()[-2],
)
def test_an_absurd_number_is_refused_in_one_line(cli, line):
    status, _, messages = cli(*line.split())
    assert status == 2
    [message] = messages.splitlines()
    assert f"{line.split()[-2]} must be" in message


def test_options_can_be_subclassed_with_fields_that_are_no_flags():
    @dataclass(frozen=True, kw_only=True)
    class Mine(Options):
        use_bias: bool = True
        betas: tuple[float, float] = (0.9, 0.99)

    assert Mine(lr=0.1).use_bias
    with pytest.raises(UsageError, match="--lr must be more than 0"):
        Mine(lr=0)


def test_options_open_from_a_pickle_that_names_their_first_module():
    stored = pickle.dumps(Options(preset="tiny"), protocol=0)
    stored = stored.replace(Options.__module__.encode(), b"halfstep.engine.options")
    assert pickle.loads(stored) == Options(preset="tiny")


def test_a_subclass_that_changes_a_default_keeps_the_rest_of_the_declaration():
    @dataclass(frozen=True, kw_only=True)
    class Mine(RunOptions):
        allow_commands: bool = False
        layers: tuple[int, ...] = flags.flag((4, 4), help="Their widths.", above=0)

    assert flags.declared(Mine)["allow_commands"].on_resume == "unsaved"
    with pytest.raises(UsageError, match="--layers must be more than 0, not -3"):
        Mine(layers=(4, -3))


def test_a_config_file_gives_flags_that_the_command_line_overrides(tmp_path):
    config = tmp_path / "my.toml"
    config.write_text("\ufeffsteps = 9\r\nbatch_seconds = 3\r\nno-augment = true\r\n", newline="")
    options = options_of("conformer", "a.csv", "--config", config, "--steps=2")
    assert (options.steps, options.batch_seconds, options.no_augment) == (2, 3, True)


def test_a_config_files_paths_are_relative_to_it_but_a_name_on_the_hub_is_not(tmp_path):
    config = tmp_path / "my.toml"
    config.write_text('out = "run"\nvalid = ["a.csv", "b.csv"]\nfrom = "openai/whisper-tiny"')
    options = options_of("whisper", "a.csv", "--config", config)
    assert options.out == tmp_path / "run"
    assert options.valid == (tmp_path / "a.csv", tmp_path / "b.csv")
    assert options.start_from == Path("openai/whisper-tiny")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("stpes = 9", "Did you mean 'steps'"), ("lora = true", "--lora is for wav2vec2, whisper")],
)
def test_a_config_file_is_checked_as_the_command_line_is(cli, tmp_path, setting, cause):
    config = tmp_path / "my.toml"
    config.write_text(setting)
    status, _, messages = cli("train", "conformer", "a.csv", "--config", config)
    assert status == 2
    assert cause in messages


def test_a_config_file_may_name_the_home_folder_and_precede_a_double_dash(tmp_path):
    config = tmp_path / "my.toml"
    config.write_text('out = "~/run"')
    options = options_of("conformer", "--config", config, "--", "a.csv")
    assert (options.out, options.data) == (Path.home() / "run", (Path("a.csv"),))


def test_a_config_file_may_turn_off_another_recipes_switch(tmp_path):
    config = tmp_path / "my.toml"
    config.write_text("lora = false\nsteps = 3")
    assert options_of("conformer", "a.csv", "--config", config).steps == 3


@pytest.mark.parametrize("recipe", registry.BUILT_IN)
def test_the_registry_names_the_options_class_of_the_spec(recipe):
    assert registry.options_class(recipe) is registry.spec(recipe).options
