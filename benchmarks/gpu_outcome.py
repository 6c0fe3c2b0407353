"""Running one check of ``make gpu-check`` in this process, and saying how it ended."""

import traceback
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


def run_test(test_id: str, folder: Path) -> Outcome:
    """Run one test under pytest, with its temporary files in ``folder``."""
    import pytest

    recorder = _TestRecorder()
    flags = ["--quiet", "--capture=no", "-p", "no:cacheprovider", f"--basetemp={folder / 'test'}"]
    status = pytest.main([test_id, *flags], plugins=[recorder])
    return recorder.outcome or Outcome("ERROR", f"pytest ended with status {int(status)}")


class _TestRecorder:
    """A pytest plugin that keeps a test's outcome, with the finding that the test has recorded."""

    outcome: Outcome | None = None

    def pytest_runtest_makereport(self, item, call) -> None:
        """Look at the end of the test's setup, call or teardown."""
        import pytest

        if self.outcome and self.outcome.is_failure:
            return  # after a CUDA error the teardown may fail too, which says nothing new
        finding = dict(item.user_properties).get("finding", "")
        if call.excinfo is None:
            if call.when == "call":
                self.outcome = Outcome("pass", finding)
            return
        error = call.excinfo.value
        if isinstance(error, pytest.skip.Exception):
            self.outcome = Outcome("skipped", str(error))
        elif isinstance(error, AssertionError | pytest.fail.Exception):
            self.outcome = Outcome("FAIL", finding or first_line(error))
        else:
            self.outcome = _outcome_of_error(error)


def _outcome_of_error(error: BaseException) -> Outcome:
    if isinstance(error, ModuleNotFoundError):
        return Outcome("skipped", f"needs {error.name}")
    return Outcome("ERROR", f"{type(error).__name__}: {first_line(error)}")
