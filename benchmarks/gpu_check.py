"""``make gpu-check``: every test and benchmark that needs CUDA, offline, as one table.

The tests are those in tests/gpu/on_cuda with the marker ``gpu``, and the benchmarks are in
gpu_speed.py. It needs halfstep's dependencies, and pytest for the tests. A race is skipped without
its peer's package.
"""

import argparse
import importlib.util
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import torch
from gpu_outcome import Outcome, run_benchmark, run_test
from gpu_rig import Rig
from gpu_speed import BENCHMARKS

from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import say, table

TESTS = Path(__file__).resolve().parents[1] / "tests/gpu/on_cuda"
"""A file ``test_PART_on_cuda.py`` in it holds the tests of that part."""

PARTS = ("engine", "paths", "compile", "half", "race")
_PARTS_WITHOUT_TESTS = ("half", "race")

_ALIASES = {
    "paths_decoder_loops_equal_the_cpus_reference": "paths_decoder_loops_equal_the_cpus_plain_path",
    "paths_the_conformers_paths_equal_its_reference": (
        "paths_the_conformers_paths_equal_its_plain_code"
    ),
    "compile_compiled_blocks_agree_conformer": "compile_conformer",
    "compile_compiled_blocks_agree_wav2vec2": "compile_wav2vec2",
}
"""Other names that ``--only`` finds a check by."""

_OUTCOME_FILE = "outcome.json"


@dataclass(frozen=True)
class Check:
    """A test or a benchmark: one row of the table."""

    name: str
    """Its part, an underscore, and what it checks."""
    target: str
    """pytest's id of a test, or a key of ``BENCHMARKS``."""

    @property
    def part(self) -> str:
        """The group that it shares a time limit with."""
        return self.name.partition("_")[0]

    @property
    def title(self) -> str:
        """What it checks, in words."""
        return self.name.partition("_")[2].replace("_", " ")

    def matches(self, word: str) -> bool:
        """Say whether ``--only word`` picks it."""
        return word in self.name or word in _ALIASES.get(self.name, "")


class CannotListTests(Exception):
    """pytest is missing, or fails to import the tests. The message says which."""


class _TestLister:
    """A pytest plugin that makes a ``Check`` of each collected test."""

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        self.checks: list[Check] = []

    def pytest_collection_finish(self, session) -> None:
        """Name each test by its part, its function and its parameters other than the device."""
        for item in session.items:
            part = item.path.stem.removeprefix("test_").removesuffix("_on_cuda")
            function, _, bracketed = item.name.removeprefix("test_").partition("[")
            parameters = bracketed.removesuffix("]").split("-")
            others = [word for word in parameters if word not in ("", self.device_type)]
            name = "_".join([part, function, *others])
            self.checks.append(Check(name, target=f"{item.path}::{item.name}"))


def list_tests(device_type: str) -> list[Check]:
    """Have pytest collect the tests for a GPU, or their tiny variants for a CPU."""
    if importlib.util.find_spec("pytest") is None:
        raise CannotListTests(f"needs pytest. Run: {sys.executable} -m pip install pytest")
    import pytest

    lister = _TestLister(device_type)
    marker = "gpu" if device_type == "cuda" else "not gpu"
    flags = ["--collect-only", "--quiet", "--capture=no", "-p", "no:cacheprovider", "-m", marker]
    with redirect_stdout(io.StringIO()) as output:
        status = pytest.main([str(TESTS), *flags], plugins=[lister])
    if status != pytest.ExitCode.OK:
        say(output.getvalue())
        raise CannotListTests("pytest could not collect them: see its messages above")
    return lister.checks


def select(checks: list[Check], words: list[str]) -> list[Check]:
    """Pick the checks that have any of the words in their names, and order them by part."""
    chosen = [check for check in checks if any(map(check.matches, words))]
    return sorted(chosen, key=lambda check: PARTS.index(check.part))


