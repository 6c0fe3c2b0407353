import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from typing import Literal

import pytest
from support import finish, start

from halfstep.cli.main import COMMANDS
from halfstep.cli.suggestions import suggest
from halfstep.commands.shared.command import Command
from halfstep.recipes.registry import BUILT_IN
from halfstep.runtime.flags import flag


def offered(line, commands=COMMANDS):
    found = suggest(commands, line.split(" "))
    return "files" if found is None else list(found)


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("", list(COMMANDS)),
        ("tra", ["train", "transcribe"]),
        ("--v", ["--version"]),
        ("nothing ", []),
        ("train ", list(BUILT_IN)),
        ("train --lora --steps 3 whi", ["whisper"]),
        ("train my_", "files"),
        ("train conformer ", "files"),
        ("train conformer a b --out ", "files"),
        ("train conformer --precision f", ["fp32", "fp16"]),
        ("train conformer --precision=b", ["bf16"]),
        ("train conformer --preset tiny --pre", ["--precision"]),
        ("train conformer --steps ", []),
        ("train whisper --lo", ["--lora", "--lora-rank"]),
        ("train conformer --lo", []),
        ("check data --recipe wave", ["wavernn"]),
        ("evaluate run data --split t", ["train", "test"]),
        ("average run ", ["--out", "--last", "--help"]),
    ],
)
def test_a_line_is_offered_what_can_come_next(line, wanted):
    assert offered(line) == wanted


@pytest.mark.parametrize("command", [*COMMANDS, *(f"train {recipe}" for recipe in BUILT_IN)])
def test_the_flags_are_those_of_the_help(cli, command):
    _, text, _ = cli(*command.split(), "--help")
    in_help = re.findall(r"^[│| ] (?:-h, )?(--\w[\w-]*)", text, re.MULTILINE)
    assert set(offered(f"{command} --")) == set(in_help)


@dataclass(frozen=True)
class Sing(Command):
    """Sing a song."""

    name = "sing"

    pitch_range: Literal["alto", "bass"] = flag("alto", help="How high. By default alto.")
    song: str = flag("", help="One of hymn, shanty or round.", suggestions=("lullaby",))


def test_a_new_command_completes_by_itself():
    assert suggest({"sing": Sing}, ["sing", "--p"]) == {"--pitch-range": "How high"}
    assert offered("sing --pitch-range ", {"sing": Sing}) == ["alto", "bass"]


def test_values_come_from_the_declaration_and_not_from_its_help():
    assert offered("sing --song ", {"sing": Sing}) == ["lullaby"]


def test_completing_does_not_run_a_users_recipe(tmp_path):
    recipe = tmp_path / "mine.py"
    recipe.write_text("raise SystemExit('it ran')")
    assert offered(f"train {recipe}:SPEC data --prec") == ["--precision"]


def test_completing_does_not_import_torch():
    arguments = ["completion", "bash", "--line", "halfstep train 'con"]
    output = finish(start("-X", "importtime", "-m", "halfstep", *arguments))
    assert output.startswith("conformer\t") and not re.search(r"\| +torch$", output, re.MULTILINE)


SHELLS = {
    "bash": (["--norc"], 'eval "$(halfstep completion bash)"'),
    "zsh": (["-f"], 'autoload compinit; compinit -u -D; eval "$(halfstep completion zsh)"'),
    "fish": (["--no-config"], "halfstep completion fish | source"),
}
# Prints its arguments, unless it is asked to complete.
PROGRAM = """#!/bin/sh
if [ "$1" = completion ]; then exec {python} -m halfstep "$@"; fi
printf '%s|' "$@" >>typed; echo >>typed
"""
KEYS = {
    "transc\tx": "transcribe|x|",
    "train spea\tmy\t--precision b\t--no-au\t": "train|speaker-encoder|my list.csv|--precision|"
    "bf16|--no-augment|",
    "train --preset=ti\t--config=se\t": "train|--preset=tiny|--config=settings.toml|",
}


@pytest.mark.slow
@pytest.mark.parametrize("shell", SHELLS)
def test_the_tab_key_in_a_real_shell(tmp_path, shell):
    if sys.platform == "win32" or not shutil.which(shell):
        pytest.skip(f"needs {shell} in a terminal")
    program = tmp_path / "bin" / "halfstep"
    program.parent.mkdir()
    program.write_text(PROGRAM.format(python=shlex.quote(sys.executable)))
    program.chmod(0o755)
    for name in ("my list.csv", "settings.toml"):
        (tmp_path / name).touch()
    flags, setup = SHELLS[shell]
    changes = {"PATH": f"{program.parent}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    lines = [setup, *(f"halfstep {keys}" for keys in KEYS), "exit", ""]
    subprocess.run(
        [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])", shell, *flags],
        input="\n".join(lines).encode(),
        cwd=tmp_path,
        env=os.environ | changes | {"TERM": "dumb"},
        timeout=120,
        check=True,
    )
    assert (tmp_path / "typed").read_text().splitlines() == list(KEYS.values())
