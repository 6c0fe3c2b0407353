"""``make gpu-check``: every test and benchmark that needs CUDA, offline, as tables.

Its first part, ``speed``, is the races of gpu_races.py. Then come the tests in tests/gpu/on_cuda
with the marker ``gpu``, and the benchmarks of gpu_speed.py. It needs halfstep's dependencies, and
pytest for the tests. A race is skipped without its peer's package.
"""

import argparse
import importlib.util
import io
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gpu_races
import torch
from gpu_outcome import Outcome, run_benchmark, run_tests
from gpu_rig import Rig
from gpu_speed import BENCHMARKS
from race import Setup

from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import say, table

TESTS = Path(__file__).resolve().parents[1] / "tests/gpu/on_cuda"
"""A file ``test_PART_on_cuda.py`` in it holds the tests of that part."""

FIRST_PART = "speed"
"""All ``race`` and ``half`` checks of the recipes. ``speed_RECIPE`` names those of one."""

_ALIASES = {
    "paths_decoder_loops_equal_the_cpus_reference": "paths_decoder_loops_equal_the_cpus_plain_path",
    "paths_the_conformers_paths_equal_its_reference": (
        "paths_the_conformers_paths_equal_its_plain_code"
    ),
    "compile_compiled_blocks_agree_conformer": "compile_conformer",
    "compile_compiled_blocks_agree_wav2vec2": "compile_wav2vec2",
}
"""Other names that ``--only`` finds a check by."""

_OUTCOME_FILE = "outcomes.jsonl"
_POLL_SECONDS = 0.2

Report = Callable[["Check", Outcome], None]


@dataclass(frozen=True)
class Check:
    """A test or a benchmark: one row of the table."""

    name: str
    """Its part, an underscore, and what it checks."""
    target: str
    """pytest's id of a test, a key of ``BENCHMARKS``, or one of ``gpu_races.NAMES``."""

    @property
    def part(self) -> str:
        """The group that it shares a time limit with."""
        return self.name.partition("_")[0]

    @property
    def title(self) -> str:
        """What it checks, in words."""
        return self.name.partition("_")[2].replace("_", " ")

    @property
    def exact_names(self) -> list[str]:
        """Its own name, and those of the groups that it is in."""
        names = [self.name, self.part]
        if self.target in gpu_races.NAMES:
            names += [FIRST_PART, f"{FIRST_PART}_{self.name.partition('_')[2]}"]
        return names

    def contains(self, word: str) -> bool:
        """Say whether the word is in its name."""
        return word in self.name or word in _ALIASES.get(self.name, "")


class CannotListTests(Exception):
    """pytest is missing, or fails to import the tests. The message says which."""


class _TestLister:
    """A pytest plugin that makes a ``Check`` of each collected test."""

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        self.checks: list[Check] = []
        self.broken_files: list[str] = []

    def pytest_collectreport(self, report) -> None:
        """Note a file that cannot be imported."""
        if report.failed:
            self.broken_files.append(Path(report.nodeid).name)

    def pytest_collection_finish(self, session) -> None:
        """Name each test by its part, its function and its parameters other than the device."""
        for item in session.items:
            part = item.path.stem.removeprefix("test_").removesuffix("_on_cuda")
            function, _, bracketed = item.name.removeprefix("test_").partition("[")
            parameters = bracketed.removesuffix("]").split("-")
            others = [word for word in parameters if word not in ("", self.device_type)]
            name = "_".join([part, function, *others])
            self.checks.append(Check(name, target=f"{item.path}::{item.name}"))


def list_tests(device_type: str) -> tuple[list[Check], list[str]]:
    """Have pytest collect the tests for a GPU, or their tiny variants for a CPU.

    Also return the names of the files that it cannot import.
    """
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
        if not lister.checks:
            raise CannotListTests("pytest could not collect them: see its messages above")
    return lister.checks, lister.broken_files


def select(checks: list[Check], words: list[str]) -> list[Check]:
    """Pick what each word is the name of, or else the checks that have it in their names."""
    chosen = set()
    for word in words:
        named = [check for check in checks if word in check.exact_names]
        chosen.update(named or [check for check in checks if check.contains(word)])
    return [check for check in checks if check in chosen]


def run_in_children(checks: list[Check], device_type: str, seconds: float, report: Report) -> None:
    """Run one benchmark or one file's tests in a child process, for at most ``seconds``.

    A check that hangs must not cost the table. If one ends the child, another runs the rest.
    """
    deadline = time.monotonic() + seconds
    left = list(checks)
    while left and time.monotonic() < deadline:
        left = _run_in_a_child(left, device_type, deadline, report)
    for check in left:
        report(check, Outcome("UNFINISHED", f"no time was left: run it by --only {check.name}"))