def run_in_a_child(check: Check, rig: Rig, seconds: float) -> Outcome:
    """Run a check in a process of its own, for at most ``seconds``.

    A CUDA error spoils its whole process, and a check that hangs must not cost the table.
    """
    remedy = f"run it by --only {check.name}"
    if seconds <= 0:
        return Outcome("UNFINISHED", f"no time was left: {remedy}")
    outcome_file = rig.folder / _OUTCOME_FILE
    outcome_file.unlink(missing_ok=True)
    command = [sys.executable, __file__, "--device", rig.device_type]
    command += ["--child", check.target, rig.folder]
    try:
        child = subprocess.run(command, stdout=sys.stderr, timeout=seconds)
    except subprocess.TimeoutExpired:
        return Outcome("UNFINISHED", f"stopped after {seconds:.0f} s: {remedy}")
    if not outcome_file.exists():
        return Outcome("ERROR", f"its process ended with status {child.returncode}")
    return Outcome(*json.loads(outcome_file.read_text()))


def run_as_the_child(target: str, rig: Rig) -> None:
    """Run one check, and leave its outcome in the rig's folder for the parent."""
    outcome = run_benchmark(target, rig) if target in BENCHMARKS else run_test(target, rig.folder)
    (rig.folder / _OUTCOME_FILE).write_text(json.dumps(outcome))


def run_all(checks: list[Check], device_type: str, minutes: float) -> dict[Check, Outcome]:
    """Run the checks in order, giving each part ``minutes`` from the start of its first one."""
    outcomes = {}
    deadlines = {}
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(device_type, Path(folder))
        os.environ["HALFSTEP_CACHE"] = str(rig.folder / "cache")  # so that all is timed anew
        for check in checks:
            deadline = deadlines.setdefault(check.part, time.monotonic() + 60 * minutes)
            outcome = run_in_a_child(check, rig, seconds=deadline - time.monotonic())
            say(f"{check.part}: {check.title}: {outcome.result}: {outcome.finding}")
            outcomes[check] = outcome
    return outcomes


def describe_machine(device_type: str) -> str:
    """Return one line with the hardware and the versions, for a bug report."""
    device = hardware.pick_device(device_type)
    facts = hardware.describe(device)
    if device_type == "cuda":
        facts |= {
            "GPUs": torch.cuda.device_count(),
            "memory": f"{torch.cuda.get_device_properties(device).total_memory / 1e9:.0f} GB",
            "CUDA": torch.version.cuda,
            "cuDNN": torch.backends.cudnn.version(),
            "host": hardware.processor().name,
        }
    return ", ".join(f"{name} {value}" for name, value in facts.items())


def outcome_table(outcomes: dict[Check, Outcome]) -> str:
    """Return the Markdown table, with a row for each check."""
    rows = [("part", "check", "result", "finding")]
    for check, outcome in outcomes.items():
        rows.append((check.part, check.title, outcome.result, outcome.finding.replace("|", "/")))
    return table(rows)


def parse_arguments() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device",
        choices=("cuda", "cpu"),
        default="cuda",
        help="cpu runs the checks' own logic at a tiny size",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        default=[""],
        metavar="WORD",
        help=f"the checks with one of these in their names, such as a part: {', '.join(PARTS)}",
    )
    parser.add_argument("--minutes", type=float, default=9, help="the most that each part may take")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> None:
    """Run the chosen checks, print the table, and fail if a row does."""
    arguments = parse_arguments()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} sees no GPU, so nothing was checked.")
    if arguments.child:
        target, folder = arguments.child
        run_as_the_child(target, Rig(arguments.device, Path(folder)))
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic matmuls
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # this Python's plugins may be anyone's

    outcomes = {}
    tests = []
    if not all(word.startswith(_PARTS_WITHOUT_TESTS) for word in arguments.only):
        try:
            tests = list_tests(arguments.device)
        except CannotListTests as problem:
            say(f"The tests are not run, only the benchmarks: {problem}")
            outcomes[Check("tests_all", target="")] = Outcome("ERROR", str(problem))

    checks = [*tests, *(Check(name, target=name) for name in BENCHMARKS)]
    chosen = select(checks, arguments.only)
    if not chosen and not outcomes:
        names = ", ".join(check.name for check in checks)
        sys.exit(f"No check has that in its name. They are: {names}.")

    outcomes |= run_all(chosen, arguments.device, arguments.minutes)
    print(describe_machine(arguments.device), outcome_table(outcomes), sep="\n\n")
    if any(outcome.is_failure for outcome in outcomes.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
