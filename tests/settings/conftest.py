"""Training the recipes of ``toy_recipes.py`` in this process."""

import pytest
import toy_recipes

from halfstep.recipes import registry


@pytest.fixture
def toy(tmp_path):
    """Gives the words of a command that trains a toy recipe in a folder under ``tmp_path``."""

    def words(out, *flags, recipe="build"):
        fixed = ("--precision", "fp32", "--workers", 0, "--out", tmp_path / out)
        return ("train", f"{toy_recipes.__file__}:{recipe}", *fixed, *flags)

    return words


@pytest.fixture
def hooks():
    """The hooks of the module that the command has imported."""
    own = registry.spec(f"{toy_recipes.__file__}:build").build.__globals__["hooks"]
    yield own
    own.clear()


@pytest.fixture(autouse=True)
def _without_pages(monkeypatch, request):
    """Drawing the report would be most of a toy run's time."""
    if "report" not in request.node.name:
        monkeypatch.setattr("halfstep.report.live.LiveReport._write", lambda self: None)
        monkeypatch.setattr("halfstep.logs.board._open_writer", lambda *_: None)
