"""The ``halfstep`` program: finds the command, and turns errors into a message and a status."""

import errno
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from halfstep.cli.completion import Completion
from halfstep.cli.parsing import parse
from halfstep.commands.align import Align
from halfstep.commands.average import Average
from halfstep.commands.check import Check
from halfstep.commands.demo import Demo
from halfstep.commands.doctor import Doctor
from halfstep.commands.embed import Embed
from halfstep.commands.evaluate import Evaluate
from halfstep.commands.export import Export
from halfstep.commands.import_ import Import
from halfstep.commands.lm import Lm
from halfstep.commands.replay import Replay
from halfstep.commands.report import Report
from halfstep.commands.shared.command import Command
from halfstep.commands.speak import Speak
from halfstep.commands.study import Study
from halfstep.commands.train import Train
from halfstep.commands.transcribe import Transcribe
from halfstep.commands.vocode import Vocode
from halfstep.runtime.errors import TrainingError, UsageError, unknown_name_error
from halfstep.runtime.system import shell
from halfstep.runtime.system.console import (
    configure_output_encoding,
    is_main_process,
    print_aside,
    printable,
)
from halfstep.runtime.version import VERSION

_IN_ORDER: tuple[type[Command], ...] = (
    Demo,
    Check,
    Align,
    Train,
    Doctor,
    Study,
    Evaluate,
    Transcribe,
    Lm,
    Speak,
    Vocode,
    Embed,
    Average,
    Import,
    Export,
    Replay,
    Report,
    Completion,
)
COMMANDS = {command.name: command for command in _IN_ORDER}

_PATH_REMEDIES = {
    errno.EACCES: "Check who may open it, and each folder above it.",
    errno.ENAMETOOLONG: "Give a shorter path.",
}
"""Even asking whether a path exists can fail in these ways."""
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_TRAINING_FAILED = 1
_USAGE_MISTAKE = 2
_SIGINT = 130
_SIGPIPE = 141


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command line, by default the process's. A failure exits with its status."""
    configure_output_encoding()
    try:
        with _output_flushed():
            _run(shell.expand_wildcards(sys.argv[1:]) if arguments is None else arguments)
    except UsageError as error:
        _fail(error, _USAGE_MISTAKE)
    except TrainingError as error:
        _fail(error, _TRAINING_FAILED)
    except KeyboardInterrupt:
        _fail("Interrupted.", _SIGINT)
    except BrokenPipeError:  # as under `| head`
        sys.exit(_SIGPIPE)
    except OSError as error:
        if error.errno in _NO_ROOM:
            target = error.filename or "the output"
            _fail(f"Cannot write {target}: {error.strerror}. Make room for it.", _USAGE_MISTAKE)
        if not error.filename or error.errno not in _PATH_REMEDIES:
            raise
        remedy = _PATH_REMEDIES[error.errno]
        _fail(f"Cannot use {error.filename}: {error.strerror}. {remedy}", _USAGE_MISTAKE)


@contextmanager
def _output_flushed() -> Iterator[None]:
    """Flush standard output at the end, so that a failure is ours to report and not Python's."""
    try:
        yield
    finally:
        try:
            print(end="", flush=True)
        except OSError:
            # Python would try once more as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def _run(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help", "--version"):
        print(f"halfstep {VERSION}" if "--version" in arguments else _overview())
        return
    name, *words = arguments
    if name not in COMMANDS:
        raise unknown_name_error("command", name, COMMANDS)
    command, invocation = parse(COMMANDS[name], words)
    try:
        command.run(invocation)
    except (RuntimeError, MemoryError):
        from halfstep.runtime.system import memory  # only now, since it imports torch

        with memory.explaining_shortage(f"in halfstep {name}"):
            raise


def _overview() -> str:
    lines = [
        "usage: halfstep COMMAND ...",
        "",
        "Train speech models in automatic mixed precision that is safe, and never lose a run.",
        "",
    ]
    for name, command in COMMANDS.items():
        summary = (command.__doc__ or "").partition("\n")[0]
        lines.append(f"  {name:<12}{summary}")
    lines += ["", "'halfstep COMMAND --help' gives a command's flags, and '--version' the version."]
    return "\n".join(lines)


def _fail(message: object, status: int) -> NoReturn:
    if not is_main_process():
        time.sleep(3)  # rank 0 most often has the same to say, and the launcher then ends us
    print_aside(f"halfstep: {printable(message)}")
    sys.exit(status)
