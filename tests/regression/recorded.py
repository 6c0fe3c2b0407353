"""The trainings whose results are stored, and how they are run and read.

This folder uses the command, ``halfstep.__all__`` and the files of a run folder, and nothing else,
so it holds whatever becomes of the private modules. ``scripts/record_release.py`` wrote its data.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import halfstep
from halfstep.cli.main import main

FORMATS = Path(__file__).resolve().parents[1] / "formats"
STORED = FORMATS / "1-runs"
MODELS = FORMATS / "1-recipes"
TONES = FORMATS / "1/data/list.csv"
VOICES = MODELS / "data/list.csv"

CURVE_STEPS = 20
SAVED_STEP = 5
"""In the middle of an epoch, so that a resume needs the position in it."""
LAST_STEP = 10


@dataclasses.dataclass(frozen=True)
class Case:
    recipe: str
    flags: tuple[object, ...]
    data: Path = TONES

    def start(self, run, *flags):
        return succeed("train", self.recipe, self.data, *self.flags, *_place(run), *flags)

    def resume(self, run, *flags):
        """With none of the settings, which the run must remember."""
        return succeed("train", self.recipe, self.data, *_place(run), *flags)


_TINY = ("--preset=tiny", "--batch-seconds=1.4")
_WAV2VEC2 = ("--from", MODELS / "wav2vec2", "--batch-seconds=1.4")
_WHISPER = ("--from", MODELS / "whisper", "--batch-seconds=1.4")
_WAVERNN = ("--preset=tiny", "--batch-seconds=0.2")
CASES = {
    "conformer": Case("conformer", _TINY),
    "conformer-mmi": Case(
        "conformer-mmi", (*_TINY, "--lexicon", FORMATS / "1-mmi/model/lexicon.txt")
    ),
    "wav2vec2": Case("wav2vec2", _WAV2VEC2),
    "wav2vec2-lora": Case("wav2vec2", (*_WAV2VEC2, "--lora-rank=2")),
    "whisper": Case("whisper", _WHISPER),
    "whisper-lora": Case("whisper", (*_WHISPER, "--lora")),
    "tacotron2": Case("tacotron2", _TINY),
    "tacotron": Case("tacotron", (*_TINY, "--encoder", MODELS / "speaker-encoder")),
    "wavernn": Case("wavernn", _WAVERNN),
    "wavernn-mol": Case("wavernn", (*_WAVERNN, "--mode=mol")),
    "speaker-encoder": Case("speaker-encoder", ("--preset=tiny", "--batch-seconds=5.4"), VOICES),
}


def _place(run):
    return "--out", run, "--workers=0", "--device=cpu"


def command(*words):
    """Runs the command in this process, and gives its status, output and messages."""
    out = io.StringIO()
    messages = io.StringIO()
    status = 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(messages):
        try:
            main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
    return status, out.getvalue(), messages.getvalue()


def succeed(*words):
    status, out, messages = command(*words)
    assert not status, messages
    return out + messages


def stored(name):
    return json.loads((STORED / name).read_text(encoding="utf-8"))


def log(path):
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return [json.loads(line) for line in text.splitlines()]


def events(run, kind):
    return [event for event in log(run / "events.jsonl") if event["kind"] == kind]


def curves(run):
    steps = [line for line in log(run / "metrics.jsonl") if "step_seconds" in line]
    names = ("loss", "grad_norm", "lr", "audio_seconds")
    return {name: [line[name] for line in steps] for name in names}


def saved_state(run):
    """``state.run`` of the newest checkpoint."""
    newest = max(run.glob("checkpoints/step-*"))
    return json.loads((newest / "state.json").read_text(encoding="utf-8"))["state"]["run"]


def draws():
    """A sample of the random numbers that weights, masks and augmentation are made of."""
    ones = torch.ones(64)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        parts = [
            torch.rand(64),
            torch.randn(64),
            torch.randint(1 << 20, (64,)),
            torch.bernoulli(ones / 2),
            torch.nn.functional.dropout(ones),
        ]
    generator = np.random.default_rng(0)
    parts.append(generator.random(64))
    parts.append(generator.normal(size=64))
    parts.append(generator.permutation(64))
    return [float(np.asarray(part) @ np.arange(64)) for part in parts]


def assert_same_curves(found, wanted, loss=1e-4, grad_norm=2e-3):
    """``loss`` and ``grad_norm`` are tolerances: relative, or absolute for figures under 1.

    Other instruction sets and thread counts move fp32's loss by up to 2.3e-6, and its gradient's
    norm by 9e-5. Muon without its Nesterov term moves the Conformer's by 7e-3 and 5e-2.
    """
    assert found["lr"] == pytest.approx(wanted["lr"], rel=1e-9)
    if draws() != pytest.approx(stored("draws.json"), rel=1e-4):
        pytest.skip("this PyTorch or NumPy draws other numbers from a seed")
    assert found["audio_seconds"] == pytest.approx(wanted["audio_seconds"], rel=1e-6)
    assert found["loss"] == pytest.approx(wanted["loss"], rel=loss, abs=loss)
    assert found["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=grad_norm, abs=grad_norm)


def offered(*words):
    """The flags that a command's help lists, each with the choices shown for it.

    A flag that is only mentioned, in the text about another, is indented further.
    """
    text = re.sub(r"\x1b\[[0-9;]*m", "", succeed(*words, "--help"))
    listed = re.findall(r"^[│| ] {1,3}(?:-\w, )?(--[\w-]+)(?:[ =]\[?\{(.*?)\})?", text, re.M)
    return {flag: choices.split(",") if choices else [] for flag, choices in listed}


def positionals(*words):
    """The names of a command's own arguments in its usage, in order."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", succeed(*words, "--help"))
    usage = text.partition("\n\n")[0].partition(words[0])[2]
    usage = re.sub(r"\[(-[^\]]*|OPTIONS|FLAGS)\]+|--[\w-]+ \S+", "", usage)
    return re.findall(r"\{.*?\}|[A-Z]+", usage)


def parameters(function):
    """Each parameter's name, kind and default. A default that is a function is not named."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        entry = {"name": parameter.name, "kind": parameter.kind.name}
        if parameter.default is not parameter.empty:
            is_function = inspect.isfunction(parameter.default)
            entry["default"] = "a function" if is_function else repr(parameter.default)
        found.append(entry)
    return found


def library():
    """What ``halfstep.__all__`` offers, by name, with members as ``Class.member``."""
    found = {}
    for name in halfstep.__all__:
        thing = getattr(halfstep, name)
        is_error = inspect.isclass(thing) and issubclass(thing, BaseException)
        takes_a_message = is_error and not inspect.isfunction(thing.__init__)
        found[name] = {"parameters": [] if takes_a_message else parameters(thing)}
        if inspect.isclass(thing):
            found[name]["bases"] = _public_bases(thing)
            found |= {f"{name}.{key}": entry for key, entry in _members(thing).items()}
    return found


def _public_bases(kind):
    bases = kind.__mro__[1:-1]
    return [
        b.__name__ for b in bases if b.__module__ == "builtins" or hasattr(halfstep, b.__name__)
    ]


def _members(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    found = {field.name: {} for field in fields if not field.name.startswith("_")}
    inherited = {*dir(BaseException), *dir(SystemExit), *dir(tuple)} - {"count"}
    for name in dir(kind):
        is_public = not name.startswith("_") or name in ("__enter__", "__exit__")
        if is_public and name not in inherited and name not in found:
            member = getattr(kind, name)
            is_method = inspect.isfunction(member) and not name.startswith("_")
            found[name] = {"parameters": parameters(member)[1:]} if is_method else {}
    return found
