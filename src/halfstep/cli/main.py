"""Parsing the command line, and turning errors into one message and an exit status."""

import errno
import os
import sys
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from halfstep.cli import completion, config_file, models, report, speech, study, training
from halfstep.cli.parsing import parse
from halfstep.runtime.errors import TrainingError, UsageError, unknown
from halfstep.runtime.system import shell
from halfstep.runtime.system.console import is_first_process, say, write_any_text
from halfstep.runtime.version import VERSION

COMMANDS: dict[str, Any] = {
    "demo": training.Demo,
    "check": training.Check,
    "train": training.Train,
    "doctor": training.Doctor,
    "study": study.Study,
    "evaluate": models.Evaluate,
    "transcribe": models.Transcribe,
    "lm": models.Lm,
    "speak": speech.Speak,
    "vocode": speech.Vocode,
    "embed": speech.Embed,
    "average": models.Average,
    "import": speech.Import,
    "export": models.Export,
    "replay": models.Replay,
    "report": report.Report,
    "completion": completion.Completion,
}
_GREEDY_FLAGS = ("--valid", "--test", "--voice", "--mels-of", "--precisions", "--upsampling")
_PATH_REMEDIES = {
    errno.EACCES: "Check who may open it, and each folder above it.",
    errno.ENAMETOOLONG: "Give a shorter path.",
}
"""Even asking whether a path exists can fail in these ways."""


def _overview() -> str:
    lines = [f"  {name:<12}{kind.__doc__.splitlines()[0]}" for name, kind in COMMANDS.items()]
    return "\n".join(
        [
            "usage: halfstep COMMAND ...\n",
            "Train speech models at the fastest precision that is safe, and never lose a run.\n",
            *lines,
            "\n'halfstep COMMAND --help' gives a command's flags, and '--version' the version.",
        ]
    )


def run(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help", "--version"):
        print(f"halfstep {VERSION}" if "--version" in arguments else _overview())
        return
    name, rest = arguments[0], list(arguments[1:])
    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    if name in ("train", "study"):
        rest = config_file.expand(rest, COMMANDS[name])
    try:
        command = parse(name, COMMANDS[name], rest)
    except SystemExit as stop:
        if stop.code and (hint := _hint(name, rest)):
            raise UsageError(hint) from None
        raise
    if getattr(command, "data", None) == () and (hint := _hint(name, rest)):
        say(hint)
    command.run(arguments)


def _hint(name: str, words: Sequence[str]) -> str | None:
    """For mistakes whose cause the parser does not name."""
    is_plain = [not word.startswith("-") for word in words]
    for at, word in enumerate(words):
        if (
            word in _GREEDY_FLAGS
            and not any(is_plain[:1])
            and is_plain[at + 1 : at + 3] == [True] * 2
        ):
            return f"{word} takes all the words after it. Put it after the command's own arguments."
    if name == "speak" and is_plain[:3] == [True] * 3:
        return "Put the text in quotes."
    return None


def _fail(message: object, status: int) -> NoReturn:
    if not is_first_process():
        time.sleep(3)  # rank 0 most often has the same to say, and the launcher then ends us
    print(f"halfstep: {message}", file=sys.stderr, flush=True)
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> None:
    write_any_text()
    try:
        run(shell.expanded(sys.argv[1:]) if arguments is None else arguments)
    except UsageError as error:
        _fail(error, 2)
    except TrainingError as error:
        _fail(error, 1)
    except KeyboardInterrupt:
        _fail("Interrupted.", 130)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        if not error.filename or error.errno not in _PATH_REMEDIES:
            raise
        _fail(f"Cannot use {error.filename}: {error.strerror}. {_PATH_REMEDIES[error.errno]}", 2)
