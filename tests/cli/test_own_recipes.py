"""Recipes that halfstep does not come with: a user's file, or a new folder in the package."""

import json
import re
import textwrap

import numpy as np
import pytest
import soundfile
from jobs import step_lines
from safetensors.torch import load_file
from support import ROOT

import halfstep.recipes
from halfstep.cli.main import main
from halfstep.recipes import registry

FUNCTION = f"{ROOT / 'examples/own_recipe.py'}:build"
SPEC = f"{ROOT / 'examples/own_recipe_with_flags.py'}:SPEC"
QUICK = ["--precision", "fp32", "--workers", "0"]


@pytest.fixture(scope="module")
def run(tones, tmp_path_factory):
    """A run of the example that has flags of its own, with other values than their defaults."""
    folder = tmp_path_factory.mktemp("own") / "run"
    own_flags = ["--hidden-size", "48", "--cell", "gru"]
    main(["train", SPEC, str(tones), *own_flags, *QUICK, "--steps", "5", "--out", str(folder)])
    return folder


@pytest.mark.slow
def test_a_plain_function_works_with_every_command(cli, tones, tmp_path):
    run = tmp_path / "run"
    flags = ["--valid", tones, "--steps", 30, "--save-every-steps", 10, "--precision", "fp16"]
    assert cli("train", FUNCTION, tones, "--out", run, *flags)[0] == 0
    assert json.loads(cli("evaluate", run, tones, "--json")[1])["loss"] < step_lines(run)[0]["loss"]
    assert cli("average", run, "--last", 2, "--out", tmp_path / "mean")[0] == 0
    clip = tones.parent / "clip0.wav"
    assert cli("transcribe", tmp_path / "mean", clip)[1].startswith(f"{clip}\t")
    assert "What to do" in cli("doctor", FUNCTION, tones, "--from", run)[1]


def test_a_plain_function_gets_the_flags_of_the_built_in_recipes(cli, tmp_path):
    file = tmp_path / "prints.py"
    file.write_text("def build(o):\n    raise SystemExit(f'{o.preset} {o.lora} {o.upsampling}')")
    flags = ["--preset", "base", "--lora", "--upsampling", 4, 5, "--out", tmp_path / "run"]
    assert cli("train", f"{file}:build", "data", *flags)[0] == "base True (4, 5)"


def test_a_plain_functions_file_does_not_run_before_it_is_needed(cli, tmp_path):
    file = tmp_path / "needs_a_rank.py"
    file.write_text("raise SystemExit('it ran')\ndef build(options): ...")
    status, text, _ = cli("train", f"{file}:build", "--help")
    assert status == 0
    assert "--preset" in text


def test_own_flags_may_stand_before_the_recipe(cli, run, tones):
    status, _, messages = cli("train", "--cell", "lstm", SPEC, tones, "--out", run)
    assert status == 2
    assert "--cell was gru, not lstm" in messages


def test_a_study_notices_a_flag_that_went_back_to_its_default(cli, tones, tmp_path):
    command = ["study", SPEC, tones, "--test", tones, "--out", tmp_path]
    command += ["--precisions", "fp32", "--seeds", 1, "--steps", 1, "--workers", 0]
    first_run = ["--hidden-size", 8, "--steps", 1, *QUICK, "--out", tmp_path / "fp32-seed-0"]
    assert cli("train", SPEC, tones, *first_run)[0] == 0
    status, _, messages = cli(*command, "--hidden-size", 64)
    assert status == 2
    assert "--hidden-size was 8, not 64" in messages


def test_a_run_folder_cannot_by_itself_have_code_run(cli, run, tones, tmp_path, monkeypatch):
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "someone-else"))
    clip = tones.parent / "clip0.wav"
    for command in ("transcribe", "embed"):
        assert "If you trust it" in cli(command, run, clip)[2]
        assert cli(command, run, clip, "--recipe", SPEC)[0] == 0


