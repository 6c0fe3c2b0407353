"""The manual's commands and examples, run as they are written but at the ``tiny`` preset."""

import csv
import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import openpyxl
import pytest
import torch
from checkpoints import save_ctc, save_whisper
from ctc_checkpoints import save_parakeet
from foreign import ge2e, nvidia, sv2tts_synthesizer, wavernn
from foreign_hifigan import Discriminators, Generator, adamw, save_generator, save_training
from support import ROOT

import halfstep
from halfstep.cli import main
from halfstep.cli.parsing import parse
from halfstep.recipes import registry
from halfstep.recipes.common.options import DEFAULT_RECOGNISER
from halfstep.recipes.registry import BUILT_IN

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
SOUNDS = "one.wav two.flac a.wav b.wav sample.wav recording.wav recording.m4a talk.m4a a.mp3"
# What a page takes from the pages before it.
GIVEN = {"report.md": ["run", "other"]}


class Block(NamedTuple):
    code: str
    is_run: bool
    """False after the comment ``<!-- not run -->``, and for those of ``test_programs.py``."""


def blocks(page, language):
    pattern = rf"(<!-- (?:not run|program) -->\n)?```{language}\n(.*?)```"
    matches = re.findall(pattern, page.read_text(), re.DOTALL)
    return [Block(code, is_run=not comment) for comment, code in matches]


def commands(code):
    """The arguments of each halfstep command in a shell block, without any redirection."""
    found = []
    for line in code.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if ">" in words:
            words = words[: words.index(">")]
        if words[:1] == ["halfstep"]:
            found.append(words[1:])
    return found


def having(test):
    return pytest.mark.parametrize("page", list(filter(test, PAGES)), ids=lambda page: page.name)


@having(lambda page: any(commands(code) for code, _ in blocks(page, "sh")))
def test_the_real_parser_takes_every_command(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    for name, *rest in (words for code, _ in blocks(page, "sh") for words in commands(code)):
        if not name.startswith("--") and "--help" not in rest:
            command, _ = parse(main.COMMANDS[name], rest)
            assert command.name == name


@having(lambda page: True)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.fixture
def desk(tmp_path, monkeypatch, voices):
    """A folder with all the files that the manual names. Tiny models stand in for the hub's."""
    shutil.copytree(voices.parent, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for name in ("my_corpus", "corpus", "test_corpus", "DATA"):
        shutil.copytree(voices.parent, name)
        Path(name, "list.csv").rename(Path(name, "metadata.csv"))
    for name in ("my_list.csv", "my_test_list.csv", "train.csv", "dev.csv"):
        Path(name).write_text(
            "\n".join(voices.read_text().splitlines()[: 4 if "test" in name else 41])
        )
    book = openpyxl.Workbook()
    for row in csv.reader(voices.read_text().splitlines()):
        book.active.append(row)
    book.save("my_list.xlsx")
    Path("my_text.txt").write_text("do re mi\nfa so\n")
    for name in SOUNDS.split():
        shutil.copyfile("clip0.wav", name)
    shutil.copytree(ROOT / "examples", "examples")
    save_ctc(DEFAULT_RECOGNISER)
    save_parakeet(Path("nvidia/parakeet-ctc-0.6b"))
    for size in ("tiny", "small"):
        save_whisper(Path("openai", f"whisper-{size}"))
    torch.save({"state_dict": nvidia()}, "checkpoint_50000")
    generator = Generator()
    discriminators = Discriminators()
    save_generator(Path("hifi-gan"), generator)
    save_training(Path("hifi-gan"), discriminators, adamw(generator), adamw(discriminators))
    for name, weights in (
        ("encoder", ge2e),
        ("synthesizer", sv2tts_synthesizer),
        ("vocoder", wavernn),
    ):
        torch.save({"model_state": weights()}, f"{name}.pt")


def shrunk(words):
    """The command with its wildcards expanded, and with flags that make it take seconds."""
    words = [str(path) for w in words for path in (Path().glob(w) if "*" in w else [w])]
    command = words[0]
    if command in ("train", "study", "doctor"):
        has_presets = words[1] in BUILT_IN and "preset" in registry.own_flags(words[1])
        if has_presets and "--from" not in words:
            words += ["--preset", "tiny"]
    if command in ("train", "study"):
        words += ["--steps=3", "--save-every-steps=1", "--workers=0"]
    if command == "study":
        words += ["--seeds", "1", "--memory-limit", "10MB"]
    return words


@pytest.mark.slow
@having(lambda page: any(commands(code) for code, runs in blocks(page, "sh") if runs))
def test_the_commands_run(page, desk, cli):
    for name in GIVEN.get(page.name, ()):
        cli(*shrunk(["train", "conformer", "my_list.csv", "--out", name]))
    for code in (code for code, runs in blocks(page, "sh") if runs):
        for words in commands(code):
            if words[0] == "import":  # as an alternative to training, it takes the same folder
                shutil.rmtree(words[words.index("--out") + 1], ignore_errors=True)
            status, _, said = cli(*shrunk(words))
            assert status == 0, f"{shlex.join(words)}\n{said}"


@pytest.mark.parametrize("page", ["README.md", "docs/library.md"])
def test_the_python_examples_train(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rows = [{"x": torch.randn(4), "y": n % 3} for n in range(8)]
    names = {
        "F": torch.nn.functional,
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 5),
        "loss_fn": lambda model, batch: model(batch["x"]).square().mean(),
        "loader": torch.utils.data.DataLoader(rows, 4),
        "dataset": rows,
        "seconds": [100.0] * len(rows),
        "collate": torch.utils.data.default_collate,
        "Examples": halfstep.Examples,
    }
    for code, is_run in blocks(ROOT / page, "python"):
        if not is_run:
            continue
        before = model.weight.clone()
        exec(code.replace("workers=4", "workers=0"), names)
        assert names["report"].applied and not model.weight.equal(before)
