"""Fixtures that all tests share."""

import importlib.util
import os
from pathlib import Path

import pytest
import torch
from jobs import make_corpus

from halfstep.engine.run import unkept


def pytest_configure(config):
    """Have Triton's interpreter run the kernels, unless the session is for the tests on a GPU."""
    markers = config.option.markexpr
    names_gpu_tests = "gpu" in markers or all("on_cuda" in path for path in config.args)
    if not (names_gpu_tests and "not gpu" not in markers and torch.cuda.is_available()):
        os.environ["TRITON_INTERPRET"] = "1"  # which Triton reads when a kernel is defined


def pytest_sessionfinish():
    """Drop the reminders that tests' unsaved runs would print when the process ends."""
    unkept._unsaved.clear()


@pytest.fixture(autouse=True, scope="session")
def _isolated(request, tmp_path_factory):
    """Gives the session its own cache, and one thread and no GPU unless it is all GPU tests."""
    os.environ["HALFSTEP_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    if all(test.get_closest_marker("gpu") for test in request.session.items):
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic matmuls
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["OMP_NUM_THREADS"] = "1"  # for child processes; the suite runs tests side by side
    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def _skips_searches_without_flashlight():
    """Skips a test at its first search, since flashlight has no wheel for Python 3.13 and later."""

    def skip(_part):
        pytest.skip("needs flashlight-text")

    with pytest.MonkeyPatch.context() as patch:
        if not importlib.util.find_spec("flashlight"):
            patch.setattr("halfstep.decoding.language.flashlight", skip)
            patch.setattr("halfstep.decoding.beam.flashlight", skip)
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    """The folder that has real speech in ``data``. Without it, the test is skipped."""
    folder = os.environ.get("HALFSTEP_SHARED")
    if not folder or not Path(folder, "data").is_dir():
        pytest.skip("HALFSTEP_SHARED does not point to the real speech")
    return Path(folder)


def _left_as_it_is(clip_list):
    """Lend a corpus to all tests. A file that one adds would change what the next reads."""
    files = set(clip_list.parent.iterdir())
    yield clip_list
    assert set(clip_list.parent.iterdir()) == files


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    """A list of 40 clips, in which each word is a tone."""
    yield from _left_as_it_is(make_corpus(tmp_path_factory.mktemp("tones"), 40))


@pytest.fixture(scope="session")
def voices(tmp_path_factory):
    """As ``tones``, from four speakers, who each hum at their own pitch."""
    folder = tmp_path_factory.mktemp("voices")
    yield from _left_as_it_is(make_corpus(folder, 40, most_words=3, speakers=4))


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and gives its status, output and messages."""
    # Not at the top, so that the GPU tests that do without the command need none of its packages.
    from halfstep.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            status = 0
        except SystemExit as stop:
            status = stop.code
        captured = capsys.readouterr()
        return status, captured.out, captured.err

    return run


@pytest.fixture
def fake_gpu():
    """A GPU that the CPU computes for, as ``benchmarks/fake_gpu`` describes. Use device "cuda"."""
    from fake_gpu import installed, why_unavailable

    reason = why_unavailable()
    if reason:
        pytest.skip(reason)
    with installed() as gpu:
        yield gpu
        assert gpu.timeline.open_capture is None
        assert gpu.timeline.current_stream is gpu.timeline.default_stream