def test_own_flags_are_in_the_help_and_in_the_runs_config(cli, run):
    _, text, _ = cli("train", SPEC, "--help")
    assert "--cell {lstm,gru}" in text
    assert "(default: 64)" in text
    assert "--lora" not in text
    stored = json.loads((run / "config.json").read_text())["options"]
    assert (stored["hidden_size"], stored["cell"], stored["weight_decay"]) == (48, "gru", 0.01)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ([], 0, "Training 0.04 M parameters"),
        (["--hidden-size", 64], 2, "another model: --hidden-size was 48, not 64"),  # its default
        (["--weight-decay", 0], 2, "--weight-decay was 0.01, not 0"),
        (["--hidden-size", 0], 2, "--hidden-size must be more than 0"),
    ],
)
def test_a_resume_treats_own_flags_as_they_are_declared(cli, run, tones, flags, status, message):
    found, _, messages = cli("train", SPEC, tones, "--out", run, *flags)
    assert found == status
    assert message in messages


def test_from_brings_the_models_fixed_flags_unless_they_are_given(cli, run, tones, tmp_path):
    command = ["train", SPEC, tones, "--from", run, *QUICK, "--steps", 1]
    status, _, messages = cli(*command, "--out", tmp_path / "new")
    stored = json.loads((tmp_path / "new/config.json").read_text())["options"]
    assert status == 0
    assert f"Taking --hidden-size from {run}: 48" in messages
    assert (stored["hidden_size"], stored["cell"]) == (48, "gru")

    status, _, messages = cli(*command, "--hidden-size", 64, "--out", tmp_path / "other")
    assert status == 2
    assert "do not fit the model" in messages


def test_a_recogniser_gets_transcripts_and_a_wer(cli, run, tones, tmp_path, monkeypatch):
    clip = tones.parent / "clip0.wav"
    assert cli("transcribe", run, clip)[1].startswith(f"{clip}\t")

    monkeypatch.setattr(registry.spec(SPEC).loaded, "transcribe", lambda *_: "Do, re!")
    listed = tmp_path / "list.csv"
    other = tones.parent / "clip1.wav"
    listed.write_text(f"path,text\n{clip},do re\n{other},do mi fa\ngone.wav,do\n")
    _, out, messages = cli("evaluate", run, listed, "--json", "--errors", tmp_path / "errors.txt")
    scores = json.loads(out)
    assert (scores["wer"], scores["utterances"], scores["left_out"]) == (40, 2, 1)
    assert "loss" not in scores
    assert "gone: the file does not exist" in messages
    assert "REF do mi fa" in (tmp_path / "errors.txt").read_text()


def test_an_embedder_and_an_exporter_get_their_commands(cli, run, tones, tmp_path):
    clips = [tones.parent / "clip0.wav", tones.parent / "clip1.wav"]
    assert cli("embed", run, *clips, "--out", tmp_path / "both.npy")[0] == 0
    assert np.load(tmp_path / "both.npy").shape == (2, 48)

    assert cli("export", run, "--out", tmp_path / "exported")[0] == 0
    exported = load_file(tmp_path / "exported/weights.safetensors")
    best = load_file(max(run.glob("checkpoints/*")) / "model.safetensors")
    assert exported["head.weight"].equal(best["head.weight"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("speak {run} hello --out {tmp}/a.wav", "not a kind of synthesizer"),
        ("vocode {run} {clip} --out {tmp}/a.wav", "not a kind of vocoder"),
        ("transcribe {run} {clip} --format srt", "gives text without times"),
        (
            "transcribe {run} {clip} --beam 5",
            "--beam is for conformer, conformer-mmi, conformer-rnnt",
        ),
        ("transcribe {run} {clip} --language de", "--language is for wav2vec2, whisper"),
    ],
)
def test_what_a_model_cannot_do_is_refused(cli, run, tones, tmp_path, line, cause):
    words = line.format(run=run, tmp=tmp_path, clip=tones.parent / "clip0.wav").split()
    status, _, messages = cli(*words)
    assert status == 2
    assert cause in messages


