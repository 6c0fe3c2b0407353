"""Printing and command lines under other encodings and other shells."""

import os
import shlex
import subprocess
import sys

import pytest
from systems import pretend

from halfstep import UsageError
from halfstep.runtime.system import extras, shell

TEXT = "café щи 你好"


def printed(text, **environment):
    """Return the bytes that a new process writes into a pipe for this text."""
    setup = "from halfstep.runtime.system import console; console.configure_output_encoding()"
    code = f"{setup}; print({text!a})"
    inherited = dict(os.environ)
    inherited.pop("PYTHONIOENCODING", None)
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=inherited | environment).rstrip()


def test_a_pipe_gets_utf8_whatever_the_locale():
    legacy = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert printed(TEXT, **legacy) == TEXT.encode()


def test_a_chosen_code_page_gets_escapes_for_what_it_lacks():
    assert printed(TEXT, PYTHONIOENCODING="cp1252") == b"caf\xe9 \\u0449\\u0438 \\u4f60\\u597d"


def test_a_file_name_that_is_not_text_is_printed_as_it_is():
    assert printed("caf\udce9.wav", PYTHONIOENCODING="utf-8:strict") == b"caf\xe9.wav"


@pytest.mark.parametrize(
    ("platform", "line"),
    [
        ("linux", r"halfstep 'runs\a' 'my run' 'transformers>=5'"),
        ("win32", r'halfstep runs\a "my run" "transformers>=5"'),
    ],
)
def test_commands_are_quoted_for_the_systems_shell(monkeypatch, platform, line):
    pretend(monkeypatch, platform, shell)
    assert shell.command("halfstep", r"runs\a", "my run", "transformers>=5") == line


def test_wildcards_are_expanded_where_the_shell_does_not(tmp_path, monkeypatch):
    for name in ("[1] b.wav", "[1] a.wav", "1 c.wav"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    given = ["transcribe", "[1]*.wav", "Really?"]
    pretend(monkeypatch, "win32", shell)
    assert shell.expand_wildcards(given) == ["transcribe", "[1] a.wav", "[1] b.wav", "Really?"]
    pretend(monkeypatch, "linux", shell)
    assert shell.expand_wildcards(given) == given


@pytest.mark.parametrize(
    ("present", "installer"),
    [
        ({"pip", "uv"}, [sys.executable, "-m", "pip", "install"]),
        ({"uv"}, ["uv", "pip", "install", "--python", sys.executable]),
        (set(), ["pip", "--python", sys.executable, "install"]),
    ],
)
def test_a_missing_extra_is_installed_into_this_python(monkeypatch, present, installer):
    pretend(monkeypatch, "linux", shell)
    monkeypatch.setattr(extras.importlib.metadata, "distributions", lambda name: present & {name})
    monkeypatch.setattr(extras.shutil, "which", lambda name: name in present)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(UsageError, match="LoRA needs peft") as refusal:
        extras.require("peft", "LoRA", "'transformers>=5' peft")
    command = str(refusal.value).partition("Run: ")[2]
    assert shlex.split(command) == [*installer, "transformers>=5", "peft"]


def test_naming_the_installer_leaves_the_compilers_setuptools_importable():
    ask = "from halfstep.runtime.system import extras; extras.install_command('peft')"
    code = f"{ask}; import setuptools"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