def _run_in_a_child(
    checks: list[Check], device_type: str, deadline: float, report: Report
) -> list[Check]:
    """Report each check as it ends, and return those that the child did not get to."""
    left = list(checks)
    with tempfile.TemporaryDirectory() as folder:
        outcome_file = Path(folder, _OUTCOME_FILE)
        outcome_file.touch()
        command = [sys.executable, __file__, "--device", device_type, "--child", folder]
        command += [check.target for check in checks]
        with (
            subprocess.Popen(command, stdout=sys.__stderr__) as child,
            outcome_file.open() as lines,
        ):
            status = None
            while status is None and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                status = child.poll()
                for line in lines.readlines():
                    report(left.pop(0), Outcome(*json.loads(line)))
            child.kill()
    if left and status is None:
        check = left.pop(0)
        report(check, Outcome("UNFINISHED", f"stopped at the limit: run it by --only {check.name}"))
    elif left and (status != 0 or left == checks):
        report(left.pop(0), Outcome("ERROR", f"its process ended with status {status}"))
    return left


def run_as_the_child(targets: list[str], rig: Rig) -> None:
    """Run checks, and leave their outcomes in the rig's folder for the parent."""

    def write(outcome: Outcome) -> None:
        with (rig.folder / _OUTCOME_FILE).open("a") as file:
            file.write(json.dumps(outcome) + "\n")

    if targets[0] in BENCHMARKS:
        write(run_benchmark(targets[0], rig))
    else:
        run_tests(targets, rig.folder, write)


def run_all(checks: list[Check], arguments: argparse.Namespace) -> dict[Check, Outcome]:
    """Run the races, then several parts' tests at once, and then the benchmarks one by one."""
    seconds = 60 * arguments.minutes
    outcomes = {}
    printing = threading.Lock()

    def report(check: Check, outcome: Outcome) -> None:
        with printing:
            say(f"{check.part}: {check.title}: {outcome.result}: {outcome.finding}")
            outcomes[check] = outcome

    races = {check.name: check for check in checks if check.target in gpu_races.NAMES}
    setup = Setup(None, arguments.device, arguments.rounds, peer_python=sys.executable)
    runner_rows = gpu_races.run(
        races, setup, seconds, lambda name, outcome: report(races[name], outcome)
    )
    if runner_rows:
        print(table([gpu_races.RUNNER_COLUMNS, *runner_rows]), end="\n\n", flush=True)

    benchmarks = [check for check in checks if check.target in BENCHMARKS]
    tests_by_part: dict[str, list[Check]] = {}
    for check in checks:
        if check.name not in races and check not in benchmarks:
            tests_by_part.setdefault(check.part, []).append(check)
    run_tests_of_part = partial(
        run_in_children, device_type=arguments.device, seconds=seconds, report=report
    )
    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(run_tests_of_part, tests_by_part.values()))

    deadline = time.monotonic() + seconds
    for check in benchmarks:
        run_in_children([check], arguments.device, deadline - time.monotonic(), report)
    return {check: outcomes[check] for check in checks}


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
        help=f"a part, such as {FIRST_PART}, race, half or engine; one recipe's speed, such as "
        f"{FIRST_PART}_conformer; or a word in the names of checks",
    )
    parser.add_argument("--minutes", type=float, default=8, help="the most that each part may take")
    parser.add_argument("--rounds", type=int, default=3, help="timed epochs in a race")
    parser.add_argument("--jobs", type=int, default=4, help="the parts whose tests run at once")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> None:
    """Run the chosen checks, print the table, and fail if a row does."""
    arguments = parse_arguments()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} sees no GPU, so nothing was checked.")
    if arguments.child:
        folder, *targets = arguments.child
        run_as_the_child(targets, Rig(arguments.device, Path(folder)))
        return
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # this Python's plugins may be anyone's

    races = [Check(name, target=name) for name in gpu_races.NAMES]
    names_of_races = {name for check in races for name in check.exact_names}
    outcomes = {}
    tests = []
    if not names_of_races.issuperset(arguments.only):
        try:
            tests, broken_files = list_tests(arguments.device)
        except CannotListTests as problem:
            say(f"The tests are not run, only the benchmarks: {problem}")
            outcomes[Check("tests_all", target="")] = Outcome("ERROR", str(problem))
        else:
            for name in broken_files:
                outcomes[Check(f"tests_{name}", target="")] = Outcome("ERROR", "it does not import")

    checks = [*races, *tests, *(Check(name, target=name) for name in BENCHMARKS)]
    chosen = select(checks, arguments.only)
    if not chosen and not outcomes:
        names = ", ".join(check.name for check in checks)
        sys.exit(f"No check has that in its name. They are: {names}.")

    print(describe_machine(arguments.device), end="\n\n", flush=True)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["HALFSTEP_CACHE"] = cache  # so that all is timed anew
        outcomes |= run_all(chosen, arguments)
    print(outcome_table(outcomes))
    if any(outcome.is_failure for outcome in outcomes.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