HEADER = """
from dataclasses import dataclass
from halfstep import *
"""
MISTAKES = {
    "@dataclass(frozen=True, kw_only=True)": """
        class Mine(RunOptions):
            size: int = flag(1, help="")
        SPEC = RecipeSpec(options=Mine, build=print)
    """,
    "Mine.width is not a field": """
        class Mine(RunOptions):
            width: int = 3
        SPEC = RecipeSpec(options=Mine, build=print)
    """,
    "Mine.sizes cannot be a flag": """
        @dataclass(frozen=True, kw_only=True)
        class Mine(RunOptions):
            sizes: dict | None = flag(None, help="")
        SPEC = RecipeSpec(options=Mine, build=print)
    """,
    "its default must be False": """
        @dataclass(frozen=True, kw_only=True)
        class Mine(RunOptions):
            bias: bool = flag(True, help="")
        SPEC = RecipeSpec(options=Mine, build=print)
    """,
    "declares 'devices', which 'halfstep train' has too": """
        @dataclass(frozen=True, kw_only=True)
        class Mine(RunOptions):
            devices: int = flag(1, help="")
        SPEC = RecipeSpec(options=Mine, build=print)
    """,
    "must define: create, transcribe": """
        class Loaded(Recogniser): ...
        SPEC = RecipeSpec(options=RunOptions, build=print, loaded=Loaded)
    """,
    "Did you mean 'SPECS'": "SPECS = RecipeSpec(options=RunOptions, build=print)",
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_in_a_spec_is_named_before_training(cli, tmp_path, cause):
    file = tmp_path / "mistaken.py"
    file.write_text(HEADER + textwrap.dedent(MISTAKES[cause]))
    status, _, messages = cli("train", f"{file}:SPEC", "data", "--out", tmp_path / "run")
    assert status == 2
    assert cause in messages


TOY_OPTIONS = """
from dataclasses import dataclass
from halfstep.engine.options import RunOptions
from halfstep.runtime.flags import flag

@dataclass(frozen=True, kw_only=True)
class HumOptions(RunOptions):
    seconds: float = flag(0.5, help="How long it hums.", on_resume="fixed")
"""
TOY_RECIPE = """
import numpy as np
import torch
from halfstep import Examples, Recipe, RecipeSpec, Synthesizer
from halfstep.recipes.hum.options import HumOptions

def build(options):
    model = torch.nn.Linear(1, 1)
    return Recipe(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        loss=lambda model, batch: model(batch).square().mean(),
        data=Examples(torch.ones(4, 1), [1.0] * 4, torch.stack),
    )

class Hummer(Synthesizer):
    @classmethod
    def create(cls, folder, options):
        hummer = cls()
        hummer.model = torch.nn.Linear(1, 1)
        hummer.seconds = options.seconds
        return hummer

    def speak(self, text, seed):
        return np.full(int(8000 * self.seconds), 0.1, np.float32), 8000

SPEC = RecipeSpec(options=HumOptions, build=build, loaded=Hummer)
"""


def test_a_built_in_recipe_is_one_folder_and_one_line_in_the_registry(cli, tmp_path, monkeypatch):
    folder = tmp_path / "recipes" / "hum"
    folder.mkdir(parents=True)
    (folder / "options.py").write_text(TOY_OPTIONS)
    (folder / "recipe.py").write_text(TOY_RECIPE)
    search_path = [*halfstep.recipes.__path__, str(folder.parent)]
    monkeypatch.setattr(halfstep.recipes, "__path__", search_path)
    monkeypatch.setitem(registry.BUILT_IN, "hum", registry.BuiltIn("hum", "HumOptions"))

    run = tmp_path / "run"
    assert cli("train", "hum", "--seconds", 2, "--steps", 2, *QUICK, "--out", run)[0] == 0
    assert cli("speak", run, "hello", "--out", tmp_path / "hum.wav")[0] == 0
    assert soundfile.info(tmp_path / "hum.wav").duration == 2
    assert "--seconds is for hum, not whisper" in cli("train", "whisper", "--seconds", 2)[2]


@pytest.mark.parametrize("package", ["cli", "commands"])
def test_the_commands_name_no_recipe(package):
    names = re.compile("|".join(registry.BUILT_IN), re.IGNORECASE)
    for path in (ROOT / "src/halfstep" / package).rglob("*.py"):
        other_programs = r"faster-whisper|whisper\.cpp"
        assert not names.findall(re.sub(other_programs, "", path.read_text())), path
