"""Running checks of ``make gpu-check`` in this process, and saying how each ended."""

import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import gpu_speed
from gpu_rig import Rig

from halfstep.runtime.errors import first_line


class Outcome(NamedTuple):
    """The last two cells of a check's row."""

    result: str
    """``pass``, ``skipped``, ``FAIL``, ``ERROR`` or ``UNFINISHED``."""
    finding: str

    @property
    def is_failure(self) -> bool:
        """Whether it makes the whole command fail."""
        return self.result not in ("pass", "skipped")


def run_benchmark(name: str, rig: Rig) -> Outcome:
    """Run one of ``gpu_speed.BENCHMARKS``."""
    try:
        verdict = gpu_speed.BENCHMARKS[name](rig)
    except gpu_speed.Skipped as reason:
        return Outcome("skipped", str(reason))
    except Exception as error:
        traceback.print_exc()
        return _outcome_of_error(error)
    return Outcome("pass" if verdict.passed else "FAIL", verdict.finding)


def run_tests(test_ids: Sequence[str], folder: Path, report: Callable[[Outcome], None]) -> None:
    """Run tests under pytest, with their temporary files in ``folder``, and report each in order.

    It stops after one that raises, since a CUDA error spoils its whole process.
    """
    import pytest

    recorder = _TestRecorder(test_ids, report)
    flags = ["--quiet", "--capture=no", "-p", "no:cacheprovider", f"--basetemp={folder / 'test'}"]
    status = pytest.main([*test_ids, *flags], plugins=[recorder])
    if not recorder.has_reported:
        report(Outcome("ERROR", f"pytest ended with status {int(status)}"))


class _TestRecorder:
    """A pytest plugin that reports each test's outcome, with the finding that it has recorded."""

    def __init__(self, test_ids: Sequence[str], report: Callable[[Outcome], None]) -> None:
        self.has_reported = False
        self._names = [test_id.partition("::")[2] for test_id in test_ids]
        self._report = report
        self._outcome: Outcome | None = None

    def pytest_collection_finish(self, session) -> None:
        """Undo pytest's grouping by fixtures."""
        session.items.sort(key=lambda item: self._names.index(item.name))

    def pytest_runtest_makereport(self, item, call) -> None:
        """Look at the end of a test's setup, call or teardown."""
        # After a CUDA error the teardown may fail too, which says nothing new.
        if not (self._outcome and self._outcome.is_failure):
            self._outcome = _outcome_of_phase(item, call) or self._outcome
        if call.when != "teardown":
            return
        self._report(self._outcome)
        self.has_reported = True
        if self._outcome.result == "ERROR":
            item.session.shouldstop = "a test raised"
        self._outcome = None


def _outcome_of_phase(item, call) -> Outcome | None:
    import pytest

    finding = dict(item.user_properties).get("finding", "")
    if call.excinfo is None:
        return Outcome("pass", finding) if call.when == "call" else None
    error = call.excinfo.value
    if isinstance(error, pytest.skip.Exception):
        return Outcome("skipped", str(error))
    if isinstance(error, AssertionError | pytest.fail.Exception):
        return Outcome("FAIL", finding or first_line(error))
    return _outcome_of_error(error)


def _outcome_of_error(error: BaseException) -> Outcome:
    if isinstance(error, ModuleNotFoundError):
        return Outcome("skipped", f"needs {error.name}")
    return Outcome("ERROR", f"{type(error).__name__}: {first_line(error)}")
