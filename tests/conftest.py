import os
from pathlib import Path

import pytest
import torch
from jobs import make_corpus

from halfstep.cli.main import main


@pytest.fixture(autouse=True, scope="session")
def _isolated(tmp_path_factory):
    os.environ["HALFSTEP_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["OMP_NUM_THREADS"] = "1"  # for child processes; the suite runs tests side by side
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # `make gpu-check` is the suite for CUDA
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    folder = os.environ.get("HALFSTEP_SHARED")
    if not folder or not Path(folder, "data").is_dir():
        pytest.skip("HALFSTEP_SHARED does not point to the real speech")
    return Path(folder)


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    """A list of 40 clips, in which each word is a tone."""
    return make_corpus(tmp_path_factory.mktemp("tones"), 40)


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and gives its status, output and messages."""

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


@pytest.fixture(scope="session")
def voices(tmp_path_factory):
    """As ``tones``, from four speakers, who each hum at their own pitch."""
    return make_corpus(tmp_path_factory.mktemp("voices"), 40, most_words=3, speakers=4)
